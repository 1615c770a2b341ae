"""`LossScaler.unscale`, which may be called for several networks after one scaled loss."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyaccel.distributed.collectives import all_reduce
from polyaccel.job.calls import named
from polyaccel.job.group import get_world_size
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Clipping, Steps
from polyaccel.tensors.gradients import rules
from polyaccel.tensors.gradients.clipping import clip_found, measure_found
from polyaccel.tensors.gradients.inputs import GradSet
from polyaccel.training.precision.scale import Scale


class Unscaled(NamedTuple):
    """What `LossScaler.unscale` returns.

    Attributes:
        grads: The true gradients, clipped.
        norm: Their norm before clipping, as a native scalar.
        finite: Whether to apply them, as a native scalar.
    """

    grads: Any
    norm: Tensor
    finite: Tensor


def clip(
    found: GradSet, clipping: Clipping, weights: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Tensor]:
    """The clipped gradients, and their norm before."""
    limit, mode, p = clipping
    if limit is None:
        return found.grads, measure_found(found, p)
    options = rules.Options(mode, p, False, found.params is not None)
    return clip_found(found, limit, options, weights)


@dataclass
class _Round:
    """The calls since the last loss was scaled. They share its scale, and update it as one step.

    Attributes:
        before: The scaler's state before the first.
        finite: Whether all so far had finite gradients.
    """

    before: tuple[Any, ...]
    finite: Any = None


class Unscaler:
    """Divides gradients by what their losses were multiplied by, and updates the scale."""

    def __init__(self, state: Scale) -> None:
        self._state = state
        # For each graph or replica that has scaled a loss; None until its first unscale.
        self._rounds: dict[Hashable, _Round | None] = {}

    def open(self) -> None:
        """A loss was scaled, so a new round starts."""
        self._rounds[self._state.settings.part.context()] = None

    def close(self) -> None:
        """End the round: the next `unscale` reads the scale anew."""
        self._rounds.pop(None, None)

    def _round(self) -> _Round:
        context = self._state.settings.part.context()
        earlier = self._rounds.get(context)
        # A graph scales losses whenever it runs, unseen from here.
        if earlier is not None and not (context is None and len(self._rounds) > 1):
            return earlier
        new = _Round(self._state.read())
        if context in self._rounds:
            self._rounds[context] = new
        return new

    def unscale(
        self, found: GradSet, clipping: Clipping, weights: Sequence[Tensor], steps: Steps | None
    ) -> Unscaled:
        current = self._round() if self._state.settings.enabled else None
        divisor, accepted = current.before[0] if current else 1.0, True
        parameters = None if found.params is None else found.items
        if steps is not None:
            given = found.grads if parameters is None else found.given
            divisor, accepted = steps.unscale(given, parameters, divisor)
            found.refresh()
        if found.part and found.grads and not (isinstance(divisor, float) and divisor == 1):
            grads = [found.part.canonical(grad) for grad in found.grads]
            found.grads = found.part.run(rules.multiply, None, grads, 1 / divisor)
            for parameter, grad in zip(found.params or (), found.grads, strict=False):
                found.part.assign(parameter, grad)
            found.refresh()
        clipped, norm = clip(found, clipping, weights)
        if steps is not None:
            steps.after_unscale(parameters)
        finite = norm < math.inf
        if current:
            finite = self._everywhere(found, norm, finite if accepted else finite & False)
            current.finite = finite if current.finite is None else current.finite & finite
            self._state.update(current.before, current.finite)
        return Unscaled(found.rebuild(clipped), norm, finite)

    def _everywhere(self, found: GradSet, norm: Tensor, finite: Any) -> Any:
        """Whether `finite` holds on every replica and rank."""
        precision, part = self._state.settings.part, found.part
        finite = precision.on_all_replicas(finite)
        if get_world_size() == 1 or (precision.traced_steps_agree and found.is_traced()):
            return finite
        if part is not None:
            finite = part.where(finite, part.convert(1.0, norm), part.convert(0.0, norm))
        with named("LossScaler"):
            return all_reduce(finite, "min") > 0
