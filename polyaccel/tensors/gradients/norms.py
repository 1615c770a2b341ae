"""Norms that neither overflow nor underflow, with no branch on a tensor's value.

Elements are divided by the largest before they are raised to a power, and the norm is kept as a
product, so that it can be used even where it does not fit its dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polyaccel.plugin.gradients import ORDINARY_SQUARES, Axes, Gradients, Tensor

# Divided by one of these, a norm outside the ordinary range has a square inside it.
_SMALL_UNIT, _LARGE_UNIT = 2.0**-93, 2.0**90


class Norm(NamedTuple):
    """`value` is `unit * ratio`. `ratio` is finite exactly when every element is."""

    value: Tensor
    unit: Tensor
    ratio: Tensor


class Powers(NamedTuple):
    """`total` is the sum of `(abs(x) / unit) ** p`; for an infinite p, the largest `abs(x)`."""

    unit: Tensor
    total: Tensor

    def norm(self, p: float) -> Norm:
        if p == math.inf:
            return Norm(self.total, self.unit, self.total / self.unit)
        ratio = self.total ** (1 / p)
        return Norm(self.unit * ratio, self.unit, ratio)


def _unit(part: Gradients, peak: Tensor) -> Tensor:
    # Compilers divide by multiplying with the reciprocal, which must be a normal number too.
    limit = 2.0**1022 if part.is_double(peak) else 2.0**126
    unit = part.where(peak > 1 / limit, peak, part.convert(1 / limit, peak))
    return part.where(unit < limit, unit, part.convert(limit, peak))


def powers(part: Gradients, x: Tensor, p: float, axes: Axes = None) -> Powers:
    """Measure a dense tensor, as a whole or along `axes`."""
    size = part.magnitude(x)
    peak = part.reduce(size, "max", axes)
    unit = _unit(part, peak)
    if p == math.inf:
        return Powers(unit, part.where(peak < 0, part.convert(0.0, peak), peak))
    size = size / unit
    return Powers(unit, part.reduce(size * size if p == 2 else size**p, "sum", axes))


def powers_of_each(part: Gradients, grads: Sequence[Tensor], p: float) -> Powers:
    """Vectors with one entry for each canonical gradient, the same on every shard."""
    local = [powers(part, part.values(grad), p) for grad in grads]
    units = part.stack([each.unit for each in local])
    totals = part.stack([each.total for each in local])
    shared = part.across_shards(units, grads, "max")
    if p == math.inf:
        return Powers(shared, part.across_shards(totals, grads, "max"))
    return Powers(shared, part.across_shards(totals * (units / shared) ** p, grads, "sum"))


def combine(part: Gradients, each: Powers, p: float) -> Norm:
    """The norm of all the gradients that `powers_of_each` measured."""
    unit = part.reduce(each.unit, "max")
    if p == math.inf:
        return Powers(unit, part.reduce(each.total, "max")).norm(p)
    return Powers(unit, part.reduce(each.total * (each.unit / unit) ** p, "sum")).norm(p)


def _in_one_pass(part: Gradients, sizes: Sequence[Tensor]) -> Norm:
    """The float32 2-norm, from sums of squares at three fixed scales, of which one always fits.

    This is the idea of Blue (1978). No scale depends on the data, so the data is read once.
    """

    def total(scaled: Callable[[Tensor], Tensor]) -> Tensor:
        return part.reduce(part.stack([part.reduce(scaled(x) ** 2, "sum") for x in sizes]), "sum")

    def raised(x: Tensor) -> Tensor:  # Capped, since an infinity would spoil a derivative.
        return part.where(x < 1, x, part.convert(1.0, x)) / _SMALL_UNIT

    plain, large, small = total(lambda x: x), total(lambda x: x / _LARGE_UNIT), total(raised)
    low, high = ORDINARY_SQUARES

    def choose(if_small: Tensor, if_plain: Tensor, if_large: Tensor) -> Tensor:
        return part.where(plain <= low, if_small, part.where(plain < high, if_plain, if_large))

    root = choose(small, plain, large) ** 0.5
    scale = choose(*(part.convert(each, root) for each in (_SMALL_UNIT, 1.0, _LARGE_UNIT)))
    value = root * scale
    unit = _unit(part, value)
    return Norm(value, unit, root * (scale / unit))


def global_norm(part: Gradients, grads: Sequence[Tensor], p: float) -> Norm:
    """The norm of canonical gradients, as of one long vector."""
    values = [part.values(grad) for grad in grads]

    def safe() -> Norm:
        if p == 2 and part.fuses_reductions:
            sizes = [part.magnitude(x) for x in values]
            if not any(map(part.is_double, sizes)):
                return _in_one_pass(part, sizes)
        return combine(part, powers_of_each(part, grads, p), p)

    def quick() -> tuple[Tensor, Norm]:
        total = part.reduce(part.stack([part.sum_squares(x) for x in values]), "sum")
        low, high = ORDINARY_SQUARES
        value = total**0.5
        # A constant 1 would have another type than the ratio of `safe`, in a `shard_map`.
        return (total > low) & (total < high), Norm(value, value, value / value)

    return part.shortcut(values, quick, safe) if p == 2 else safe()
