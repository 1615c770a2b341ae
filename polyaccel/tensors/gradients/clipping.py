"""`clip_grad` and `grad_norm`: check the arguments, then take the quickest right path."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from polyaccel.base.arguments import suggest
from polyaccel.base.tracing import untraced
from polyaccel.errors import InvalidTypeError, InvalidValueError, NonFiniteError, UnsupportedError
from polyaccel.plugin.gradients import Tensor
from polyaccel.registry.dispatch import row_of
from polyaccel.tensors.gradients import rules
from polyaccel.tensors.gradients.finite import nonfinite_paths
from polyaccel.tensors.gradients.sources import Source, matching_params, open_gradients, part_of

Mode = Literal["norm", "tensor_norm", "value", "agc"]
_MODES = ("norm", "tensor_norm", "value", "agc")
_POLICIES = ("keep", "zero", "raise")
_PATHS_SHOWN = 5
# n equal elements have n ** (1 / p) times the norm of one, which a lower p takes past float32.
_LOWEST_NORM_TYPE = 0.5


class Clipped(NamedTuple):
    """What `clip_grad` returns.

    Attributes:
        grads: The clipped tree; for parameters, the list of their `.grad`.
        norm: The global norm before clipping, as a native scalar.
    """

    grads: Any
    norm: Tensor


def _check_norm_type(norm_type: float) -> float:
    try:
        p = float(norm_type)
    except (TypeError, ValueError):
        p = math.nan
    if not p >= _LOWEST_NORM_TYPE:
        raise InvalidValueError(
            f"norm_type must be a positive number from {_LOWEST_NORM_TYPE} up, or math.inf, but "
            f"is {norm_type!r}."
        )
    return p


def _check_threshold(threshold: Any) -> Tensor | float:
    if isinstance(threshold, bool) or not isinstance(threshold, (int, float)):
        part = part_of(threshold)
        if part is None or tuple(getattr(threshold, "shape", (0,))) != ():
            raise InvalidTypeError(
                f"The threshold must be a number or a scalar tensor, but is {threshold!r}."
            )
        if part.is_traced(threshold):
            return threshold
    number = float(threshold)
    if not number >= 0:
        raise InvalidValueError(
            f"The threshold must be 0 or more, but is {number}. Pass math.inf to clip nothing."
        )
    return number


def check_options(threshold: Any, mode: str, norm_type: float) -> tuple[Tensor | float, float]:
    """The threshold and the norm type, as floats unless traced; or the error that they deserve."""
    if mode not in _MODES:
        raise InvalidValueError(f"Unknown clipping mode {mode!r}. {suggest(str(mode), _MODES)}")
    return _check_threshold(threshold), _check_norm_type(norm_type)


def _zero(source: Source) -> Tensor:
    if source.part is None or not source.slots:
        return np.float32(0)
    return source.part.magnitude(source.part.convert(0.0, source.slots[0]))


def _raise_if_nonfinite(source: Source, norm: Tensor) -> None:
    if bool(norm < math.inf):
        return
    paths = nonfinite_paths(source)
    # Finite gradients can have a norm past float32's range. A model that clips itself may have
    # seen the culprit on another rank.
    if paths or source.own_clip:
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        where = ", ".join(paths[:_PATHS_SHOWN]) or "another shard"
        raise NonFiniteError(
            f"The gradients hold a NaN or an infinity, in {where}{more}. Lower the learning rate, "
            "use a LossScaler with fp16, or pass nonfinite='zero' to drop such gradients."
        )


def _delegate(
    source: Source, own_clip: Callable[[float, float], Tensor], limit: Any, options: rules.Options
) -> tuple[Sequence[Tensor], Tensor]:
    if options.mode != "norm":
        raise UnsupportedError(
            "This model or optimizer shards its gradients and clips them itself, by global norm "
            f"only. Use mode='norm' in place of {options.mode!r}."
        )
    norm = own_clip(limit, options.norm_type)
    part = source.part
    if options.zero_nonfinite and part and not bool(norm < math.inf):
        for holder, grad in zip(source.holders or (), source.grads, strict=True):
            x = part.values(grad)
            zero = part.convert(0.0, x)
            part.assign(holder, part.with_values(grad, part.where(zero == 0, zero, x)))
    return source.grads, norm


def clip_source(
    source: Source, limit: Tensor | float, options: rules.Options, params: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Tensor]:
    """Clip gradients that are already opened, by arguments that are already checked."""
    part, grads, holders = source.part, source.grads, source.holders
    if source.own_clip:
        return _delegate(source, source.own_clip, limit, options)
    if part is None or not grads:
        return grads, _zero(source)
    simple = options.mode == "norm" and not options.zero_nonfinite and isinstance(limit, float)
    arguments = (limit, options.norm_type, options.in_place, row_of)
    if simple and (quick := part.quick_clip(grads, *arguments)):
        return quick
    stored = [part.canonical(grad) for grad in grads]
    changed = [index for index, grad in enumerate(grads) if stored[index] is not grad]
    if holders is not None:
        params = holders
        for index in changed:
            stored[index] = part.assign(holders[index], stored[index])
    if simple and changed and (quick := part.quick_clip(stored, *arguments)):
        return quick
    return part.run(rules.clip, options, stored, list(params), limit)


def measure_source(source: Source, p: float) -> Tensor:
    """The global norm of gradients that are already opened."""
    part = source.part
    if source.own_clip:
        return source.own_clip(math.inf, p)
    if part is None or not source.grads:
        return _zero(source)
    return rules.norm_of(part, source.grads, p)


@untraced
def clip_grad(
    grads: Any,
    threshold: float | Tensor,
    *,
    mode: Mode = "norm",
    norm_type: float = 2.0,
    params: Any = None,
    nonfinite: Literal["keep", "zero", "raise"] = "keep",
) -> Clipped:
    """Clip gradients, with no overflow or underflow on the way.

    Args:
        grads: A torch module, an optimizer or parameters, whose `.grad` is clipped in place; or
            a tree of gradients, which is left as it is and returned clipped.
        threshold: The limit. What is under it is unchanged, bit for bit.
        mode: What is limited: the "norm" of all gradients together, each "tensor_norm", each
            "value", or for "agc" the ratio of each unit's gradient norm to its weight norm.
        norm_type: The p of the p-norm; `math.inf` takes the largest magnitude.
        params: For "agc" on a tree: the parameters, in a tree like `grads`.
        nonfinite: If any gradient holds a NaN or an infinity, "keep" leaves all of them as they
            are, "zero" zeroes all of them, and "raise" raises `NonFiniteError`.

    Returns:
        The gradients, and their global norm before clipping.
    """
    limit, p = check_options(threshold, mode, norm_type)
    if nonfinite not in _POLICIES:
        raise InvalidValueError(
            f"Unknown nonfinite={nonfinite!r}. {suggest(str(nonfinite), _POLICIES)}"
        )
    source = open_gradients(grads)
    if nonfinite == "raise" and source.is_traced():
        raise UnsupportedError(
            "nonfinite='raise' has to read the gradients, and a compiler is tracing them. Use "
            "'keep' or 'zero', and check the returned norm outside the compiled function."
        )
    weights: Sequence[Tensor] = ()
    if mode == "agc" and source.holders is None:
        weights = matching_params(source, params)
    elif params is not None and mode != "agc":
        raise InvalidValueError(f"params is used by mode='agc' only, but the mode is {mode!r}.")

    options = rules.Options(mode, p, nonfinite == "zero", source.holders is not None)
    clipped, norm = clip_source(source, limit, options, weights)
    if nonfinite == "raise":
        _raise_if_nonfinite(source, norm)
    return Clipped(source.rebuild(clipped), norm)


@untraced
def grad_norm(grads: Any, norm_type: float = 2.0) -> Tensor:
    """The global norm of what `clip_grad` takes, as a native scalar.

    It is float32, or float64 if a gradient is.
    """
    p = _check_norm_type(norm_type)
    return measure_source(open_gradients(grads), p)
