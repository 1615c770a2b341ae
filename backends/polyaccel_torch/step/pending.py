"""The micro-batches that wait for a step, and the gradients that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import StepSetup
from polyaccel_torch.step import notes
from polyaccel_torch.step.accumulation import Accumulation
from polyaccel_torch.step.notes import ById, Note, by_id


class PendingStep(Accumulation):
    """An accumulation, and the gradients that hold it.

    Attributes:
        holders: The parameters whose `.grad` holds its micro-batches.
        earlier: The notes that were on those gradients before its passes added to them.
        reached: For each micro-batch of `backward`, the parameters that it reached, if known.
        cleared: For each `zero_grad` between its micro-batches: how many had run, the ids of the
            holders that were cleared, and the ids of the rest.
        model: What `accumulate` was given.
        optimizers: What the steps inside it were given.
        batch: The `Loader`'s batch of the last micro-batch.
    """

    def __init__(self, setup: StepSetup) -> None:
        super().__init__(setup)
        self.holders: ById = {}
        self.earlier: dict[int, Note] = {}
        self.reached: list[ById] = []
        self.cleared: list[tuple[int, set[int], set[int]]] = []
        self.model: Any = None
        self.optimizers: Sequence[Any] = ()
        self.batch: Any = None

    def first_held_by(self, parameters: Iterable[Tensor]) -> int:
        """The first micro-batch that these parameters' gradients still hold."""
        for index, gone, kept in reversed(self.cleared):
            own = by_id(parameters)
            if not gone.isdisjoint(own) and kept.isdisjoint(own):
                return index
        return 0

    def is_all_cleared(self) -> bool:
        """Take account of `zero_grad`. True if it left nothing of the micro-batches."""
        gone = notes.cleared(self.holders) if self.holders else None
        if not gone:
            return False
        for key in gone:
            del self.holders[key]
            self.earlier.pop(key, None)
        self.cleared.append((len(self.shares), gone, set(self.holders)))
        return not self.holders

    def foreign_notes(self, own: ById, found: dict[int, Note]) -> list[Note]:
        """The notes of whatever else the gradients of `own` hold."""
        earlier = [note for key, note in self.earlier.items() if key in own]
        return earlier + [note for note in found.values() if note.serial != self.serial]

    def check_all_reached(self, parameters: Sequence[Tensor]) -> None:
        """Raise if a micro-batch would count in the mean, though it was for other parameters."""
        for reached in self.reached[self.first_held_by(parameters) :]:
            # FSDP's leaves stand in for the parameters, and hold no gradient in the end.
            stand_in = any(parameter.grad is None for parameter in reached.values())
            if reached and not stand_in and reached.keys().isdisjoint(map(id, parameters)):
                for parameter in parameters:
                    parameter.grad = None
                raise errors.InvalidValueError(
                    "A loss that was given to backward reached none of this optimizer's "
                    f"parameters, so the step was dropped. {notes.IN_TURN}"
                )
