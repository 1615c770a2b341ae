"""Choosing the precision: `autocast` and `compute_dtype`."""

from __future__ import annotations

import functools
import logging
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from polyaccel.base.arguments import read_variable, suggest
from polyaccel.base.tracing import constant, fetch, store, untraced
from polyaccel.devices.selection import Backend, get_backend
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.plugin.precision import Precision

VARIABLE = "POLYACCEL_PRECISION"
_NAMES = ("fp32", "bf16", "fp16", "auto")
# As torch, Lightning and accelerate spell them.
_ALIASES = {
    **dict.fromkeys(("float32", "float", "32", "32-true", "no"), "fp32"),
    **dict.fromkeys(("bfloat16", "bf16-mixed"), "bf16"),
    **dict.fromkeys(("float16", "half", "16-mixed", "fp16-mixed"), "fp16"),
}
_BEST_FIRST = ("bf16", "fp16")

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


class _Request(NamedTuple):
    name: str
    text: str


def parse(word: str, text: str) -> _Request:
    """A precision's name. `text` says where the word came from, for the error."""
    name = word.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise InvalidValueError(f"{text} is not a precision. {suggest(word, _NAMES)}")
    return _Request(name, text)


def _read(argument: str | None, variable: str | None) -> _Request:
    asked = _Request("fp32", "") if argument is None else parse(argument, repr(argument))
    if variable and (argument is None or asked.name == "auto"):
        return parse(variable, f"{VARIABLE}={variable}")
    return asked


def _has_autocast(backend: Backend) -> bool:
    return backend.impl.precision.has_autocast() and backend.supports("autocast")


def _choose(backend: Backend, asked: _Request) -> str:
    if asked.name == "fp32":
        return asked.name
    lower = [name for name in _BEST_FIRST if backend.supports(name)]
    if asked.name == "auto":
        return lower[0] if lower and _has_autocast(backend) else "fp32"
    if asked.name not in lower:
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend} cannot compute in {asked.name}. "
            f"Choose from: {', '.join([*lower, 'fp32', 'auto'])}."
        )
    return asked.name


def _check_type(precision: object) -> None:
    if precision is not None and not isinstance(precision, str):
        raise InvalidTypeError(
            f"The precision must be one of the names {', '.join(_NAMES)}, but is {precision!r}."
        )


def leaves_choice(precision: str | None) -> bool:
    """Whether an argument names no precision of its own."""
    return precision is None or parse(precision, repr(precision)).name == "auto"


def resolve(backend: Backend, precision: str | None) -> str:
    """The precision that an argument and the environment mean here: fp32, bf16 or fp16."""
    _check_type(precision)
    return _choose(backend, _read(precision, read_variable(VARIABLE)))


# A device may be slow to say what it supports, and a training loop asks at every step.
@functools.lru_cache(maxsize=32)
def _region(backend: Backend, argument: str | None, variable: str | None) -> tuple[str, ...]:
    asked = _read(argument, variable)
    part = backend.impl.precision
    if asked.name in _BEST_FIRST and not part.has_autocast():
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend.framework} has no autocast. "
            f"{part.instead_of_autocast}"
        )
    if asked.name in _BEST_FIRST and not backend.supports("autocast"):
        raise UnsupportedError(
            f"{asked.text} was asked for, but {backend} has no autocast. Use fp32, or cast the "
            "model and the batch with to_device(tree, dtype=...)."
        )
    return store(part), part.autocast_device(backend.row, backend.index), _choose(backend, asked)


def _heed(argument: str | None, variable: str | None, chosen: str) -> None:
    """Record that the script follows the variable, so that it gets no warning."""
    if variable not in _heeded:
        follows = leaves_choice(argument)
        if follows or _ALIASES.get(str(variable).lower(), str(variable).lower()) == chosen:
            _heeded.add(variable)


@constant
def warn_if_precision_unused() -> None:
    """Warn, once, if the variable asks for 16 bits and nothing has followed it.

    Call it after a forward pass.
    """
    variable = read_variable(VARIABLE)
    if variable not in _heeded:
        _heeded.add(variable)
        if _ALIASES.get(str(variable).lower(), str(variable).lower()) != "fp32":
            logging.getLogger("polyaccel").warning(
                "%s=%s has no effect on this script's forward pass. Put that inside "
                "`with polyaccel.autocast():`, or give the layers dtype=polyaccel.compute_dtype().",
                VARIABLE,
                variable,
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

    Raises:
        UnsupportedError: The device lacks the precision, or the framework has no autocast.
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

    Raises:
        UnsupportedError: The device lacks the precision.
    """
    return fetch(_selected_dtype(precision))
