"""Which backward passes each `.grad` holds, so that a step takes its own and no others.

A backward pass writes to every parameter that its loss reaches, whichever optimizer has it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, NoReturn

from polyaccel.errors import InvalidValueError
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Precision, Reach
from polyaccel.training.precision import notes
from polyaccel.training.precision.accumulation import Accumulation
from polyaccel.training.precision.notes import LEFTOVERS, PENDING, UNSCALED, UNUSED, Note
from polyaccel.training.precision.optimizers import KNOWN

ById = dict[int, Tensor]

_TOGETHER = "To step several optimizers on one loss, pass them in one call, as a list."
_INTERLEAVED = (
    "To accumulate for two optimizers in turn, give every loss to step, inside scaler.accumulate."
)
_REFUSALS = {
    PENDING: f"micro-batches of another optimizer or scaler. {_INTERLEAVED}",
    UNSCALED: "gradients that were unscaled already. Unscale them once for each step.",
    UNUSED: f"gradients from before the last step or unscale, which did not use them. {_TOGETHER}",
    **dict.fromkeys(LEFTOVERS, f"gradients from another optimizer's step. {_TOGETHER}"),
}


def refuse(kind: str) -> NoReturn:
    raise InvalidValueError(
        f"These parameters hold {_REFUSALS[kind]} If they are not wanted, call "
        "optimizer.zero_grad() before the backward pass."
    )


def by_id(parameters: Sequence[Tensor]) -> ById:
    return dict(zip(map(id, parameters), parameters, strict=True))


def have_no_grads(parameters: Iterable[Tensor]) -> bool:
    for parameter in parameters:  # noqa: SIM110  # `all` takes half as long again.
        if parameter.grad is not None:
            return False
    return True


class Batches(Accumulation):
    """An accumulation, and the gradients that hold it.

    Attributes:
        holders: The parameters that have them.
        mixed: The notes of those which had a gradient before.
        reached: For each micro-batch of `backward`, the parameters that it reached, if known.
        cleared: Where the user cleared some: the next micro-batch, their ids, the others' ids.
        leaves: The ids of the graphs' leaves, which under FSDP hide the gradients.
        model: What `accumulate` was given.
        optimizers: What the steps inside it were given.
    """

    def __init__(self) -> None:
        super().__init__()
        self.holders: ById = {}
        self.mixed: dict[int, Note] = {}
        self.reached: list[ById] = []
        self.cleared: list[tuple[int, set[int], set[int]]] = []
        self.leaves: set[int] = set()
        self.model: Any = None
        self.optimizers: Sequence[Any] = ()

    def start(self, own: ById) -> int:
        """The first micro-batch that the gradients of `own` still hold."""
        for index, gone, kept in reversed(self.cleared):
            if not gone.isdisjoint(own) and kept.isdisjoint(own):
                return index
        return 0


class Tracker:
    """Runs one scaler's backward passes, and notes what they leave in `.grad`.

    Attributes:
        by_hand: Since the last step, `scale` gave a loss whose backward pass the user runs.
    """

    def __init__(self, part: Precision, scaling: bool) -> None:
        self._part = part
        self._scaling = scaling
        self._served: set[int] = set()
        self.by_hand = False

    def all_cleared(self, batches: Batches) -> bool:
        """Take account of `zero_grad`. True if it left nothing of the micro-batches."""
        gone = notes.cleared(self._part, batches.holders) if batches.holders else None
        if not gone:
            return False
        for key in gone:
            del batches.holders[key]
            batches.mixed.pop(key, None)
        batches.cleared.append((len(batches.shares), gone, set(batches.holders)))
        return not batches.holders

    def drop_leftovers(self, parameters: ById) -> dict[int, Note]:
        """Clear what other optimizers' steps left, and give the remaining notes."""
        found = notes.read(self._part, parameters.values())
        for key, note in found.items():
            if note.kind == notes.LEFTOVER:
                parameters[key].grad = None
            elif note.kind == notes.LEFTOVER_IN_BUFFER:
                notes.zero(self._part, parameters[key].grad)
        return {key: note for key, note in found.items() if note.kind not in LEFTOVERS}

    def _unexplained(self, parameters: ById, found: dict[int, Note]) -> set[int]:
        """New parameters with a gradient that an earlier step may have left, unseen."""
        if not KNOWN.unwatched or self.by_hand:
            return set()
        new = parameters.keys() - self._served - found.keys()
        held = {key: parameters[key] for key in new if parameters[key].grad is not None}
        return held.keys() - notes.zeros(self._part, held)

    def before_step(self, batches: Batches, optimizers: Sequence[Any], own: ById) -> None:
        """Leave in `own` only what this step should add to, or raise."""
        found = self.drop_leftovers(own)
        if KNOWN.add(optimizers):
            if not batches.shares and self._unexplained(own, found):
                KNOWN.remove(optimizers)
                refuse(UNUSED)
            self._served.update(own)
        for note in self._foreign(batches, own, found):
            if not (note.kind == UNSCALED and note.summable and not batches.shares):
                refuse(note.kind)

    def before_unscale(self, batches: Batches, optimizers: Sequence[Any], own: ById) -> None:
        """Raise unless one divisor is right for all that the gradients of `own` hold."""
        KNOWN.add(optimizers)
        if batches.shares or self.by_hand:
            found = self.drop_leftovers(own)
        else:
            found = notes.read(self._part, own.values())
        for note in self._foreign(batches, own, found):
            if not note.summable or len(batches.shares) > 1:
                refuse(note.kind)

    def _foreign(self, batches: Batches, own: ById, found: dict[int, Note]) -> list[Note]:
        earlier = [note for key, note in batches.mixed.items() if key in own]
        return earlier + [note for note in found.values() if note.serial != batches.serial]

    def after_unscale(self, batches: Batches, own: ById) -> None:
        part = self._part
        others = by_id(KNOWN.parameters())
        noted = notes.read(part, others.values())
        unused = {key: each for key, each in others.items() if key not in noted} | batches.holders
        note = Note(UNUSED, batches.serial, len(batches.shares) < 2)
        notes.write(part, (each for key, each in unused.items() if key not in own), note)
        for key in batches.mixed.keys() & unused.keys() - own.keys():
            summable = note.summable and batches.mixed[key].summable
            notes.write(part, [unused[key]], Note(UNUSED, 0, summable))
        notes.write(part, own.values(), Note(UNSCALED, batches.serial, not self._scaling))
        batches.holders = {}
        self._served.update(own)
        if self.by_hand:
            KNOWN.unwatched.add(self)
        self.by_hand = False

    def _stamps(self, parameters: ById) -> dict[int, tuple[Tensor, int]]:
        return {
            key: (grad, self._part.version(grad))
            for key, parameter in parameters.items()
            if (grad := parameter.grad) is not None
        }

    def _changed(self, parameters: ById, before: dict[int, tuple[Tensor, int]]) -> ById:
        return {
            key: parameter
            for key, parameter in parameters.items()
            if (grad := parameter.grad) is not None
            and (
                key not in before
                or before[key][0] is not grad
                or before[key][1] != self._part.version(grad)
            )
        }

    def run_for_any(self, batches: Batches, loss: Tensor, backward: Callable[[], None]) -> None:
        """Run a micro-batch whose optimizer is not known yet."""
        reach = self._part.reach(loss)
        leaves = by_id(reach.leaves)
        watched = by_id(KNOWN.parameters()) | batches.holders | leaves
        # An input's gradient is the user's to clear.
        inputs = {id(each) for each in reach.leaves} - by_id(reach.parameters).keys()
        found = self.drop_leftovers({k: each for k, each in watched.items() if k not in inputs})
        found = {key: note for key, note in found.items() if note.serial != batches.serial}
        if any(found[key].kind == PENDING for key in found.keys() & leaves.keys()):
            refuse(PENDING)
        new = {key: each for key, each in leaves.items() if key not in batches.holders}
        found.update(dict.fromkeys(self._unexplained(new, found), Note(UNUSED)))
        before = self._stamps(watched)
        backward()
        reached = self._changed(watched, before)
        batches.mixed.update({key: found[key] for key in found.keys() & reached.keys()})
        holders = batches.holders | reached
        batches.holders = {key: each for key, each in holders.items() if each.grad is not None}
        batches.reached.append(reached | by_id(reach.parameters) if reach.complete else {})
        notes.write(self._part, batches.holders.values(), Note(PENDING, batches.serial))

    def _is_alone(self, known: Sized, own: Sized) -> bool:
        """Whether there is no other network to watch, not even one whose optimizer is gone."""
        return not known and len(self._served) <= len(own)

    def run_if_clear(
        self,
        optimizers: Sequence[Any],
        parameters: Sequence[Tensor],
        loss: Tensor,
        backward: Callable[[], None],
    ) -> bool:
        """Run a whole step's pass if no gradient exists that it could add to. True if it ran."""
        if not KNOWN.contained.issuperset(map(id, optimizers)):
            return False
        if not have_no_grads(parameters):
            self.drop_leftovers(by_id(parameters))
            if not have_no_grads(parameters):
                return False
        known = KNOWN.parameters(but=optimizers)
        if self._is_alone(known, parameters):
            KNOWN.unwatched.add(self)
            backward()
        elif not (have_no_grads(known) and self._run_beside(known, parameters, loss, backward)):
            return False
        self.by_hand = False
        return True

    def _run_beside(
        self,
        known: list[Tensor],
        parameters: Sequence[Tensor],
        loss: Tensor,
        backward: Callable[[], None],
    ) -> bool:
        """`_run_among_others`, for a pass that starts without gradients."""
        reach, own = self._part.reach(loss), set(map(id, parameters))
        foreign = [leaf for leaf in reach.leaves if id(leaf) not in own]
        if not have_no_grads(foreign):
            return False
        try:
            backward()
        finally:
            if not have_no_grads(known):  # A graph does not show a sharded model's parameters.
                noted = own.union(map(id, foreign))
                foreign += [each for each in known if id(each) not in noted]
            notes.write(self._part, foreign, Note(notes.LEFTOVER, 0, not self._scaling))
        self._check_seen(reach, parameters)
        return True

    def _check_seen(self, reach: Reach, own: Iterable[Tensor]) -> None:
        """Take note if a pass wrote to parameters that its graph did not show."""
        leaves = set(map(id, reach.leaves))
        if not (reach.complete and have_no_grads([x for x in own if id(x) not in leaves])):
            KNOWN.unwatched.add(self)

    def run_for(
        self,
        optimizers: Sequence[Any],
        own: ById,
        batches: Batches,
        waiting: Sequence[Batches],
        loss: Tensor,
        backward: Callable[[], None],
        last: bool,
    ) -> None:
        """Run a micro-batch of `optimizers`, while those `waiting` for others stay as they are."""
        known = by_id(KNOWN.parameters(but=optimizers))
        contained = KNOWN.contained.issuperset(map(id, optimizers))
        if contained and self._is_alone(known, own) and not batches.reached:
            KNOWN.unwatched.add(self)
            backward()
        else:
            reach = self._part.reach(loss)
            self._run_among_others(own, batches, waiting, known, reach, backward, last)
            unknown = (x for x in reach.leaves if id(x) not in own and id(x) not in known)
            KNOWN.set_contained(optimizers, have_no_grads(unknown))
        self.by_hand = False
        if not last:
            batches.holders = {key: each for key, each in own.items() if each.grad is not None}
            notes.write(self._part, batches.holders.values(), Note(PENDING, batches.serial))

    def _run_among_others(
        self,
        own: ById,
        batches: Batches,
        waiting: Sequence[Batches],
        known: ById,
        reach: Reach,
        backward: Callable[[], None],
        last: bool,
    ) -> None:
        part, leaves = self._part, by_id(reach.leaves)
        if any(not other.holders and other.leaves & leaves.keys() for other in waiting):
            raise InvalidValueError(
                "This loss reaches a sharded model that is accumulating for another optimizer. "
                "Freeze that model with requires_grad_(False) for this forward pass."
            )
        batches.leaves.update(map(id, reach.parameters))
        others = {k: each for k, each in (known | batches.holders | leaves).items() if k not in own}
        found = notes.read(part, others.values())
        kept = {}
        for key, note in found.items():
            if note.kind == PENDING and note.serial != batches.serial:
                # A copy, since DDP writes to the bucket of which a gradient may be a view.
                grad = others[key].grad
                kept[key], others[key].grad = part.copy(grad) if key in leaves else grad, None
        before = self._stamps(others)
        unnoted = before.keys() - found.keys()
        buffers = notes.zeros(part, {key: others[key] for key in unnoted & leaves.keys()})
        try:
            backward()
        finally:
            for key, grad in kept.items():
                others[key].grad = grad
                notes.write(part, [others.pop(key)], found[key])
            reached = self._changed(others, before)
            lone = last and len(batches.shares) == 1 and not self._scaling
            fresh = [each for key, each in reached.items() if key not in before]
            notes.write(part, fresh, Note(notes.LEFTOVER, 0, lone))
            for key in reached.keys() & before.keys():
                note = _with_leftover(found.get(key), key in buffers, lone)
                notes.write(part, [reached[key]], note)
        # If the last loss is not of their kind, these were meant for another optimizer.
        missed = [others[key] for key in batches.holders.keys() & others.keys() - reached.keys()]
        notes.write(part, missed, Note(notes.LEFTOVER if reached else UNUSED))
        self._check_seen(reach, own.values())


def _with_leftover(earlier: Note | None, is_buffer: bool, summable: bool) -> Note:
    """The note of a gradient that another optimizer's pass has added to."""
    kind, _, was_summable = earlier or Note(UNUSED, 0, True)
    kind = {PENDING: notes.LEFTOVER, UNSCALED: UNUSED}.get(kind, kind)
    return Note(notes.LEFTOVER_IN_BUFFER if is_buffer else kind, 0, summable and was_summable)


def check_all_reached(batches: Batches, own: ById) -> None:
    """Raise if a micro-batch would count in the mean, though it was for other parameters."""
    for reached in batches.reached[batches.start(own) :]:
        # FSDP's leaves stand in for the optimizer's parameters, and hold no gradient in the end.
        stand_in = any(parameter.grad is None for parameter in reached.values())
        if reached and not stand_in and own.keys().isdisjoint(reached):
            for parameter in own.values():
                parameter.grad = None
            raise InvalidValueError(
                "A loss that was given to backward reached none of this optimizer's parameters, "
                f"so the step was dropped. {_INTERLEAVED}"
            )
