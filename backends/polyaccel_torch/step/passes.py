"""A scaler's backward passes, and the micro-batches that wait for a step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import StepSetup
from polyaccel_torch.gradients import GRADIENTS
from polyaccel_torch.step.accumulation import Number, Share, read_weight
from polyaccel_torch.step.graphs import backward_through
from polyaccel_torch.step.optimizers import parameters_of
from polyaccel_torch.step.pending import PendingStep
from polyaccel_torch.step.scale import LossScale
from polyaccel_torch.step.tracking import Tracker

_ONE_WAY = (
    "scaler.backward and scaler.accumulate cannot share a step. Inside accumulate, add the losses "
    "up and give the sum to scaler.step."
)


def _without_nan(is_real: Tensor | None, grad: Tensor | None) -> Tensor | None:
    """`grad`, or zeros unless `is_real`. If that is None, zeros for what is not finite."""
    if grad is None:
        return None
    grad = grad.coalesce() if grad.is_sparse else grad
    values = GRADIENTS.values(grad)
    keep = values.isfinite() if is_real is None else is_real.to(grad.device)
    cleaned: Tensor = GRADIENTS.with_values(grad, torch.where(keep, values, 0))
    return cleaned


def _backward(loss: Tensor, share: Share) -> None:
    """Run the backward pass of `loss` times its share.

    A mean over no samples has a NaN gradient, which a share of 0 does not remove. A hook does.
    """
    factor = share.factor
    if isinstance(factor, Tensor):
        weighed = loss * factor.to(loss.device)
        if share.may_be_empty:
            return backward_through(weighed, partial(_without_nan, factor != 0))
        weighed.backward()
    elif not factor and share.may_be_empty:
        backward_through(loss * 0, partial(_without_nan, None))
    else:
        (loss if factor == 1 else loss * factor).backward()


class Region(NamedTuple):
    """An open `accumulate`. `last` says that its micro-batch completes a step."""

    model: Any
    last: bool


class Passes:
    """Keeps each optimizer's micro-batches apart until its step.

    Attributes:
        region: The `accumulate` that is open.
        expects_fused: The step is expected to be fused on the device, so a weight there is unread.
    """

    def __init__(self, setup: StepSetup, scale: LossScale) -> None:
        self._setup = setup
        self._scale = scale
        self.tracker = Tracker(scale)
        self._unassigned = PendingStep(setup)  # From `backward`, which is given no optimizer.
        self._waiting: dict[frozenset[int], PendingStep] = {}  # By the optimizers' ids.
        self._steps = 0
        # Once they have, the ranks compare counts at each step, as only some may have one.
        self._has_used_counts = False
        self.region: Region | None = None
        self.expects_fused = True

    def count_waiting(self) -> int:
        """How many micro-batches wait for a step, of those that the script has not cleared."""
        for pending in [self._unassigned, *self._waiting.values()]:
            if pending.is_all_cleared():
                self.finish(pending)
        return sum(len(each.shares) for each in (self._unassigned, *self._waiting.values()))

    def _of_model(self, model: Any) -> list[PendingStep]:
        return [each for each in self._waiting.values() if each.model is model]

    def scale_in_use(self) -> Number:
        """The scale of the micro-batches that a loss would join."""
        joined = self._of_model(self.region.model) if self.region else [self._from_backward()]
        return joined[0].scale if joined and joined[0].shares else self._scale.current()

    @contextmanager
    def accumulate(self, model: Any, every: int, last: bool) -> Iterator[None]:
        if self.region is not None:
            raise errors.InvalidValueError(
                "scaler.accumulate cannot be nested. Give each model a region of its own, in turn."
            )
        done = max((len(each.shares) for each in self._of_model(model)), default=0)
        region = self.region = Region(model, last or done + 1 >= every)
        steps = self._steps
        try:
            with self._setup.no_sync(model, not region.last):
                yield
        finally:
            self.region = None
        if region.last and self._steps != steps and self._of_model(model):
            raise errors.InvalidValueError(
                "An optimizer that had micro-batches under this model was not stepped in the last "
                "one. Step it in every region, or give each optimizer a region with its own model."
            )

    def _from_backward(self) -> PendingStep:
        """The micro-batches that `backward` has run, unless the script has cleared them since."""
        if self._unassigned.holders and self._unassigned.is_all_cleared():
            self.finish(self._unassigned)
        return self._unassigned

    def pending_for(self, optimizers: Sequence[Any]) -> PendingStep:
        """The micro-batches that the optimizers' next step takes."""
        unassigned = self._from_backward()
        if (
            unassigned.cleared
            and len({unassigned.first_held_by(parameters_of([o])) for o in optimizers}) > 1
        ):
            raise errors.InvalidValueError(
                "Only some of these optimizers were cleared since the step began, so they hold "
                "different micro-batches. Call zero_grad on all of them, or on none."
            )
        waiting = self._waiting.get(frozenset(map(id, optimizers))) if self._waiting else None
        if unassigned.shares and (waiting or self.region):
            raise errors.InvalidValueError(_ONE_WAY)
        if waiting and waiting.is_all_cleared():
            self.finish(waiting)
            raise errors.InvalidValueError(
                "The gradients were cleared in the middle of scaler.accumulate, so its "
                "micro-batches are lost. Leave out optimizer.zero_grad(): step clears them. To "
                "step early, as at the end of an epoch, pass last=True."
            )
        return waiting or unassigned

    def finish(self, pending: PendingStep) -> None:
        """Forget micro-batches that a step has taken."""
        if pending.batch is not None:
            pending.batch.awaits_step, pending.batch = False, None
        if pending is self._unassigned:
            self._unassigned = PendingStep(self._setup)
        else:
            self._waiting = {
                key: each for key, each in self._waiting.items() if each is not pending
            }

    def _hold_batch(self, pending: PendingStep, weight: Number | None) -> None:
        """Keep the `Loader` from saving a position past gradients that no checkpoint holds."""
        if pending.batch is not None:
            pending.batch.awaits_step = False
        pending.batch = self._setup.current_batch(weight)
        if pending.batch is not None:
            pending.batch.awaits_step = True

    def backward(self, loss: Tensor, weight: Any, ranks: int) -> None:
        """Run a micro-batch whose optimizer is not known yet."""
        if self.region is not None:
            raise errors.InvalidValueError(_ONE_WAY)
        pending = self._from_backward()
        weight = None if weight is None else self._read_weight(weight)
        run = partial(self._run, pending, loss, weight, False, ranks)
        self.tracker.run_micro_batch(pending, loss, run)
        self._hold_batch(pending, weight)

    def backward_for(
        self,
        optimizers: Sequence[Any],
        parameters: Sequence[Tensor],
        loss: Tensor,
        weight: Any,
        ranks: int,
    ) -> PendingStep | None:
        """Run a step's backward pass. Return all its micro-batches, or None if more are to come."""
        pending, region = self.pending_for(optimizers), self.region
        last = region is None or region.last
        weight = None if weight is None else self._read_weight(weight)
        run = partial(self._run, pending, loss, weight, last, ranks)
        self.tracker.before_step(pending, optimizers, parameters)
        for other in self._waiting.values():
            if other is not pending and not other.holders:
                self.tracker.check_apart(loss, other)
        self.tracker.run_step(pending, optimizers, parameters, loss, run, last)
        self._steps += 1
        if pending.shares:
            self.finish(pending)
        if region is None or region.last:
            return pending
        pending.model, pending.optimizers = region.model, optimizers
        self._waiting[frozenset(map(id, optimizers))] = pending
        self._hold_batch(pending, weight)
        return None

    def _read_weight(self, weight: Any) -> Number:
        """A float; or, for a fused step, a scalar on the device that is NaN if it is negative."""
        row = self._setup.row
        can_stay = self.expects_fused and not row.is_host and getattr(row, "amp_kernels", False)
        is_scalar = type(weight) is Tensor and weight.numel() == 1
        if not (can_stay and is_scalar and weight.device.type == row.kind):
            return read_weight(weight)
        size = weight.detach().reshape(()).float()
        return size.masked_fill(size < 0, math.nan)

    def _run(
        self, pending: PendingStep, loss: Tensor, weight: Number | None, last: bool, ranks: int
    ) -> None:
        """The one backward pass behind `step`, `backward` and `accumulate`."""
        scale, is_whole_batch = self._scale, last and ranks == 1 and not pending.shares
        if scale.enabled and not pending.shares:
            pending.scale = scale.current(frozen=not last)
        scaled = scale.apply(loss, pending.scale) if scale.enabled else loss
        if is_whole_batch and weight is None:  # There is nothing to weigh it against.
            scaled.backward()
            return
        share = pending.add(loss, weight, last, ranks, self._has_used_counts)
        self._has_used_counts |= pending.uses_own_counts
        try:
            if is_whole_batch and isinstance(weight, Tensor):
                scaled.backward()  # A weight of 0 skips the step, whatever the gradients hold.
            else:
                with self._setup.share_applied(weight):
                    _backward(scaled, share)
        except BaseException:  # A caller who goes on, as after running out of memory.
            pending.shares.pop()
            raise
