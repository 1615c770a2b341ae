"""A stand-in for a worker of Ray Train. Usage: guest.py FOLDER.

It has torchrun's variables, starts torch's group itself, and runs the user's function on a side
thread. It outlives a function that fails, and then starts a new group for the next.
"""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import polyaccel as pa

folder, rank = Path(sys.argv[1]), pa.get_rank()


def train():
    pa.set_backend("torch", "cpu")
    assert pa.init_distributed().size == 2
    pa.set_seed(0)
    model = pa.data_parallel(torch.nn.Linear(2, 1))
    optimizer, scaler, mean = torch.optim.SGD(model.parameters(), 0.1), pa.LossScaler(), pa.Mean()
    with pa.main_process_first():
        loader = pa.Loader(torch.arange(16.0).reshape(8, 2), 4, shuffle=True)
    for batch in loader:
        with pa.autocast():
            loss = model(batch).mean()
        scaler.step(loss, optimizer)
        mean.update(batch[:, 0])
        assert not pa.stop_requested()
    assert mean.compute() == 7
    first, second = pa.all_gather(pa.unwrap(model).weight)
    assert torch.equal(first, second)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    pa.save_checkpoint(
        folder / "run", state, step=(pa.latest_step(folder / "run") or 0) + 1, blocking=False
    ).wait()
    pa.load_checkpoint(folder / "run", into=state)


def stall():
    pa.init_distributed(timeout=1)
    while rank and not (folder / "survived").exists():
        time.sleep(0.05)
    if rank == 0:
        try:
            pa.barrier()
        except pa.errors.DistributedTimeoutError:
            time.sleep(5)  # A rank of polyaccel's own group would have been ended by now.
            (folder / "survived").touch()


def hooks():
    return sys.exit, sys.excepthook, signal.getsignal(signal.SIGTERM)


with ThreadPoolExecutor(1) as side:
    for number, functions in enumerate([(train, stall), (train,)]):
        store = dist.FileStore(str(folder / f"store{number}"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        before = hooks()
        for function in functions:
            side.submit(function).result()
        assert hooks() == before
        dist.destroy_process_group()
print("the host lives on")
