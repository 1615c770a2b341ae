"""Checks that run on two ranks, each with its own device.

Each makes all of its collective calls before it compares anything, so that a failure on one rank
does not leave the other waiting.
"""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

import polyaccel as pa
from polyaccel.errors import DistributedError
from polyaccel.plugin.probes import LEARNING_RATE
from polyaccel.testing.precision import SCALE
from polyaccel.testing.results import Area
from polyaccel.testing.subject import (
    Subject,
    expect,
    expect_close,
    expect_error,
    expect_same,
    or_skip,
)

AREA = Area("ranks")
RANKS = 2
_BY_RANK = np.array([[1.0, -6.0, 0.5], [4.0, 2.0, 0.25]])


@AREA.check()
def two_ranks_join(on: Subject) -> None:
    seen = pa.all_gather_object((pa.get_rank(), pa.get_world_size(), pa.is_main_process()))
    expect(seen == [(0, 2, True), (1, 2, False)], f"(rank, size, is_main) are {seen}")


def _reduce(on: Subject, op: Any) -> None:
    mine = _BY_RANK[pa.get_rank()]
    # A large tensor may take another path than a small one.
    tree = {"small": on.put(mine), "large": on.put(np.tile(mine, 2**17)), "number": float(mine[0])}
    reduced = pa.all_reduce(dict(reversed(tree.items())) if pa.get_rank() else tree, op)
    wanted = getattr(_BY_RANK, op)(0)
    on.expect_on(f"the {op}", reduced["small"])
    expect_close(f"the {op} of {_BY_RANK.tolist()}", reduced["small"], wanted)
    expect_close(f"the {op} of large tensors", reduced["large"], np.tile(wanted, 2**17))
    expect_close(f"the {op} of two numbers", reduced["number"], wanted[0])
    expect_close("the input after all_reduce", tree["small"], mine)


for _op in ("sum", "mean", "max", "min"):
    AREA.add(f"all_reduce_{_op}", _reduce, _op)


@AREA.check()
def all_reduce_keeps_each_dtype(on: Subject) -> None:
    names = [name for name in on.dtypes() if name != "bool"]
    total = pa.all_reduce({name: on.put([1, 20 + pa.get_rank()], name) for name in names})
    wide = pa.all_reduce(np.array([2**40 + pa.get_rank()]))
    for name in names:
        expect_same(f"a {name} sum", total[name], on.put([2, 41], name))
    expect_same("a sum past 2**32", wide, np.array([2**41 + 1]))


@AREA.check()
def all_reduce_takes_a_strided_view(on: Subject) -> None:
    whole = on.put(_BY_RANK)
    expect_close("the sum of a column", pa.all_reduce(whole[:, 1]), 2 * _BY_RANK[:, 1])
    expect_close("the column's neighbours", whole, _BY_RANK)


@AREA.check()
def all_gather_joins_unequal_lengths(on: Subject) -> None:
    rows = np.arange(8, dtype=np.float32).reshape(4, 2)
    rank = pa.get_rank()
    joined = pa.all_gather([on.put(np.split(rows, [cut])[rank]) for cut in (1, 0)])
    for tensor in joined:
        on.expect_on("the gathered tensor", tensor)
        expect_same("the gathered tensor", tensor, rows)


@AREA.check()
def scalars_and_empty_tensors_travel(on: Subject) -> None:
    number, empty = on.put(pa.get_rank() + 1), on.put(np.zeros((2, 0)))
    tree = {"empty": empty, "number": number}
    calls = (pa.all_reduce, pa.broadcast, pa.all_gather)
    results = [(call(tree), call(empty)) for call in calls]
    wanted = ((np.array(3), (2, 0)), (np.array(1), (2, 0)), (np.array([1, 2]), (4, 0)))
    for call, (both, alone), (value, shape) in zip(calls, results, wanted, strict=True):
        expect_close(f"{call.__name__} of a scalar", both["number"], value)
        for tensor in (both["empty"], alone):
            expect_close(f"{call.__name__} of an empty tensor", tensor, np.zeros(shape))


@AREA.check()
def broadcast_carries_every_bit(on: Subject) -> None:
    sent = {name: on.extremes(name) for name in on.dtypes()}
    mine = {name: x if pa.get_rank() == 1 else np.zeros_like(x) for name, x in sent.items()}
    received = pa.broadcast({name: on.put(x, name) for name, x in mine.items()}, src=1)
    note = pa.broadcast_object({"from": pa.get_rank()}, src=1)
    expect(note == {"from": 1}, f"broadcast_object gave {note}")
    for name, wanted in sent.items():
        on.expect_on(f"a broadcast {name} tensor", received[name])
        expect_same(f"a broadcast {name} tensor", received[name], wanted)


@AREA.check()
def a_barrier_waits(on: Subject) -> None:
    if pa.get_rank() == 1:
        time.sleep(0.2)
        (on.folder / "arrived").touch()
    pa.barrier()
    expect((on.folder / "arrived").exists(), "rank 0 passed the barrier before rank 1 reached it")


@AREA.check()
def ranks_that_disagree_are_told(on: Subject) -> None:
    with expect_error(DistributedError, "a reduction of different shapes"):
        pa.all_reduce(on.put(np.ones(2 + pa.get_rank())))


@AREA.check()
def seeds_are_shared_or_per_rank(on: Subject) -> None:
    draws = []
    for per_rank in (False, True):
        pa.set_seed(1, per_rank=per_rank)
        draws.append(pa.all_gather_object(on.draw().tolist()))
    (first, second), (own_first, own_second) = draws
    expect(first == second, "one seed gave the ranks different numbers")
    expect(own_first != own_second, "per_rank=True gave the ranks the same numbers")


@AREA.check()
def each_sample_counts_once(on: Subject) -> None:
    mean = pa.Mean()
    for batch in pa.Loader(np.arange(5, dtype=np.float32) ** 2, 4):
        mean.update(batch)
    expect_close("the mean of 5 samples", mean.compute(), 6)


@AREA.check("fp16")
def one_overflow_skips_every_rank(on: Subject) -> None:
    scaler = pa.LossScaler("fp16", initial_scale=SCALE)
    finite = scaler.unscale([on.put([math.inf if pa.get_rank() == 1 else 1])]).finite
    expect(not finite, "a rank was not told of the overflow")
    expect_close("the scale", scaler.loss_scale, SCALE / 2)


@AREA.check()
def accumulated_data_parallel_equals_one_batch(on: Subject) -> None:
    model = on.model_holding_gradients([[1], [1]])
    wrapped = pa.data_parallel(model.module)
    scaler = pa.LossScaler("fp16" if on.backend.supports("fp16") else "fp32", initial_scale=SCALE)
    rows = np.arange(22.0).reshape(11, 2)
    *earlier, last = np.split(rows, [1, 2, 4, 5, 7, 8, 9])[pa.get_rank() :: RANKS]
    for batch in earlier:
        with pa.no_sync(wrapped):
            scaler.backward(wrapped(on.put(batch)).mean(), weight=len(batch))
    scaler.step(wrapped(on.put(last)).mean(), model.optimizer, weight=len(last))
    expect_close("the weight", model.weight, 1 - LEARNING_RATE * rows.mean(0)[:, None])


@AREA.check()
def shards_count_once_in_a_norm(on: Subject) -> None:
    rows = on.put(_BY_RANK[pa.get_rank()][None])
    sharded: Any
    if on.backend.impl.parallel.global_arrays is not None:
        sharded = pa.global_batch(rows)
    else:
        sharded = or_skip(on.probes.sharded(on.backend.row, rows), "sharded tensors on this device")
    clipped, norm = pa.clip_grad([sharded], 1.0)
    after = pa.grad_norm(clipped)
    expect_close("the norm", norm, np.linalg.norm(_BY_RANK))
    expect_close("the norm after clipping", after, 1)


@AREA.check()
def a_checkpoint_returns_each_rank_its_own(on: Subject) -> None:
    rank = pa.get_rank()
    pa.set_seed(2, per_rank=True)
    state = {"shared": on.put(_BY_RANK[0]), "own": pa.PerRank(on.put(_BY_RANK[rank]))}
    pa.save_checkpoint(on.folder / "state", state)
    wanted = on.draw()
    template = {"shared": on.put(np.zeros(3)), "own": pa.PerRank(on.put(np.zeros(3)))}
    loaded = pa.load_checkpoint(on.folder / "state", into=template, restore_rng=True)
    on.expect_on("a loaded tensor", loaded["shared"])
    expect_close("an unsharded tensor", loaded["shared"], _BY_RANK[0])
    expect_close("a PerRank tensor", loaded["own"].value, _BY_RANK[rank])
    expect_same("the draw after load_checkpoint", on.draw(), wanted)
