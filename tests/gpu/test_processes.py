"""Collectives on NCCL."""

import json
import os
from pathlib import Path

import pytest

from tests.processes import launch

pytestmark = pytest.mark.gpu

CHECKS = Path(__file__).parent.parent / "distributed" / "scripts" / "checks.py"


def test_one_rank_carries_cuda_tensors_on_nccl(tmp_path):
    script = tmp_path / "alone.py"
    script.write_text("""
import torch, polyaccel as pa
backend = pa.set_backend("torch", "cuda")
pa.init_distributed()
assert torch.distributed.get_backend() == "nccl"
engine = backend.impl.collectives.on_device
grid = torch.arange(6, device="cuda", dtype=torch.bfloat16).view(2, 3).T
assert engine.carries(grid) and not engine.carries(grid.cpu())
assert torch.equal(engine.sum([grid], 2)[0], grid / 2)
assert torch.equal(engine.broadcast([grid], 0)[0], grid)
assert torch.equal(engine.gather(grid, [3]), grid)
""")
    launch("torchrun", 1, script)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_every_collective_on_two_gpus(tmp_path, name):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    env = {"EXPECTED_SIZE": 2, "EXPECTED_LAUNCHER": "polyaccel", "LATER_DEVICE": "cuda"}
    launch("polyaccel", 2, CHECKS, tmp_path, name, env=env)
    for rank in range(2):
        assert set(json.loads((tmp_path / f"{rank}.json").read_text()).values()) == {"passed"}


@pytest.mark.parametrize(
    ("name", "device", "outcome"),
    [
        ("torch", "auto", "share one cuda device"),
        ("torch", "cuda", "share one cuda device"),
        ("jax", "auto", "the ranks run on cpu"),
        ("jax", "cuda", "cannot put two ranks on one cuda device"),
    ],
)
def test_two_ranks_on_one_gpu_work_or_are_refused(tmp_path, name, device, outcome):
    script = tmp_path / "crowded.py"
    script.write_text(f"""
import numpy as np, polyaccel as pa
pa.set_backend({name!r}, {device!r})
x = pa.to_device(np.full((1, 1), pa.get_rank() + 1, np.float32))
assert float(pa.all_reduce(x).sum()) == 3
if {name!r} == "torch":
    import torch
    model = pa.data_parallel(torch.nn.Linear(1, 1).cuda())
    model(x).sum().backward()
    assert x.is_cuda and pa.unwrap(model).weight.grad.item() == 1.5
""")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = {"CUDA_VISIBLE_DEVICES": first, "POLYACCEL_TIMEOUT": 100}
    done = launch("polyaccel", 2, script, env=env, check="cannot" not in outcome)
    assert outcome in done.stderr and "Duplicate GPU" not in done.stderr
