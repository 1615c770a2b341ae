"""Reading and checking what users type: arguments and environment variables."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any

from polyaccel.errors import InvalidTypeError, InvalidValueError


def read_variable(name: str) -> str | None:
    """An environment variable without its surrounding space; None if it is unset or empty."""
    return os.environ.get(name, "").strip() or None


def check_integer(name: str, value: Any, least: int = 0, bits: int | None = None) -> int:
    """`value` as an `int`, if it is an integer (not a bool) from `least` and below `2**bits`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}.")
    if number < least or (bits and number >= 2**bits):
        limit = f"from {least} up, and within [0, 2**{bits})" if bits else f"at least {least}"
        raise InvalidValueError(f"{name} must be {limit}, not {number}.")
    return number


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, if one is near, and lists them all."""
    import difflib

    known = sorted(set(choices))
    near = difflib.get_close_matches(str(word)[:100].lower(), known, n=1)
    guess = f"Did you mean {near[0]!r}? " if near else ""
    return f"{guess}Choose from: {', '.join(known)}."
