"""`LossScaler`: dynamic loss scaling, and the training step around it."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from polyaccel.base.arguments import check_integer
from polyaccel.base.tracing import untraced
from polyaccel.devices.selection import get_backend
from polyaccel.errors import InvalidValueError
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Cell
from polyaccel.tensors.gradients.clipping import Mode, check_options
from polyaccel.tensors.gradients.inputs import (
    ParamGrads,
    matching_params,
    open_gradients,
    optimizer_parameters,
    own_clip_of,
    part_of,
)
from polyaccel.training.precision import stepping
from polyaccel.training.precision.backward import Passes, check_loss, scale_loss
from polyaccel.training.precision.optimizers import KNOWN, check_step
from polyaccel.training.precision.regions import resolve, warn_if_precision_unused
from polyaccel.training.precision.scale import Scale, Settings, check_growth, check_scale
from polyaccel.training.precision.stepping import Clipping, Step, Unscaled
from polyaccel.training.precision.tracking import by_id, check_all_reached
from polyaccel.training.precision.unscaling import Unscaler


def _clipping(clip: Any, mode: str, norm_type: float) -> Clipping:
    limit, p = check_options(math.inf if clip is None else clip, mode, norm_type)
    return Clipping(None if clip is None else limit, mode, p)


class LossScaler:
    """Scales the loss so that small fp16 gradients survive, and finds the scale as it goes.

    A step that overflows on any rank is skipped on all, and the scale is lowered. In any other
    precision nothing is scaled and the same calls work. It belongs to the backend that is
    selected when it is made. In JAX it is a pytree: pass it into a jitted step, and return it.

    Args:
        precision: As for `autocast`. Scaling is on for "fp16".
        initial_scale: The first scale.
        growth_interval: The scale grows after this many steps in a row without an overflow.
        growth_factor: What it is then multiplied by.
        backoff_factor: What an overflow multiplies it by.
    """

    def __init__(
        self,
        precision: str | None = None,
        *,
        initial_scale: float = 2.0**16,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
    ) -> None:
        scale = check_scale("initial_scale", initial_scale)
        growth = check_growth(growth_interval, growth_factor, backoff_factor)
        backend = get_backend()
        part = backend.impl.precision
        enabled = resolve(backend, precision) == "fp16"
        vendor = part.scaling(backend.row) if enabled else None
        settings = Settings(part, backend.row, vendor, enabled, growth)
        self._start(settings, (part.cell(scale), part.cell(0.0)))
        part.register(type(self), LossScaler._split, type(self)._join)

    def _start(self, settings: Settings, cells: Sequence[Cell]) -> None:
        self._settings = settings
        self._state = Scale(settings, cells)
        self._passes = Passes(settings, self._state)
        self._unscaler = Unscaler(settings, self._state, self._passes)

    def _split(self) -> tuple[Sequence[Cell], object]:
        self._unscaler.close()  # A compiled function may scale a loss with the copy.
        return self._state.cells, self._settings

    @classmethod
    def _join(cls, settings: Any, cells: Sequence[Cell]) -> LossScaler:
        scaler = cls.__new__(cls)
        scaler._start(settings, cells)
        return scaler

    @property
    def enabled(self) -> bool:
        """Whether the loss is scaled."""
        return self._settings.enabled

    @property
    def loss_scale(self) -> float:
        """The current scale; 1 when scaling is off."""
        return float(self._state.cells[0].read()) if self.enabled else 1.0

    @untraced
    def scale(self, loss: Tensor) -> Tensor:
        """The loss to differentiate."""
        check_loss(loss)
        warn_if_precision_unused()
        self._unscaler.open()
        part = part_of(loss)
        if part is not None and not part.is_traced(loss):
            self._passes.tracker.drop_leftovers(by_id(KNOWN.parameters()))
            self._passes.tracker.by_hand = True
        if not self.enabled:
            return loss
        return scale_loss(self._settings, loss, self._passes.scale_in_use())

    @untraced
    def unscale(
        self,
        grads: Any,
        *,
        clip: float | None = None,
        mode: Mode = "norm",
        norm_type: float = 2.0,
        params: Any = None,
    ) -> Unscaled:
        """Unscale and clip the gradients of a scaled loss, and update the scale.

        Call it once for each step and optimizer, and apply the gradients only if they are
        `finite`. The arguments are those of `clip_grad`, with `clip` as the threshold.
        Micro-batches that were given to `backward` are averaged.
        """
        clipping = _clipping(clip, mode, norm_type)
        found = open_gradients(grads)
        weights = matching_params(found, params) if mode == "agc" and found.params is None else ()
        return self._unscaler.unscale(found, clipping, weights)

    def backward(self, loss: Tensor, *, weight: float | None = None) -> None:
        """Add a micro-batch's gradient to the parameters (torch). Give the last one to `step`.

        Args:
            loss: The mean over the micro-batch.
            weight: How many samples or tokens that mean covers. Micro-batches and ranks then
                weigh as in one large batch. With None they all weigh the same.
        """
        self._passes.backward(loss, weight)
        self._unscaler.open()

    def accumulate(
        self, model: Any, every: int, *, last: bool = False
    ) -> AbstractContextManager[None]:
        """A region for one micro-batch's forward pass and `step`, of which every `every`th steps.

        In the others `step` only adds to the gradients, which the ranks do not average yet, and
        returns a NaN norm and `stepped=False`.

        Args:
            model: The model that is trained, as for `no_sync`.
            every: The number of micro-batches in a step.
            last: Step now, with those that there are, as at the end of an epoch.
        """
        return self._passes.accumulate(model, check_integer("every", every, 1), bool(last))

    def step(
        self,
        loss: Tensor,
        optimizer: Any,
        *,
        clip: float | None = None,
        weight: float | None = None,
        mode: Mode = "norm",
        norm_type: float = 2.0,
        model: Any = None,
    ) -> Step:
        """Scale, run backward, unscale, clip, step, update the scale and clear the gradients.

        This is for torch. With scaling off it never waits for the device to look for an overflow,
        and with a fused optimizer it never does.

        Args:
            loss: As for `backward`.
            optimizer: An optimizer or a wrapper of one; or a list, clipped and skipped together.
            clip: The threshold for `clip_grad`; None clips nothing.
            weight: As for `backward`.
            mode: As for `clip_grad`.
            norm_type: As for `clip_grad`.
            model: Needed only if it clips its own sharded gradients, as the first FSDP does.
        """
        clipping = _clipping(clip, mode, norm_type)
        optimizers = check_step(loss, optimizer)
        settings, passes = self._settings, self._passes
        part = check_loss(loss)
        parameters: list[Tensor] = []
        for each in optimizers:
            parameters += optimizer_parameters(each)
        scale = passes.backward_alone(optimizers, parameters, loss) if weight is None else None
        if scale is not None:
            total = 1.0
            self._unscaler.close()
        else:
            own = by_id(parameters)
            batches = passes.backward_for(optimizers, own, loss, weight)
            self._unscaler.close()
            if batches is None:
                return Step(settings.part.scalar(math.nan, loss), False)
            scale = batches.scale
            total = batches.total(batches.start(own), lambda each: settings.part.scalar(each, loss))
            check_all_reached(batches, own)

        found = ParamGrads(part, optimizer, parameters)
        if not found.grads and total:
            raise InvalidValueError(
                "The loss gave none of the optimizer's parameters a gradient. Make the optimizer "
                "from the model's parameters after moving or sharding it, before the forward pass."
            )
        if model is None and passes.region is not None:
            model = passes.region.model
        found.own_clip = own_clip_of(part, model, optimizers)

        passes.defers = stepping.can_fuse(settings, found, optimizers, clipping, total)
        take = stepping.fused_step if passes.defers else stepping.plain_step
        result = take(settings, self._state, found, optimizers, scale, total, clipping)
        for each in optimizers:
            settings.part.zero_grad(each)
        return result

    def state_dict(self) -> dict[str, float]:
        """The state, as plain numbers. The keys are the same with scaling on and off."""
        self._passes.abandon()
        if count := self._passes.count():
            logging.getLogger("polyaccel").warning(
                "The gradients of %d micro-batch(es) wait for a step, and no checkpoint holds "
                "them. Save and load just after a step: `stepped` says when.",
                count,
            )
        return self._state.state()

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore what `state_dict` returned, on any framework; or a torch `GradScaler`'s state."""
        self._state.load(state)
        self._unscaler.close()

    def _convert_saved_state(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called by `load_checkpoint`, before it compares the keys."""
        return self._state.convert(saved)
