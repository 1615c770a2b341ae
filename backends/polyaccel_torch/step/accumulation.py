"""The shares that make micro-batches and ranks of unequal size count as one large batch."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import StepSetup
from polyaccel_torch.step.graphs import cross_entropy_count

Number: TypeAlias = Any
"""A float, or a float32 scalar on the device, which is left unread."""

_serials = itertools.count(1)


def read_weight(weight: Any) -> float:
    """A weight as a float. This waits, if it is on a device."""
    size = float(weight)
    if not 0 <= size < math.inf:
        raise errors.InvalidValueError(f"weight counts samples, so it cannot be {weight!r}.")
    return size


def as_scalar(value: Number, like: Tensor) -> Tensor:
    """A float32 scalar on the device of `like`."""
    if isinstance(value, Tensor):
        return value.to(like.device, torch.float32)
    return torch.full((), value, dtype=torch.float32, device=like.device)


class Share(NamedTuple):
    """What to multiply a loss by. If `may_be_empty`, a factor of 0 may meet a NaN."""

    factor: Number
    may_be_empty: bool = False


class Accumulation:
    """The micro-batches of one step, each a mean loss.

    A micro-batch's size is its `weight`; or else its cross-entropy's count; or else its samples.
    Its share is that size over the ranks' mean size of the first micro-batch. So shares are near
    1, and many thousand tokens do not overflow fp16; and their unit is the same on every rank, so
    that averaging the ranks' gradients is still right.

    Attributes:
        serial: Tells it from every other accumulation of the process.
        shares: One for each micro-batch.
        scale: The loss scale of them all. Another optimizer's step may change the scaler's.
        weighted: The script gives each a `weight`.
    """

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self.serial = next(_serials)
        self.shares: list[Number] = []
        self.scale: Number = 1.0
        self.weighted = False
        self._mean_shares: list[float] = []  # Over the ranks, going by the samples.
        self._sample_unit: float | None = None
        self._counted_unit: Number | None = None  # Of weights or a cross-entropy's counts.
        self._known_total: Number | None = None

    def add(self, loss: Tensor, weight: Number | None, last: bool, ranks: int) -> Share:
        """Count a micro-batch. `ranks` read different data."""
        first = not self.shares
        if first:
            self.weighted = weight is not None
            self._sample_unit = self._counted_unit = self._known_total = None
        elif (weight is not None) != self.weighted:
            raise errors.InvalidValueError(
                "Only some micro-batches of this step have a weight. Give one for all or for none."
            )
        batch = self._setup.current_batch()
        is_filler = batch is not None and not batch.count
        # The script applies the share itself, or the Loader does not split its batches.
        all_alike = batch is not None and (batch.weight_was_read or batch.ranks != ranks)
        share, mean_share = self._by_samples(None if all_alike else batch)
        size = weight
        if size is None and not all_alike and (ranks == 1 or self._setup.average):
            size = self._count_of(loss) if first or self._counted_unit is not None else None
        if size is not None:
            share = self._by_count(0.0 if is_filler else size, last, ranks, loss)
        self._mean_shares[len(self.shares) :] = [mean_share]
        self.shares.append(share)
        return Share(0.0, True) if is_filler else Share(share, self.weighted)

    def _by_samples(self, batch: Any) -> tuple[float, float]:
        """This rank's share, and the ranks' mean share."""
        if batch is None:
            return 1.0, 1.0
        mean = batch.total / batch.ranks
        if not self.shares:
            self._sample_unit = mean
        unit = self._sample_unit or mean or 1.0
        return batch.count / unit, mean / unit

    def _count_of(self, loss: Tensor) -> Number | None:
        count = cross_entropy_count(loss)
        if count is None:
            return None
        return float(count) if self._setup.row.is_host else count.detach().float()

    def _by_count(self, size: Number, last: bool, ranks: int, like: Tensor) -> Number:
        if not self.shares:
            mean, any_goes_on = self._mean_of_ranks(size, not last, ranks, like)
            self._counted_unit = mean + (mean == 0)
            if not any_goes_on:
                self._known_total = mean / self._counted_unit if self.weighted else 1.0
        return size / self._counted_unit

    def _mean_of_ranks(
        self, value: Number, flag: bool, ranks: int, like: Tensor
    ) -> tuple[Number, bool]:
        """The mean of `value`, and whether any rank set `flag`. Only some may hold a tensor."""
        if ranks == 1:
            return value, flag
        all_reduce, known = self._setup.all_reduce, isinstance(value, float)
        sent = (value if known else 0.0, float(flag), float(not known))
        mean, flags, tensors = all_reduce(sent, "mean")
        return all_reduce(as_scalar(value, like), "mean") if tensors else mean, flags > 0

    def total(self, start: int, ranks: int, like: Tensor) -> Number:
        """What to divide the gradients of the micro-batches from `start` on by.

        It is 0 if every `weight` was. A cross-entropy of no tokens has a gradient of zeros.
        """
        if self._known_total is not None:
            return self._known_total
        if self._counted_unit is None:
            return sum(self._mean_shares[start : len(self.shares)], 0.0)
        first, *rest = self.shares[start:] or [0.0]
        total = self._mean_of_ranks(sum(rest, first), False, ranks, like)[0]
        return total if self.weighted else total + (total == 0)
