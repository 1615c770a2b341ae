"""A tree's leaves as a collective sees them: numbers of some dtype and shape, in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from polyaccel import tree
from polyaccel.base import dtypes
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.state import Group
from polyaccel.plugin import Array, DType, Framework
from polyaccel.registry.dispatch import framework_of, row_of

_PYTHON_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


@cache
def dtype_name(dtype: DType) -> str:
    return dtype.name  # NumPy builds it anew each time, slowly.


@dataclass(slots=True)
class Leaf:
    """One number or tensor. `framework` is None for a Python or NumPy scalar."""

    position: int
    path: str
    value: Any
    framework: Framework | None
    dtype: DType
    shape: tuple[int, ...]
    on_device: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def describe(self, free_axes: int = 0) -> str:
        """What must match on every rank. The lengths of the first `free_axes` axes need not."""
        shape = ["any" if axis < free_axes else n for axis, n in enumerate(self.shape)]
        place = " on the accelerator" if self.on_device else ""
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, shape))}]{place}"

    def flat(self) -> Array:
        """The values in one contiguous dimension, perhaps in the tensor's own memory."""
        value = self.framework.tensors.to_host(self.value) if self.framework else self.value
        return np.asarray(value, self.dtype, order="C").reshape(-1)

    def restore(self, array: Array) -> Any:
        """A value of this leaf's kind, and on its device, that may keep `array`."""
        if self.framework is None:
            return array[()] if isinstance(self.value, np.generic) else array.tolist()
        result = self.framework.collectives.like(array, self.value)
        if result is None:
            tensors = self.framework.tensors
            device = row_of(self.value).native(tensors.device_of(self.value)[1])
            result = tensors.from_host(array, device)
        return result


def tracing_framework(values: Iterable[Any]) -> Framework | None:
    """The framework of a traced tensor among `values`, if there is one."""
    for value in values:
        framework = framework_of(value)
        if framework and framework.tensors.is_traced(value):
            return framework
    return None


def path_names(flat: tree.Flat) -> list[str]:
    # By repr, so that the keys 1 and "1" differ.
    return ["tree" + "".join([f"[{key!r}]" for key in path]) for path in flat.paths()]


def read_leaves(call: str, flat: tree.Flat, group: Group | None) -> list[Leaf]:
    """The leaves other than None, sorted by path, so that the order of keys does not matter."""
    device = group and group.engine.on_device
    leaves = []
    for position, (path, value) in enumerate(zip(path_names(flat), flat.leaves, strict=True)):
        if value is not None:
            leaf = _read(call, position, path, value)
            if group and device and leaf.framework is group.framework:
                leaf.on_device = device.carries(leaf.value)
            leaves.append(leaf)
    leaves.sort(key=lambda leaf: leaf.path)
    return leaves


def _read(call: str, position: int, path: str, value: Any) -> Leaf:
    dtype: DType | None = _PYTHON_DTYPES.get(type(value))
    framework, shape = None, ()
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise InvalidValueError(f"{call}: the integer at {path} does not fit in 64 bits.")
    if dtype is None and isinstance(value, np.generic | complex):
        dtype = np.asarray(value).dtype
    elif dtype is None and (framework := framework_of(value)):
        value = framework.collectives.densify(value)
        dtype, shape = framework.tensors.dtype_of(value), tuple(value.shape)
    if dtype is None or not dtypes.is_numeric(dtype):
        raise InvalidTypeError(
            f"{call} takes tensors, numbers and None, but {path} is a {type(value).__name__}"
            f"{'' if framework is None else ' that holds no numbers'}. "
            "Use all_gather_object or broadcast_object for other values."
        )
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    return Leaf(position, path, value, framework, dtype, shape)


def by_dtype(leaves: Iterable[Leaf], limit: int) -> list[list[Leaf]]:
    """Buckets of one dtype, each of at most `limit` bytes unless it is a single leaf."""
    buckets: list[list[Leaf]] = []
    filling: dict[DType, tuple[list[Leaf], int]] = {}
    for leaf in leaves:
        size = leaf.size * leaf.dtype.itemsize
        bucket, used = filling.get(leaf.dtype, (None, 0))
        if bucket is None or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(leaf)
        filling[leaf.dtype] = bucket, used + size
    return buckets


def cut(data: Array, layouts: Iterable[tuple[DType, Sequence[int]]]) -> list[Array]:
    """Consecutive arrays of these dtypes and shapes out of bytes. They may be unaligned."""
    arrays, start = [], 0
    for dtype, shape in layouts:
        stop = start + math.prod(shape) * dtype.itemsize
        arrays.append(data[start:stop].view(dtype).reshape(shape))
        start = stop
    return arrays


def join_padded(leaf: Leaf, pieces: Sequence[Array], pad_value: object) -> Array:
    """Arrays joined on their first axis. Their other axes are padded to the longest."""
    shapes = [piece.shape[1:] for piece in pieces]
    if len(set(shapes)) == 1:
        return np.concatenate(pieces)
    wanted = np.asarray(pad_value)
    with np.errstate(all="ignore"):
        fill = wanted.astype(leaf.dtype)
    if dtypes.is_inexact(leaf.dtype):
        fits = np.isfinite(fill) == np.isfinite(wanted)
    else:
        fits = fill.item() == wanted.item()
    if not fits:
        raise InvalidValueError(
            f"all_gather cannot pad {leaf.path} with {pad_value!r}, which {leaf.dtype} cannot "
            "hold. Gather it in a call of its own, with another pad_value."
        )
    joined = np.full((sum(map(len, pieces)), *np.max(shapes, axis=0)), fill)
    start = 0
    for piece in pieces:
        joined[(slice(start, start + len(piece)), *map(slice, piece.shape[1:]))] = piece
        start += len(piece)
    return joined
