"""Which backward passes each `.grad` holds, so that a step takes its own and no others.

A backward pass writes to every parameter that its loss reaches, whichever optimizer has it: a
generator's loss leaves gradients in its critic. So a scaler watches the parameters that it has been
shown, and each of its calls reads their notes (`notes.py`) first, and writes new ones after:

    call      before its pass                             after it
    step      drops leftovers, refuses others' gradients  LEFTOVER on others' parameters
    backward  drops leftovers, refuses others' PENDING    PENDING on all that the loss reached
    scale     drops leftovers                             no note, which means the script's own
    unscale   refuses what needs another divisor          UNSCALED on its own, UNUSED on others
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import optimizer_parameters
from polyaccel_torch.step import graphs, notes
from polyaccel_torch.step.notes import LEFTOVER, PENDING, UNSCALED, UNUSED, ById, Note, by_id
from polyaccel_torch.step.pending import PendingStep
from polyaccel_torch.step.scale import LossScale

_steps_in_process = 0  # Of all scalers. It shows whether another has stepped since this one did.


class _KnownOptimizer(NamedTuple):
    """An optimizer, and the other parameters that its first loss reached.

    Those are held strongly: `Module.to` cannot swap the contents of a tensor with a weak reference.
    """

    optimizer: ref[Any]
    also_reaches: ById | None


class _LastStep(NamedTuple):
    """A scaler's last step: its number in the process, and what it stepped."""

    number: int
    optimizer_ids: list[int]
    parameter_count: int


def _have_no_grads(parameters: Iterable[Tensor]) -> bool:
    for parameter in parameters:  # noqa: SIM110  # `all` takes half as long again.
        if parameter.grad is not None:
            return False
    return True


def _without(parameters: ById, keys: Iterable[int]) -> ById:
    rest = parameters.copy()
    for key in parameters.keys() & keys:
        del rest[key]
    return rest


def _notes_after_dropping(parameters: ById) -> dict[int, Note]:
    return notes.read(notes.drop_leftovers(parameters.values()))


class Tracker:
    """Runs one scaler's backward passes, and notes what they leave in `.grad`."""

    def __init__(self, scale: LossScale) -> None:
        self._scale = scale
        self._known: dict[int, _KnownOptimizer] = {}
        self._last_step: _LastStep | None = None
        self._script_ran_backward = False  # On a loss from `scale`, since the last step.
        self._reached_by_script: ById = {}  # By such losses, until it is stepped or unscaled.
        self._only_unscales = False  # The script steps by itself, so `scale` need walk no graph.

    # What is watched.

    def _remember(self, optimizers: Sequence[Any], also_reaches: ById | None) -> None:
        for each in optimizers:
            with suppress(TypeError):  # A class with slots stays unknown.
                self._known[id(each)] = _KnownOptimizer(ref(each), also_reaches)

    def _entry(self, optimizer: Any) -> _KnownOptimizer | None:
        entry = self._known.get(id(optimizer))
        return entry if entry and entry.optimizer() is optimizer else None

    def _watched(self, but: Sequence[Any] = ()) -> ById:
        """The parameters of the live optimizers, and those that the script's own passes reach."""
        watched = dict(self._reached_by_script)
        for key in self._known.keys() - map(id, but):
            if (optimizer := self._known[key].optimizer()) is None:
                del self._known[key]
            else:
                watched.update(by_id(optimizer_parameters(optimizer)))
        return watched

    def _also_reached(
        self, optimizers: Sequence[Any], parameters: Sequence[Tensor], loss: Tensor
    ) -> ById:
        """The others' parameters that these optimizers' first loss reached. Only it is walked."""
        entry = self._entry(optimizers[0])
        if entry is not None and entry.also_reaches is not None:
            return entry.also_reaches
        others = _without(by_id(graphs.reach(loss).parameters), map(id, parameters))
        self._remember(optimizers, others)
        return others

    def _take_scripts_passes(self, keys: Iterable[int]) -> None:
        """A step or an `unscale` has taken what the script's own passes left on these."""
        self._reached_by_script = _without(self._reached_by_script, keys)
        self._script_ran_backward = False

    # `scale`

    def before_scale(self, loss: Tensor) -> None:
        """Clear or note what is there, so that a gradient with no note is the script's own."""
        reached = {} if self._only_unscales else by_id(graphs.reach(loss).parameters)
        noted = _notes_after_dropping(self._watched() | reached)
        if _steps_in_process:
            new = _without(reached, self._reached_by_script)
            unseen = [new[key] for key in notes.unexplained(new, noted)]
            notes.write(unseen, Note(UNUSED, summable=not self._scale.enabled))
        self._reached_by_script.update(reached)
        self._script_ran_backward = True

    # `backward`

    def run_micro_batch(self, pending: PendingStep, loss: Tensor, run: Callable[[], None]) -> None:
        """Run the pass of `LossScaler.backward`. With no optimizer in hand, it reads the graph."""
        reach = graphs.reach(loss)
        leaves, parameters = by_id(reach.leaves), by_id(reach.parameters)
        watched = self._watched() | pending.holders | leaves
        inputs = leaves.keys() - parameters.keys()  # Their gradients are the script's to clear.
        noted = _notes_after_dropping(_without(watched, inputs))
        foreign = {key: note for key, note in noted.items() if note.serial != pending.serial}
        if any(foreign[key].kind == PENDING for key in foreign.keys() & leaves.keys()):
            notes.refuse(PENDING)
        if not self._script_ran_backward and (self._scale.enabled or _steps_in_process):
            unseen = notes.unexplained(_without(parameters, pending.holders), foreign)
            foreign.update(dict.fromkeys(unseen, Note(notes.UNSEEN)))
        snapshot = notes.Snapshot(watched)
        run()
        written = snapshot.written()
        pending.earlier.update({key: foreign[key] for key in foreign.keys() & written.keys()})
        pending.holders = notes.with_grads(pending.holders | written)
        pending.reached.append(written | parameters if reach.complete else {})
        notes.write(pending.holders.values(), Note(PENDING, pending.serial))

    # `step`

    def before_step(
        self, pending: PendingStep, optimizers: Sequence[Any], parameters: Sequence[Tensor]
    ) -> None:
        """Leave on the parameters only what this step should add to, or raise."""
        if not (held := notes.drop_leftovers(parameters)):
            return
        noted = notes.read(held)
        for note in pending.foreign_notes(by_id(parameters), noted):
            if not (note.kind == UNSCALED and note.summable and not pending.shares):
                notes.refuse(note.kind)
        # The graph of a micro-batch of `backward` may have hidden the parameters that it reached.
        if self._script_ran_backward or pending.reached:
            return
        # Unless another optimizer has stepped since, a gradient with no note is a plain backward's.
        stepped_last = self._last_step == _step_now(optimizers, parameters) or not _steps_in_process
        if (self._scale.enabled or not stepped_last) and notes.unexplained(held, noted):
            notes.refuse(notes.UNSEEN)

    def check_apart(self, loss: Tensor, hidden: PendingStep) -> None:
        """Raise if `loss` would add to micro-batches that FSDP keeps out of sight."""
        entry = self._entry(hidden.optimizers[0])
        stand_ins = (entry and entry.also_reaches) or {}
        if any(id(each) in stand_ins for each in graphs.reach(loss).parameters):
            raise errors.InvalidValueError(
                "This loss reaches a sharded model that is accumulating for another optimizer. "
                "Freeze that model with requires_grad_(False) for this forward pass."
            )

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
        expected = self._also_reached(optimizers, parameters, loss)
        if self._script_ran_backward or self._reached_by_script:
            self._take_scripts_passes(map(id, parameters))
        _steps_in_process += 1
        self._last_step, self._only_unscales = _step_now(optimizers, parameters), False
        others = expected | pending.holders
        if len(self._known) > len(optimizers) or self._reached_by_script:
            others |= self._watched(but=optimizers)
        if others:
            summable = last and not pending.shares and not self._scale.enabled
            _run_beside(_without(others, map(id, parameters)), expected, pending, run, summable)
        else:
            run()
        if not last:
            pending.holders = notes.with_grads(by_id(parameters))
            notes.write(pending.holders.values(), Note(PENDING, pending.serial))

    # `unscale`

    def before_unscale(self, pending: PendingStep, optimizers: Sequence[Any], own: ById) -> None:
        """Raise unless one divisor is right for all that the gradients of `own` hold."""
        self._remember([each for each in optimizers if not self._entry(each)], None)
        has_own_passes = pending.shares or self._script_ran_backward
        noted = _notes_after_dropping(own) if has_own_passes else notes.read(own)
        for note in pending.foreign_notes(own, noted):
            if not note.summable or len(pending.shares) > 1:
                notes.refuse(note.kind)

    def after_unscale(self, pending: PendingStep, own: ById) -> None:
        """Note what is now unscaled, and what the same passes left for other optimizers."""
        watched = self._watched()
        unused = _without(_without(watched, notes.read(watched)) | pending.holders, own)
        summable = len(pending.shares) < 2
        notes.write(unused.values(), Note(UNUSED, pending.serial, summable))
        for key in pending.earlier.keys() & unused.keys():
            notes.write([unused[key]], Note(UNUSED, 0, summable and pending.earlier[key].summable))
        notes.write(own.values(), Note(UNSCALED, pending.serial, not self._scale.enabled))
        pending.holders = {}
        self._take_scripts_passes(own)
        self._only_unscales = self._last_step is None


def _step_now(optimizers: Sequence[Any], parameters: Sequence[Tensor]) -> _LastStep:
    return _LastStep(_steps_in_process, list(map(id, optimizers)), len(parameters))


def _run_beside(
    others: ById, expected: ById, pending: PendingStep, run: Callable[[], None], summable: bool
) -> None:
    """Run a step's pass, and note what it leaves on `others`, which are not its parameters.

    Micro-batches that they hold for their own step are set aside meanwhile. `expected` are those
    that this optimizer's first loss reached.
    """
    leftover = Note(LEFTOVER, 0, summable)
    if _have_no_grads(others.values()):
        try:
            return run()
        finally:
            notes.write(others.values(), leftover)
    noted, set_aside = notes.read(others), {}
    for key, note in noted.items():
        if note.kind == PENDING and note.serial != pending.serial:
            # A copy, since DDP writes to the bucket of which a gradient may be a view.
            set_aside[key], others[key].grad = others[key].grad.clone(), None
    snapshot = notes.Snapshot(others)
    unnoted = snapshot.before.keys() - noted.keys()
    buffers = notes.zeros({key: others[key] for key in unnoted & expected.keys()})
    try:
        run()
    finally:
        written = _without(snapshot.written(), set_aside)
        for key, grad in set_aside.items():
            others[key].grad = grad
            notes.write([others[key]], noted[key])
        for key, parameter in written.items():
            added = _with_leftover(noted.get(key), key in buffers, summable)
            notes.write([parameter], added if key in snapshot.before else leftover)
    # If the last loss is not of their kind, these were meant for another optimizer.
    missed = pending.holders.keys() & others.keys() - written.keys() - set_aside.keys()
    notes.write([others[key] for key in missed], Note(LEFTOVER if written else UNUSED))


def _with_leftover(earlier: Note | None, is_buffer: bool, summable: bool) -> Note:
    """The note of a gradient that another optimizer's pass has added to."""
    kind, _, was_summable = earlier or Note(UNUSED, 0, True)
    kind = {PENDING: LEFTOVER, UNSCALED: UNUSED}.get(kind, kind)
    return Note(notes.LEFTOVER_IN_BUFFER if is_buffer else kind, 0, summable and was_summable)
