"""polyaccel's own environment variables: reading switches and precisions, and noticing typos."""

from __future__ import annotations

import os

from polyaccel.base.arguments import read_variable, suggest
from polyaccel.errors import InvalidValueError

_PREFIX = "POLYACCEL_"
_SWITCHES = ("PINNED_CHECKPOINTS", "TRITON")
_SETTINGS = (
    *("BACKEND", "DEVICE", "HOST_OPS", "PARALLEL", "PRECISION", "REDIRECT_PACKAGES", "TIMEOUT"),
    *_SWITCHES,
)
_SET_BY_POLYACCEL = ("DEVICE_USE", "JOINED", "LOADING", "RESTART_COUNT", "RUN_ID")
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
# Names that other tools suggest, and what to set in their place.
_INSTEAD = {
    **dict.fromkeys(("OFFLOAD", "CPU_OFFLOAD"), "PARALLEL=offload"),
    **dict.fromkeys(("SHARD", "FSDP"), "PARALLEL=shard"),
    **dict.fromkeys(("LAYOUT", "STRATEGY"), "PARALLEL"),
    **dict.fromkeys(("MIXED_PRECISION", "AMP", "DTYPE"), "PRECISION"),
    **{name: f"PRECISION={name.lower()}" for name in ("BF16", "FP16", "FP8")},
    "FRAMEWORK": "BACKEND",
    "ACCELERATOR": "DEVICE",
}

PRECISIONS = ("fp32", "bf16", "fp16", "fp8", "auto")
# As torch, Lightning and accelerate spell them.
PRECISION_ALIASES = {
    **dict.fromkeys(("float32", "float", "32", "32-true", "no"), "fp32"),
    **dict.fromkeys(("bfloat16", "bf16-mixed"), "bf16"),
    **dict.fromkeys(("float16", "half", "16-mixed", "fp16-mixed"), "fp16"),
    "float8": "fp8",
}


def parse_precision(word: str, text: str) -> str:
    """One of `PRECISIONS`. `text` says where the word came from, for the error."""
    name = word.strip().lower()
    name = PRECISION_ALIASES.get(name, name)
    if name not in PRECISIONS:
        raise InvalidValueError(f"{text} is not a precision. {suggest(word, PRECISIONS)}")
    return name


def read_switch(name: str, default: bool = False) -> bool:
    """Whether a variable is on: 1, true, yes or on, against 0, false, no or off, in any case."""
    value = read_variable(name)
    if value is None:
        return default
    if value.lower() not in _ON + _OFF:
        raise InvalidValueError(f"{name} must be on or off (or 1 or 0), not {value!r}.")
    return value.lower() in _ON


def check_variables() -> None:
    """Refuse a bad switch or precision, and a name that is nearly ours, before any work."""
    for switch in _SWITCHES:
        read_switch(_PREFIX + switch)
    if precision := read_variable("POLYACCEL_PRECISION"):
        parse_precision(precision, f"POLYACCEL_PRECISION={precision}")
    known = {_PREFIX + name for name in (*_SETTINGS, *_SET_BY_POLYACCEL)}
    for name in os.environ:
        if name.upper().startswith(_PREFIX) and name not in known and read_variable(name):
            import difflib

            # A name that is like none of ours may be a plugin's, or the user's own.
            typed = name.upper().removeprefix(_PREFIX)
            for near in difflib.get_close_matches(typed, [*_SETTINGS, *_INSTEAD], n=1, cutoff=0.8):
                raise InvalidValueError(
                    f"{name} is set, but polyaccel has no such variable. Did you mean "
                    f"{_PREFIX}{_INSTEAD.get(near, near)}? Change it, or unset it."
                )
