"""A few numbers that tell one rank's data from another's, without reading all of it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from polyaccel.errors import PolyaccelError
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.datasets import Arrays, Samples
from polyaccel.tree import flatten

_SAMPLES = 8


def fingerprint(data: Arrays | Samples) -> list[float]:
    """The magnitudes of samples that are spread over the data."""
    indices = np.linspace(0, data.size - 1, _SAMPLES, dtype=np.int64)
    return [_magnitude(data.peek(index)) for index in indices.tolist()]


def _magnitude(sample: Any) -> float:
    total = 0.0
    # A collate_fn may take what polyaccel cannot open, such as a sample that refers to itself.
    with suppress(PolyaccelError), np.errstate(all="ignore"):
        for leaf in flatten(sample).leaves:
            framework = framework_of(leaf)
            if framework is not None and framework.tensors.dtype_of(leaf) is not None:
                values = framework.tensors.to_host(leaf)
            elif isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 2**64):
                values = np.array(float(leaf))
            else:
                continue
            sizes = np.abs(values).astype(np.float64)
            total += float(sizes.sum(where=np.isfinite(sizes)))
    return total
