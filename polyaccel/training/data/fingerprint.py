"""Cheap summaries that tell whether data differs between ranks, between runs, or over time."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from polyaccel.errors import PolyaccelError
from polyaccel.plugin import Array
from polyaccel.registry.dispatch import framework_of
from polyaccel.tree import flatten

LENGTH = 8
_VALUES = 4096
_WAVES = np.cos(np.outer(np.arange(1, LENGTH + 1), np.arange(_VALUES) ** 2 * 0.618))
_PLAIN = (type(None), bool, int, float, str, bytes)
_MAX_DEPTH = 4
_MAX_ITEMS = 100_000


def _leaves(sample: Any) -> Iterator[Array | str | bytes]:
    """The numbers of a sample, as arrays, and its text."""
    # A collate_fn may take what polyaccel cannot open, such as a sample that refers to itself.
    with suppress(PolyaccelError):
        for leaf in flatten(sample).leaves:
            framework = framework_of(leaf)
            if framework is not None and framework.tensors.dtype_of(leaf) is not None:
                yield framework.tensors.to_host(leaf)
            elif isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 2**63):
                yield np.array(leaf)
            elif isinstance(leaf, str | bytes):
                yield leaf


def magnitude(sample: Any) -> float:
    """The sum of the absolute values of a sample's finite numbers."""
    total = 0.0
    with np.errstate(all="ignore"):
        for leaf in _leaves(sample):
            if not isinstance(leaf, str | bytes):
                sizes = np.abs(leaf).astype(np.float64)
                total += float(sizes.sum(where=np.isfinite(sizes)))
    return total


def summarize(samples: Sequence[Any]) -> list[Any]:
    """A checksum of the samples' integers and text, and then `LENGTH` sums of their floats.

    The floats get weights of both signs, so that unlike data gives unlike sums and rounding does
    not.
    """
    checksum, floats = len(samples), []
    for sample in samples:
        for leaf in _leaves(sample):
            if isinstance(leaf, str | bytes):
                text = leaf if isinstance(leaf, bytes) else leaf.encode(errors="replace")
                checksum = zlib.crc32(text, checksum)
            elif leaf.dtype.kind in "biu":
                checksum = zlib.crc32(_spread(leaf).astype(np.int64).tobytes(), checksum)
            else:
                floats.append(_spread(leaf).real.astype(np.float64))
    values = _spread(np.concatenate(floats)) if floats else np.empty(0)
    values = np.where(np.abs(values) < 1e30, values, 0)
    return [checksum, *np.abs((_WAVES[:, : len(values)] * values).sum(1)).tolist()]


def floats_agree(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether the floats of two summaries are the same, up to rounding."""
    slack = 0.01 * max(*one[1:], *other[1:])
    return all(abs(a - b) <= slack for a, b in zip(one[1:], other[1:], strict=True))


def _spread(array: Array, most: int = _VALUES) -> Array:
    """At most `most` values, from all over an array."""
    array = np.asarray(array)
    values: Array = array.flat[:: array.size // most + 1]
    return values


def attributes(value: Any, depth: int = 0) -> Any:
    """A value that changes when an object's attributes do. Large containers are only sampled."""
    if isinstance(value, _PLAIN):
        return type(value), hash(value) if value == value else None
    if framework := framework_of(value):
        array = None
        with suppress(PolyaccelError):
            array = framework.tensors.view(value)
        # Each value that is read from a memory map may cost a read from the disk.
        most = _MAX_ITEMS if array is not None and array.size <= _MAX_ITEMS else 64
        return id(value), None if array is None else zlib.crc32(_spread(array, most).tobytes())
    if depth == _MAX_DEPTH:
        return id(value)
    if isinstance(value, dict):
        return len(value), [attributes(item, depth + 1) for item in islice(value.values(), 64)]
    if isinstance(value, list | tuple):
        ids = hash(tuple(map(id, value[:: len(value) // _MAX_ITEMS + 1])))
        return ids, [attributes(item, depth + 1) for item in value[:: len(value) // LENGTH + 1]]
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict or isinstance(value, type | type(zlib)):
        return id(value)
    return id(value), [attributes(field, depth + 1) for field in list(fields.values())]
