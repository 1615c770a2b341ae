"""A job in which the last rank misbehaves. Usage: fault.py FOLDER FRAMEWORK FAULT TIMEOUT."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import polyaccel as pa

folder, framework, fault, timeout = Path(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4])
(folder / f"{os.getpid()}.pid").touch()
guilty = pa.get_rank() == pa.get_world_size() - 1

if fault == "never_joins":
    if guilty:
        time.sleep(600)
    __import__(framework)
    if framework == "numpy":  # MPICH's mpiexec ignores a rank that exits before MPI has started.
        __import__("mpi4py").rc(initialize=False, finalize=True)
        __import__("mpi4py.MPI")
    (folder / "started").touch()
    os.environ["POLYACCEL_TIMEOUT"] = str(timeout)

pa.set_backend(framework, "cpu")
pa.init_distributed()
tree = {"loss": pa.to_device(np.ones(2, np.float32))}
pa.all_reduce(tree)
if fault == "leaves_unseen":
    float(pa.global_batch(tree)["loss"].sum())  # Later batches of this shape send nothing.
pa.init_distributed(timeout=timeout)  # Only now: on a busy machine the start may be slow.
(folder / "started").touch()

if guilty:
    if fault == "raises":
        raise ZeroDivisionError("a bad batch")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stalls":
        time.sleep(600)
    if fault == "freezes":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "disagrees":
        tree = {"loss": pa.to_device(np.ones(3, np.float32)), "extra": 1}
    if fault in ("gives_up", "leaves", "leaves_unseen"):
        sys.exit(7 if fault == "gives_up" else 0)
    if fault == "raises_exit":
        raise SystemExit(7)
    if fault == "hides":
        sys.excepthook = lambda *_: None
        raise ZeroDivisionError("a bad batch")
elif fault in ("raises", "hides", "gives_up"):
    time.sleep(600)  # Not even in a collective.
elif fault == "leaves_unseen":
    float(pa.global_batch(tree)["loss"].sum())  # Waits in a collective of JAX's own.
pa.all_reduce(tree)
