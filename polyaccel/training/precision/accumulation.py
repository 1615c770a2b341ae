"""The weights that make micro-batches and ranks of unequal size count as one large batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from polyaccel.distributed.collectives import all_reduce
from polyaccel.errors import InvalidValueError
from polyaccel.job.calls import named
from polyaccel.job.group import get_topology
from polyaccel.plugin.gradients import Tensor

# A float, or a scalar on the device, which is left unread.
Number: TypeAlias = Any
ToDevice: TypeAlias = Callable[[Number], Tensor]

_serials = itertools.count(1)


def check_weight(weight: Any) -> float:
    """A weight as a float. This waits, if it is on a device."""
    size = float(weight)
    if not 0 <= size < math.inf:
        raise InvalidValueError(f"weight counts samples, so it cannot be {weight!r}.")
    return size


def _mean_of_ranks(value: Number, flag: bool, to_device: ToDevice) -> tuple[Number, bool]:
    """The mean of `value`, and whether any rank set `flag`. Only some may hold a tensor."""
    if get_topology().data_size == 1:
        return value, flag
    known = isinstance(value, float)
    sent = (value if known else 0.0, float(flag), float(not known))
    # One name, since a rank with fewer micro-batches is in `step` while others are in `backward`.
    with named("LossScaler"):
        mean, flags, tensors = all_reduce(sent, "mean")
        return all_reduce(to_device(value), "mean") if tensors else mean, flags > 0


class Accumulation:
    """The micro-batches of one step.

    Each mean loss is multiplied by its share: its weight, over the ranks' mean first weight.
    Shares are near 1, so that a weight of many thousand tokens does not overflow fp16, and their
    unit is the same on every rank, so that averaging the ranks' gradients is still right.

    Attributes:
        serial: Tells it from every other accumulation of the process.
        shares: One for each micro-batch.
        scale: The loss scale of them all. Another optimizer's step may change the scaler's.
    """

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.shares: list[Number] = []
        self.scale: Number = 1.0
        self._weighted = False
        self._unit: Number = 1.0
        self._agreed_total: Number | None = None

    def add(self, weight: Number | None, last: bool, to_device: ToDevice) -> Number:
        """Count a micro-batch, and give its share."""
        if not self.shares:
            self._weighted, self._unit, self._agreed_total = weight is not None, 1.0, None
            if weight is not None:
                mean, more = _mean_of_ranks(weight, not last, to_device)
                self._unit = mean + (mean == 0)
                if not more:  # No rank accumulates, so the mean share is known already.
                    self._agreed_total = mean / self._unit
        elif (weight is not None) != self._weighted:
            raise InvalidValueError(
                "Only some micro-batches of this step have a weight. Give one for all or for none."
            )
        self.shares.append(1.0 if weight is None else weight / self._unit)
        return self.shares[-1]

    def total(self, start: int, to_device: ToDevice) -> Number:
        """What to divide the gradients of the micro-batches from `start` on by; 0 for no sample."""
        if self._agreed_total is not None:
            return self._agreed_total
        first, *rest = self.shares[start:] or [0.0]
        total = sum(rest, first)
        weighted = self._weighted and self.shares
        return _mean_of_ranks(total, False, to_device)[0] if weighted else total
