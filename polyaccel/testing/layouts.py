"""Checks of the "sharding" capability. They run on two ranks, with those of `ranks`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import polyaccel as pa
from polyaccel.job.layout import VARIABLE
from polyaccel.plugin import Array
from polyaccel.plugin.probes import LEARNING_RATE, Network
from polyaccel.testing.results import Area
from polyaccel.testing.subject import Subject, expect, expect_close, or_skip, variable
from polyaccel.tree import flatten

AREA = Area("ranks")

_ROWS = np.arange(1, 17, dtype=np.float32).reshape(4, 4) / 64
_UP = np.arange(1, 33, dtype=np.float32).reshape(8, 4) / 32
_DOWN = np.arange(1, 17, dtype=np.float32).reshape(2, 8) / 32


def _network(on: Subject, factor: float = 1) -> Network:
    network = or_skip(on.probes.network(factor * _UP, factor * _DOWN), "model that it can shard")
    return network._replace(model=pa.parallelize(network.model, plan=network.plan))


def _expect_weights(what: str, state: Any, up: Array, down: Array) -> None:
    found = {tuple(tensor.shape): tensor for tensor in flatten(state).leaves}
    expect_close(f"the first weight {what}", found[_UP.shape], up)
    expect_close(f"the second weight {what}", found[_DOWN.shape], down)


def _trains_as_one_device(on: Subject, layout: str) -> None:
    impl = on.backend.impl
    with variable(VARIABLE, layout):
        network = _network(on, factor=1 + pa.get_rank())  # Rank 0's values count.
        (batch,) = pa.Loader(_ROWS, len(_ROWS))
        if impl.parallel.global_arrays is not None:
            batch = pa.global_batch(batch)
        trained = network.step(network.model, batch)
        state = pa.full_state_dict(trained)
    hidden = _ROWS.astype(np.float64) @ _UP.T
    slope = 2 * (hidden @ _DOWN.T) / (len(_ROWS) * len(_DOWN))
    up = _UP - LEARNING_RATE * (slope @ _DOWN).T @ _ROWS
    _expect_weights("after a step", state, up, _DOWN - LEARNING_RATE * slope.T @ hidden)
    for tensor in flatten(impl.layouts.state_dict(trained)).leaves:
        regions = impl.state.regions(tensor) or [()]
        held = sum(np.empty(tensor.shape)[region].size for region in regions)
        expect(2 * held == math.prod(tensor.shape), f"a rank holds {held} of {tensor.shape}")


AREA.add("a_sharded_model_trains_as_one", _trains_as_one_device, "shard", "sharding")
AREA.add("split_layers_train_as_one", _trains_as_one_device, "tensor=2", "sharding")


@AREA.check("sharding")
def a_checkpoint_changes_its_layout(on: Subject) -> None:
    with variable(VARIABLE, "shard"):
        pa.save_checkpoint(on.folder / "state", {"model": _network(on).model})
    with variable(VARIABLE, "tensor=2"):
        loaded = pa.load_checkpoint(on.folder / "state", into={"model": _network(on, 0).model})
        state = pa.full_state_dict(loaded["model"])
    _expect_weights("that was loaded", state, _UP, _DOWN)
