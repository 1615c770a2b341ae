"""`LossScaler.unscale`, which may be called for several optimizers after one backward pass."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from polyaccel.errors import InvalidValueError
from polyaccel.plugin.gradients import Tensor
from polyaccel.tensors.gradients.inputs import GradSet
from polyaccel.training.precision import notes, stepping
from polyaccel.training.precision.accumulation import check_weight
from polyaccel.training.precision.backward import Passes
from polyaccel.training.precision.optimizers import optimizers_in
from polyaccel.training.precision.scale import Scale, Settings
from polyaccel.training.precision.stepping import Clipping, Unscaled
from polyaccel.training.precision.tracking import Batches, ById, by_id, check_all_reached, refuse


@dataclass
class _Round:
    """The calls since the last loss was scaled. They share its scale, and update it as one step.

    Attributes:
        before: The scaler's state before the first.
        finite: Whether all so far had finite gradients.
        done: The ids of the parameters that they unscaled.
    """

    batches: Batches
    before: tuple[Any, ...]
    finite: Any = None
    done: set[int] = field(default_factory=set)


class Unscaler:
    """Divides gradients by what their losses were multiplied by, and updates the scale."""

    def __init__(self, settings: Settings, state: Scale, passes: Passes) -> None:
        self._settings = settings
        self._state = state
        self._passes = passes
        # For each graph or replica that has scaled a loss; None until its first unscale.
        self._rounds: dict[Hashable, _Round | None] = {}

    def open(self) -> None:
        """A loss was scaled, so a new round starts."""
        self._rounds[self._settings.part.context()] = None

    def close(self) -> None:
        self._rounds.pop(None, None)

    def _joined(self, context: Hashable, found: GradSet, own: ById) -> _Round | None:
        """The round that this call continues, if any."""
        earlier = self._rounds.get(context)
        # A graph scales losses whenever it runs, unseen from here.
        if earlier is None or (context is None and len(self._rounds) > 1):
            return None
        with_gradient = by_id(found.params or ()).keys()
        if earlier.done & with_gradient and self._settings.enabled:
            refuse(notes.UNSCALED)
        averaged = len(earlier.batches.shares) > 1
        if not self._settings.enabled and (not averaged or (own and earlier.done >= with_gradient)):
            return None
        expected = notes.Note(notes.UNUSED, earlier.batches.serial, False)
        if averaged and any(notes.last_written(grad) != expected for grad in found.grads):
            raise InvalidValueError(
                "It is unclear whether these gradients hold the micro-batches that the last "
                "unscale averaged. Pass all the optimizers in one call, as a list."
            )
        return earlier

    def unscale(self, found: GradSet, clipping: Clipping, weights: Sequence[Tensor]) -> Unscaled:
        settings, passes, context = self._settings, self._passes, self._settings.part.context()
        tracked = found.params is not None and not found.is_traced()
        own = by_id(found.items) if tracked else {}
        optimizers = optimizers_in(found.given) if tracked else ()
        batches = passes.batches_for(optimizers)
        current = None if batches.shares else self._joined(context, found, own)
        current = current or _Round(batches, self._state.read() if settings.enabled else ())
        batches = current.batches
        if tracked:
            passes.tracker.before_unscale(batches, optimizers, own)
            found.refresh()
        passes.finish(batches)
        scale, total = current.before[0] if settings.enabled else 1.0, 1.0
        if batches.shares:
            like = next(iter(found.items), None)
            mean = batches.total(batches.start(own), lambda each: settings.part.scalar(each, like))
            scale, total = batches.scale, check_weight(mean) or 1.0
        if tracked and found.grads:
            check_all_reached(batches, own)

        grads, norm, accepted = stepping.unscale_and_clip(
            settings, found, scale, total, clipping, weights
        )
        finite = norm < math.inf
        if settings.enabled:
            finite = finite if accepted else finite & False
            finite = stepping.all_finite_everywhere(settings, found, norm, finite)
            current.finite = finite if current.finite is None else current.finite & finite
            self._state.update(current.before, current.finite)
        if tracked or batches.holders:
            passes.tracker.after_unscale(batches, own)
            current.done.update(own)
        if context in self._rounds or batches.shares:
            self._rounds[context] = current
        return Unscaled(found.rebuild(grads), norm, finite)
