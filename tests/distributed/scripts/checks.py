"""Run by every rank: checks each collective against NumPy, and writes a verdict for each check.

Usage: checks.py FOLDER FRAMEWORK. Each rank can compute every rank's input, so the expected
answer needs no communication.
"""

import collections
import json
import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np

import polyaccel as pa
from polyaccel import errors
from polyaccel.distributed import agreement, reduction
from polyaccel.distributed.collectives import gather_object

CHECKS = {}
LENGTHS = (6, 3000)  # Inside the first round, and beyond it.
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint32"),
    *("float16", ml_dtypes.bfloat16, "float32", "float64", "complex64"),
)


def check(only=None):
    def register(function):
        CHECKS[function.__name__] = function, only
        return function

    return register


def raises(kind, words, function, *args):
    try:
        function(*args)
    except kind as error:
        assert all(word in str(error) for word in words), str(error)
    else:
        raise AssertionError(f"no {kind} with {words}")


def native(array):
    array = np.asarray(array)
    return pa.to_device(array, dtype="float64" if array.dtype == np.float64 else None)


def held_dtypes():
    backend = pa.get_backend()
    for dtype in map(np.dtype, DTYPES):
        needs = {"float64": "float64", "complex64": "complex"}.get(dtype.name)
        if backend.impl.tensors.storable(dtype) == dtype and (not needs or backend.supports(needs)):
            yield dtype


def values(rank, dtype, length):
    """Whole numbers that every dtype holds exactly, summed over three ranks too."""
    numbers = np.random.default_rng([rank, length]).integers(0, 40, length)
    if dtype == np.bool_:
        return numbers > 25
    return (numbers + 2**40 if dtype == np.int64 else numbers).astype(dtype)


def same(actual, expected, like=None):
    if like is not None:
        assert type(actual) is type(like) and actual.device == like.device, (actual, like)
    actual, expected = np.asarray(pa.to_numpy(actual)), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual, expected)
    assert actual.tobytes() == expected.tobytes(), (actual, expected)


@check()
def the_world_is_what_the_launcher_started(rank, size):
    places = pa.all_gather_object((pa.get_rank(), pa.get_local_rank(), pa.is_main_process()))
    assert places == [(r, r, r == 0) for r in range(size)]
    assert pa.get_world_size() == size == int(os.environ["EXPECTED_SIZE"])
    assert pa.init_distributed().launcher == os.environ["EXPECTED_LAUNCHER"]


@check()
def every_dtype_reduces(rank, size):
    for length in LENGTHS:
        for op in ("sum", "max", "min"):
            kinds = [d for d in held_dtypes() if op == "sum" or d.kind != "c"]
            tree = {d.name: native(values(rank, d, length)) for d in kinds}
            result = pa.all_reduce(tree, op)
            for dtype in kinds:
                rows = np.array([values(r, dtype, length) for r in range(size)])
                counts = pa.get_backend().impl.tensors.storable(np.dtype(np.int64))
                expected = getattr(np, op)(rows, axis=0)
                expected = expected.astype(counts if (dtype.kind, op) == ("b", "sum") else dtype)
                same(result[dtype.name], expected, tree[dtype.name])
                same(tree[dtype.name], rows[rank])


@check()
def means_neither_overflow_nor_truncate(rank, size):
    for length in LENGTHS:
        half, whole = np.full(length, 60000, np.float16), np.full(length, rank, np.int32)
        result = pa.all_reduce([native(half), native(whole)], "mean")
        same(result[0], half)
        assert pa.to_numpy(result[1]).dtype.kind == "f"
        assert pa.to_numpy(result[1]).tolist() == [(size - 1) / 2] * length


@check()
def python_numbers_stay_python_numbers(rank, size):
    result = pa.all_reduce([2**60 + rank, 0.1, True, None, np.float32(rank), 1j])
    ranks = sum(range(size))
    assert result == [size * 2**60 + ranks, sum([0.1] * size), size, None, ranks, size * 1j]
    assert [type(value) for value in result] == [int, float, int, type(None), np.float32, complex]
    assert pa.all_reduce(rank == 1, "max") is True
    assert pa.all_gather({"n": rank}) == {"n": list(range(size))}
    assert pa.broadcast(rank + 0.5, size - 1) == size - 0.5


@check()
def nan_on_one_rank_reaches_all(rank, size):
    for length in LENGTHS:
        for op in ("sum", "max", "min"):
            tensor = native(np.full(length, np.nan if rank == 1 else 1, np.float32))
            assert np.isnan(pa.to_numpy(pa.all_reduce(tensor, op))).all()


@check()
def a_sum_that_does_not_fit_is_refused(rank, size):
    tree = {"n": native(np.array([200], np.uint8))}
    raises(errors.ConversionError, ["['n']", "uint8"], pa.all_reduce, tree)
    raises(errors.ConversionError, ["64 bits"], pa.all_reduce, 2**62)


@check()
def key_order_does_not_matter_and_containers_survive(rank, size):
    point = collections.namedtuple("Point", "x y")
    items = [("a", native(np.float32(1))), ("b", native(np.float32(10))), (1, point(2, [3.0]))]
    tree = dict(items[::-1] if rank % 2 else items)
    result = pa.all_reduce(tree)
    assert list(result) == list(tree) and type(result[1]) is point
    assert result[1] == (2 * size, [3.0 * size])
    same(result["a"], np.float32(size))
    same(result["b"], np.float32(10 * size))
    assert pa.all_reduce({}) == {} and pa.all_gather([]) == [] and pa.broadcast(None) is None


@check(only=("torch", "numpy"))
def strided_views_and_their_neighbours_are_safe(rank, size):
    for length in LENGTHS:
        grids = [values(r, np.dtype("f4"), length).reshape(-1, 3) for r in range(size)]
        grid = native(grids[rank])
        same(pa.all_reduce(grid[:, 1]), sum(grids)[:, 1])
        same(pa.all_reduce(grid.T), sum(grids).T)
        same(pa.broadcast(grid[::2], 1), grids[1][::2])
        same(pa.all_gather(grid.T), np.concatenate([one.T for one in grids]))
        same(grid, grids[rank])


@check()
def every_dtype_gathers_at_uneven_lengths(rank, size):
    for length in (2, 600):

        def part(rank, dtype, length=length):  # Rank 0 has no rows at all.
            return values(rank, dtype, rank * length * 2).reshape(-1, 2)

        tree = {d.name: native(part(rank, d)) for d in held_dtypes()}
        result = pa.all_gather(tree)
        for dtype in held_dtypes():
            expected = np.concatenate([part(r, dtype) for r in range(size)])
            same(result[dtype.name], expected, tree[dtype.name])
    same(pa.all_gather(native(np.float32(rank))), np.arange(size, dtype=np.float32))


@check()
def a_pad_value_lets_every_axis_differ(rank, size):
    def tokens(rank):  # Rank 0 has no rows, and the widest.
        return np.arange(rank * (9 - rank), dtype=np.int32).reshape(rank, 9 - rank)

    def scores(rank):
        return np.full((1, rank + 1, 300 - rank), rank, np.float32)

    def padded(part, *shape):
        def pad(array):
            ends = [(0, n - m) for n, m in zip(shape, array.shape[1:], strict=True)]
            return np.pad(array, [(0, 0), *ends], constant_values=-100)

        return np.concatenate([pad(part(r)) for r in range(size)])

    tree = {"tokens": native(tokens(rank)), "scores": native(scores(rank)), "rank": rank}
    tree["mask"] = native(np.ones((1, 2), bool))  # It needs no padding, so need not hold -100.
    result = pa.all_gather(tree, pad_value=-100)
    same(result["tokens"], padded(tokens, 9), tree["tokens"])
    same(result["scores"], padded(scores, size, 300), tree["scores"])
    same(result["mask"], np.ones((size, 2), bool))
    assert result["rank"] == list(range(size))

    def gather(value, pad_value):
        return pa.all_gather(native(value), pad_value=pad_value)

    raises(errors.InvalidValueError, ["-1", "uint8"], gather, tokens(rank).astype("u1"), -1)
    raises(errors.InvalidValueError, ["0.5", "int32"], gather, tokens(rank), 0.5)
    raises(errors.InvalidValueError, ["must be a number"], gather, tokens(rank), "x")
    raises(errors.DistributedError, ["pad_value=0", "pad_value=1"], gather, tokens(rank), rank)


@check()
def every_dtype_broadcasts_bit_for_bit(rank, size):
    for length in LENGTHS:
        odd = np.resize(np.array([-0.0, np.nan, 1e-45], np.float32), length)
        tree = {d.name: native(values(rank, d, length - 1)) for d in held_dtypes()}
        tree["odd"] = native(odd if rank == 1 else np.ones_like(odd))
        result = pa.broadcast(tree, src=1)
        same(result["odd"], odd)
        for dtype in held_dtypes():
            same(result[dtype.name], values(1, dtype, length - 1), tree[dtype.name])
            same(tree[dtype.name], values(rank, dtype, length - 1))


@check()
def data_larger_than_a_chunk_arrives_whole(rank, size):
    limits = agreement._CHUNK_BYTES, reduction._GATHERED_BYTES, reduction._SUMMED_VALUES
    agreement._CHUNK_BYTES, reduction._GATHERED_BYTES, reduction._SUMMED_VALUES = 4096, 8192, 1024
    try:
        rows = np.array([values(r, np.dtype("f4"), 3000) for r in range(size)])
        same(pa.all_reduce(rows[rank]), rows.sum(0), rows)
        same(pa.all_reduce(rows[rank], "max"), rows.max(0))
        same(pa.all_gather(rows[rank]), rows.reshape(-1))
        same(pa.broadcast(rows[rank], 1), rows[1])
        assert gather_object(rows[rank].tolist()) == (None if rank else rows.tolist())
    finally:
        agreement._CHUNK_BYTES, reduction._GATHERED_BYTES, reduction._SUMMED_VALUES = limits


@check()
def fifty_scalars_take_one_round(rank, size):
    engine, calls = pa.get_backend().impl.collectives, []
    gather = engine.gather
    engine.gather = lambda buffer: calls.append(buffer.size) or gather(buffer)
    engine.sum = None
    try:
        result = pa.all_reduce({f"metric{i}": native(np.float32(i)) for i in range(50)})
    finally:
        del engine.gather, engine.sum
    assert len(calls) == 1
    assert [float(value) for value in result.values()] == [i * size for i in range(50)]


@check()
def objects_of_any_size_travel(rank, size):
    for length in (0, 5000):
        expected = [{"rank": r, "text": "é" * length * r} for r in range(size)]
        assert pa.all_gather_object(expected[rank]) == expected
        assert pa.broadcast_object(expected[1] if rank == 1 else lambda: 0, 1) == expected[1]
        assert gather_object(expected[rank]) == (None if rank else expected)


@check()
def disagreements_raise_on_every_rank_and_the_group_goes_on(rank, size):
    odd = rank == size - 1

    def ones(shape, dtype="f4"):
        return native(np.ones(shape, dtype))

    def differs(words, function, *args):
        raises(errors.DistributedError, [*words, f"rank {size - 1}"], function, *args)

    differs(["['loss']", "['lost']", "missing"], pa.all_reduce, {"lost" if odd else "loss": 1.0})
    differs(["['w']", "[2, 3]", "[3, 2]"], pa.all_reduce, {"w": ones((2, 3) if odd else (3, 2))})
    differs(["[1]", "[9000]"], pa.broadcast, ones(9000 if odd else 1))
    differs(["int32", "float32"], pa.all_reduce, ones(2, "i4" if odd else "f4"))
    differs(["[any, 2]", "[any, 3]"], pa.all_gather, ones((1, 2 + odd)))
    differs(["'max'", "'sum'"], pa.all_reduce, 1, "max" if odd else "sum")
    differs(["src=0", "src=1"], pa.broadcast_object, 1, int(odd))
    differs(["out of step", "barrier"], pa.barrier if odd else lambda: pa.all_gather(1))
    assert pa.all_reduce(1) == size


@check()
def different_public_calls_never_pair(rank, size):
    def on_rank_0(call, others):
        return others if rank else call

    save = on_rank_0(
        lambda: pa.save_checkpoint(FOLDER / "run", {}), lambda: pa.all_gather_object(1)
    )
    raises(errors.DistributedError, ["save_checkpoint", "rank 1 called all_gather_object"], save)
    stop = on_rank_0(pa.Mean().compute, lambda: pa.all_reduce(False, "max"))
    raises(errors.DistributedError, ["rank 0 called Mean.compute"], stop)


@check()
def bad_input_on_one_rank_is_reported_on_all(rank, size):
    kind = errors.InvalidTypeError if rank == 1 else errors.DistributedError
    raises(kind, ["['name']", "str"], pa.all_reduce, {"name": "x" if rank == 1 else 1})
    kind = Exception if rank == 1 else errors.DistributedError
    raises(kind, ["pickle"], pa.all_gather_object, (x for x in ()) if rank == 1 else 1)
    kind = errors.InvalidValueError if rank == 1 else errors.DistributedError
    raises(kind, ["src must be"], pa.broadcast, 1, size if rank == 1 else 0)
    raises(kind, ["Unknown op"], pa.all_reduce, 1, "avg" if rank == 1 else "sum")
    assert pa.all_reduce(1) == size


@check()
def barrier_waits_for_the_slowest(rank, size):
    if rank == size - 1:
        time.sleep(0.2)
        (FOLDER / "slowest").touch()
    pa.barrier()
    assert (FOLDER / "slowest").exists()


@check()
def the_main_process_goes_first(rank, size):
    with pa.main_process_first():
        if rank == 0:
            time.sleep(0.2)
            (FOLDER / "cache").touch()
        assert (FOLDER / "cache").exists()

    def download():
        with pa.main_process_first():
            raise OSError(f"no network on {rank}")

    raises(errors.DistributedError if rank else OSError, ["no network on 0"], download)


@check()
def only_the_main_process_prints_and_logs_carry_the_rank(rank, size):
    with (FOLDER / f"log{rank}").open("w+") as file:
        pa.print_main("hello", file=file)
        handler = logging.StreamHandler(file)
        handler.addFilter(pa.RankFilter(others_level=logging.ERROR))
        handler.setFormatter(logging.Formatter("%(rank)d/%(world_size)d %(message)s"))
        logger = logging.Logger("training")
        logger.addHandler(handler)
        logger.warning("slow")
        logger.error("bad")
        file.seek(0)
        first = "" if rank else f"hello\n0/{size} slow\n"
        assert file.read() == f"{first}{rank}/{size} bad\n"


@check()
def a_signal_to_one_rank_stops_all_at_the_same_step(rank, size):
    # A framework that swallowed SIGTERM would show in the kernel's mask of caught signals.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    assert not int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1
    for step in range(10):
        if pa.stop_requested():
            break
        if (rank, step) == (1, 3):
            signal.raise_signal(signal.SIGTERM)
    assert step == 4 and pa.stop_requested()


@check(only=("tensorflow",))
def all_reduce_works_in_tf_function(rank, size):
    import tensorflow as tf

    weight = tf.Variable([1.0, 2.0])

    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([], tf.bool)])
    def step(x, flag):
        rows = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([0, 0]), tf.constant([2, 1]))
        tree = {"x": x, "w": weight, "n": tf.constant(2**40), "none": None, "rows": rows}
        half = tf.constant([60000], tf.float16)
        return pa.all_reduce(tree), pa.all_reduce(half, "mean"), pa.all_reduce(flag, "max")

    for length in (3, 5, 0, 3):
        total, half, flag = step(tf.fill([length], float(rank)), rank == 1 and length == 5)
        same(total["x"], np.full(length, sum(range(size)), np.float32))
        same(total["w"], np.float32([size, 2 * size]))
        same(total["rows"], np.float32([[2 * size], [0]]))
        same(half, np.float16([60000]))
        assert int(total["n"]) == size * 2**40 and bool(flag) == (length == 5)
    raises(tf.errors.OpError, ["disagree", "['x']"], step, tf.ones(rank + 1), False)
    overflow = tf.function(lambda: pa.all_reduce(tf.constant(200, tf.uint8)))
    raises(tf.errors.OpError, ["does not fit"], overflow)
    compiled = tf.function(lambda: pa.all_reduce(tf.ones(1)), jit_compile=True)
    raises(errors.UnsupportedError, ["without jit_compile"], compiled)
    for call in (pa.barrier, lambda: pa.all_gather(1), lambda: pa.broadcast_object(1)):
        raises(errors.UnsupportedError, ["outside tf.function"], tf.function(call))


@check(only=("jax",))
def jax_results_mix_with_global_arrays_and_jit_is_refused(rank, size):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    raises(errors.UnsupportedError, ["global_batch"], jax.jit(pa.all_reduce), jax.numpy.ones(2))
    mesh = Mesh(np.array(jax.devices()), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    batch = jax.make_array_from_process_local_data(sharding, np.float32([rank]))
    scale = pa.broadcast(jax.numpy.float32(rank + 2))
    loss = jax.jit(lambda scale, batch: (scale * batch).sum())(scale, batch)
    with jax.set_mesh(mesh):
        mean = pa.all_reduce(loss, "mean")
    assert float(mean) == 2 * sum(range(size)) and mean.sharding == loss.sharding
    raises(errors.InvalidTypeError, ["global already"], pa.all_reduce, batch)


@check(only=("torch",))
def torch_has_its_default_group_and_results_leave_autograd(rank, size):
    import torch

    assert torch.distributed.get_backend() == pa.get_backend().row.collectives
    tensor = torch.ones(2, device=pa.get_device(), requires_grad=True)
    assert not pa.all_reduce(tensor * 2).requires_grad
    on_host = torch.eye(2, dtype=torch.float64)
    same(pa.all_reduce(on_host.to_sparse()), np.eye(2) * size, on_host)


def main(framework):
    # In this order the ranks join twice if a device is named: first on the best one.
    os.environ["POLYACCEL_BACKEND"] = framework
    world = pa.init_distributed(timeout=200)
    pa.set_seed(0)
    pa.set_backend(framework, os.environ.get("LATER_DEVICE"))
    verdicts = {}
    for name, (function, only) in CHECKS.items():
        if only is None or framework in only:
            try:
                function(world.rank, world.size)
                verdicts[name] = "passed"
            except Exception:
                verdicts[name] = traceback.format_exc()
            (FOLDER / f"{world.rank}.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    main(sys.argv[2])
