"""Ranks on a simulated accelerator. Usage: crowded.py FRAMEWORK COUNT ENGINE DEVICE.

The row's tensors are the CPU's. Its engine does not exist here, so a job that reached it would fail
as one does on NCCL with two ranks on a GPU.
"""

import dataclasses
import sys

import polyaccel as pa
from polyaccel.plugin import register_device

name, count, engine, device = sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4]

if name == "torch":
    import torch

    from polyaccel_torch import TorchDevice as Row
elif name == "jax":
    from polyaccel_jax import gpus

    gpus.visible_gpus = lambda: [f"uuid{index}" for index in range(count)]
elif name == "tensorflow":
    from polyaccel_tensorflow import TensorFlowDevice as Row
else:
    from polyaccel_numpy import NumpyDevice as Row

if name != "jax":

    @dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
    class Card(Row):
        def count(self):
            return count

        def native(self, index):
            return torch.device("cpu") if name == "torch" else index

        def bind(self, index):
            pass

    kind = "cuda" if name == "torch" else "card"
    row = Card(kind=kind, collectives=engine, visible_devices="CARDS", shareable=engine == "shared")
    register_device(row, replaces=True)

backend = pa.set_backend(name, device)
world = pa.init_distributed()
if name == "torch":
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == world.size and torch.distributed.get_backend() == "gloo"
pa.print_main(*pa.all_gather_object(f"{world.local_rank}={backend.kind}:{backend.index}"))
