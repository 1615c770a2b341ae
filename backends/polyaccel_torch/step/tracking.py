"""Which backward passes each `.grad` holds, so that a step takes its own and no others.

A backward pass writes to every parameter that its loss reaches, whichever optimizer has it. So a
scaler watches the parameters that it has been shown: those of its optimizers, and those that an
optimizer's first loss reached. It notes what its passes leave on them. A gradient that an unwatched
pass may have left is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn
from weakref import ref

from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import optimizer_parameters
from polyaccel.plugin.precision import StepSetup
from polyaccel_torch import private
from polyaccel_torch.step import graphs, notes
from polyaccel_torch.step.accumulation import Accumulation
from polyaccel_torch.step.notes import LEFTOVERS, PENDING, UNSCALED, UNUSED, ById, Note, by_id
from polyaccel_torch.step.scale import LossScale

_TOGETHER = "To step several optimizers on one loss, pass them in one call, as a list."
_INTERLEAVED = (
    "To accumulate for two optimizers in turn, give every loss to step, inside scaler.accumulate."
)
_UNSEEN = "unseen"
_REFUSALS = {
    PENDING: f"micro-batches of another optimizer or scaler. {_INTERLEAVED}",
    UNSCALED: "gradients that were unscaled already. Unscale them once for each step.",
    UNUSED: f"gradients from before the last step or unscale, which did not use them. {_TOGETHER}",
    _UNSEEN: "gradients from another optimizer's step, which did not use them, or from a plain "
    "loss.backward(). To add a loss of your own, call scaler.scale(loss).backward().",
    **dict.fromkeys(LEFTOVERS, f"gradients from another optimizer's step. {_TOGETHER}"),
}

Stamps = dict[int, tuple[Tensor, int]]
"""By a parameter's id, its gradient and how often that has been written to."""

_steps_in_process = 0  # Of all scalers. It shows whether another has stepped since this one did.


def refuse(kind: str) -> NoReturn:
    raise errors.InvalidValueError(
        f"These parameters hold {_REFUSALS[kind]} If they are not wanted, call "
        "optimizer.zero_grad() before the backward pass."
    )


def _have_no_grads(parameters: Iterable[Tensor]) -> bool:
    for parameter in parameters:  # noqa: SIM110  # `all` takes half as long again.
        if parameter.grad is not None:
            return False
    return True


def _with_grads(parameters: ById) -> ById:
    return {key: each for key, each in parameters.items() if each.grad is not None}


def _stamps(parameters: ById) -> Stamps:
    return {
        key: (each.grad, private.grad_version(each.grad))
        for key, each in _with_grads(parameters).items()
    }


def _written_since(before: Stamps, parameters: ById) -> ById:
    return {
        key: parameters[key]
        for key, (grad, version) in _stamps(parameters).items()
        if key not in before or before[key][0] is not grad or before[key][1] != version
    }


def _drop_leftovers(parameters: ById) -> dict[int, Note]:
    """Clear what other optimizers' steps left, and give the remaining notes."""
    found = notes.read(parameters)
    for key, note in list(found.items()):
        if note.kind == notes.LEFTOVER:
            parameters[key].grad = None
        elif note.kind == notes.LEFTOVER_IN_BUFFER:
            parameters[key].grad.detach().zero_()
            notes.write([parameters[key]], Note(notes.ZEROED))
        else:
            continue
        del found[key]
    return found


def _unexplained(parameters: ById, found: dict[int, Note]) -> set[int]:
    """The ids of those that hold a gradient with no note."""
    held = {key: each for key, each in _with_grads(parameters).items() if key not in found}
    return held.keys() - notes.zeros(held) if held else set()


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
                    f"parameters, so the step was dropped. {_INTERLEAVED}"
                )


class _KnownOptimizer(NamedTuple):
    """An optimizer, and the other parameters that its first loss reached.

    Those are held strongly: `Module.to` cannot swap the contents of a tensor with a weak reference.
    """

    optimizer: ref[Any]
    also_reaches: ById | None


class Tracker:
    """Runs one scaler's backward passes, and notes what they leave in `.grad`.

    Attributes:
        by_hand: Since the last step, `scale` gave a loss whose backward pass the script runs.
    """

    def __init__(self, scale: LossScale) -> None:
        self._scale = scale
        self._known: dict[int, _KnownOptimizer] = {}
        self._scaled_for: ById = {}  # What those losses reach, until it is stepped or unscaled.
        self._only_unscales = False  # The script steps by itself, so `scale` need walk no graph.
        # At its last step: the steps in the process, the optimizers' ids, the parameters' number.
        self._last_step: tuple[int, list[int], int] | None = None
        self.by_hand = False

    def _remember(self, optimizers: Sequence[Any], also_reaches: ById | None) -> None:
        for each in optimizers:
            with suppress(TypeError):  # A class with slots stays unknown.
                self._known[id(each)] = _KnownOptimizer(ref(each), also_reaches)

    def _entry(self, optimizer: Any) -> _KnownOptimizer | None:
        entry = self._known.get(id(optimizer))
        return entry if entry and entry.optimizer() is optimizer else None

    def _watched(self, but: Sequence[Any] = ()) -> ById:
        """The parameters of the live optimizers, and those that `scale` was called for."""
        watched = dict(self._scaled_for)
        for key in self._known.keys() - map(id, but):
            if (optimizer := self._known[key].optimizer()) is None:
                del self._known[key]
            else:
                watched.update(by_id(optimizer_parameters(optimizer)))
        return watched

    def _release(self, parameters: Sequence[Tensor]) -> None:
        """A step or an `unscale` has taken what the script's own passes left on these."""
        for key in self._scaled_for.keys() & map(id, parameters):
            del self._scaled_for[key]
        self.by_hand = False

    def before_scale(self, loss: Tensor) -> None:
        """Clear or note what is there, so that a gradient with no note is the script's own."""
        watched = self._watched()
        reached = {} if self._only_unscales else by_id(graphs.reach(loss).parameters)
        found = _drop_leftovers(watched | reached)
        if _steps_in_process:
            new = {key: each for key, each in reached.items() if key not in self._scaled_for}
            unseen = [new[key] for key in _unexplained(new, found)]
            notes.write(unseen, Note(UNUSED, 0, not self._scale.enabled))
        self._scaled_for.update(reached)
        self.by_hand = True

    def run_micro_batch(self, pending: PendingStep, loss: Tensor, run: Callable[[], None]) -> None:
        """Run the pass of `LossScaler.backward`. With no optimizer in hand, it reads the graph."""
        reach = graphs.reach(loss)
        leaves, reached_parameters = by_id(reach.leaves), by_id(reach.parameters)
        watched = self._watched() | pending.holders | leaves
        inputs = leaves.keys() - reached_parameters.keys()  # Theirs are the script's to clear.
        found = _drop_leftovers({key: each for key, each in watched.items() if key not in inputs})
        found = {key: note for key, note in found.items() if note.serial != pending.serial}
        if any(found[key].kind == PENDING for key in found.keys() & leaves.keys()):
            refuse(PENDING)
        alone_so_far = not self._scale.enabled and not _steps_in_process
        if not (self.by_hand or alone_so_far):
            new = {k: each for k, each in reached_parameters.items() if k not in pending.holders}
            found.update(dict.fromkeys(_unexplained(new, found), Note(_UNSEEN)))
        before = _stamps(watched)
        run()
        reached = _written_since(before, watched)
        pending.earlier.update({key: found[key] for key in found.keys() & reached.keys()})
        pending.holders = _with_grads(pending.holders | reached)
        pending.reached.append(reached | reached_parameters if reach.complete else {})
        notes.write(pending.holders.values(), Note(PENDING, pending.serial))

    def _takes_plain_backward(self, optimizers: Sequence[Any], size: int) -> bool:
        """Whether a gradient can only be the script's own: no other optimizer has stepped since."""
        now = _steps_in_process, list(map(id, optimizers)), size
        return not self._scale.enabled and (not _steps_in_process or self._last_step == now)

    def before_step(
        self, pending: PendingStep, optimizers: Sequence[Any], parameters: Sequence[Tensor]
    ) -> None:
        """Leave on the parameters only what this step should add to, or raise."""
        if _have_no_grads(parameters):
            return
        own = by_id(parameters)
        found = _drop_leftovers(own)
        for note in pending.foreign_notes(own, found):
            if not (note.kind == UNSCALED and note.summable and not pending.shares):
                refuse(note.kind)
        # The graph of a micro-batch of `backward` may have hidden the parameters that it reached.
        if self.by_hand or pending.reached or self._takes_plain_backward(optimizers, len(own)):
            return
        if _unexplained(own, found):
            refuse(_UNSEEN)

    def run_step(
        self,
        pending: PendingStep,
        optimizers: Sequence[Any],
        parameters: Sequence[Tensor],
        loss: Tensor,
        run: Callable[[], None],
        last: bool,
    ) -> None:
        """Run the pass of `LossScaler.step`, and note what it leaves on other parameters."""
        global _steps_in_process
        entry = self._entry(optimizers[0])
        expected = None if entry is None else entry.also_reaches
        if expected is None:
            reached = by_id(graphs.reach(loss).parameters)
            expected = {key: reached[key] for key in reached.keys() - map(id, parameters)}
            self._remember(optimizers, expected)
        if self.by_hand or self._scaled_for:
            self._release(parameters)
        _steps_in_process += 1
        self._last_step = _steps_in_process, list(map(id, optimizers)), len(parameters)
        self._only_unscales = False
        if expected or len(self._known) > len(optimizers) or self._scaled_for or pending.holders:
            others = self._watched(but=optimizers) | expected | pending.holders
            for key in others.keys() & map(id, parameters):
                del others[key]
            summable = last and not pending.shares and not self._scale.enabled
            self._run_beside(others, expected, pending, run, summable)
        else:
            run()
        if not last:
            pending.holders = _with_grads(by_id(parameters))
            notes.write(pending.holders.values(), Note(PENDING, pending.serial))

    def _run_beside(
        self,
        others: ById,
        expected: ById,
        pending: PendingStep,
        run: Callable[[], None],
        summable: bool,
    ) -> None:
        """Run a pass, and note what it leaves on `others`, which are not this step's parameters.

        Micro-batches that they hold for their own step are set aside meanwhile. `expected` are
        those that this optimizer's first loss reached.
        """
        leftover = Note(notes.LEFTOVER, 0, summable)
        if _have_no_grads(others.values()):
            try:
                return run()
            finally:
                notes.write(others.values(), leftover)
        found, set_aside = notes.read(others), {}
        for key, note in found.items():
            if note.kind == PENDING and note.serial != pending.serial:
                # A copy, since DDP writes to the bucket of which a gradient may be a view.
                set_aside[key], others[key].grad = others[key].grad.clone(), None
        before = _stamps(others)
        unnoted = before.keys() - found.keys()
        buffers = notes.zeros({key: others[key] for key in unnoted & expected.keys()})
        try:
            run()
        finally:
            for key, grad in set_aside.items():
                others[key].grad = grad
                notes.write([others.pop(key)], found[key])
            reached = _written_since(before, others)
            for key, parameter in reached.items():
                added = _with_leftover(found.get(key), key in buffers, summable)
                notes.write([parameter], added if key in before else leftover)
        # If the last loss is not of their kind, these were meant for another optimizer.
        missed = [others[key] for key in pending.holders.keys() & others.keys() - reached.keys()]
        notes.write(missed, Note(notes.LEFTOVER if reached else UNUSED))

    def check_apart(self, loss: Tensor, hidden: PendingStep) -> None:
        """Raise if `loss` would add to micro-batches that FSDP keeps out of sight."""
        entry = self._entry(hidden.optimizers[0])
        stand_ins = (entry and entry.also_reaches) or {}
        if any(id(each) in stand_ins for each in graphs.reach(loss).parameters):
            raise errors.InvalidValueError(
                "This loss reaches a sharded model that is accumulating for another optimizer. "
                "Freeze that model with requires_grad_(False) for this forward pass."
            )

    def before_unscale(self, pending: PendingStep, optimizers: Sequence[Any], own: ById) -> None:
        """Raise unless one divisor is right for all that the gradients of `own` hold."""
        self._remember([each for each in optimizers if not self._entry(each)], None)
        found = _drop_leftovers(own) if pending.shares or self.by_hand else notes.read(own)
        for note in pending.foreign_notes(own, found):
            if not note.summable or len(pending.shares) > 1:
                refuse(note.kind)

    def after_unscale(self, pending: PendingStep, own: ById) -> None:
        """Note what is now unscaled, and what the same passes left for other optimizers."""
        others = self._watched()
        noted = notes.read(others)
        unused = {key: each for key, each in others.items() if key not in noted} | pending.holders
        note = Note(UNUSED, pending.serial, len(pending.shares) < 2)
        notes.write((each for key, each in unused.items() if key not in own), note)
        for key in pending.earlier.keys() & unused.keys() - own.keys():
            summable = note.summable and pending.earlier[key].summable
            notes.write([unused[key]], Note(UNUSED, 0, summable))
        notes.write(own.values(), Note(UNSCALED, pending.serial, not self._scale.enabled))
        pending.holders = {}
        self._release(list(own.values()))
        self._only_unscales = self._last_step is None


def _with_leftover(earlier: Note | None, is_buffer: bool, summable: bool) -> Note:
    """The note of a gradient that another optimizer's pass has added to."""
    kind, _, was_summable = earlier or Note(UNUSED, 0, True)
    kind = {PENDING: notes.LEFTOVER, UNSCALED: UNUSED}.get(kind, kind)
    return Note(notes.LEFTOVER_IN_BUFFER if is_buffer else kind, 0, summable and was_summable)
