"""The environment variables that say what kind of device is simulated."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

_OPTIONAL_DTYPES = frozenset({"float64", "int64"})
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass
class Settings:
    """What the simulated device is like. `capacity` and `own_rounding` may change at any time.

    Attributes:
        capacity: Its memory, in bytes.
        lacks: Which of "float64" and "int64" it does not have.
        missing_ops: The ops that it has no kernel for.
        own_rounding: Its kernels round and sum otherwise than the host's.
    """

    capacity: int
    lacks: frozenset[str]
    missing_ops: frozenset[str]
    own_rounding: bool


def _read(name: str, default: str) -> str:
    return os.environ.get(name, "").strip() or default


def _words(text: str) -> frozenset[str]:
    return frozenset(text.replace(",", " ").split())


def read_lacks() -> frozenset[str]:
    """The dtypes that the device does not have."""
    text = _read("SIMNPU_LACKS", "float64")
    lacks = _words(text.lower()) - {"none"}
    if not lacks <= _OPTIONAL_DTYPES:
        raise ValueError(f"SIMNPU_LACKS takes float64, int64, both, or none, not {text!r}.")
    return lacks


def read_settings() -> Settings:
    memory, rounding = _read("SIMNPU_MEMORY", "32GB"), _read("SIMNPU_ROUNDING", "host").lower()
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG]?)(?:I?B)?", memory.upper())
    if size is None or not float(size[1]):
        raise ValueError(f"SIMNPU_MEMORY must be a size such as 24MB or 2GB, not {memory!r}.")
    if rounding not in ("host", "own"):
        raise ValueError(f"SIMNPU_ROUNDING must be host or own, not {rounding!r}.")
    return Settings(
        capacity=int(float(size[1]) * _UNITS[size[2]]),
        lacks=read_lacks(),
        missing_ops=_words(_read("SIMNPU_MISSING_OPS", "")),
        own_rounding=rounding == "own",
    )
