"""From gradients to a step: unscale, clip, agree on an overflow, and step or skip."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polyaccel.distributed.collectives import all_reduce
from polyaccel.job.group import get_world_size
from polyaccel.plugin.gradients import Tensor
from polyaccel.tensors.gradients import rules
from polyaccel.tensors.gradients.clipping import clip_found, measure_found
from polyaccel.tensors.gradients.inputs import GradSet
from polyaccel.training.precision.accumulation import Number, check_weight
from polyaccel.training.precision.scale import Scale, Settings


class Step(NamedTuple):
    """What `LossScaler.step` returns.

    Attributes:
        norm: The norm of the unscaled gradients before clipping, as a native scalar.
        stepped: Whether the optimizer stepped. It is the same on every rank. Where the device
            decided it, this is a stand-in for a bool, which waits only when it is read.
    """

    norm: Tensor
    stepped: bool


class Unscaled(NamedTuple):
    """What `LossScaler.unscale` returns.

    Attributes:
        grads: The true gradients, clipped.
        norm: Their norm before clipping, as a native scalar.
        finite: Whether to apply them, as a native scalar.
    """

    grads: Any
    norm: Tensor
    finite: Tensor


class Clipping(NamedTuple):
    limit: Tensor | float | None
    mode: str
    norm_type: float


def _on_bool(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection, which read `self` as a bool."""
    return (
        lambda self, other: operation(bool(self), other),
        lambda self, other: operation(other, bool(self)),
    )


class _DeferredBool:
    """True unless a flag on the device is set. It is read anew each time, as after a replay."""

    def __init__(self, skipped: Tensor) -> None:
        self._skipped = skipped

    def __bool__(self) -> bool:
        return not self._skipped

    def __index__(self) -> int:
        return int(bool(self))

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))

    __add__, __radd__ = _on_bool(operator.add)
    __sub__, __rsub__ = _on_bool(operator.sub)
    __mul__, __rmul__ = _on_bool(operator.mul)
    __and__, __rand__ = _on_bool(operator.and_)
    __or__, __ror__ = _on_bool(operator.or_)
    __lt__, __gt__ = _on_bool(operator.lt)

    def __format__(self, spec: str) -> str:
        return format(bool(self), spec)

    def __repr__(self) -> str:
        return repr(bool(self))

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (bool(self),)


def unscale_and_clip(
    settings: Settings,
    found: GradSet,
    scale: Any,
    total: float,
    clipping: Clipping,
    weights: Sequence[Tensor] = (),
) -> tuple[Sequence[Tensor], Tensor, bool]:
    """The gradients over `scale` and `total`, their norm, and False if a vendor saw an overflow."""
    accepted = True
    if found.params is not None:
        scale = float(scale)
        if settings.vendor:
            accepted, scale = settings.vendor.unscale(found.items, scale), 1.0
            # It may have replaced a sparse gradient.
            found.grads = [parameter.grad for parameter in found.params]
        if scale * total != 1:
            settings.part.multiply_grads(found.items, 1 / (scale * total))
    elif found.part and found.grads and (settings.enabled or total != 1):
        grads = [found.part.canonical(grad) for grad in found.grads]
        found.grads = found.part.run(rules.multiply, None, grads, 1 / (scale * total))
    limit, mode, p = clipping
    if limit is None:
        return found.grads, measure_found(found, p), accepted
    options = rules.Options(mode, p, False, found.params is not None)
    return *clip_found(found, limit, options, weights), accepted


def all_finite_everywhere(settings: Settings, found: GradSet, norm: Tensor, finite: Any) -> Any:
    """Whether `finite` holds on every replica and rank."""
    finite, part = settings.part.on_all_replicas(finite), found.part
    if get_world_size() == 1 or (settings.part.traced_steps_agree and found.is_traced()):
        return finite
    if part is not None:
        finite = part.where(finite, part.convert(1.0, norm), part.convert(0.0, norm))
    return all_reduce(finite, "min") > 0


def _is_one(number: Number) -> bool:
    return isinstance(number, float) and number == 1


def can_fuse(
    settings: Settings, found: GradSet, optimizers: Sequence[Any], clipping: Clipping, total: Number
) -> bool:
    """Whether the optimizers' own kernels can unscale, clip and skip."""
    by_norm = clipping.limit is None or (
        clipping.mode == "norm" and isinstance(clipping.limit, float)
    )
    known = isinstance(total, float)
    if (
        not by_norm
        or not found.params
        or found.own_clip
        or settings.vendor
        or (known and not total)
    ):
        return False
    skips = not settings.row.is_host and (settings.enabled or not known)
    return settings.part.can_fuse(optimizers, found.params, settings.row, skips)


def _on_any_rank(flag: Tensor) -> Tensor:
    # A sum, which stays on the device.
    return all_reduce(flag) if get_world_size() > 1 else flag


def _decide(settings: Settings, state: Scale, norm: Tensor, accepted: bool) -> bool:
    """Whether to step. With scaling on, this waits for the device and updates the scale."""
    if not settings.enabled:
        return True
    finite = accepted and float(norm) < math.inf
    if get_world_size() > 1:  # As a fused step does it, since one rank's hook may prevent fusing.
        finite = not _on_any_rank(settings.part.scalar(float(not finite), norm))
    state.update(state.read(), finite)
    return finite


def plain_step(
    settings: Settings,
    state: Scale,
    found: GradSet,
    optimizers: Sequence[Any],
    scale: Number,
    total: Number,
    clipping: Clipping,
) -> Step:
    """Change the gradients in place, and step unless they overflowed."""
    deferred, total = not isinstance(total, float), check_weight(total)
    _, norm, accepted = unscale_and_clip(settings, found, scale, total or 1.0, clipping)
    if deferred and not total and settings.enabled:  # A rank that fuses cannot know it is empty.
        _on_any_rank(settings.part.scalar(0.0, norm))
    stepped = total > 0 and _decide(settings, state, norm, accepted)
    if stepped:
        for optimizer in optimizers:
            settings.part.step_optimizer(optimizer)
    return Step(norm, stepped)


def fused_step(
    settings: Settings,
    state: Scale,
    found: GradSet,
    optimizers: Sequence[Any],
    scale: Number,
    total: Number,
    clipping: Clipping,
) -> Step:
    """Only measure the gradients: the optimizers divide them as they read them."""
    part = settings.part
    empty = None
    if not isinstance(total, float):
        empty = part.scalar(~(total > 0), total)
        total = total + empty
    divisor = scale if _is_one(total) else scale * total
    assert found.part is not None
    norm = rules.norm_of(found.part, found.grads, clipping.norm_type, lambda _: settings.row)
    if not _is_one(divisor):
        norm = norm / divisor
    skip, stepped = empty, True
    if settings.row.is_host:
        stepped = _decide(settings, state, norm, True)
    elif settings.enabled:
        skip = overflow = part.overflow_flag(norm)
        if get_world_size() > 1:
            skip = overflow = part.scalar(_on_any_rank(overflow) > 0, norm)
        if empty is not None:
            overflow = overflow * (1 - empty)
            skip = overflow + empty
    if stepped:
        measured = float(norm) if settings.row.is_host else norm
        part.fused_step(optimizers, measured, divisor, clipping.limit, skip)
    if skip is None:
        return Step(norm, stepped)
    if settings.enabled:
        state.update_on_device(overflow, empty)
    deferred: Any = _DeferredBool(skip)
    return Step(norm, deferred)
