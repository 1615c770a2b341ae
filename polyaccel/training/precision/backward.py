"""A scaler's backward passes, and the micro-batches that wait for a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.group import get_topology
from polyaccel.plugin.gradients import Gradients, Tensor
from polyaccel.tensors.gradients.inputs import optimizer_parameters, part_of
from polyaccel.training.models import no_sync
from polyaccel.training.precision.accumulation import check_weight
from polyaccel.training.precision.regions import warn_if_precision_unused
from polyaccel.training.precision.scale import Scale, Settings
from polyaccel.training.precision.tracking import Batches, ById, Tracker, by_id

_ONE_WAY = (
    "scaler.backward and scaler.accumulate cannot share a step. Inside accumulate, add the losses "
    "up and give the sum to scaler.step."
)


def check_loss(loss: Any) -> Gradients:
    """The `gradients` part of the loss's framework."""
    part = part_of(loss)
    if part is None or part.kind(loss) != "real":
        raise InvalidTypeError(
            f"The loss must be a floating tensor, not this {type(loss).__name__}."
        )
    return part


def scale_loss(settings: Settings, loss: Tensor, scale: Any) -> Tensor:
    """`loss` times `scale`, in 32 bits or more: the product of an fp16 loss would overflow."""
    if not settings.enabled:
        return loss
    if not settings.vendor and (scaled := settings.part.scale_loss(loss, scale)) is not None:
        return scaled
    part = part_of(loss)
    assert part is not None
    wide = part.magnitude(loss)
    loss = part.convert(loss, wide)
    vendor = settings.vendor
    return vendor.scale(loss, scale) if vendor else loss * part.convert(scale, wide)


class _Region(NamedTuple):
    model: Any
    last: bool


class Passes:
    """Keeps each optimizer's micro-batches apart until its step.

    Attributes:
        region: The `accumulate` that is open.
        defers: A weight on the device is left unread, because the step is expected to be fused.
    """

    def __init__(self, settings: Settings, state: Scale) -> None:
        self._settings = settings
        self._state = state
        self.tracker = Tracker(settings.part, settings.enabled)
        self._unassigned = Batches()
        self._waiting: dict[frozenset[int], Batches] = {}
        self._steps = 0
        self.region: _Region | None = None
        self.defers = True

    def count(self) -> int:
        """How many micro-batches wait for a step."""
        return sum(len(each.shares) for each in (self._unassigned, *self._waiting.values()))

    def _of_model(self, model: Any) -> list[Batches]:
        return [each for each in self._waiting.values() if each.model is model]

    def scale_in_use(self) -> Any:
        """The scale of the micro-batches that a loss would join."""
        batches = self._of_model(self.region.model) if self.region else [self._from_backward()]
        return batches[0].scale if batches and batches[0].shares else self._state.current()

    @contextmanager
    def accumulate(self, model: Any, every: int, last: bool) -> Iterator[None]:
        if self.region is not None:
            raise InvalidValueError(
                "scaler.accumulate cannot be nested. Give each model a region of its own, in turn."
            )
        done = max((len(each.shares) for each in self._of_model(model)), default=0)
        region = self.region = _Region(model, last or done + 1 >= every)
        steps = self._steps
        try:
            with no_sync(model, not region.last):
                yield
        finally:
            self.region = None
        if region.last and self._steps != steps and self._of_model(model):
            raise InvalidValueError(
                "An optimizer that had micro-batches under this model was not stepped in the last "
                "one. Step it in every region, or give each optimizer a region with its own model."
            )

    def _from_backward(self) -> Batches:
        if self.tracker.all_cleared(self._unassigned):
            self._unassigned = Batches()
        return self._unassigned

    def batches_for(self, optimizers: Sequence[Any]) -> Batches:
        """The micro-batches that the optimizers' next step takes."""
        unassigned = self._from_backward()
        if unassigned.cleared and len(optimizers) > 1:
            starts = {unassigned.start(by_id(optimizer_parameters(each))) for each in optimizers}
            if len(starts) > 1:
                raise InvalidValueError(
                    "Only some of these optimizers were cleared since the step began, so they hold "
                    "different micro-batches. Call zero_grad on all of them, or on none."
                )
        waiting = self._waiting.get(frozenset(map(id, optimizers))) if self._waiting else None
        if unassigned.shares and (waiting or self.region):
            raise InvalidValueError(_ONE_WAY)
        if waiting and self.tracker.all_cleared(waiting):
            self.finish(waiting)
            raise InvalidValueError(
                "The gradients were cleared in the middle of scaler.accumulate, so its "
                "micro-batches are lost. Leave out optimizer.zero_grad(): step clears them. To "
                "step early, as at the end of an epoch, pass last=True."
            )
        return waiting or unassigned

    def finish(self, batches: Batches) -> None:
        """Forget micro-batches that a step has taken."""
        if batches is self._unassigned:
            self._unassigned = Batches()
        else:
            self._waiting = {
                key: each for key, each in self._waiting.items() if each is not batches
            }

    def abandon(self) -> None:
        """Forget the micro-batches whose gradients the user has cleared."""
        for batches in [self._unassigned, *self._waiting.values()]:
            if self.tracker.all_cleared(batches):
                self.finish(batches)

    def backward(self, loss: Tensor, weight: Any) -> None:
        check_loss(loss)
        if self.region is not None:
            raise InvalidValueError(_ONE_WAY)
        batches = self._from_backward()
        run = partial(self._run, batches, loss, self._read(weight), False)
        self.tracker.run_for_any(batches, loss, run)

    def backward_alone(
        self, optimizers: Sequence[Any], parameters: Sequence[Tensor], loss: Tensor
    ) -> Any | None:
        """Run a step's pass if it has nothing to be kept apart from, and give its loss scale.

        That holds in most loops, and skips the accounts, which cost a small model 3% of its step.
        Otherwise nothing is run, and the result is None.
        """
        if not self._steps or self.region or self._waiting or self._unassigned.shares:
            return None
        settings = self._settings
        scale = self._state.current() if settings.enabled else 1.0

        def run() -> None:
            settings.part.backward(scale_loss(settings, loss, scale))

        if not self.tracker.run_if_clear(optimizers, parameters, loss, run):
            return None
        self._steps += 1
        return scale

    def backward_for(
        self, optimizers: Sequence[Any], own: ById, loss: Tensor, weight: Any
    ) -> Batches | None:
        """Run a step's backward pass. Give all its micro-batches, unless more are to come."""
        batches, weight = self.batches_for(optimizers), self._read(weight)
        last = self.region is None or self.region.last
        self.tracker.before_step(batches, optimizers, own)
        others = [each for each in self._waiting.values() if each is not batches]
        run = partial(self._run, batches, loss, weight, last)
        self.tracker.run_for(optimizers, own, batches, others, loss, run, last)
        self._steps += 1
        self.finish(batches)
        if last:
            return batches
        assert self.region is not None
        batches.model, batches.optimizers = self.region.model, optimizers
        self._waiting[frozenset(map(id, optimizers))] = batches
        return None

    def _read(self, weight: Any) -> Any:
        if weight is None:
            return None
        part, row = self._settings.part, self._settings.row
        unread = part.unread_weight(weight, row) if self.defers and not row.is_host else None
        return check_weight(weight) if unread is None else unread

    def _run(self, batches: Batches, loss: Tensor, weight: Any, last: bool) -> None:
        settings, part = self._settings, self._settings.part
        if not self._steps:
            warn_if_precision_unused()
        if settings.enabled and not batches.shares:
            batches.scale = self._state.current() if last else self._state.frozen()
        scaled = scale_loss(settings, loss, batches.scale)
        share = batches.add(weight, last, lambda number: part.scalar(number, loss))
        try:
            if not isinstance(share, float):
                # Alone, a weight of 0 skips the step, whatever the gradients hold.
                alone = last and len(batches.shares) == 1 and get_topology().data_size == 1
                if alone:
                    part.backward(scaled)
                else:
                    part.backward_share(scaled, share)
            elif share:
                part.backward(scaled if share == 1 else scaled * share)
            else:
                part.backward_nothing(scaled)
        except BaseException:  # A caller who goes on, as after running out of memory.
            batches.shares.pop()
            raise
