"""Seeding, and saving and restoring every generator's state."""

from __future__ import annotations

import random
import secrets
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyaccel.base.arguments import check_integer
from polyaccel.devices import seed_replay, selection
from polyaccel.devices.request import choose_framework
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.job import group
from polyaccel.registry import table
from polyaccel.tree import flatten

# Keeps the streams of different purposes apart, whatever their other numbers.
_WIDE, _RANK, _WORKER = range(3)
_STATE_KEYS = frozenset({"framework", "kind", "python", "numpy", "host", "device"})


def _mix(seed: int, *stream: int) -> int:
    """32 bits, which is all that NumPy's, JAX's and torch's CPU seeding calls use."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0])


def set_seed(seed: int, *, per_rank: bool = False, deterministic: bool | None = None) -> None:
    """Seed Python, NumPy, the framework and its devices, and any that are selected later.

    `Loader`s take their orders from it. The ranks draw alike until a parallel model starts to
    train, and from then on each data rank draws its own noise.

    Args:
        seed: An integer in [0, 2**64).
        per_rank: Give each data rank its own stream at once.
        deterministic: True asks the framework for kernels that repeat bit for bit, False stops
            asking, and None leaves that as it is.
    """
    value = given = check_integer("The seed", seed, bits=64)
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
    seed_replay.remember(value, given, deterministic, per_rank=per_rank)
    seed_replay.catch_up(framework)
    for row in selection.rows_in_use(framework):
        seed_replay.catch_up(framework, row)
    random.seed(value)
    np.random.seed(value)


def split_noise_by_rank() -> None:
    """Note that a model is parallel, so that `start_noise` has work to do.

    The ranks go on drawing alike until then, and so agree on whatever else the script builds.
    """
    seed_replay.current().is_parallel = True


def start_noise() -> None:
    """Give each data rank its own streams, as training starts: at a first batch or forward pass.

    Data rank 0 keeps the streams of one process. Every other derives each of its own from the one
    that it replaces, so ranks that share a batch, and were in step, still are.
    """
    record = seed_replay.current()
    if record.is_split or not record.is_parallel:
        return
    backend = selection.get_backend()
    state, rank = get_rng_state(), group.get_topology().data_rank
    python, numpy, host = (checksum(state[name]) for name in ("python", "numpy", "host"))
    record.is_split = True
    record.before_split = {"python": python, "numpy": numpy, backend.framework: host}
    if rank == 0:
        return
    if backend.impl.seeding.differs_by_rank:
        backend.impl.seeding.seed(_mix(host, _RANK, rank))
        device = host if state["device"] is None else checksum(state["device"])
        backend.row.seed(_mix(device, _RANK, rank))
    random.seed(_mix(python, _RANK, rank))
    np.random.seed(_mix(numpy, _RANK, rank))


def owns_generators() -> bool:
    """Whether this is the thread that called `set_seed`, or else the main one."""
    return threading.current_thread() is seed_replay.current().thread


def checksum(state: Any) -> int:
    """32 bits that are equal for equal states of a generator."""
    total = 0
    for leaf in flatten(state).leaves:
        data = leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()
        total = zlib.crc32(data, total)
    return total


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
    found = (framework.parallel.host_generator() for framework in table.imported_frameworks())
    generators = list(filter(None, found))
    # A DataLoader has just seeded its framework's generator for this worker and epoch.
    base = checksum(generators[0].get_state()) if generators else seed_replay.last()
    value = _mix(
        secrets.randbits(64) if base is None else base,
        _WORKER,
        group.get_topology().data_rank,
        worker,
    )
    for generator in generators:
        generator.seed(value)
    random.seed(value)
    np.random.seed(value)


def get_rng_state() -> dict[str, Any]:
    """The state of every generator that `set_seed` seeds, as NumPy arrays and plain values."""
    backend = selection.get_backend()
    record = seed_replay.current()
    version, words, gauss = random.getstate()
    return {
        "framework": backend.framework,
        "kind": backend.kind,
        "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
        "numpy": np.random.get_state(legacy=False),
        "host": backend.impl.seeding.get_state(),
        "device": backend.row.get_rng_state(backend.index),
        "derived": {
            "loaders": list(record.loaders),
            "is_split": record.is_split,
            "before_split": dict(record.before_split),
        },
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
    if derived := state.get("derived"):
        record = seed_replay.current()
        record.loaders, record.is_split = list(derived["loaders"]), derived["is_split"]
        record.before_split = dict(derived["before_split"])


def resume_rng_state(state: Mapping[str, Any], *, same_ranks: bool) -> None:
    """Go on from a checkpoint's state: this rank's own if `same_ranks`, and else rank 0's."""
    set_rng_state(state)
    record = seed_replay.current()
    # A state that does not say may be one that all ranks share, whatever this process has split.
    if not same_ranks or ("derived" not in state and record.before_split):
        record.is_parallel |= record.is_split
        record.is_split = False
