"""Runs an example unchanged, logs each training step, and can send itself a signal at one.

usage: observe.py LOG_FOLDER STEP SIGNAL EXAMPLE [ARGUMENT ...]
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import polyaccel as pa

folder, last_step, signal_name, *sys.argv = sys.argv[1:]
loaders = []
create, update = pa.Loader.__init__, pa.Mean.update


def remember(self, *args, **kwargs):
    create(self, *args, **kwargs)
    loaders.append(self)


def log(self, value, weight=None):
    update(self, value, weight)
    if len(loaders) > 1:  # The second loader is the test set's.
        return
    backend, rank, step = pa.get_backend(), pa.get_rank(), loaders[0].step
    loss = float(pa.to_numpy(pa.unwrap(value)))
    count = loaders[0].count if weight is None else weight
    with Path(folder, f"{rank}.jsonl").open("a") as file:
        print(json.dumps([step, loss, count, f"{backend.framework}/{backend.kind}"]), file=file)
    if step == int(last_step) and rank == pa.get_world_size() - 1:
        os.kill(os.getpid(), signal.Signals[signal_name])


pa.Loader.__init__, pa.Mean.update = remember, log
runpy.run_path(sys.argv[0], run_name="__main__")
