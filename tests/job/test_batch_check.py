"""Ranks whose `Loader` loops differ end the job, and ranks that agree do not."""

import contextlib

import numpy as np
import pytest

import polyaccel as pa
from polyaccel.job.batch_check import Matcher
from polyaccel.job.topology import Topology
from polyaccel.training.data import loader as loaders
from tests.distributed.jobs import Process
from tests.processes import launcher_command

X = np.random.default_rng(0).normal(size=(40, 3))


@pytest.fixture
def verdict(monkeypatch):
    """What the matcher says first of two ranks that each run `script(rank)`, and then leave."""

    def run(script):
        matcher, said = Matcher(0, 1), []
        for rank in range(2):
            place = Topology(rank, 2)
            monkeypatch.setattr(loaders, "get_topology", lambda place=place: place)
            monkeypatch.setattr(loaders, "announce", lambda b, r=rank: said.append((r, b)))
            script(rank)
            said.append((rank, None))
        return next(filter(None, (matcher.add(*entry) for entry in said)), None)

    pa.set_backend("numpy")
    return run


def loop(data=X, batch_size=8, **options):
    return list(pa.Loader(data, batch_size, **options))


def peek_on_rank_0(rank):
    loader = pa.Loader(X, 8, shuffle=True)
    if rank == 0:
        next(iter(loader))
    list(loader)


def random_split(seed):
    import torch

    return torch.utils.data.random_split(X, [30, 10], torch.Generator().manual_seed(seed))[0]


def permuted(rank):
    return np.random.default_rng(rank).permutation(X)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (lambda rank: loop(shuffle=True, seed=rank), "seed is 0 on rank 0, but 1 on rank 1"),
        (lambda rank: loop(batch_size=8 + rank), "batch_size is 8 on rank 0, but 9"),
        (lambda rank: loop(X[rank:]), "size is 40 on rank 0, but 39"),
        (lambda rank: loop(X[rank::2]), "different samples"),
        (lambda rank: loop({"x": permuted(rank)}), "different samples"),
        (lambda rank: loop(permuted(rank).tolist()), "different samples"),
        (lambda rank: loop(random_split(rank)), "different samples"),
        (lambda rank: rank or loop(), "Rank 0 read only its part"),
        (lambda rank: rank and loop(), "Rank 1 read only its part"),
    ],
)
def test_a_difference_is_named_with_the_way_out(verdict, script, reason):
    said = verdict(script)
    assert reason in said and "shard=False" in said


def seeded_per_rank(rank):
    pa.set_seed(3, per_rank=True)
    loop(shuffle=True)


def odd_samples(rank):
    cycle = []
    cycle.append(cycle)
    samples = [cycle, f"/host{rank}/a.png", 10**400, np.array([np.nan, np.inf]), np.array(["a"])]
    loop(samples, collate_fn=len)


@pytest.mark.parametrize(
    "script",
    [
        seeded_per_rank,
        peek_on_rank_0,
        odd_samples,
        lambda rank: loop(X.astype("float16") if rank else X),
        lambda rank: loop(random_split(0)),
        lambda rank: rank or loop(shard=False),
        lambda rank: loop(X[rank::2], seed=rank, shard=False),
    ],
)
def test_ranks_that_agree_go_on(verdict, script):
    assert verdict(script) is None


def test_an_unsharded_loader_gives_each_rank_whole_batches(verdict):
    def script(rank):
        loader = pa.Loader(np.arange(3), 2, shard=False)
        assert [(rows.tolist(), loader.weight) for rows in loader] == [([0, 1], 1), ([2], 1)]

    verdict(script)


JOBS = {
    "pa.barrier(); loop(seed=rank); time.sleep(100)": "seed is 0 on rank 0, but 1 on rank 1",
    "loop(seed=rank); pa.barrier()": "seed is 0 on rank 0, but 1 on rank 1",
    "pa.barrier(); rank or loop(); pa.barrier()": "Rank 0 read only its part",
    "pa.barrier(); pa.shutdown(); rank or loop()": "After shutdown(), a Loader",
}


def test_real_ranks_end_the_job_and_none_waits():
    start = (
        "import time, numpy as np, polyaccel as pa; pa.set_backend('numpy'); rank = pa.get_rank()\n"
        "def loop(**options): list(pa.Loader(np.arange(9), 4, shuffle=True, **options))\n"
    )
    command = launcher_command("mpiexec", 2)
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Process([*command, "-c", start + code])) for code in JOBS]
        for job, reason in zip(jobs, JOBS.values(), strict=True):
            assert job.wait(60) and reason in job.output, job.output
