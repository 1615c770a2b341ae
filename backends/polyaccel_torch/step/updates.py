"""From gradients to new weights: unscale, clip, look for a NaN or an infinity, and step or skip."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from polyaccel.plugin.precision import Clipping, Step, StepSetup
from polyaccel_torch import private
from polyaccel_torch.gradients import GRADIENTS, stored_values
from polyaccel_torch.step import fused
from polyaccel_torch.step.accumulation import Number, as_scalar, read_weight
from polyaccel_torch.step.optimizers import step_optimizer
from polyaccel_torch.step.outcomes import DeferredBool, LateReports
from polyaccel_torch.step.scale import LossScale


class Update(NamedTuple):
    """A step whose backward passes are done.

    Attributes:
        grads: Those of the `parameters` that exist, which are `scale` times `total` too large.
        total: 0 if no rank had a sample.
        weighted: `total` comes from the script's own `weight`, and so may be 0.
        own_clip: The sharded clip of the model or the optimizer, if it has one.
        must_agree: The ranks' gradients may differ, so they have to tell each other of a NaN.
        on_host: The parameters are on the host, where reading the norm costs no wait.
    """

    optimizers: Sequence[Any]
    parameters: Sequence[Tensor]
    grads: Sequence[Any]
    scale: Number
    total: Number
    weighted: bool
    clipping: Clipping
    own_clip: Any
    must_agree: bool
    on_host: bool


def _is_one(number: Number) -> bool:
    return isinstance(number, float) and number == 1


@torch.no_grad()
def multiply_grads(parameters: Sequence[Tensor], factor: Number) -> None:
    values = [stored_values(grad) for each in parameters if (grad := each.grad) is not None]
    if isinstance(factor, Tensor) and any(x.device != factor.device for x in values):
        for x in values:
            x.mul_(factor.to(x.device))
    elif values:
        private.foreach_mul_(values, factor)


@torch.no_grad()
def _zero_grads_if(flag: Tensor, parameters: Sequence[Any], has_foreach: bool) -> None:
    """Zero the gradients if a flag on the device is set. Otherwise every bit stays."""
    values = [stored_values(each.grad) for each in parameters if each.grad is not None]
    if has_foreach and all(x.dtype is torch.float32 and x.device == flag.device for x in values):
        # As integers, since 0 times a NaN is a NaN.
        private.foreach_mul_([x.view(torch.int32) for x in values], (1 - flag).int())
    else:
        is_set = flag != 0
        for x in values:
            x.masked_fill_(is_set.to(x.device), 0)


class Updater:
    """Applies one scaler's gradients, unless they are not finite."""

    def __init__(self, setup: StepSetup, scale: LossScale) -> None:
        self._setup = setup
        self._scale = scale
        self._late: LateReports | None = None

    def report_all(self) -> None:
        """Report the steps whose outcome is still on the device. This waits for it."""
        if self._late is not None:
            self._late.read_all()

    def divide(self, parameters: Sequence[Tensor], scale: Number, total: Number) -> bool:
        """Divide each gradient by both. False if the vendor's scaler saw an overflow."""
        accepted, scale = True, float(scale)
        if self._scale.vendor:
            accepted, scale = self._scale.vendor.unscale(parameters, scale), 1.0
        if not (scale == 1 and _is_one(total)):
            multiply_grads(parameters, 1 / (scale * total))
        return accepted

    def can_fuse(self, update: Update) -> bool:
        """Whether the optimizers' own kernels can unscale, clip and skip."""
        limit, mode, _ = update.clipping
        return (
            bool(update.grads)
            and fused.can_fuse(update.optimizers, update.grads, self._setup.row, update.on_host)
            and (limit is None or (mode == "norm" and isinstance(limit, float)))
            and not (update.own_clip or self._scale.vendor)
            and not (isinstance(update.total, float) and update.total == 0)
        )

    def _clip(self, update: Update, limit: Any) -> Tensor:
        """Clip in place, and give the norm. The core serves what the quick path does not."""
        (_, mode, p), row = update.clipping, self._setup.row
        is_simple = limit is None or (mode == "norm" and isinstance(limit, float))
        is_here = update.grads and (update.on_host or update.grads[0].device.type == row.kind)
        if is_simple and is_here and not (update.own_clip or self._scale.vendor):
            threshold = math.inf if limit is None else limit
            if quick := GRADIENTS.quick_clip(update.grads, threshold, p, True, lambda _: row):
                return cast(Tensor, quick[1])
        norm: Tensor = self._setup.clip(
            update.parameters, update.own_clip, Clipping(limit, mode, p)
        )
        return norm

    def _on_any_rank(self, update: Update, flag: Tensor) -> Tensor:
        if not update.must_agree:
            return flag
        return as_scalar(self._setup.all_reduce(flag) > 0, flag)  # A sum stays on the device.

    def _check_finite(self, update: Update, norm: Tensor, accepted: bool) -> bool:
        """Whether the step is finite on every rank. This reads the norm, and updates the scale."""
        finite = accepted and float(norm) < math.inf
        if update.must_agree:  # The same collective as a fused step's: ranks may differ in that.
            finite = not self._on_any_rank(update, as_scalar(float(not finite), norm))
        if self._scale.enabled:
            self._setup.update_scale(finite)
        return finite

    def _decided_on_host(self, norm: Tensor, finite: bool) -> Step:
        self.report_all()
        self._setup.report(finite)
        return Step(norm, finite)

    def _decided_on_device(self, norm: Tensor, overflow: Tensor, skip: Tensor) -> Step:
        self._late = self._late or LateReports(self._setup.row, self._setup.report)
        self._late.add(overflow)
        stepped: Any = DeferredBool(skip)
        return Step(norm, stepped)

    def plain(self, update: Update) -> Step:
        """Change the gradients in place, and call the optimizers."""
        setup, total = self._setup, update.total
        total_was_on_device = update.weighted and isinstance(total, Tensor)
        if total_was_on_device:
            total = read_weight(total)
        is_empty = isinstance(total, float) and total == 0
        accepted = True
        if self._scale.enabled or not (is_empty or _is_one(total)):
            accepted = self.divide(update.parameters, update.scale, 1.0 if is_empty else total)
        norm = self._clip(update, update.clipping.limit)
        if is_empty:
            if total_was_on_device:  # A rank that fuses cannot know that the step is empty.
                self._on_any_rank(update, as_scalar(0.0, norm))
            return Step(norm, False)
        if update.on_host or self._scale.enabled or total_was_on_device:
            finite = self._check_finite(update, norm, accepted)
            for optimizer in update.optimizers if finite else ():
                step_optimizer(optimizer)
            return self._decided_on_host(norm, finite)
        # Only a wait could keep this optimizer from stepping, so it is given zeros instead.
        overflow = self._on_any_rank(update, fused.overflow_flag(norm))
        _zero_grads_if(overflow, update.parameters, getattr(setup.row, "amp_kernels", False))
        for optimizer in update.optimizers:
            step_optimizer(optimizer)
        return self._decided_on_device(norm, overflow, overflow)

    def fused(self, update: Update) -> Step:
        """Only measure the gradients: the optimizers divide them as they read them."""
        total, empty, limit = update.total, None, update.clipping.limit
        if update.weighted and isinstance(total, Tensor):
            empty = as_scalar(~(total > 0), total)
            total = total + empty
        divisor = update.scale if _is_one(total) else update.scale * total
        norm = self._clip(update, None)
        if not _is_one(divisor):
            norm = norm / divisor
        if update.on_host:
            if finite := self._check_finite(update, norm, True):
                grad_scale = fused.scale_on_host(float(norm), float(divisor), limit)
                fused.step(update.optimizers, grad_scale, None)
            return self._decided_on_host(norm, finite)
        grad_scale, overflow = fused.scale_on_device(norm, divisor, limit)
        skip = overflow = self._on_any_rank(update, overflow)
        if empty is not None:
            overflow = overflow * (1 - empty)
            skip = overflow + empty
        fused.step(update.optimizers, grad_scale, skip)
        if self._scale.enabled:
            self._scale.update_on_device(overflow, empty)
        return self._decided_on_device(norm, overflow, skip)
