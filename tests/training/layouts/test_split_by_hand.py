"""A plain loop, which gives polyaccel nothing but its data, over a model that the script split."""

import pytest

from tests.processes import launch

SCRIPT = """
import pytest, torch, polyaccel as pa
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pa.set_backend("torch", "cpu")
pa.init_distributed()
mesh, rows = init_device_mesh("cpu", (2,)), torch.linspace(-1, 1, 96).reshape(24, 4)

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return pa.full_state_dict(model)

wanted = train(build(), rows.split(8))
both = {"0": ColwiseParallel(), "2": RowwiseParallel()}
for plan in both, {"0": ColwiseParallel(output_layouts=Replicate())}:
    with pytest.raises(pa.PolyaccelError, match="POLYACCEL_PARALLEL=tensor=2"):
        train(parallelize_module(build(), mesh, plan), pa.Loader(rows, 8))
# What is right goes on: whole batches for split layers, and split batches for FSDP.
got = train(parallelize_module(build(), mesh, both), pa.Loader(rows, 8, shard=False))
torch.testing.assert_close(got, wanted)
torch.testing.assert_close(train(fully_shard(build(), mesh=mesh), pa.Loader(rows, 8)), wanted)
print("passed")
"""


@pytest.mark.integration
def test_layers_that_are_split_undeclared_are_refused_at_the_optimizers_own_step(tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    assert launch("polyaccel", 2, script).stdout.count("passed") == 2
