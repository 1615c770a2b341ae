"""Two NumPy ranks: who writes what, and how failures spread."""

import errno
import pickle
from functools import partial
from unittest import mock

import numpy as np
from cases import run

import polyaccel
from polyaccel import PerRank, load_checkpoint, save_checkpoint
from polyaccel.checkpoint.find import relay
from polyaccel.checkpoint.save import writing

polyaccel.set_backend("numpy")
RANK = polyaccel.init_distributed().rank
LARGE = 100_000
relay._CHUNK = 1 << 18


def state(value, size=LARGE):
    own = PerRank({"data": np.full(size + RANK, value + RANK), "name": f"rank {RANK}"})
    return {"shared": np.full(3, value), "own": own}


def summary(loaded):
    data = loaded["own"].value["data"]
    return [int(loaded["shared"][0]), sorted(set(data.tolist())), loaded["own"].value["name"]]


def round_trip(path, size=LARGE, blocking=True):
    polyaccel.set_seed(0, per_rank=True)
    save_checkpoint(path, state(10, size), step=1, blocking=blocking)
    expected = np.random.random()
    loaded = load_checkpoint(path, into=state(0, size), missing_ok=True)
    assert np.random.random() == expected
    return summary(loaded)


def small(path):
    return round_trip(path, size=2)


def large(path):
    return round_trip(path)


def background(path):
    return round_trip(path, blocking=False)


def apart(path):
    return round_trip(path / f"host{RANK}", blocking=False)


def stale(path):
    """Rank 1's own disk holds another checkpoint at the same path."""
    save_checkpoint(path / "host1", state(99), step=1)
    return round_trip(path / f"host{RANK}")


def full_disk(path, rank, blocking):
    def write_then_fail(*arguments):
        write(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    write = writing.write_file
    save_checkpoint(path, state(10))
    before = sorted(path.iterdir())
    polyaccel.barrier()
    try:
        with mock.patch.object(writing, "write_file", write_then_fail if rank == RANK else write):
            save_checkpoint(path, state(20), blocking=blocking).wait()
    finally:
        assert summary(load_checkpoint(path, into=state(0)))[0] == 10
        assert sorted(path.iterdir()) == before


def full_disks():
    for rank in (0, 1):
        for blocking in (True, False):
            case = partial(full_disk, rank=rank, blocking=blocking)
            case.__name__ = f"full_disk_{rank}_{blocking}"
            yield case


def unstorable(path):
    save_checkpoint(path, {"x": PerRank(object() if RANK else 0), "mean": polyaccel.Mean()})


def other_steps(path):
    save_checkpoint(path, 0, step=RANK)


def other_keys(path):
    save_checkpoint(path, {f"key{RANK}": PerRank(0)})


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def misfit(path):
    save_checkpoint(path, [Box(1), np.ones(2)])
    box = Box(0)
    try:
        load_checkpoint(path, into=[box, np.zeros(2 + RANK)])
    finally:
        assert box.value == 0


def fallback(path):
    """Only rank 1 reads the damaged bytes, and both must step back."""
    save_checkpoint(path, state(10), step=1)
    save_checkpoint(path, state(20), step=2)
    if RANK == 0:
        (file,) = path.glob("*2/data-*-1-0.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    polyaccel.barrier()
    return summary(load_checkpoint(path, into=state(0), fallback=True))


def alone(path):
    """One rank saves and loads by itself, while a save of both is still to be waited for."""
    shared = save_checkpoint(path / "both", state(10), blocking=False)
    if RANK == 1:
        save_checkpoint(path / "one", state(20), alone=True, blocking=False)
        found = summary(load_checkpoint(path / "one", into=state(0), alone=True))
    else:
        found = load_checkpoint(path / "none", missing_ok=True, alone=True)
    shared.wait()
    return [found, summary(load_checkpoint(path / "both", into=state(0)))]


def only_rank_0_saves(path):
    polyaccel.barrier() if RANK else save_checkpoint(path, 0)


def mean_alone(path):
    polyaccel.barrier() if RANK else save_checkpoint(path, polyaccel.Mean(), alone=True)


def only_rank_1_sees_it(path):
    if RANK == 1:
        save_checkpoint(path / "host1", 0, step=1, alone=True)
    load_checkpoint(path / f"host{RANK}", missing_ok=True)


def differing_state(n, size):
    """Nothing in it is wrapped in PerRank. With `n` 0 it is as a script starts."""
    mask = np.zeros(size, bool)
    mask[7] = n and RANK
    state = {"same": np.full(2, n), "total": n * (RANK + 1), "mask": mask, "box": Box(n * RANK)}
    state |= {"log": [np.full(1, n)] * (n and 1 + RANK), "by_class": {RANK: 1} if n else {}}
    return state | ({f"only on {RANK}": n} if n else {})


def differing(path):
    results = []
    for size, blocking in ((10, True), (2_000_000, False)):
        save_checkpoint(path, saved := differing_state(5, size), blocking=blocking)
        polyaccel.resume(path, state := differing_state(0, size))
        results.append(state.pop("box").value == saved.pop("box").value)
        np.testing.assert_equal(state, saved)
    return results


def unpickled(path):
    """How many of the ranks' proposals and file records each rank is handed."""
    with mock.patch("pickle.loads", wraps=pickle.loads) as loads:
        save_checkpoint(path, state(10))
    received = b"".join(bytes(call.args[0]) for call in loads.call_args_list)
    return [received.count(b"Proposal"), received.count(b"FileRecord")]


run(
    *(differing, alone, only_rank_1_sees_it, unpickled),
    *(small, large, background, apart, stale, fallback),
    *(*full_disks(), unstorable, other_steps, other_keys, misfit),
    only_rank_0_saves,
    mean_alone,
)
