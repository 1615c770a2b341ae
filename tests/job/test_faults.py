"""One rank misbehaves: the job ends soon, non-zero, with the reason, and leaves no process.

NumPy runs under mpiexec. The others have no launcher at all, so nothing but polyaccel ends them.
"""

import contextlib
import functools
import sys
import time
from typing import NamedTuple

import pytest

from tests.distributed.jobs import (
    SCRIPTS,
    Process,
    is_alive,
    plain_environments,
    start_ranks,
    wait_until,
)
from tests.processes import launcher_command

TIMEOUT = 2
REASONS = {
    "never_joins": ["rank 1 did not join within 2 s", "after 2 s, waiting for joining"],
    "raises": ["Rank 1 raised ZeroDivisionError: a bad batch"],
    "killed": ["Rank 1 died", "signal 9"],
    "stalls": ["waiting for all_reduce(op='sum'): rank 1 did not reach it"],
    "disagrees": ["tree['loss'] is float32[2] on rank 0, but float32[3] on rank 1"],
    "gives_up": ["Rank 1 exited with code 7"],
    "leaves": ["Rank 1 has exited, or called shutdown(), without calling all_reduce"],
    "leaves_unseen": ["Rank 1 has exited, or called shutdown(), without calling global_batch"],
    "raises_exit": ["Rank 1 exited with code 7"],
    "hides": ["Rank 1 raised ZeroDivisionError: a bad batch"],
}
FORKS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)
if not FORKS_AT_EXIT:  # These Pythons cannot find the code of a sys.exit.
    del REASONS["gives_up"], REASONS["raises_exit"]
SLOW_TO_START = ("jax", "tensorflow")
FAULTS = {
    "torch": list(REASONS)[: 5 + FORKS_AT_EXIT],
    "tensorflow": list(REASONS)[:5],
    "jax": [*list(REASONS)[: 5 + FORKS_AT_EXIT], "leaves_unseen"],
    "numpy": [fault for fault in REASONS if fault != "leaves_unseen"],
}


class Ending(NamedTuple):
    codes: list[int]
    output: str  # Rank 0's, or under mpiexec the job's.
    seconds: float
    pids: list[int]
    alive: list[int]  # Those still running when the wait for the job ended.


def start(stack, folder, framework, fault):
    # Only the faults that a clock ends get the short timeout. The others must be noticed.
    timeout = TIMEOUT if fault in ("never_joins", "stalls") else 600
    words = [SCRIPTS / "fault.py", folder, framework, fault, timeout]
    if framework == "numpy":
        return [stack.enter_context(Process([*launcher_command("mpiexec", 2), *words]))]
    return start_ranks(stack, plain_environments(2)[: 1 if fault == "never_joins" else 2], *words)


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    @functools.cache
    def run(framework):
        """All of a framework's jobs at once, since they mostly wait."""
        folders = {fault: tmp_path_factory.mktemp(fault) for fault in FAULTS[framework]}
        ended = {}
        with contextlib.ExitStack() as stack:
            jobs = {fault: start(stack, folders[fault], framework, fault) for fault in folders}

            def all_have_ended():
                for fault, ranks in jobs.items():
                    if all(rank.child.poll() is not None for rank in ranks):
                        ended.setdefault(fault, time.time())
                return len(ended) == len(jobs)

            with contextlib.suppress(AssertionError):  # Each test reports its own job.
                wait_until(all_have_ended, 240)
            return {
                fault: Ending(
                    [rank.child.returncode for rank in ranks],
                    ranks[0].output,
                    ended.get(fault, time.time()) - (folders[fault] / "started").stat().st_mtime,
                    pids := [int(path.stem) for path in folders[fault].glob("*.pid")],
                    list(filter(is_alive, pids)),
                )
                for fault, ranks in jobs.items()
            }

    return run


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        pytest.param(name, fault, marks=[pytest.mark.integration] if name in SLOW_TO_START else [])
        for name, faults in FAULTS.items()
        for fault in faults
    ],
)
def test_the_job_ends(endings, name, fault):
    ending = endings(name)[fault]
    assert any(reason in ending.output for reason in REASONS[fault]), ending.output
    assert all(ending.codes), f"Still running: {ending.alive} of {ending.pids}.\n{ending.output}"
    if fault == "gives_up" and name != "numpy":  # mpiexec mixes in the ranks that it kills.
        assert ending.codes == [7, 7]
    assert ending.seconds < TIMEOUT + 15
    assert ending.pids
    wait_until(lambda: not any(map(is_alive, ending.pids)), 5)


ENDS_WITH_AN_OPEN_FILE = """
import atexit, sys, threading, time, polyaccel as pa
folder, name, fault = sys.argv[1:]
hooks = lambda: (sys.exit, sys.gettrace(), name == "torch" or sys.excepthook)  # torch has its own.
before = hooks()
atexit.register(lambda: time.sleep(0.5))  # As a logger that uploads, while the others wait.
pa.set_backend(name, "cpu")
pa.barrier()
assert hooks() == before
log = open(f"{folder}/{pa.get_rank()}.log", "w")
log.write("kept")
class Noted:  # Each of its calls is made once, though the exit's code is found in a fork.
    def __call__(self, path=f"{folder}/{pa.get_rank()}.calls", open=open):
        with open(path, "a") as calls:
            calls.write("x")
    __del__ = __call__
noted = Noted()
atexit.register(noted)
if pa.get_rank() == 1:
    if fault == "thread":
        threading.Thread(target=time.sleep, args=[600]).start()
    sys.exit(7) if fault == "exits" else 1 / 0
if fault != "raises":
    time.sleep(600)
try:
    pa.barrier()
except pa.errors.DistributedError:
    pass
"""
slow = functools.partial(pytest.param, marks=pytest.mark.integration)


@pytest.mark.parametrize(
    ("name", "launcher", "fault"),
    [
        ("numpy", "polyaccel", "raises"),
        ("numpy", "polyaccel", "exits"),
        ("numpy", "mpiexec", "raises"),
        ("numpy", "mpiexec", "exits"),
        slow("numpy", "polyaccel", "thread"),
        slow("jax", "polyaccel", "exits"),
        slow("torch", "polyaccel", "exits"),
        slow("torch", "torchrun", "raises"),
        slow("jax", "polyaccel", "raises"),
        slow("tensorflow", "polyaccel", "raises"),
    ],
)
def test_a_failing_rank_ends_the_job_by_pythons_own_exit(tmp_path, name, launcher, fault):
    if fault == "exits" and not FORKS_AT_EXIT and (name == "jax" or launcher == "mpiexec"):
        pytest.skip("This Python cannot fork at exit.")
    (script := tmp_path / "job.py").write_text(ENDS_WITH_AN_OPEN_FILE)
    with Process([*launcher_command(launcher, 2), script, tmp_path, name, fault]) as job:
        code = job.wait(100)
        # mpiexec mixes in the ranks that it kills.
        assert code == 7 if (fault, launcher) == ("exits", "polyaccel") else code, job.output
        assert fault == "exits" or "Rank 1 raised ZeroDivisionError" in job.output
    if fault != "thread":  # Python itself would wait for that thread for ever.
        assert (tmp_path / "1.log").read_text() == "kept"
        assert (tmp_path / "1.calls").read_text() == "xx"


def test_a_frozen_rank_is_named_and_killed_by_the_launcher(tmp_path):
    words = ["-m", "polyaccel", "run", "-n", 3, SCRIPTS / "fault.py", tmp_path]
    with Process([sys.executable, *words, "numpy", "freezes", TIMEOUT]) as job:
        assert job.wait() == 1
        assert "no response from rank 2" in job.output
    assert not any(is_alive(int(path.stem)) for path in tmp_path.glob("*.pid"))
