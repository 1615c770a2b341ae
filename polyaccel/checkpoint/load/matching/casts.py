"""Tests of whether saved values survive a change of dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from polyaccel.checkpoint.format.source import LazyTensor
from polyaccel.plugin import Array, DType
from polyaccel.plugin.state import Region


def converts_exactly(values: Array, dtype: DType) -> bool:
    return bool((values.astype(dtype) == values).all())


def stays_finite(values: Array, dtype: DType) -> bool:
    return bool((np.isfinite(values.astype(dtype)) == np.isfinite(values)).all())


def in_all(
    holds: Callable[[Array, DType], bool],
    saved: LazyTensor,
    regions: Sequence[Region | None],
    dtype: DType,
) -> bool:
    with np.errstate(all="ignore"):
        return all(holds(saved.read(region), dtype) for region in regions)


def may_overflow(saved: DType, dtype: DType) -> bool:
    """Whether a cast may overflow. float32 and bfloat16 hold the range of all narrower types."""
    return dtype.name not in ("float64", "complex128") and (
        saved.name in ("float64", "complex128")
        or dtype.name not in ("float32", "bfloat16", "complex64")
    )
