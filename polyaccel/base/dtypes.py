"""The neutral dtypes: NumPy's, with bfloat16 and the fp8 family from ml_dtypes.

ml_dtypes can take most of a second to import, so that waits until one of its types is asked for.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from polyaccel.base.arguments import suggest
from polyaccel.errors import InvalidValueError

NUMPY_NAMES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_ADDED_FAMILIES = ("bfloat", "float", "int", "uint")


@cache
def _added() -> dict[str, np.dtype[Any]]:
    import ml_dtypes

    names = [name for name in dir(ml_dtypes) if name.startswith(_ADDED_FAMILIES)]
    return {name: np.dtype(getattr(ml_dtypes, name)) for name in names}


def by_name(name: str) -> np.dtype[Any]:
    """The dtype called `name`, such as "float32", "bf16" or "float8_e5m2"."""
    word = name.strip().lower()
    word = _SHORT_NAMES.get(word, word)
    if word in NUMPY_NAMES:
        return np.dtype(word)
    if word not in _added():
        known = [*NUMPY_NAMES, *_SHORT_NAMES, *_added()]
        raise InvalidValueError(f"Unknown dtype {name!r}. {suggest(word, known)}")
    return _added()[word]


# `dtype.name` is computed in Python on every access, hence the caches.
@cache
def is_floating(dtype: np.dtype[Any]) -> bool:
    """Whether it is a real floating type. NumPy's own test misses bfloat16 and most of fp8."""
    return dtype.name.startswith(("float", "bfloat"))


def is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether it is floating or complex."""
    return is_floating(dtype) or is_complex(dtype)


@cache
def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether it holds numbers or booleans, and not strings, dates, records or objects."""
    return dtype.kind in "biufc" or dtype.name.startswith(_ADDED_FAMILIES)
