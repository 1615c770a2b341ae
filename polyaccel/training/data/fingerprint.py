"""Cheap summaries that tell whether data differs between ranks, or between runs."""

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

SAMPLES_COMPARED = 8
_FIELDS, _SUMS, _VALUES = 8, 8, 4096
_WEIGHTS = np.cos(np.outer(np.arange(1, _SUMS + 1), np.arange(_VALUES) ** 2 * 0.618))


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
    """A checksum of the samples' integers and text, and then a few sums of their floats.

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
    return [checksum, *np.abs((_WEIGHTS[:, : len(values)] * values).sum(1)).tolist()]


def floats_agree(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether the floats of two summaries are the same, up to rounding."""
    slack = 0.01 * max(*one[1:], *other[1:])
    return all(abs(a - b) <= slack for a, b in zip(one[1:], other[1:], strict=True))


def has_labels(samples: Sequence[Any]) -> bool:
    """Whether integers or text tell these samples apart, or the rows of this one batch."""
    if len(samples) > 1:
        return len({summarize([sample])[0] for sample in samples}) > 1
    leaves = list(_leaves(samples[0]))
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biu"]
    texts = {leaf for leaf in leaves if isinstance(leaf, str | bytes)}
    return len(texts) > 1 or any(array.ndim and (array != array[:1]).any() for array in arrays)


def summarize_fields(sample: Any) -> list[list[Any]]:
    """A summary of each of a sample's first fields. A path counts by its last part alone."""
    leaves = islice(_leaves(sample), _FIELDS)
    return [summarize([x.rpartition("/")[2] if isinstance(x, str) else x]) for x in leaves]


def agree(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two summaries are of the same samples."""
    return bool(one[0] == other[0]) and floats_agree(one, other)


def _spread(array: Array) -> Array:
    """A limited number of values, from all over an array."""
    array = np.asarray(array)
    values: Array = array.flat[:: array.size // _VALUES + 1]
    return values
