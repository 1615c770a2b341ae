"""The shares that make micro-batches and ranks of unequal size count as one large batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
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
        # The ranks' parts of a batch were unequal, so some may cut theirs into more micro-batches.
        self._was_uneven = False
        self._counted_unit: Number | None = None  # Of weights or a cross-entropy's counts.
        self._known_total: Number | None = None  # If every rank has only one micro-batch.

    @property
    def uses_own_counts(self) -> bool:
        """Whether the sizes are cross-entropies' counts. It is the same on every rank."""
        return self._counted_unit is not None and not self.weighted

    def add(
        self, loss: Tensor, weight: Number | None, last: bool, ranks: int, others_may_count: bool
    ) -> Share:
        """Count a micro-batch, and give its share.

        Args:
            loss: Its mean loss.
            weight: The script's, if it gave one.
            last: It completes the step.
            ranks: How many ranks read different data.
            others_may_count: Another rank's loss may be a cross-entropy though this one is not.
                That rank then waits to hear of this one's count.
        """
        first = not self.shares
        if first:
            self.weighted = weight is not None
            self._sample_unit = self._counted_unit = self._known_total = None
        elif (weight is not None) != self.weighted:
            raise errors.InvalidValueError(
                "Only some micro-batches of this step have a weight. Give one for all or for none."
            )
        batch = self._setup.current_batch(weight)
        is_filler = batch is not None and not batch.count
        # The script applies the share itself, or the Loader does not split its batches.
        all_alike = batch is not None and (batch.weight_was_read or batch.ranks != ranks)
        if batch is not None and batch.ranks == ranks and batch.total % ranks:
            self._was_uneven = self._setup.average
        share, mean_share = self._by_samples(None if all_alike else batch)
        may_count = weight is None and not all_alike and (ranks == 1 or self._setup.average)
        size = self._count_of(loss) if may_count and (first or self.uses_own_counts) else weight
        if is_filler and size is not None:
            size = 0.0
        if first and (size is not None or (may_count and others_may_count)):
            self._agree_on_unit(size, last, ranks, loss)
        if size is not None and self._counted_unit is not None:
            share = size / self._counted_unit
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

    def _agree_on_unit(self, size: Number | None, last: bool, ranks: int, like: Tensor) -> None:
        """Make the ranks' mean size the unit. If one has no size, all go by their samples."""
        mean, (any_goes_on, any_lacks_size) = self._mean_of_ranks(
            0.0 if size is None else size, (not last, size is None), ranks, like
        )
        if not any_lacks_size:
            self._counted_unit = mean + (mean == 0)
            if not any_goes_on:  # So `total` needs no second collective.
                self._known_total = mean / self._counted_unit if self.weighted else 1.0

    def _mean_of_ranks(
        self, value: Number, flags: Sequence[bool], ranks: int, like: Tensor
    ) -> tuple[Number, Sequence[bool]]:
        """The ranks' mean of `value`, and for each flag whether any rank set it.

        If `value` is on the device on any rank, it is averaged there, and so is not read.
        """
        if ranks == 1:
            return value, flags
        all_reduce, is_float = self._setup.all_reduce, isinstance(value, float)
        sent = (value if is_float else 0.0, float(not is_float), *map(float, flags))
        mean, any_on_device, *flag_means = all_reduce(sent, "mean")
        if any_on_device:
            mean = all_reduce(as_scalar(value, like), "mean")
        return mean, [each > 0 for each in flag_means]

    def total(self, start: int, ranks: int, like: Tensor) -> Number:
        """What to divide the gradients of the micro-batches from `start` on by.

        It is 0 if every `weight` was. A cross-entropy of no tokens has a gradient of zeros.
        """
        if self._known_total is not None:
            return self._known_total
        if self._counted_unit is None and not self._was_uneven:
            return sum(self._mean_shares[start : len(self.shares)], 0.0)
        first, *rest = self.shares[start:] or [0.0]
        total = self._mean_of_ranks(sum(rest, first), (), ranks, like)[0]
        return total if self.weighted else total + (total == 0)
