"""polyaccel's own environment variables: reading switches, and noticing typos."""

from __future__ import annotations

import os

from polyaccel.base.arguments import read_variable
from polyaccel.errors import InvalidValueError

_PREFIX = "POLYACCEL_"
_SWITCHES = ("PINNED_CHECKPOINTS", "TRITON")
_SETTINGS = (
    *("BACKEND", "DEVICE", "HOST_OPS", "PARALLEL", "PRECISION", "REDIRECT_PACKAGES", "TIMEOUT"),
    *_SWITCHES,
)
_SET_BY_POLYACCEL = ("DEVICE_USE", "JOINED", "LOADING", "RESTART_COUNT", "RUN_ID")
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def read_switch(name: str, default: bool = False) -> bool:
    """Whether a variable is on: 1, true, yes or on, against 0, false, no or off, in any case."""
    value = read_variable(name)
    if value is None:
        return default
    if value.lower() not in _ON + _OFF:
        raise InvalidValueError(f"{name} must be on or off (or 1 or 0), not {value!r}.")
    return value.lower() in _ON


def check_variables() -> None:
    """Refuse a bad switch, and a name that is nearly one of ours, before any work is done."""
    for switch in _SWITCHES:
        read_switch(_PREFIX + switch)
    known = {_PREFIX + name for name in (*_SETTINGS, *_SET_BY_POLYACCEL)}
    for name in os.environ:
        if name.upper().startswith(_PREFIX) and name not in known and read_variable(name):
            import difflib

            # A name that is like none of ours may be a plugin's, or the user's own.
            typed = name.upper().removeprefix(_PREFIX)
            for near in difflib.get_close_matches(typed, _SETTINGS, n=1, cutoff=0.8):
                raise InvalidValueError(
                    f"{name} is set, but polyaccel has no such variable. Did you mean "
                    f"{_PREFIX}{near}? Rename it, or unset it."
                )
