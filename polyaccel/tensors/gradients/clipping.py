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
from polyaccel.tensors.gradients.inputs import GradSet, matching_params, open_gradients, part_of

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
    """Validate the threshold and norm type, and return them as floats unless traced."""
    if mode not in _MODES:
        raise InvalidValueError(f"Unknown clipping mode {mode!r}. {suggest(str(mode), _MODES)}")
    return _check_threshold(threshold), _check_norm_type(norm_type)


def _zero(found: GradSet) -> Tensor:
    if found.part is None or not found.items:
        return np.float32(0)
    return found.part.magnitude(found.part.convert(0.0, found.items[0]))


def _raise_if_nonfinite(found: GradSet, norm: Tensor) -> None:
    if bool(norm < math.inf):
        return
    paths = nonfinite_paths(found)
    # Finite gradients can have a norm past float32's range. A model that clips itself may have
    # seen the NaN on another rank.
    if paths or found.own_clip:
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        where = ", ".join(paths[:_PATHS_SHOWN]) or "another shard"
        raise NonFiniteError(
            f"The gradients hold a NaN or an infinity, in {where}{more}. Lower the learning rate, "
            "use a LossScaler with fp16, or pass nonfinite='zero' to drop such gradients."
        )


def _delegate(
    found: GradSet, own_clip: Callable[[float, float], Tensor], limit: Any, options: rules.Options
) -> tuple[Sequence[Tensor], Tensor]:
    if options.mode != "norm":
        raise UnsupportedError(
            "This model or optimizer shards its gradients and clips them itself, by global norm "
            f"only. Use mode='norm' in place of {options.mode!r}."
        )
    norm = own_clip(limit, options.norm_type)
    part = found.part
    if options.zero_nonfinite and part and not bool(norm < math.inf):
        for param, grad in zip(found.params or (), found.grads, strict=True):
            x = part.values(grad)
            zero = part.convert(0.0, x)
            part.assign(param, part.with_values(grad, part.where(zero == 0, zero, x)))
    return found.grads, norm


def clip_found(
    found: GradSet, limit: Tensor | float, options: rules.Options, params: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Tensor]:
    """Clip what `open_gradients` found. The arguments are already checked."""
    part, grads = found.part, found.grads
    if found.own_clip:
        return _delegate(found, found.own_clip, limit, options)
    if part is None or not grads:
        return grads, _zero(found)
    simple = options.mode == "norm" and not options.zero_nonfinite and isinstance(limit, float)
    arguments = (limit, options.norm_type, options.in_place, row_of)
    if simple and (quick := part.quick_clip(grads, *arguments)):
        return quick
    stored = [part.canonical(grad) for grad in grads]
    changed = [index for index, grad in enumerate(grads) if stored[index] is not grad]
    if found.params is not None:
        params = found.params
        for index in changed:
            stored[index] = part.assign(params[index], stored[index])
    if simple and changed and (quick := part.quick_clip(stored, *arguments)):
        return quick
    return part.run(rules.clip, options, stored, list(params), limit)


def measure_found(found: GradSet, p: float) -> Tensor:
    """The global norm of what `open_gradients` found."""
    part = found.part
    if found.own_clip:
        return found.own_clip(math.inf, p)
    if part is None or not found.grads:
        return _zero(found)
    return rules.norm_of(part, found.grads, p)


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
    found = open_gradients(grads)
    if nonfinite == "raise" and found.is_traced():
        raise UnsupportedError(
            "nonfinite='raise' has to read the gradients, and a compiler is tracing them. Use "
            "'keep' or 'zero', and check the returned norm outside the compiled function."
        )
    weights: Sequence[Tensor] = ()
    if mode == "agc" and found.params is None:
        weights = matching_params(found, params)
    elif params is not None and mode != "agc":
        raise InvalidValueError(f"params is used by mode='agc' only, but the mode is {mode!r}.")

    options = rules.Options(mode, p, nonfinite == "zero", found.params is not None)
    clipped, norm = clip_found(found, limit, options, weights)
    if nonfinite == "raise":
        _raise_if_nonfinite(found, norm)
    return Clipped(found.rebuild(clipped), norm)


@untraced
def grad_norm(grads: Any, norm_type: float = 2.0) -> Tensor:
    """The global norm of what `clip_grad` takes, as a native scalar.

    It is float32, or float64 if a gradient is.
    """
    p = _check_norm_type(norm_type)
    return measure_found(open_gradients(grads), p)
