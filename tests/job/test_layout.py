import numpy as np
import pytest

import polyaccel as pa
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.job.layout import CHOICE, VARIABLE, find_layout
from polyaccel.job.topology import Topology, find_topology
from polyaccel.job.world import World


def fit(monkeypatch, text, ranks, devices=1):
    monkeypatch.setenv(VARIABLE, text)
    return CHOICE.request().fit(ranks, devices)


@pytest.mark.parametrize(
    ("text", "ranks", "devices", "shape"),
    [
        ("", 8, 1, (8, 1, 1)),
        ("replicate", 2, 4, (8, 1, 1)),
        ("shard", 1, 1, (1, 1, 1)),
        ("shard", 8, 1, (1, 8, 1)),
        ("shard=4", 8, 1, (2, 4, 1)),
        ("tensor=2", 8, 1, (4, 1, 2)),
        ("tensor", 2, 2, (1, 1, 4)),
        ("shard,tensor=2", 8, 1, (1, 4, 2)),
        (" Tensor = 2 , SHARD=2 ", 8, 1, (2, 2, 2)),
        ("replicate=2,shard", 8, 1, (2, 4, 1)),
        ("replicate=2,shard=2", 1, 4, (2, 2, 1)),
    ],
)
def test_degrees_count_devices(monkeypatch, text, ranks, devices, shape):
    assert fit(monkeypatch, text, ranks, devices) == shape


@pytest.mark.parametrize(
    ("text", "ranks", "devices", "says"),
    [
        ("shard=3", 4, 1, "a multiple of 3 devices, but the job has 4"),
        ("shard=2", 1, 1, "a multiple of 2 devices, but the job has 1"),
        ("replicate=2", 4, 1, "needs 2 devices"),
        ("tensor=2", 2, 3, "a divisor or a multiple of 3"),
        ("fsdp", 2, 1, "called 'shard'"),
        ("shrad", 2, 1, "Did you mean 'shard'"),
        ("shard,", 2, 1, "'' is no axis"),
        ("shard=0", 2, 1, "cannot be '0'"),
        ("shard=-2", 2, 1, "cannot be '-2'"),
        ("shard=" + "9" * 5000, 2, 1, "cannot be"),
        ("shard=2,shard", 2, 1, "shard twice"),
        ("shard,tensor", 4, 1, "only one can"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_layout_that_cannot_work_names_the_variable(monkeypatch, text, ranks, devices, says):
    with pytest.raises(InvalidValueError, match=says) as caught:
        fit(monkeypatch, text, ranks, devices)
    assert VARIABLE in str(caught.value)


@pytest.mark.parametrize(("devices", "tensor"), [(1, 1), (1, 2), (2, 2), (2, 4), (4, 2), (4, 1)])
def test_the_data_rank_is_the_row_of_the_mesh(monkeypatch, devices, tensor):
    backend = pa.set_backend("numpy")
    monkeypatch.setattr(backend.impl.layouts, "devices_per_rank", lambda row: devices)
    monkeypatch.setenv(VARIABLE, f"tensor={tensor}")
    CHOICE.mesh_row = backend.row
    owners = np.repeat(np.arange(4), devices).reshape(-1, tensor)
    for rank in range(4):
        rows = np.flatnonzero((owners == rank).any(1))
        wanted = Topology(rows[0] // len(rows), len(owners) // len(rows), len(rows))
        assert find_topology(World(rank, 4)) == wanted


def test_the_variable_wins_over_the_argument(monkeypatch):
    pa.set_backend("numpy")
    with pytest.raises(InvalidValueError, match="parallel='shard=2'"):
        pa.init_distributed(parallel="shard=2")
    assert pa.init_distributed() == World()
    monkeypatch.setenv(VARIABLE, "shard")
    world = pa.init_distributed(parallel="shard=2")
    assert (world.data_rank, world.data_size) == (0, 1)
    with pytest.raises(InvalidTypeError, match="must be text"):
        pa.init_distributed(parallel=2)


def test_a_row_that_cannot_shard_refuses_but_one_device_works(monkeypatch):
    backend = pa.set_backend("numpy")
    monkeypatch.setenv(VARIABLE, "shard")
    assert not pa.supports("sharding")
    with pytest.raises(UnsupportedError, match=f"{VARIABLE}=replicate"):
        find_layout(backend.impl, backend.row, 0, ranks=2)
    model = pa.parallelize({"w": np.arange(3)})
    copy = pa.full_state_dict(model)
    assert copy["w"].tolist() == [0, 1, 2]
    assert not np.shares_memory(copy["w"], model["w"])
    with pytest.raises(UnsupportedError, match="recompute"):
        pa.parallelize(model, recompute=True)
