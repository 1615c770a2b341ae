"""The weights that make micro-batches and ranks of unequal size count as one large batch."""

from __future__ import annotations

import math

from polyaccel.distributed.collectives import all_reduce
from polyaccel.errors import InvalidValueError
from polyaccel.job.group import get_topology


class Accumulation:
    """The micro-batches since the last step.

    Each mean loss is multiplied by its share: its weight, over the ranks' mean first weight.
    Shares are near 1, so that a weight of many thousand tokens does not overflow fp16, and their
    unit is the same on every rank, so that averaging the ranks' gradients is still right.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._weighted: bool | None = None
        self._unit = 1.0
        self._shares: list[float] = []
        self._agreed_total: float | None = None

    def add(self, weight: float | None, last: bool) -> float:
        """Count a micro-batch, and give its share."""
        weighted = weight is not None
        size = 1.0 if weight is None else float(weight)
        if not 0 <= size < math.inf:
            raise InvalidValueError(f"weight counts samples, so it cannot be {weight!r}.")
        if self._weighted is None:
            if weighted:
                self._agree(size, last)
            self._weighted = weighted
        elif weighted != self._weighted:
            raise InvalidValueError(
                "Only some micro-batches of this step have a weight. Give one for all or for none."
            )
        self._shares.append(size / self._unit)
        return self._shares[-1]

    def undo(self) -> None:
        """Forget the last micro-batch."""
        self._shares.pop()
        if not self._shares:
            self._reset()

    def _agree(self, size: float, last: bool) -> None:
        more = float(not last)
        if get_topology().data_size > 1:
            size, more = all_reduce((size, more), "mean")
        self._unit = size or 1.0
        if not more:  # No rank accumulates, so the mean share is known already.
            self._agreed_total = float(size > 0)

    def finish(self) -> float:
        """What to divide the gradients by; 0 if no rank had a sample. Starts the next step."""
        total, weighted, shares = self._agreed_total, self._weighted, sum(self._shares)
        self._reset()
        if total is not None:
            return total
        return (
            float(all_reduce(shares, "mean"))
            if weighted and get_topology().data_size > 1
            else shares
        )
