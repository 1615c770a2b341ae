"""Collectives on trees and on objects. Every rank must make the same calls, in the same order."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Literal, NoReturn, TypeVar, cast

import numpy as np

from polyaccel import tree as trees
from polyaccel.base.arguments import suggest
from polyaccel.base.dtypes import is_inexact
from polyaccel.base.tracing import untraced
from polyaccel.distributed import reduction
from polyaccel.distributed.agreement import INLINE_BYTES, Signature, exchange, failing_together
from polyaccel.distributed.fillers import find_fillers
from polyaccel.distributed.gather_gradient import floating_only, with_gradients
from polyaccel.distributed.join import active_group
from polyaccel.distributed.keys import flatten_keys
from polyaccel.distributed.packing import (
    Leaf,
    by_dtype,
    cut,
    join_padded,
    path_names,
    read_leaves,
    tracing_framework,
)
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.job.group import get_rank, is_main_process
from polyaccel.job.state import Group
from polyaccel.plugin import Framework
from polyaccel.registry.dispatch import framework_of

_T = TypeVar("_T")
_BUCKET_BYTES = 2**25


@untraced
def all_reduce(tree: _T, op: Literal["sum", "mean", "max", "min"] = "sum") -> _T:
    """Combine each leaf with the same leaf of every other rank.

    Args:
        tree: Tensors, Python numbers and None, in any containers. It is not changed. Random keys
            stay as they are.
        op: "sum", "mean", "max" or "min".

    Returns:
        A like tree of new values, the same on every rank, outside autodiff. Dtypes are kept,
        except that booleans sum to a count, and the mean of integers is floating.

    Raises:
        DistributedError: The ranks disagree on keys, shapes or dtypes. All of them get it.
    """
    call, group = f"all_reduce(op={op!r})", active_group()
    if op not in reduction.OPS:
        _refuse(group, call, f"Unknown op {op!r}. {suggest(str(op), reduction.OPS)}")
    flat = flatten_keys(tree, "keep")
    if tracer := _tracer(group, flat.leaves):
        return cast(_T, flat.rebuild(_reduce_traced(call, group, tracer, flat, op)))
    results = list(flat.leaves)
    with failing_together(group, call):
        leaves = read_leaves("all_reduce", flat, group)
        reduction.check_reducible(leaves, op, group.world.size if group else 1)
        if group is None:
            return cast(_T, flat.rebuild(_reduce_alone(results, leaves, op)))
        for leaf in leaves:
            leaf.on_device &= reduction.adds(op) and is_inexact(leaf.dtype)
        buckets = by_dtype((leaf for leaf in leaves if not leaf.on_device), _BUCKET_BYTES)
        arrays = [[leaf.flat() for leaf in bucket] for bucket in buckets]
    size = group.world.size
    with group.watchdog.step(call):
        if sum(array.nbytes for bucket in arrays for array in bucket) <= INLINE_BYTES:
            packed = [np.concatenate(bucket) for bucket in arrays]
            parts = [array.view(np.uint8) for array in packed]
            layouts = [(array.dtype, array.shape) for array in packed]
            rows = [cut(row, layouts) for row in exchange(group, _sign(call, leaves), parts)]
            totals = [reduction.reduce_rows(np.array(one), op) for one in zip(*rows, strict=True)]
        else:
            exchange(group, _sign(call, leaves))
            totals = [reduction.reduce_across(group, bucket, op) for bucket in arrays]
        if device := group.engine.on_device:
            for bucket in by_dtype((leaf for leaf in leaves if leaf.on_device), _BUCKET_BYTES):
                values = [leaf.value for leaf in bucket]
                _place(results, bucket, device.sum(values, size if op == "mean" else 1))
    for bucket, total in zip(buckets, totals, strict=True):
        _place(results, bucket, list(reduction.finish(bucket, total, op, size)))
    return cast(_T, flat.rebuild(results))


@untraced
def all_gather(tree: Any, *, pad_value: float | None = None) -> Any:
    """Join each leaf with the same leaf of every other rank, on the first axis, in order of rank.

    The first axis may differ in length. A scalar tensor gives one entry per rank, and a Python
    number gives a list. The row of a `Loader`'s filler is left out. Gradients flow back to the
    rank that each row came from, summed over the ranks' losses.

    Args:
        tree: Tensors, Python numbers and None, in any containers.
        pad_value: With it the other axes may differ too, as token sequences do. Each is padded
            at its end, to the longest.
    """
    flat = flatten_keys(tree, "keep")
    own = {index: leaf for index, leaf in enumerate(flat.leaves) if framework_of(leaf)}
    if own and not _tracer(active_group(), flat.leaves) and (fillers := find_fillers(own)):
        own |= {index: own[index][:0] for index in fillers}
        tree = flat.rebuild([own.get(index, leaf) for index, leaf in enumerate(flat.leaves)])
    whole = gather_values(tree, pad_value)
    if not (floating := floating_only(own)):
        return whole

    def find_starts() -> dict[int, int]:
        lengths = gather_values({i: (*leaf.shape, 1)[0] for i, leaf in floating.items()})
        return {index: sum(counts[: get_rank()]) for index, counts in lengths.items()}

    flat = flatten_keys(whole, "keep")
    results = with_gradients(floating, dict(enumerate(flat.leaves)), find_starts, all_reduce)
    return flat.rebuild(list(results.values()))


def gather_values(tree: Any, pad_value: float | None = None) -> Any:
    """`all_gather` of every row, outside autodiff."""
    call, group, flat = "all_gather", active_group(), flatten_keys(tree, "stack")
    if isinstance(pad_value, np.generic):
        pad_value = pad_value.item()
    if pad_value is not None:
        if not isinstance(pad_value, int | float):
            _refuse(group, call, f"pad_value must be a number, but is {pad_value!r}.")
        call = f"all_gather(pad_value={pad_value})"
    if tracer := _tracer(group, flat.leaves):
        raise _untraceable("all_gather", tracer)
    results = list(flat.leaves)
    with failing_together(group, call):
        leaves = read_leaves("all_gather", flat, group)
        if group is None:
            for leaf in leaves:
                whole = _copy(leaf) if leaf.shape else leaf.restore(leaf.flat().copy())
                results[leaf.position] = whole
            return flat.rebuild(results)
        free = 1 if pad_value is None else max((len(leaf.shape) for leaf in leaves), default=1)
        for leaf in leaves:
            leaf.on_device &= pad_value is None or len(leaf.shape) < 2
        hosted = [leaf for leaf in leaves if not leaf.on_device]
        own = [leaf.shape[:free] or (1,) for leaf in leaves]
        lengths = np.array([length for axes in own for length in axes], np.int64)
        parts = [lengths.view(np.uint8), *(leaf.flat().view(np.uint8) for leaf in hosted)]
    with group.watchdog.step(call):
        rows = exchange(group, _sign(call, leaves, free), parts)
        told = [iter(row[: lengths.nbytes].view(np.int64).tolist()) for row in rows]
        shapes = {
            leaf.position: [(*islice(one, len(axes)), *leaf.shape[len(axes) :]) for one in told]
            for leaf, axes in zip(leaves, own, strict=True)
        }
        if device := group.engine.on_device:
            for leaf in leaves:
                if leaf.on_device:
                    counts = [shape[0] for shape in shapes[leaf.position]]
                    results[leaf.position] = device.gather(leaf.value, counts)
    pieces = [
        cut(row[lengths.nbytes :], [(leaf.dtype, shapes[leaf.position][rank]) for leaf in hosted])
        for rank, row in enumerate(rows)
    ]
    for leaf, column in zip(hosted, zip(*pieces, strict=True), strict=True):
        results[leaf.position] = leaf.restore(join_padded(leaf, column, pad_value))
    return flat.rebuild(results)


@untraced
def broadcast(tree: _T, src: int = 0) -> _T:
    """A like tree that holds the values of rank `src`. Keys, shapes and dtypes must match."""
    group, flat = active_group(), flatten_keys(tree, "send")
    src = _check_source("broadcast", src, group)
    call = f"broadcast(src={src})"
    if tracer := _tracer(group, flat.leaves):
        raise _untraceable("broadcast", tracer)
    results = list(flat.leaves)
    with failing_together(group, call):
        leaves = read_leaves("broadcast", flat, group)
        if group is None:
            _place(results, leaves, [_copy(leaf) for leaf in leaves])
            return cast(_T, flat.rebuild(results))
        hosted = [leaf for leaf in leaves if not leaf.on_device]
        parts = [leaf.flat().view(np.uint8) for leaf in hosted if group.world.rank == src]
    with group.watchdog.step(call):
        data = exchange(group, _sign(call, leaves), parts, src)[src]
        if device := group.engine.on_device:
            for bucket in by_dtype((leaf for leaf in leaves if leaf.on_device), _BUCKET_BYTES):
                _place(results, bucket, device.broadcast([leaf.value for leaf in bucket], src))
    arrays = cut(data, [(leaf.dtype, leaf.shape) for leaf in hosted])
    for leaf, array in zip(hosted, arrays, strict=True):
        results[leaf.position] = leaf.restore(np.require(array, requirements=["A", "W"]))
    return cast(_T, flat.rebuild(results))


@untraced
def barrier() -> None:
    """Wait until every rank has got here. It does not wait for work queued on a device."""
    if group := _eager_group("barrier"):
        with group.watchdog.step("barrier"):
            exchange(group, Signature("barrier"))


@untraced
def all_gather_object(obj: _T) -> list[_T]:
    """Every rank's object, in order of rank.

    Objects travel as pickles, so a rank can run any code on the others: the ranks, and the
    network between them, must be trusted.
    """
    return [pickle.loads(data) for data in _send_pickles("all_gather_object", obj, None)]


@untraced
def broadcast_object(obj: _T, src: int = 0) -> _T:
    """The object of rank `src`; what the others pass is ignored.

    It travels as a pickle, so that rank, and the network, must be trusted.
    """
    src = _check_source("broadcast_object", src, active_group())
    result: _T = pickle.loads(_send_pickles(f"broadcast_object(src={src})", obj, src)[src])
    return result


def gather_object(obj: _T) -> list[_T] | None:
    """Every rank's object on rank 0, and None on the others."""
    pickles = _send_pickles("gather_object", obj, None, to_main=True)
    return [pickle.loads(data) for data in pickles] if is_main_process() else None


def _send_pickles(
    call: str, obj: object, src: int | None, to_main: bool = False
) -> Sequence[memoryview]:
    group = _eager_group(call)
    with failing_together(group, call):
        sends = group is None or src in (None, group.world.rank)
        # Also on one rank, so that what would fail on two fails on a laptop.
        data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL) if sends else b""
    if group is None:
        return [memoryview(data)]
    with group.watchdog.step(call):
        rows = exchange(group, Signature(call), [np.frombuffer(data, np.uint8)], src, to_main)
    return [row.data for row in rows]


def _refuse(group: Group | None, call: str, reason: str) -> NoReturn:
    """Raise for a bad argument, in step with the others, whose arguments may be good."""
    with failing_together(None if group and group.engine.is_tracing() else group, call):
        raise InvalidValueError(reason)


def _sign(call: str, leaves: Sequence[Leaf], free_axes: int = 0) -> Signature:
    return Signature(call, [(leaf.path, leaf.describe(free_axes)) for leaf in leaves])


def _place(results: list[Any], leaves: Sequence[Leaf], values: Sequence[Any]) -> None:
    for leaf, value in zip(leaves, values, strict=True):
        results[leaf.position] = value


def _copy(leaf: Leaf) -> Any:
    copy = leaf.framework.collectives.copy(leaf.value) if leaf.framework else None
    return leaf.restore(leaf.flat().copy().reshape(leaf.shape)) if copy is None else copy


def _reduce_alone(results: list[Any], leaves: Sequence[Leaf], op: str) -> list[Any]:
    for leaf in leaves:
        keeps_dtype = op == "sum" and leaf.dtype != np.bool_
        if keeps_dtype or not reduction.adds(op) or is_inexact(leaf.dtype):
            results[leaf.position] = _copy(leaf)
        else:
            total = reduction.reduce_rows(leaf.flat()[None], op)
            [results[leaf.position]] = reduction.finish([leaf], total, op, 1)
    return results


def _check_source(call: str, src: int, group: Group | None) -> int:
    size = group.world.size if group else 1
    if not isinstance(src, int | np.integer) or not 0 <= src < size:
        _refuse(group, call, f"src must be a rank from 0 to {size - 1}, but is {src!r}.")
    return operator.index(src)


def _tracer(group: Group | None, values: Sequence[Any]) -> Framework | None:
    return group.framework if group and group.engine.is_tracing() else tracing_framework(values)


def _eager_group(call: str) -> Group | None:
    group = active_group()
    if group and group.engine.is_tracing():
        raise _untraceable(call, group.framework)
    return group


def _untraceable(call: str, framework: Framework) -> UnsupportedError:
    return UnsupportedError(f"{call} cannot be traced. {framework.collectives.tracing_advice}")


def _reduce_traced(
    call: str, group: Group | None, framework: Framework, flat: trees.Flat, op: str
) -> list[Any]:
    paths, results = path_names(flat), list(flat.leaves)
    order = [i for i in sorted(range(len(paths)), key=paths.__getitem__) if results[i] is not None]
    values = [results[i] for i in order]
    reduced = None
    if group is None or group.framework is framework:
        agree = _agreement(call, group, [paths[i] for i in order])
        size = group.world.size if group else 1
        reduced = framework.collectives.reduce_traced(values, op, size, agree)
    if reduced is None:
        raise _untraceable("all_reduce", framework)
    for position, value in zip(order, reduced, strict=True):
        results[position] = value
    return results


def _agreement(
    call: str, group: Group | None, paths: Sequence[str]
) -> Callable[[Sequence[tuple[str, tuple[int, ...]]]], None]:
    def agree(layouts: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        if group is not None:
            described = [f"{dtype}{list(shape)}" for dtype, shape in layouts]
            with group.watchdog.step(call):
                leaves = list(zip(paths, described, strict=True))
                exchange(group, Signature(f"{call} in compiled code", leaves))

    return agree
