"""Rank 0 forks and starts processes of every kind. Usage: children.py FOLDER FRAMEWORK."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np

import polyaccel as pa

EVALUATE = """
import sys, numpy as np, polyaccel as pa
pa.set_backend("numpy")
assert pa.init_distributed() == pa.World() and pa.all_reduce(1) == 1
assert sum(map(len, pa.Loader(np.arange(100), 10))) == 100
assert len(sys.argv) == 1 or pa.load_checkpoint(sys.argv[1])["w"].tolist() == [1, 1]
"""
SIZE_ON_IMPORT = pa.get_world_size()


def as_worker():
    try:
        pa.barrier()
    except pa.errors.DistributedError as error:
        return SIZE_ON_IMPORT, pa.get_world_size(), "child process" in str(error)


def with_own_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(as_worker) == (2, 2, True)


def code_of_fork(ending):
    if (child := os.fork()) == 0:
        ending()
        raise SystemExit
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def bare_exit():
    raise SystemExit(4)


def start_children(run):
    subprocess.run([sys.executable, "-c", EVALUATE, run], check=True)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(as_worker) == (2, 2, True)
    middle = multiprocessing.get_context("spawn").Process(target=with_own_worker)
    middle.start(), middle.join()
    assert middle.exitcode == 0
    fork = multiprocessing.get_context("fork")
    for _ in range(10):  # The signal may come before the child has run at all.
        sleeper = fork.Process(target=time.sleep, args=[600])
        sleeper.start(), sleeper.terminate(), sleeper.join(60)
        assert sleeper.exitcode == -signal.SIGTERM
    endings = (lambda: None, lambda: sys.exit(3), bare_exit, lambda: 1 / 0)
    assert list(map(code_of_fork, endings)) == [0, 3, 4, 1]


if __name__ == "__main__":
    pa.set_backend(sys.argv[2], "cpu")
    if pa.is_main_process() and sys.argv[2] == "numpy":  # The rank has not joined yet.
        subprocess.run([sys.executable, "-c", EVALUATE], check=True)
    assert not pa.stop_requested()
    pa.save_checkpoint(f"{sys.argv[1]}/run", {"w": np.ones(2)})
    if pa.is_main_process():
        start_children(f"{sys.argv[1]}/run")
    if (child := os.fork()) != 0:  # This child runs off the end of the script.
        assert os.waitpid(child, 0)[1] == 0
        assert not pa.stop_requested() and pa.all_reduce(1) == 2
        pa.print_main("unharmed")
