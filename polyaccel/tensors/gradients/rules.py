"""The four ways to clip, as pure functions of canonical gradients that a compiler can trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from polyaccel.plugin import DeviceSpec
from polyaccel.plugin.gradients import Gradients, Tensor
from polyaccel.registry import dispatch
from polyaccel.tensors.gradients.norms import Norm, combine, global_norm, powers, powers_of_each

# The floor under a parameter's norm in adaptive clipping, from Brock et al. (2021). Without it a
# parameter that starts at zero could never move.
AGC_FLOOR = 1e-3
# A smaller factor is close to float32's subnormal numbers, so it is applied in two halves.
_SMALLEST_FACTOR = 1e-36


class Options(NamedTuple):
    mode: str
    norm_type: float
    zero_nonfinite: bool
    in_place: bool


class _Shrink(NamedTuple):
    needed: Tensor
    first: Tensor
    second: Tensor


def _shrink(part: Gradients, norm: Norm, limit: Tensor, allowed: Tensor) -> _Shrink:
    """Two factors whose product brings `norm` down to `limit`."""
    one = part.convert(1.0, norm.value)
    over = norm.value > limit
    needed = part.where(allowed, over, norm.value < 0)
    factor = limit / part.where(needed, norm.value, one)
    split = needed & (factor < _SMALLEST_FACTOR)
    return _Shrink(
        needed,
        part.where(split, one / norm.unit, one),
        part.where(split, limit / part.where(split, norm.ratio, one), factor),
    )


def _apply(part: Gradients, x: Tensor, shrink: _Shrink) -> Tensor:
    # Multiplying by 1 is not enough to keep every bit: some devices flush subnormal numbers.
    return part.where(shrink.needed, part.multiply(x, shrink.first, shrink.second), x)


def _by_norm(part: Gradients, grads: Sequence[Tensor], shrink: _Shrink) -> Iterator[Tensor]:
    values = [part.values(grad) for grad in grads]
    scaled = part.rescale(values, shrink.needed, shrink.first, shrink.second)
    for index, grad in enumerate(grads):
        new = _apply(part, values[index], shrink) if scaled is None else scaled[index]
        yield part.with_values(grad, new)


def _by_tensor_norm(part: Gradients, grads: Sequence[Tensor], each: _Shrink) -> Iterator[Tensor]:
    for index, grad in enumerate(grads):
        shrink = _Shrink(each.needed[index], each.first[index], each.second[index])
        yield part.with_values(grad, _apply(part, part.values(grad), shrink))


def _by_value(
    part: Gradients, grads: Sequence[Tensor], threshold: Tensor, allowed: Tensor
) -> Iterator[Tensor]:
    for grad in grads:
        x = part.values(grad)
        size = part.magnitude(x)
        limit = part.convert(threshold, size)
        if part.kind(x) == "complex":
            norm = Norm(size, size, part.convert(1.0, size))
            new = _apply(part, x, _shrink(part, norm, limit, allowed))
        else:
            bound = part.convert(limit, x)
            clamped = part.where(size > limit, part.where(x > 0, bound, -bound), x)
            new = part.where(allowed, clamped, x)
        yield part.with_values(grad, new)


def _by_unit(
    part: Gradients,
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    threshold: Tensor,
    allowed: Tensor,
    p: float,
) -> Iterator[Tensor]:
    for grad, param in zip(grads, params, strict=True):
        x = part.whole(grad)
        axes = part.unit_axes(len(x.shape)) if len(x.shape) > 1 else None
        norm = powers(part, x, p, axes).norm(p)
        weight = part.convert(powers(part, part.whole(param), p, axes).norm(p).value, norm.value)
        weight = part.where(weight > AGC_FLOOR, weight, part.convert(AGC_FLOOR, weight))
        shrink = _shrink(part, norm, weight * part.convert(threshold, weight), allowed)
        yield part.with_whole(grad, _apply(part, x, shrink))


def clip(
    part: Gradients,
    options: Options,
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    threshold: Tensor | float,
) -> tuple[list[Tensor], Tensor]:
    """The clipped gradients, and their global norm before. `params` are needed in place too."""
    mode, p = options.mode, options.norm_type
    each = powers_of_each(part, grads, p) if mode == "tensor_norm" else None
    norm = global_norm(part, grads, p) if each is None else combine(part, each, p)
    limit = part.convert(threshold, norm.value)
    finite = norm.ratio < math.inf
    allowed = finite & (limit >= 0)

    if each is not None:
        clipped = _by_tensor_norm(part, grads, _shrink(part, each.norm(p), limit, allowed))
    elif mode == "norm":
        clipped = _by_norm(part, grads, _shrink(part, norm, limit, allowed))
    elif mode == "value":
        clipped = _by_value(part, grads, limit, allowed)
    else:
        clipped = _by_unit(part, grads, params, limit, allowed, p)

    # One gradient at a time, so that clipping in place never holds a second copy of them all.
    results = []
    for index, grad in enumerate(clipped):
        if options.zero_nonfinite:
            x = part.values(grad)
            grad = part.with_values(grad, part.where(finite, x, part.convert(0.0, x)))
        results.append(part.assign(params[index], grad) if options.in_place else grad)
    # A traced threshold cannot be refused, so a bad one shows in the norm.
    return results, part.where(limit >= 0, norm.value, part.convert(math.nan, norm.value))


def _measure(part: Gradients, p: float, grads: Sequence[Tensor]) -> Tensor:
    return global_norm(part, grads, p).value


def norm_of(
    part: Gradients,
    grads: Sequence[Tensor],
    p: float,
    row_of: Callable[[Tensor], DeviceSpec] = dispatch.row_of,
) -> Tensor:
    """The global norm of gradients that need not be canonical, by the quickest path."""
    if quick := part.quick_clip(grads, math.inf, p, False, row_of):
        return quick[1]
    stored = [part.canonical(grad) for grad in grads]
    if any(new is not old for new, old in zip(stored, grads, strict=True)):
        quick = part.quick_clip(stored, math.inf, p, False, row_of)
    return part.run(_measure, p, stored) if quick is None else quick[1]


def multiply(part: Gradients, _: None, grads: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    """Each gradient times a number."""
    values = [part.values(grad) for grad in grads]
    wide = part.convert(factor, part.magnitude(part.convert(0.0, values[0])))
    return [part.with_values(g, part.multiply(x, wide)) for g, x in zip(grads, values, strict=True)]


def finite_flags(part: Gradients, _: None, grads: Sequence[Tensor]) -> Tensor:
    """A vector that says of each gradient whether it is finite."""
    return powers_of_each(part, grads, math.inf).total < math.inf
