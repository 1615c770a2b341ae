"""Choosing the precision: `autocast`, `compute_dtype`, and the layers that compute in fp8."""

from __future__ import annotations

import functools
import logging
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from polyaccel.base.arguments import read_variable
from polyaccel.base.tracing import constant, fetch, store, untraced
from polyaccel.base.variables import PRECISION_ALIASES, PRECISIONS, parse_precision
from polyaccel.devices.selection import Backend, get_backend
from polyaccel.errors import InvalidTypeError, UnsupportedError
from polyaccel.plugin.precision import Fp8Use, Precision

VARIABLE = "POLYACCEL_PRECISION"
_BEST_FIRST = ("bf16", "fp16")
_log = logging.getLogger("polyaccel")

# The values of the variable that the script has acted on, or has been warned about.
_heeded: set[str | None] = {None}


class _Clock:
    """Tells whether fp16 was chosen for a forward pass, or for an earlier run in this process.

    Attributes:
        passes: How many losses have been given to any scaler.
        fp16_at: What `passes` was at the latest region, if that was in fp16; or else -1. A region
            that names fp32 does not count.
    """

    passes = 0
    fp16_at = -1


CLOCK = _Clock()


class _Fp8:
    """Whether this process has given fp8 to any layer, and whether any has computed in it."""

    is_converted = False
    is_used = False


_FP8 = _Fp8()


class _Request(NamedTuple):
    name: str
    text: str


def parse(word: str, text: str) -> _Request:
    """A precision's name. `text` says where the word came from, for the error."""
    return _Request(parse_precision(word, text), text)


def _read(argument: str | None, variable: str | None) -> _Request:
    asked = _Request("fp32", "") if argument is None else parse(argument, repr(argument))
    if variable and (argument is None or asked.name == "auto"):
        return parse(variable, f"{VARIABLE}={variable}")
    return asked


def _name_of(variable: str | None) -> str:
    name = str(variable).lower()
    return PRECISION_ALIASES.get(name, name)


def _has_autocast(backend: Backend) -> bool:
    return backend.impl.precision.has_autocast and backend.supports("autocast")


def _choose(backend: Backend, asked: _Request) -> str:
    if asked.name == "fp32":
        return asked.name
    lower = [name for name in _BEST_FIRST if backend.supports(name)]
    if asked.name == "auto":
        return lower[0] if lower and _has_autocast(backend) else "fp32"
    if asked.name == "fp8" and backend.supports("fp8"):
        return "bf16"  # What all but the converted layers compute in.
    if asked.name not in lower:
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend} cannot compute in {asked.name}. "
            f"Choose from: {', '.join([*lower, 'fp32', 'auto'])}."
        )
    return asked.name


def _check_type(precision: object) -> None:
    if precision is not None and not isinstance(precision, str):
        raise InvalidTypeError(
            f"The precision must be one of the names {', '.join(PRECISIONS)}, but is {precision!r}."
        )


def leaves_choice(precision: str | None) -> bool:
    """Whether an argument names no precision of its own."""
    return precision is None or parse(precision, repr(precision)).name == "auto"


def resolve(backend: Backend, precision: str | None) -> str:
    """The precision that an argument and the environment mean here: fp32, bf16 or fp16.

    fp8 is bf16 to all but the layers that `apply_fp8` converts.
    """
    _check_type(precision)
    return _choose(backend, _read(precision, read_variable(VARIABLE)))


# A device may be slow to say what it supports, and a training loop asks at every step.
@functools.lru_cache(maxsize=32)
def _region(backend: Backend, argument: str | None, variable: str | None) -> tuple[str, ...]:
    asked = _read(argument, variable)
    part = backend.impl.precision
    if asked.name in _BEST_FIRST and not part.has_autocast:
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend.framework} has no autocast. "
            f"{part.instead_of_autocast}"
        )
    if asked.name in _BEST_FIRST and not backend.supports("autocast"):
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend} has no autocast. Use fp32, or cast the "
            "model and the batch with to_device(tree, dtype=...)."
        )
    name = _choose(backend, asked)
    if asked.name == "fp8" and not _FP8.is_converted:
        raise _no_fp8(asked.text)
    return store(part), part.autocast_device(backend.row, backend.index), name


def _heed(argument: str | None, variable: str | None, chosen: str) -> None:
    """Record that the script follows the variable, so that it gets no warning."""
    if variable not in _heeded:
        follows = leaves_choice(argument)
        if follows or _name_of(variable) == chosen:
            _heeded.add(variable)


@constant
def warn_if_precision_unused(has_loss: bool = False) -> None:
    """Warn, once, if the variable asks for fewer bits and nothing has followed it.

    Call it after a forward pass. If that `has_loss` to train on, unused fp8 is an error.
    """
    variable = read_variable(VARIABLE)
    if has_loss:
        _require_fp8()
    if variable not in _heeded:
        _heeded.add(variable)
        if _name_of(variable) != "fp32":
            _log.warning(
                "%s=%s has no effect on this script's forward pass. Put that inside "
                "`with polyaccel.autocast():`, or give the layers dtype=polyaccel.compute_dtype().",
                VARIABLE,
                variable,
            )


def apply_fp8(model: object, pieces: int = 1) -> None:
    """If the variable asks for fp8, convert the layers of a model that is about to be laid out.

    Args:
        model: Any framework's. It is changed in place.
        pieces: The degree of tensor parallelism.
    """
    variable = read_variable(VARIABLE)
    if _name_of(variable) != "fp8":
        return
    backend = get_backend()
    resolve(backend, None)  # Refuses a device without fp8.
    use = Fp8Use(_note_fp8, _require_fp8)
    count = backend.impl.precision.convert_to_fp8(model, backend.row, pieces, use)
    if not count:
        reason = (
            f"no layer of this {type(model).__name__} can compute in fp8. That takes a plain "
            "linear layer, neither the first nor the last, whose sizes are multiples of "
            f"{16 * pieces}"
        )
        if not _FP8.is_converted:
            raise UnsupportedError(
                f"{VARIABLE}={variable} was asked for, but {reason}. Set {VARIABLE}=bf16; or, of "
                "several models, lay out one with such layers first."
            )
        _log.warning("The model stays in bf16: %s.", reason)
    elif backend.row.is_host and not _FP8.is_converted:
        _log.warning("The CPU emulates fp8, for tests: it rounds as fp8 does, and gains no speed.")
    _FP8.is_converted = True


@constant
def _note_fp8() -> None:
    if not _FP8.is_used:
        _FP8.is_used = True
        _heeded.add(read_variable(VARIABLE))


def _require_fp8() -> None:
    variable = read_variable(VARIABLE)
    if _name_of(variable) == "fp8" and not _FP8.is_used:
        raise _no_fp8(f"{VARIABLE}={variable}")


def _no_fp8(request: str) -> UnsupportedError:
    if _FP8.is_converted:
        return UnsupportedError(
            f"{request} was asked for, but no layer has computed in fp8. Put the forward pass "
            f"inside `with polyaccel.autocast():`, or unset {VARIABLE}."
        )
    return UnsupportedError(
        f"{request} was asked for, but no model has been converted to fp8. Call "
        f"polyaccel.parallelize(model) first, with {VARIABLE}=fp8 set; or choose bf16."
    )


@constant
def _selected_region(precision: str | None) -> tuple[str, ...]:
    variable = read_variable(VARIABLE)
    region = _region(get_backend(), precision, variable)
    _heed(precision, variable, region[-1])
    if region[-1] != "fp32" or leaves_choice(precision):  # "fp32" may be a part of an fp16 pass.
        CLOCK.fp16_at = CLOCK.passes if region[-1] == "fp16" else -1
    return region


@untraced
def autocast(precision: str | None = None) -> AbstractContextManager[object]:
    """A region in which the selected device computes in a lower precision, where that is safe.

    Args:
        precision: "fp32", "bf16", "fp16", or "auto" for the best that the device has. With None
            or "auto", `POLYACCEL_PRECISION` decides if it is set. None is otherwise "fp32".
            With the variable at "fp8", the region is in bf16, and the layers that `parallelize`
            converted multiply in fp8.

    Raises:
        UnsupportedError: The device lacks the precision, or the framework has no autocast; or
            fp8 was asked for, and no model has been converted.
    """
    _check_type(precision)
    key, device, name = _selected_region(precision)
    part: Precision = fetch(key)
    return part.autocast(device, name)


def compute_precision(backend: Backend, precision: str | None = None) -> str:
    """`resolve`, for a caller that makes the model compute in the result without `autocast`."""
    _check_type(precision)
    variable = read_variable(VARIABLE)
    asked = _read(precision, variable)
    name = _choose(backend, asked)
    # Not fp16: where there is no autocast, LossScaler("auto") does not scale.
    if asked.name == "auto" and not _has_autocast(backend) and backend.supports("bf16"):
        name = "bf16"
    _heed(precision, variable, name)
    return name


@constant
def _selected_dtype(precision: str | None) -> str:
    backend = get_backend()
    return store(backend.impl.precision.native_dtype(compute_precision(backend, precision)))


@untraced
def compute_dtype(precision: str | None = None) -> Any:
    """The selected framework's dtype for `POLYACCEL_PRECISION`, such as a Flax layer's `dtype=`.

    Args:
        precision: As for `autocast`. Without autocast, "auto" is bf16 if the device has it.
            "fp8" is bf16 too.

    Raises:
        UnsupportedError: The device lacks the precision.
    """
    return fetch(_selected_dtype(precision))
