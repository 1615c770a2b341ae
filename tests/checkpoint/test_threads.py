"""Work on several threads goes on where a thread pool would not: at exit, and after a fork."""

import os
import threading

import pytest

from polyaccel.checkpoint.threads import for_each
from tests.processes import python

SCRIPT = """
import atexit, os, sys
import numpy as np
import polyaccel

def round_trip(name):
    path, values = os.path.join({folder!r}, name), np.arange(5_000_000)
    polyaccel.save_checkpoint(path, values)
    print(name, np.array_equal(polyaccel.load_checkpoint(path), values), flush=True)

round_trip("parent")
if not os.fork():
    round_trip("child")
    os._exit(0)
os.wait()
atexit.register(round_trip, "exit")
"""


def test_the_first_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        for_each(lambda number: 1 / number, [2, 1, 0, "text"])


def test_each_item_is_worked_on_once_and_nested_work_starts_no_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    done = []

    def work(outer):
        thread = threading.get_ident()
        for_each(lambda inner: done.append((outer, inner, threading.get_ident() - thread)), (0, 1))

    for_each(work, range(500))
    assert sorted(done) == [(outer, inner, 0) for outer in range(500) for inner in (0, 1)]


@pytest.mark.integration
def test_checkpoints_work_after_a_fork_and_in_an_exit_handler(tmp_path):
    printed = python(SCRIPT.format(folder=str(tmp_path))).stdout
    assert printed.splitlines() == ["parent True", "child True", "exit True"]
