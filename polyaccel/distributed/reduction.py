"""The arithmetic of `all_reduce` on the host, the same whatever the engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.distributed.agreement import gather_equal
from polyaccel.distributed.packing import Leaf
from polyaccel.errors import ConversionError, InvalidTypeError
from polyaccel.job.state import Group
from polyaccel.plugin import Array, DType

OPS = ("sum", "mean", "max", "min")
_GATHERED_BYTES = 2**26
_SUMMED_VALUES = 2**28


def adds(op: str) -> bool:
    return op in ("sum", "mean")


def check_reducible(leaves: Sequence[Leaf], op: str, size: int) -> None:
    # A 64-bit tensor wraps around, as it does in its framework. A Python integer must not.
    for leaf in leaves if op == "sum" and size > 1 else ():
        if type(leaf.value) is int and abs(leaf.value) * size >= 2**63:
            raise ConversionError(
                f"all_reduce: the sum of {leaf.path} over {size} ranks may not fit in 64 bits. "
                "Use sum(all_gather_object(value))."
            )
    for leaf in () if adds(op) else leaves:
        if dtypes.is_complex(leaf.dtype):
            raise InvalidTypeError(f"all_reduce: {leaf.path} is complex, so it has no {op}.")


def _working_dtype(dtype: DType, op: str) -> DType:
    """Wide enough that nothing overflows, or loses digits, on the way."""
    if dtypes.is_inexact(dtype):
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    if op == "mean":
        return np.dtype(np.float64)
    return np.dtype(np.int64) if op == "sum" and dtype.itemsize < 8 else dtype


def reduce_rows(rows: Array, op: str) -> Array:
    """Reduce an array that has one row per rank. A mean is not divided yet."""
    rows = rows.astype(_working_dtype(rows.dtype, op), copy=False)
    function = np.add if adds(op) else np.maximum if op == "max" else np.minimum
    with np.errstate(all="ignore"):
        return np.asarray(function.reduce(rows, axis=0))


def reduce_across(group: Group, arrays: Sequence[Array], op: str) -> Array:
    """Reduce flat arrays of one dtype over the ranks, into one new array."""
    buffer = np.concatenate(arrays, dtype=_working_dtype(arrays[0].dtype, op), casting="unsafe")
    # Engines disagree on the max and min of NaN, even from rank to rank, so those are gathered.
    native = adds(op) and buffer.dtype in group.engine.summable
    step = _SUMMED_VALUES if native else _GATHERED_BYTES // buffer.itemsize // group.world.size
    for start in range(0, buffer.size, step):
        chunk = buffer[start : start + step]
        total = group.engine.sum(chunk) if native else reduce_rows(gather_equal(group, chunk), op)
        if total is not chunk:
            chunk[:] = total
    return buffer


def finish(bucket: Sequence[Leaf], total: Array, op: str, size: int) -> Iterator[Any]:
    """Each leaf's result, out of the new array `total` that holds them end to end."""
    dtype = bucket[0].dtype
    inexact = dtypes.is_inexact(dtype)
    with np.errstate(all="ignore"):
        if op == "mean":
            total /= size
        if inexact:
            total = total.astype(dtype, copy=False)
    start = 0
    for leaf in bucket:
        stop = start + leaf.size
        values = total[start:stop].reshape(leaf.shape)
        yield leaf.restore(values if inexact or not adds(op) else _narrow(leaf, values, op))
        start = stop


def _narrow(leaf: Leaf, values: Array, op: str) -> Array:
    """The sum or mean of integers or booleans, in the dtype that the caller gets."""
    tensors = leaf.framework.tensors if leaf.framework else None
    if op == "mean":
        return values.astype(tensors.default_float()) if tensors else values
    dtype = leaf.dtype
    if dtype == np.bool_:
        dtype = (tensors.storable(values.dtype) if tensors else None) or values.dtype
    narrow = values.astype(dtype, copy=False)
    if narrow is not values and not np.array_equal(narrow, values):
        raise ConversionError(
            f"all_reduce: the sum of {leaf.path} does not fit in {dtype}. Cast it to a wider dtype."
        )
    return narrow
