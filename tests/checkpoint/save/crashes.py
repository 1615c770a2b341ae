"""Savers that are killed or that race, each forked from this warm process to make it cheap.

Run as `python -m tests.checkpoint.crashes SCENARIO FOLDER COUNT`. It prints what it saw as JSON.
"""

import errno
import fcntl
import itertools
import json
import os
import random
import select
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

import polyaccel
from polyaccel import PerRank, load_checkpoint, save_checkpoint
from polyaccel.checkpoint.save import writing
from polyaccel.errors import CheckpointError
from tests.checkpoint.durability import debris, generation, loaded_number, trace, watching

SIZE = 100_000
KEEP = 2
GAVE_WAY = 3
chance = random.Random(0)
children = set()


def fork(work):
    if pid := os.fork():
        children.add(pid)
        return pid
    try:
        os._exit(work() or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def reap(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    children.remove(pid)
    return status


def kill_while_saving(savers):
    """Kill the savers at a random moment, and return the last number known to be committed.

    A saver reports each number once its save is over, so the first two give a save's length.
    """
    incoming, outgoing = os.pipe()
    pids = [fork(lambda s=s: s(lambda n: os.write(outgoing, b"%8d" % n))) for s in savers]
    os.close(outgoing)
    times = []
    for _ in range(2):
        assert select.select([incoming], [], [], 120)[0], "the saver hangs"
        last = int(os.read(incoming, 8))
        times.append(time.monotonic())
    time.sleep(chance.uniform(0, min(1, max(0.01, times[1] - times[0]))))
    # With two ranks, the survivor runs on for a moment, and must not commit half a checkpoint.
    first, *others = chance.sample(pids, len(pids))
    os.kill(first, signal.SIGKILL)
    assert reap(first) == -signal.SIGKILL
    for pid in others:
        time.sleep(chance.uniform(0, 0.03))
        os.kill(pid, signal.SIGKILL)
        reap(pid)
    while report := os.read(incoming, 8):
        last = int(report)
    os.close(incoming)
    return last


def kills(root, count, rotate, savers, check=lambda number: None):
    def place(number):
        return {"step": number, "keep": KEEP} if rotate else {}

    number, interrupted = 0, 0
    for _ in range(count):
        last = kill_while_saving(savers(number + 1, place))
        number = loaded_number(root)
        assert number in (last, last + 1), (number, last)
        check(number)
        if rotate:
            assert loaded_number(root, step=number - 1) == number - 1
        interrupted += bool(debris(root))
        number += 1
        save_checkpoint(root, generation(number), **place(number))
        assert not debris(root), debris(root)
        assert not rotate or len(list(root.iterdir())) == KEEP
    return {"kills": count, "interrupted": interrupted}


def one_rank(root, count, rotate, blocking):
    def savers(start, place):
        def save_for_ever(report):
            for number in itertools.count(start):
                state = generation(number, SIZE)
                handle = save_checkpoint(root, state, blocking=blocking, **place(number))
                state["w0"][:] = -1  # Training goes on meanwhile.
                handle.wait()
                report(number)

        return [save_for_ever]

    return kills(root, count, rotate, savers)


def two_ranks(root, count):
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

    def savers(start, place):
        def save_for_ever(report, rank):
            store = torch.distributed.FileStore(f"{root}-store-{start}", 2)
            torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
            polyaccel.set_backend("torch", "cpu")
            polyaccel.init_distributed(timeout=100)
            for number in itertools.count(start):
                own = PerRank(np.full(SIZE, 2 * number + rank))
                state = generation(number, SIZE) | {"own": own}
                save_checkpoint(root, state, blocking=blocking, **place(number)).wait()
                if rank == 0:
                    report(number)

        blocking = chance.random() < 0.5
        return [lambda report, rank=rank: save_for_ever(report, rank) for rank in range(2)]

    def both_ranks_are_of_one_save(number):
        own = load_checkpoint(root)["own"]
        assert [set(part.tolist()) for part in own] == [{2 * number}, {2 * number + 1}]

    for module in ("collectives", "state", "seeding", "devices"):
        __import__(f"polyaccel_torch.{module}")
    return kills(root, count, True, savers, both_ranks_are_of_one_save)


def rivals(root, count):
    """Two processes overwrite one path as fast as they can, while this one reads it."""

    def write(first):
        for number in range(first, first + count):
            save_checkpoint(root, generation(number, SIZE), blocking=number % 2 == 0).wait()

    save_checkpoint(root, generation(0))
    running = {fork(lambda first=first: write(first)) for first in (1000, 2000)}
    seen = set()
    while running:
        seen.add(loaded_number(root))
        for pid in list(running):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                assert reap(pid) == 0
                running.remove(pid)
    assert None not in seen
    assert loaded_number(root) in (999 + count, 1999 + count)
    assert not debris(root), debris(root)
    return {"seen": len(seen)}


def no_lock(*args):
    raise OSError(errno.ENOLCK, "No locks available")


def lock_of_one_host(*args):
    """As on NFS, where each host is granted a folder's lock."""


def rivals_in_turn(root, flock, rotate=False, killed=False):
    """Before each file operation of one save in turn, another process makes a save.

    If `killed`, the other one dies just before it writes its data.
    """

    def save(number):
        place = {"step": number, "keep": 1} if rotate else {}
        try:
            save_checkpoint(root, generation(number), **place)
        except CheckpointError:
            return GAVE_WAY
        return 0

    def rival():
        if killed:
            writing.write_file = lambda *_: os._exit(GAVE_WAY)
        return save(2)

    fcntl.flock, os.fsync = flock, lambda descriptor: None
    save(0)
    operations = trace(root, lambda: save(1))
    winners = []
    for at, operation in enumerate(operations):
        shutil.rmtree(root)
        save(0)
        turns, outcome = itertools.count(), {0: 0}

        def cut_in(_, perform, at=at, turns=turns, outcome=outcome):
            if next(turns) == at:
                outcome[2] = reap(fork(rival))
            return perform()

        with watching(root, cut_in):
            outcome[1] = save(1)
        try:
            winners.append(loaded_number(root))
            assert winners[-1] == 0 if min(outcome[1], outcome[2]) else winners[-1], outcome
            assert outcome[winners[-1]] == 0, outcome
            assert save(3) == 0
            assert not debris(root), debris(root)
        except BaseException as error:
            error.add_note(f"The other save came before operation {at}, {operation}: {outcome}")
            raise
    return {"winners": winners}


def rivals_on_nfs(root, count):
    found = {}
    for rotate, killed in itertools.product((False, True), repeat=2):
        name = f"{'rotation' if rotate else 'overwrite'}{'-killed' if killed else ''}"
        found[name] = rivals_in_turn(root / name, lock_of_one_host, rotate, killed)["winners"]
    return found


SCENARIOS = {
    "overwrite": lambda root, count: one_rank(root, count, rotate=False, blocking=True),
    "rotation": lambda root, count: one_rank(root, count, rotate=True, blocking=True),
    "async-overwrite": lambda root, count: one_rank(root, count, rotate=False, blocking=False),
    "async-rotation": lambda root, count: one_rank(root, count, rotate=True, blocking=False),
    "two-ranks": two_ranks,
    "rivals": rivals,
    "rivals-without-a-lock": lambda root, count: rivals_in_turn(root, no_lock),
    "rivals-on-nfs": rivals_on_nfs,
}

if __name__ == "__main__":
    scenario, folder, count = sys.argv[1:]
    polyaccel.set_backend("numpy")
    save_checkpoint(Path(folder) / "warm", generation(0), blocking=False).wait()
    try:
        print(json.dumps(SCENARIOS[scenario](Path(folder) / "checkpoint", int(count))))
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
