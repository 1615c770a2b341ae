"""Choosing the precision, and `autocast`."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

from polyaccel.base.arguments import read_variable, suggest
from polyaccel.base.tracing import constant, fetch, store, untraced
from polyaccel.devices.selection import Backend, get_backend
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.plugin.precision import Precision

VARIABLE = "POLYACCEL_PRECISION"
_NAMES = ("fp32", "bf16", "fp16", "auto")
_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_BEST_FIRST = ("bf16", "fp16")


class _Request(NamedTuple):
    name: str
    text: str


def _parse(word: str, text: str) -> _Request:
    name = word.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise InvalidValueError(f"{text} is not a precision. {suggest(word, _NAMES)}")
    return _Request(name, text)


def _read(argument: str | None, variable: str | None) -> _Request:
    asked = _Request("fp32", "") if argument is None else _parse(argument, repr(argument))
    if variable and (argument is None or asked.name == "auto"):
        return _parse(variable, f"{VARIABLE}={variable}")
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


@constant
def _selected_region(precision: str | None) -> tuple[str, ...]:
    return _region(get_backend(), precision, read_variable(VARIABLE))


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
