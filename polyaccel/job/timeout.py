"""How long the ranks wait for each other."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import timedelta
from numbers import Real

from polyaccel.base.arguments import read_variable
from polyaccel.errors import InvalidValueError
from polyaccel.plugin.collectives import MAX_TIMEOUT

DEFAULT_TIMEOUT = 1800.0
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = r"([0-9]+(?:\.[0-9]+)?) *([a-z]+) *"


def read_timeout(timeout: float | str | timedelta | None) -> float:
    """In seconds: the argument if one is given, or else POLYACCEL_TIMEOUT, or else the default."""
    source = "timeout"
    if timeout is None:
        source, timeout = "POLYACCEL_TIMEOUT", read_variable("POLYACCEL_TIMEOUT") or DEFAULT_TIMEOUT
    value = _parse(timeout) if isinstance(timeout, str) else timeout
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= MAX_TIMEOUT:
        raise InvalidValueError(
            f"{source} must be seconds, above 0 and at most {MAX_TIMEOUT}, or a time such as 30m "
            f"or 1h30m, but is {timeout!r}."
        )
    return float(value)


def _parse(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    text = text.strip().lower()
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if any(unit not in _UNITS for _, unit in parts):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in parts)
