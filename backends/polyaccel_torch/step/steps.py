"""`LossScaler`'s calls on torch.

A step runs its backward pass (`passes.py`) on the loss times its share (`accumulation.py`), beside
other optimizers' gradients (`tracking.py`). It then averages what no parallel model does
(`loose.py`), and applies the result or skips it (`updates.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import Clipping, Step, Steps, StepSetup
from polyaccel_torch.averaging import average_gradients
from polyaccel_torch.gradients import GRADIENTS
from polyaccel_torch.replaced import follow_replacements
from polyaccel_torch.step import loose, notes
from polyaccel_torch.step.accumulation import as_scalar, read_weight
from polyaccel_torch.step.notes import ById, by_id
from polyaccel_torch.step.optimizers import (
    check_optimizers,
    optimizers_in,
    parameters_of,
    zero_grad,
)
from polyaccel_torch.step.passes import Passes
from polyaccel_torch.step.pending import PendingStep
from polyaccel_torch.step.scale import LossScale
from polyaccel_torch.step.updates import Update, Updater, multiply_grads
from polyaccel_torch.step.vendor import vendor_scaler


def _refuse_fp16_weights(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        if parameter.dtype is torch.float16 and parameter.requires_grad:
            raise errors.UnsupportedError(
                "The optimizer has fp16 parameters, whose unscaled gradients and updates would "
                "underflow. Keep the parameters that are trained in float32, and compute in fp16 "
                "under autocast; or use bf16."
            )


def _own_clip(model: Any, optimizers: Sequence[Any]) -> Any:
    """The sharded clip of the model, or else of the one optimizer."""
    for owner in optimizers if model is None else (model, *optimizers):
        if clip := GRADIENTS.own_clip(owner):
            if owner is not model and len(optimizers) > 1:
                raise errors.InvalidTypeError(
                    f"This {type(owner).__name__} shards its gradients and clips them itself, so "
                    "it cannot share a norm with others. Pass it alone."
                )
            return clip
    return None


class TorchSteps(Steps):
    """One scaler's steps. `step` is the whole path; `unscale` is its middle, for other loops."""

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self._scale = LossScale(setup)
        self._passes = Passes(setup, self._scale)
        self._updater = Updater(setup, self._scale)
        # Since the last loss: the micro-batches that `unscale` took, and its parameters' ids.
        self._unscaled: tuple[PendingStep, set[int]] | None = None

    def __getstate__(self) -> tuple[StepSetup, bool]:
        """For a copy or a pickle. All else is about gradients and optimizers that stay behind."""
        return self._setup, self._scale.enabled

    def __setstate__(self, state: tuple[StepSetup, bool]) -> None:
        setup, is_scaling = state
        TorchSteps.__init__(self, setup)
        if is_scaling:
            self.start_scaling()

    def _ranks(self) -> int:
        return 1 if self._setup.world_size() == 1 else self._setup.data_size()

    def start_scaling(self) -> None:
        self._scale.enabled, self._scale.vendor = True, vendor_scaler(self._setup.row)

    def settle(self) -> int:
        self._updater.report_all()
        return self._passes.count_waiting()

    def scale(self, loss: Tensor) -> Tensor:
        self._unscaled = None
        if not GRADIENTS.is_traced(loss):
            self._passes.tracker.before_scale(loss)
        if not self._scale.enabled:
            return loss
        return self._scale.apply(loss, self._passes.scale_in_use())

    def backward(self, loss: Tensor, weight: Any) -> None:
        self._passes.backward(loss, weight, self._ranks())
        self._unscaled = None

    def accumulate(self, model: Any, every: int, last: bool) -> AbstractContextManager[None]:
        return self._passes.accumulate(model, every, last)

    def step(
        self, loss: Tensor, optimizer: Any, clipping: Clipping, weight: Any, model: Any
    ) -> Step:
        setup, passes = self._setup, self._passes
        optimizers = check_optimizers(optimizer)
        for each in optimizers:
            follow_replacements(each)
        parameters = parameters_of(optimizers)
        if len(set(map(id, parameters))) < len(parameters):
            parameters = list(by_id(parameters).values())
        if self._scale.enabled:
            _refuse_fp16_weights(parameters)
        if model is None and passes.region is not None:
            model = passes.region.model
        own_clip, is_alone = _own_clip(model, optimizers), setup.world_size() == 1
        ranks = 1 if is_alone else setup.data_size()
        to_average = self._prepare_loose(parameters, weight) if ranks > 1 and not own_clip else ()

        pending = passes.backward_for(optimizers, parameters, loss, weight, ranks)
        self._unscaled = None
        if pending is None:
            return Step(as_scalar(math.nan, loss), False)
        total, weighted = 1.0, False
        if pending.shares:
            total = pending.total(pending.first_held_by(parameters), ranks, loss)
            weighted = pending.weighted
            pending.check_all_reached(parameters)
        if to_average:
            average_gradients(to_average, setup.world_size(), setup.all_reduce)

        grads = [grad for each in parameters if (grad := each.grad) is not None]
        if not grads and total:
            raise errors.InvalidValueError(
                "The loss gave none of the optimizer's parameters a gradient. Make the optimizer "
                "from the model's parameters after moving or sharding it, before the forward pass."
            )
        must_agree = not is_alone and self._may_differ(parameters)
        scale, on_host = pending.scale, setup.row.is_host
        if not on_host and setup.row.kind != "cpu" and (grads or parameters)[0].is_cpu:
            scale, total, on_host = float(scale), read_weight(total), True  # They are offloaded.
        update = Update(
            optimizers,
            parameters,
            grads,
            scale,
            total,
            weighted,
            clipping,
            own_clip,
            must_agree,
            on_host,
        )
        can_fuse = self._updater.can_fuse(update)
        passes.expects_fused = can_fuse and not on_host
        try:
            if can_fuse:
                return self._updater.fused(update)
            return self._updater.plain(update)
        finally:
            for each in optimizers:
                zero_grad(each)
            torch.clear_autocast_cache()  # An enclosing region holds casts of the old weights.

    def _may_differ(self, parameters: Sequence[Tensor]) -> bool:
        """Whether one rank could find a NaN that another does not, in gradients that they share."""
        if self._scale.enabled:  # The ranks share the scale, and a vendor's flag is each chip's.
            return True
        return not self._setup.average and any(self._setup.averaged(parameters))

    def _prepare_loose(self, parameters: Sequence[Tensor], weight: Any = None) -> Sequence[Tensor]:
        """Find the parameters that the step must average, and check that the ranks' are equal.

        A gradient that the script's own backward pass left on one is given the batch's share here.
        """
        setup, batch = self._setup, self._setup.current_batch(weight)
        if found := loose.find_loose(setup, parameters, batch):
            loose.check_same_on_all_ranks(setup, found)
            unnoted = None, notes.Note(notes.ZEROED)
            if batch and not batch.weight_was_read and batch.weight != 1:
                by_hand = [each for each in found if notes.last_written(each.grad) in unnoted]
                multiply_grads(by_hand, batch.weight)
        return found

    def _earlier_unscale(self, given: Any, own: ById) -> PendingStep | None:
        """The micro-batches of an earlier `unscale`, if this one is for the same backward pass."""
        if self._unscaled is None:
            return None
        (pending, done), enabled = self._unscaled, self._scale.enabled
        with_gradient = {key for key, each in own.items() if each.grad is not None}
        if enabled and done & with_gradient:
            notes.refuse(notes.UNSCALED)
        is_mean = len(pending.shares) > 1
        if not enabled and (not is_mean or (own and done >= with_gradient)):
            return None
        expected = notes.Note(notes.UNUSED, pending.serial, False)
        grads = [own[key].grad for key in with_gradient] if own else given
        if is_mean and any(notes.last_written(grad) != expected for grad in grads):
            raise errors.InvalidValueError(
                "It is unclear whether these gradients hold the micro-batches that the last "
                "unscale averaged. Pass all the optimizers in one call, as a list."
            )
        return pending

    def unscale(
        self, given: Any, parameters: Sequence[Tensor] | None, scale: float
    ) -> tuple[float, bool]:
        passes, ranks = self._passes, self._ranks()
        own, optimizers = by_id(parameters or ()), optimizers_in(given) if parameters else ()
        if self._scale.enabled:
            _refuse_fp16_weights(parameters or ())
        pending = passes.pending_for(optimizers)
        joined = None if pending.shares else self._earlier_unscale(given, own)
        done = self._unscaled[1] if joined and self._unscaled else set()
        passes.finish(pending)
        pending = joined or pending
        to_average = (
            self._prepare_loose(parameters) if parameters and optimizers and ranks > 1 else ()
        )
        if parameters:
            passes.tracker.before_unscale(pending, optimizers, own)
        total = 1.0
        if pending.shares:
            like = (parameters or given)[0]
            total = (
                read_weight(pending.total(pending.first_held_by(own.values()), ranks, like)) or 1.0
            )
            scale = float(pending.scale)
        if to_average:
            average_gradients(to_average, self._setup.world_size(), self._setup.all_reduce)
        accepted, remaining = True, scale * total
        if parameters:
            if any(each.grad is not None for each in parameters):
                pending.check_all_reached(parameters)
            accepted, remaining = self._updater.divide(parameters, scale, total), 1.0
        self._unscaled = (pending, done | own.keys()) if parameters or pending.shares else None
        torch.clear_autocast_cache()
        return remaining, accepted

    def after_unscale(self, parameters: Sequence[Tensor] | None) -> None:
        if self._unscaled is not None:
            self._passes.tracker.after_unscale(self._unscaled[0], by_id(parameters or ()))
