"""Seeding, and saving and restoring every generator's state."""

from __future__ import annotations

import random
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyaccel.base.arguments import check_integer
from polyaccel.devices import seed_replay, selection
from polyaccel.devices.request import choose_framework
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.job import group
from polyaccel.registry import table

# Keeps the streams of different purposes apart, whatever their other numbers.
_WIDE, _RANK, _WORKER = range(3)
_STATE_KEYS = frozenset({"framework", "kind", "python", "numpy", "host", "device"})


def _mix(seed: int, *stream: int) -> int:
    """32 bits, which is all that NumPy's, JAX's and torch's CPU seeding calls use."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0])


def set_seed(seed: int, *, per_rank: bool = False, deterministic: bool | None = None) -> None:
    """Seed Python, NumPy, the framework and its devices, and any that are selected later.

    Args:
        seed: An integer in [0, 2**64).
        per_rank: Give each rank its own stream, for dropout and augmentation.
        deterministic: True asks the framework for kernels that repeat bit for bit, False stops
            asking, and None leaves that as it is.
    """
    value = check_integer("The seed", seed, bits=64)
    if per_rank:
        value = _mix(value, _RANK, group.get_topology().data_rank)
    elif value >= 2**32:
        value = _mix(value, _WIDE)

    backend = selection.current()
    framework = backend.impl if backend else choose_framework()[0]
    if deterministic is not None:  # First: a framework may read this only as it starts.
        framework.seeding.set_deterministic(deterministic)
    # Seeding may start the framework, and one that joins first needs its set-up before that.
    # Any other is left unselected, so that no device is bound before the script names one.
    if backend is None and framework.joins_first:
        selection.get_backend()
    seed_replay.remember(value, deterministic)
    seed_replay.catch_up(framework)
    for row in selection.rows_in_use(framework):
        seed_replay.catch_up(framework, row)
    random.seed(value)
    np.random.seed(value)


def split_noise_by_rank() -> None:
    """Give each data rank a random stream of its own, for dropout and other noise."""
    topology = group.get_topology()
    if topology.data_size == 1:
        return
    backend = selection.get_backend()
    value = _mix(random.getrandbits(64), _RANK, topology.data_rank)
    backend.impl.seeding.seed(value)
    backend.row.seed(value)
    random.seed(value)
    np.random.seed(value)


def next_key() -> Any:
    """The next key of the stream that `set_seed` started, for a framework that uses keys (JAX)."""
    backend = selection.get_backend()
    key = backend.impl.seeding.next_key()
    if key is None:
        raise UnsupportedError(
            f"{backend.framework} has no random keys: after set_seed, use its own random "
            "functions. If the script is written in another framework, name it in set_backend."
        )
    return key


def seed_worker(worker_id: int) -> None:
    """A `worker_init_fn` that gives each rank, worker and epoch its own random stream."""
    worker = check_integer("The worker id", worker_id, bits=64)
    # No selection here: a forked worker must not touch the device.
    drawn = {
        framework: seed
        for framework in table.imported_frameworks()
        if (seed := framework.seeding.worker_seed()) is not None
    }
    base = next(iter(drawn.values()), seed_replay.last())
    value = _mix(
        secrets.randbits(64) if base is None else base,
        _WORKER,
        group.get_topology().data_rank,
        worker,
    )
    for framework in drawn:
        framework.seeding.seed(value)
    random.seed(value)
    np.random.seed(value)


def get_rng_state() -> dict[str, Any]:
    """The state of every generator that `set_seed` seeds, as NumPy arrays and plain values."""
    backend = selection.get_backend()
    version, words, gauss = random.getstate()
    return {
        "framework": backend.framework,
        "kind": backend.kind,
        "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
        "numpy": np.random.get_state(legacy=False),
        "host": backend.impl.seeding.get_state(),
        "device": backend.row.get_rng_state(backend.index),
    }


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore what `get_rng_state` returned under the same framework and kind of device."""
    if not isinstance(state, Mapping) or not _STATE_KEYS.issubset(state):
        raise InvalidValueError("set_rng_state takes what get_rng_state returned.")
    backend = selection.get_backend()
    if (state["framework"], state["kind"]) != (backend.framework, backend.kind):
        raise InvalidValueError(
            f"This random state is from {state['framework']} on {state['kind']}, and the "
            f"selection is {backend}. Select the same, or start a new stream with set_seed."
        )
    backend.impl.seeding.set_state(state["host"])
    if state["device"] is not None:
        backend.row.set_rng_state(backend.index, state["device"])
    python = state["python"]
    words = tuple(np.asarray(python["words"], np.int64).tolist())
    random.setstate((python["version"], words, python["gauss"]))
    np.random.set_state(state["numpy"])
