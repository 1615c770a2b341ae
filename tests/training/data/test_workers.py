"""Real worker processes."""

import itertools
import os
import random
import re
import signal
import sys
import time
import traceback

import numpy as np
import psutil
import pytest

import polyaccel as pa
from tests.distributed.jobs import Process
from tests.processes import launcher_command, python

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    pa.set_backend("numpy")


class Dataset:
    def __init__(self, get, size=8):
        self.get, self.size, self.offset = get, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index) + self.offset


def items(loader):
    return [item for batch in loader for item in pa.to_numpy(batch).tolist()]


def test_workers_end_with_their_loop():
    loader = pa.Loader(Dataset(lambda index: os.getpid()), 2, workers=2)
    pids = {*items(loader), *next(iter(loader)).tolist()}
    assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_persistent_workers_live_across_epochs_and_end_with_their_loader(is_wrapped):
    from torch.utils.data import DataLoader

    dataset = Dataset(lambda index: os.getpid())
    if is_wrapped:
        loader = pa.Loader(DataLoader(dataset, 2, num_workers=2, persistent_workers=True))
    else:
        loader = pa.Loader(dataset, 2, workers=2, persistent_workers=True)
    pids = set(items(loader))
    assert len(pids - {os.getpid()}) == 2
    next(iter(loader))
    assert set(items(loader)) == pids
    del loader
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loop_after_one_left_early_or_beside_another_gets_its_own_batches(persistent):
    loader = pa.Loader(Dataset(int), 2, workers=2, persistent_workers=persistent)
    next(iter(loader))
    assert items(loader) == list(range(8))
    pairs = [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [([i, i + 1],) * 2 for i in range(0, 8, 2)]


def test_a_change_to_the_dataset_between_epochs_reaches_the_workers():
    dataset = Dataset(int)
    dataset.offset = np.zeros((), int)
    loader = pa.Loader(dataset, 8, workers=1)
    assert items(loader)[0] == 0
    dataset.offset += 10
    assert items(loader)[0] == 10
    dataset.offset = 20
    assert items(loader)[0] == 20


@pytest.mark.parametrize("is_stream", [False, True])
def test_workers_see_a_change_outside_the_dataset_even_after_a_peek(is_stream):
    scale = [1]
    data = (lambda: [scale[0]] * 4) if is_stream else Dataset(lambda _: scale[0], 4)
    loader = pa.Loader(data, 2, workers=1)
    for scale[0] in (1, 2):
        assert next(iter(loader)).tolist() == scale * 2
        scale[0] *= 10
        assert items(loader) == scale * 4
    assert loader.epoch == 2


class Fussy(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one}{two}")


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyError("ab"), KeyError),
        (Fussy("a", "b"), RuntimeError),
        (StopIteration("ab"), RuntimeError),
    ],
)
def test_an_error_reaches_the_loop_with_its_traceback(error, raised):
    def decode_the_image(index):
        if index == 5:
            raise error
        return index

    seen = []
    with pytest.raises(raised) as caught:
        for batch in pa.Loader(Dataset(decode_the_image), 2, workers=2):
            seen += batch.tolist()
    text = "".join(traceback.format_exception(caught.value))
    assert "in decode_the_image" in text and "ab" in text
    assert seen == [0, 1, 2, 3]


def test_a_killed_worker_is_named():
    loader = pa.Loader(Dataset(lambda _: os.kill(os.getpid(), signal.SIGKILL)), 2, workers=1)
    with pytest.raises(RuntimeError, match="killed by signal 9"):
        list(loader)


def test_a_dataloaders_worker_settings_are_kept():
    import torch

    def start(worker):
        torch.utils.data.get_worker_info().dataset.offset = 100 * (worker + 1)

    plain = torch.utils.data.DataLoader(Dataset(int), 2, num_workers=2, worker_init_fn=start)
    assert items(pa.Loader(plain)) == items(plain)
    slow = torch.utils.data.DataLoader(Dataset(lambda _: time.sleep(60)), num_workers=1, timeout=1)
    with pytest.raises(TimeoutError):
        list(pa.Loader(slow))
    spawned = torch.utils.data.DataLoader(
        range(5), 2, num_workers=1, multiprocessing_context="spawn"
    )
    assert items(pa.Loader(spawned)) == list(range(5))


def test_tensors_of_any_kind_come_back_as_they_were():
    import torch

    pa.set_backend("torch", "cpu")
    batch = {
        "large": torch.rand(2, 2**19),
        "bf16": torch.rand(2, 3).bfloat16(),
        "strided": torch.rand(2, 6)[:, ::2],
        "empty": torch.rand(2, 0),
        "scalar": torch.tensor(3),
        "sparse": torch.eye(2).to_sparse(),
    }
    (got,) = pa.Loader([0, 1], 2, collate_fn=lambda _: batch, workers=1)
    torch.testing.assert_close(got, batch, rtol=0, atol=0)
    got["large"].zero_()


def streams():
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Whole(IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(13), 13))

    class Split(IterableDataset):
        def __iter__(self):
            return iter([range(3), range(3, 13)][get_worker_info().id])

    return DataLoader, Whole, Split


def test_workers_read_each_sample_of_a_stream_once():
    DataLoader, Whole, Split = streams()
    alone = items(pa.Loader(Whole(), 2))
    assert items(pa.Loader(Whole(), 2, workers=2)) == alone
    assert items(pa.Loader(Whole().__iter__, 2, workers=3)) == alone
    plain = DataLoader(Split(), 2, num_workers=2)
    assert items(pa.Loader(Split(), 2, workers=2)) == items(pa.Loader(plain)) == items(plain)
    assert items(pa.Loader(DataLoader(Whole(), 2, num_workers=2))) == alone


@pytest.mark.parametrize("kind", [1, 2])
def test_a_stream_in_workers_resumes_after_any_step(kind):
    def run(loader):
        for _ in range(loader.epoch, 2):
            for batch in loader:
                yield batch.tolist(), loader.index, loader.is_last

    loader = pa.Loader(streams()[kind](), 3, workers=2)
    steps, states = zip(*((step, loader.state_dict()) for step in run(loader)), strict=True)
    assert [last for *_, last in steps] == ([False] * 4 + [True]) * 2
    for done, state in itertools.islice(enumerate(states, 1), 2, 8):
        resumed = pa.Loader(streams()[kind](), 3, workers=2)
        resumed.load_state_dict(state)
        assert tuple(run(resumed)) == steps[done:]


@pytest.mark.parametrize("name", ["numpy", "jax", "tensorflow"])
def test_workers_need_no_torch(name):
    code = f"""
import sys; sys.modules["torch"] = None
import numpy as np, polyaccel as pa
pa.set_backend({name!r}, "cpu"); pa.to_device(np.ones(2)) + 1
loader = pa.Loader([np.full(2, i) for i in range(5)], 2, workers=2)
print([int(pa.to_numpy(batch).sum()) for _ in range(2) for batch in loader])
"""
    assert python(code).stdout.strip() == str([2, 10, 8] * 2)


SCRIPT = """
import os, sys, time, polyaccel as pa
pa.set_backend("numpy")
class Pids:
    def __len__(self): return 10**6
    def __getitem__(self, index):
        time.sleep(1000 if sys.argv[1] == "stuck" and index > 3 else 0.01)
        return os.getpid()
loader = pa.Loader(Pids(), 2, workers=2)
steps, pids = iter(loader), set()
for _ in range(2):
    pids |= set(next(steps).tolist())
pa.stop_requested()
print("workers", *pids, "ready", flush=True)
if sys.argv[1] == "stuck":
    time.sleep(1000)
while not pa.stop_requested():
    next(steps)
for _ in range(10):
    next(steps)
print("stopped cleanly", flush=True)
"""


@pytest.mark.parametrize("fate", ["preempted", "stuck"])
def test_workers_outlast_a_signal_to_the_ranks_but_never_the_ranks(tmp_path, fate):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command = launcher_command("mpiexec", 2) if fate == "preempted" else [sys.executable]
    with Process([*command, script, fate]) as job:
        deadline = time.monotonic() + 120
        ranks = 2 if fate == "preempted" else 1
        while job.output.count("ready") < ranks and time.monotonic() < deadline:
            time.sleep(0.1)
        pids = " ".join(re.findall(r"workers ([\d ]+) ready", job.output)).split()
        workers = [psutil.Process(int(pid)) for pid in pids]
        assert len(workers) == 2 * ranks, job.output
        parents = {worker.parent() for worker in workers}
        for process in [*workers, *parents] if fate == "preempted" else parents:
            process.send_signal(signal.SIGTERM if fate == "preempted" else signal.SIGKILL)
        job.wait(60)
        assert job.output.count("stopped cleanly") == (2 if fate == "preempted" else 0), job.output
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_workers_refuse_to_take_turns_at_differently_shuffled_streams():
    def stream(seed=None):
        return np.random.default_rng(seed).permutation(100)

    assert sorted(items(pa.Loader(lambda: stream(0), 8, workers=2))) == list(range(100))
    with pytest.raises(pa.errors.InvalidValueError, match="fixed seed"):
        list(pa.Loader(stream, 8, workers=2))
