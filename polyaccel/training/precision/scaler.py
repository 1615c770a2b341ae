"""`LossScaler`: dynamic loss scaling, and the training step around it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from polyaccel.base.arguments import check_integer
from polyaccel.base.memory import explain_out_of_memory
from polyaccel.base.tracing import untraced
from polyaccel.devices.selection import get_backend
from polyaccel.distributed.collectives import all_reduce
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.job import current_batch
from polyaccel.job.calls import named
from polyaccel.job.group import WorldSize, get_topology
from polyaccel.plugin.gradients import Gradients, Tensor
from polyaccel.plugin.precision import Cell, Clipping, Step, Steps, StepSetup
from polyaccel.tensors.gradients.clipping import Mode, check_options
from polyaccel.tensors.gradients.inputs import ParamGrads, matching_params, open_gradients, part_of
from polyaccel.training.models import no_sync
from polyaccel.training.precision.regions import (
    CLOCK,
    leaves_choice,
    resolve,
    warn_if_precision_unused,
)
from polyaccel.training.precision.scale import Scale, Settings, check_growth, check_scale
from polyaccel.training.precision.skips import SkippedSteps
from polyaccel.training.precision.unscaling import Unscaled, Unscaler, clip


def _clipping(limit: Any, mode: str, norm_type: float) -> Clipping:
    checked, p = check_options(math.inf if limit is None else limit, mode, norm_type)
    return Clipping(None if limit is None else checked, mode, p)


def _gradients_of(loss: Any) -> Gradients:
    part = part_of(loss)
    if part is not None and part.kind(loss) == "real":
        return part
    if callable(loss):
        raise UnsupportedError(
            "The loss is a closure. Pass its result; or call optimizer.step(closure) yourself, "
            "with scaler.backward(loss) and scaler.unscale(optimizer) in the closure."
        )
    raise InvalidTypeError(f"The loss must be a floating tensor, not this {type(loss).__name__}.")


def _clip_in_place(parameters: Sequence[Tensor], own_clip: Any, clipping: Clipping) -> Tensor:
    part = part_of(parameters[0])
    assert part is not None
    found = ParamGrads(part, parameters, parameters)
    found.own_clip = own_clip
    return clip(found, clipping)[1]


def _all_reduce(*arguments: Any) -> Any:
    # One name, since a rank with fewer micro-batches is in `step` while others are in `backward`.
    with named("LossScaler"):
        return all_reduce(*arguments)


def _data_size() -> int:
    return get_topology().data_size


class LossScaler:
    """The training step, in any precision and on any number of ranks.

    In fp16 it scales the loss, so that small gradients survive, and finds the scale as it goes. In
    any other precision the same calls work. It belongs to the backend that is selected when it is
    made. In JAX it is a pytree: pass it into a jitted step, and return it.

    Args:
        precision: As for `autocast`. Scaling is on for "fp16"; and with None or "auto", from the
            first loss that follows an `autocast` in fp16.
        initial_scale: The first scale.
        growth_interval: The scale grows after this many steps in a row without an overflow.
        growth_factor: What it is then multiplied by.
        backoff_factor: What an overflow multiplies it by.
        average: Average over the ranks each parameter of an optimizer that no parallel model
            averages (torch). Pass False if the ranks hold different parameters on purpose.
    """

    _steps: Steps | None  # None where parameters do not hold their gradients.
    _follows_from: float  # An fp16 region from this time on switches scaling on.

    def __init__(
        self,
        precision: str | None = None,
        *,
        initial_scale: float = 2.0**16,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        average: bool = True,
    ) -> None:
        scale = check_scale("initial_scale", initial_scale)
        growth = check_growth(growth_interval, growth_factor, backoff_factor)
        backend = get_backend()
        part = backend.impl.precision
        enabled = resolve(backend, precision) == "fp16"
        settings = Settings(part, backend.row, enabled, growth)
        self._start(settings, (part.cell(scale), part.cell(0.0)))
        part.register(type(self), LossScaler._split, type(self)._join)
        if not enabled and leaves_choice(precision):
            self._follows_from = CLOCK.passes
        self._initial_scale, self._skips = scale, SkippedSteps()
        self._gradients_class = type(backend.impl.gradients)
        self._steps = part.steps(
            StepSetup(
                row=backend.row,
                average=bool(average),
                cells=self._state.cells,
                growth=growth,
                update_scale=self._state.count_step,
                report=self._skips.report,
                clip=_clip_in_place,
                world_size=WorldSize(backend.framework),
                data_size=_data_size,
                all_reduce=_all_reduce,
                averaged=backend.impl.layouts.averaged,
                no_sync=no_sync,
                current_batch=current_batch.get,
                share_applied=current_batch.share_applied,
            )
        )
        if enabled:
            self._start_scaling()

    def _start(self, settings: Settings, cells: Sequence[Cell]) -> None:
        self._state = Scale(settings, cells)
        self._unscaler = Unscaler(self._state)
        self._steps, self._has_seen_loss = None, False
        self._follows_from = math.inf

    def _split(self) -> tuple[Sequence[Cell], object]:
        """As a pytree: what a compiled step changes, and what it does not. `_join` undoes it."""
        self._unscaler.close()  # A compiled function may scale a loss with the copy.
        return self._state.cells, self._state.settings

    @classmethod
    def _join(cls, settings: Any, cells: Sequence[Cell]) -> LossScaler:
        scaler = cls.__new__(cls)
        scaler._start(settings, cells)
        return scaler

    def _start_scaling(self) -> None:
        settings = self._state.settings = self._state.settings._replace(enabled=True)
        self._follows_from = math.inf
        self._skips.allow_for_scale(self._initial_scale, settings.growth.backoff)
        if self._steps is not None:
            self._steps.start_scaling()

    def _after_forward(self, is_traced: bool = False) -> None:
        """Follow the precision that the loss was computed in."""
        if CLOCK.fp16_at >= self._follows_from:
            self._start_scaling()
        if not is_traced:  # A compiler would compile again for each count.
            CLOCK.passes += 1
        if not self._has_seen_loss:
            self._has_seen_loss = True
            warn_if_precision_unused(has_loss=True)

    def _need_steps(self) -> Steps:
        if self._steps is None:
            raise UnsupportedError(
                f"{self._state.settings.row.framework}'s parameters do not hold their gradients, "
                "so LossScaler cannot run the backward pass. Differentiate scaler.scale(loss), "
                "and pass the gradients to scaler.unscale."
            )
        return self._steps

    def _steps_for(self, loss: Tensor) -> Steps:
        """What runs the backward pass of `loss`, which must be of this scaler's framework."""
        steps, row = self._need_steps(), self._state.settings.row
        if type(_gradients_of(loss)) is not self._gradients_class:
            raise InvalidTypeError(
                f"This LossScaler is for {row.framework}, and the loss is a {type(loss).__name__}."
            )
        return steps

    @property
    def enabled(self) -> bool:
        """Whether the loss is scaled."""
        return self._state.settings.enabled

    @property
    def loss_scale(self) -> float:
        """The current scale; 1 when scaling is off."""
        return float(self._state.cells[0].read()) if self.enabled else 1.0

    @untraced
    def scale(self, loss: Tensor) -> Tensor:
        """The loss to differentiate."""
        part = _gradients_of(loss)
        self._after_forward(part.is_traced(loss))
        self._unscaler.open()
        if self._steps is not None:
            return self._steps_for(loss).scale(loss)
        if not self.enabled:
            return loss
        wide = part.magnitude(loss)  # The product of an fp16 loss would overflow.
        return part.convert(loss, wide) * part.convert(self._state.cells[0].read(), wide)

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
        steps = None if self._steps is None or found.is_traced() else self._steps
        return self._unscaler.unscale(found, clipping, weights, steps)

    def backward(self, loss: Tensor, *, weight: float | None = None) -> None:
        """Add a micro-batch's gradient to the parameters (torch). Give the last one to `step`.

        Args:
            loss: The mean over the micro-batch.
            weight: How many samples or tokens that mean covers. The default is the count of a
                loss that is directly a cross-entropy, or else the samples of the `Loader`'s batch.
        """
        self._after_forward()
        try:
            self._steps_for(loss).backward(loss, weight)
        except Exception as error:
            explain_out_of_memory(error)
            raise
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
        return self._need_steps().accumulate(model, check_integer("every", every, 1), bool(last))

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

        This is for torch. The gradient is that of one process on the whole batch. If it is not
        finite, it is not applied, and a long run of such steps raises `NonFiniteError`.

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
        self._after_forward()
        self._unscaler.close()
        try:
            return self._steps_for(loss).step(loss, optimizer, clipping, weight, model)
        except Exception as error:
            explain_out_of_memory(error)
            raise

    def state_dict(self) -> dict[str, float]:
        """The state, as plain numbers. The keys are the same with scaling on and off."""
        if self._steps is not None and (count := self._steps.settle()):
            raise InvalidValueError(
                f"The gradients of {count} micro-batch(es) wait for a step, and no checkpoint "
                "holds gradients. Save when step returns stepped=True. To step at the end of an "
                "epoch, pass last=loader.is_last to accumulate; to drop them, call zero_grad."
            )
        return self._state.state()

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore what `state_dict` returned, on any framework; or a torch `GradScaler`'s state."""
        self._state.load(state)
        self._unscaler.close()

    def _convert_saved_state(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called by `load_checkpoint`, before it compares the keys."""
        return self._state.convert(saved)
