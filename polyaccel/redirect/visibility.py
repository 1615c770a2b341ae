"""`CUDA_VISIBLE_DEVICES`, carried over to the variable that a row's own driver reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import takewhile

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"


def listed() -> list[str] | None:
    """The devices that the variable names; None if it is unset. As in CUDA, -1 ends the list."""
    if (text := os.environ.get(CUDA_VARIABLE)) is None:
        return None
    entries = (entry.strip() for entry in text.split(","))
    return list(takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def carry_over(variables: Iterable[str], is_new: bool = False) -> None:
    """Set each of the rows' variables from CUDA's.

    One that the operator set is an allocation, and is never left: it stays as it is, unless the
    program itself has just set CUDA's (`is_new`), which then counts within it.
    """
    if (entries := listed()) is None:
        return
    for variable in set(variables) - {CUDA_VARIABLE}:
        original = f"_POLYACCEL_ORIGINAL_{variable}"
        if variable in os.environ and original not in os.environ and not is_new:
            continue
        chosen = entries
        if allowed := os.environ.setdefault(original, os.environ.get(variable, "")):
            by_position = {str(place): name for place, name in enumerate(allowed.split(","))}
            chosen = [by_position[entry] for entry in takewhile(by_position.get, entries)]
        os.environ[variable] = ",".join(chosen) or "-1"
