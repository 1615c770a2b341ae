"""Checks that the ranks' `Loader`s split the same global batches.

No rank waits for the result, which would hang a loop that one rank runs alone. Whichever rank finds
a difference ends the job.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

# Ranks may have computed the same data on different processors, or in half precision.
_TOLERANCE = 0.01
LOOP_ADVICE = (
    "Every rank must run each loop, with the same data and arguments. For data that is split by "
    "rank already, pass presharded=True. For a loop on one rank alone, pass shard=False."
)
ORDER_ADVICE = (
    "Sort what comes from a set or a folder. Give a random split or shuffle a seed of its own, or "
    "make it before training starts, since each rank draws its own numbers from then on. "
    + LOOP_ADVICE
)


class Batch(NamedTuple):
    """A global batch: what decides its samples, by name, and the magnitudes of a few samples."""

    settings: dict[str, Any]
    fingerprint: list[float]


class Matcher:
    """Pairs the batches of two ranks in order. None stands for a rank's leaving."""

    def __init__(self, one: int, other: int) -> None:
        self._unpaired = {rank: deque[Batch | None]() for rank in sorted((one, other))}

    def add(self, rank: int, batch: Batch | None) -> str | None:
        """Add a rank's next batch. Returns what is wrong, if that shows now."""
        self._unpaired[rank].append(batch)
        if not all(self._unpaired.values()):
            return None
        (low, ours), (high, theirs) = ((r, queue.popleft()) for r, queue in self._unpaired.items())
        if ours is theirs is None:
            return None
        if ours is None or theirs is None:
            gone, alone = (low, high) if ours is None else (high, low)
            return (
                f"Rank {alone} read only its part of a Loader's data, and rank {gone} has exited, "
                f"or called shutdown(), without reading its own. {LOOP_ADVICE}"
            )
        differences = [
            f"{name} is {value} on rank {low}, but {theirs.settings.get(name)} on rank {high}"
            for name, value in ours.settings.items()
            if value != theirs.settings.get(name)
        ]
        if differences:
            return f"The ranks' Loaders disagree: {'; '.join(differences)}. {LOOP_ADVICE}"
        mine, other = ours.fingerprint, theirs.fingerprint
        slack = _TOLERANCE * max(mine + other, default=0)
        if any(abs(a - b) > slack for a, b in zip(mine, other, strict=True)):
            return (
                f"The Loaders of ranks {low} and {high} hold different samples, or hold them in "
                f"different orders. {ORDER_ADVICE}"
            )
        return None
