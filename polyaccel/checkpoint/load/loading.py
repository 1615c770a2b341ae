"""`load_checkpoint` and `resume`: find, match and verify on every rank, and only then change."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, SupportsIndex

from polyaccel.checkpoint.find.attempts import open_and_verify
from polyaccel.checkpoint.find.opening import check_step, explained_if_changed, find_latest_step
from polyaccel.checkpoint.format.source import Source
from polyaccel.checkpoint.load.mapping import KeyMapping, apply_mapping
from polyaccel.checkpoint.load.matching.matcher import Matcher, UndoableLoad
from polyaccel.checkpoint.load.matching.plan import ReadPlan, request_bytes
from polyaccel.checkpoint.load.matching.report import Report, check_patterns
from polyaccel.checkpoint.load.renames import Renames
from polyaccel.checkpoint.load.updating import check_updatable, update
from polyaccel.checkpoint.progress import progress_bar
from polyaccel.checkpoint.save import lineage
from polyaccel.checkpoint.save.saving import await_background
from polyaccel.checkpoint.state import randomness, replicas
from polyaccel.checkpoint.storage.locations import Location, open_storage
from polyaccel.checkpoint.team import Team
from polyaccel.job.calls import public_call

logger = logging.getLogger("polyaccel")


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The arguments of `load_checkpoint`. `resume` is the same load with `in_place`."""

    into: Any
    step: SupportsIndex | None
    strict: bool
    mapping: KeyMapping | None
    restore_rng: bool | None
    missing_ok: bool
    fallback: bool
    cast: bool
    allow_missing: str | Iterable[str]
    alone: bool
    in_place: bool


class _Load:
    """The load of one opened checkpoint. Only `apply` changes the user's objects."""

    def __init__(self, source: Source, options: _Options, team: Team, stack: ExitStack) -> None:
        self._source, self._options, self._team, self._stack = source, options, team, stack
        self._reads = ReadPlan(strict=options.strict, cast=options.cast)
        stack.callback(self._reads.close)
        self._report = Report(source.location, options.strict, list(options.allow_missing))
        self._restore_rng: Callable[[], None] = lambda: None
        self._undo: list[UndoableLoad] = []
        self._result = None

    def verify(self) -> None:
        """Match the checkpoint to the template, and check every byte that will be read."""
        source, options, reads, team = self._source, self._options, self._reads, self._team
        has_same_size = len(source.rng) == team.size
        if has_same_size:
            source.select_rank(team.rank)
        saved = source.tree_for(options.into, options.mapping)
        saved = apply_mapping(saved, options.mapping, renames := Renames())
        self._matcher = Matcher(
            options.into, source, renames, team, reads, self._report, in_place=options.in_place
        )
        self._make = self._matcher.run(saved)
        self._is_whole = not (self._report.skipped or None in renames.leaves.values())
        if self._is_resume() and not has_same_size:
            self._report_differing(renames)
        self._report.check()
        restores_rng = self._is_resume() if options.restore_rng is None else options.restore_rng
        # A full load verifies even an unused random state, to notice all damage.
        rng = randomness.requests(source, team) if self._is_whole or restores_rng else []
        total = 2 * (reads.nbytes() + sum(map(request_bytes, rng)))  # Verified, and then copied.
        bar = progress_bar("Loading", total, enabled=team.rank == 0)
        advance = reads.reading.advance = self._stack.enter_context(bar)
        source.verify(chain(reads.requests(), rng), advance)
        self._report.misfits += [check.problem for check in reads.checks if not check.holds()]
        self._report.check()
        reads.fill_unseen()
        if restores_rng:
            required = bool(options.restore_rng)
            self._restore_rng = randomness.plan_restore(source, team, required=required)

    def _is_resume(self) -> bool:
        """Whether the load goes on with the saved run: its random state, and its steps.

        `resume` does. So does a load of the whole state, unless that is only weights. With
        `missing_ok` it does even then, since only a run that restarts can do without the file.
        """
        options = self._options
        if options.in_place:
            return True
        is_more_than_weights = options.missing_ok or not self._matcher.weights_only
        return options.into is not None and self._is_whole and is_more_than_weights

    def _report_differing(self, renames: Renames) -> None:
        """What the ranks saved with different values cannot be dealt out to other ranks."""
        remark = (
            f" (each of {len(self._source.rng)} ranks saved its own, and there are "
            f"{self._team.size}; if it may be absent, all get rank 0's)"
        )
        for saved_name in self._source.differing:
            name = renames.new_name(saved_name)
            if name is not None and not replicas.is_interchangeable(name):
                self._report.lacks(name, None, remark)

    def apply(self) -> Any:
        """Load the objects that can be undone first, and undo them all if one raises."""
        try:
            self._team.gather(self._load_undoable)
        except Exception:
            for change in reversed(self._undo):
                try:
                    change.undo()
                except Exception:
                    logger.warning("An object refused to take back its own state.", exc_info=True)
            raise
        self._team.gather(self._load_rest)
        if self._team.rank == 0:
            self._report.warn(self._reads.casts, is_resume=self._options.in_place)
        # To take a run's weights out of its state is to start a new run.
        if self._is_whole or self._is_resume() or not self._matcher.weights_only:
            lineage.inherit(self._source, resumed=self._is_resume())
        return self._result

    def _load_undoable(self) -> None:
        for change in self._matcher.undoable:
            self._undo.append(change)
            change.do()
        self._report.check()

    def _load_rest(self) -> None:
        for prepare in self._matcher.before_filling:
            prepare()
        self._result = self._make()
        self._restore_rng()


def _find_and_load(path: Location, options: _Options) -> tuple[bool, Any]:
    """Whether a checkpoint was found, and the result of loading it."""
    root, step = open_storage(path), check_step(options.step)
    options = replace(options, allow_missing=check_patterns(options.allow_missing))
    await_background(collective=not options.alone)
    team = Team.current(options.alone)

    def verify(source: Source, stack: ExitStack) -> _Load:
        load = _Load(source, options, team, stack)
        team.gather(load.verify)
        return load

    with ExitStack() as stack:
        fallback, missing_ok = options.fallback, options.missing_ok
        load = open_and_verify(
            root, step, verify, team, stack, fallback=fallback, missing_ok=missing_ok
        )
        with explained_if_changed(root):
            return (False, None) if load is None else (True, load.apply())


@public_call
def load_checkpoint(
    path: Location,
    *,
    into: Any = None,
    step: SupportsIndex | None = None,
    strict: bool = True,
    mapping: KeyMapping | None = None,
    restore_rng: bool | None = None,
    missing_ok: bool = False,
    fallback: bool = False,
    cast: bool = False,
    allow_missing: str | Iterable[str] = (),
    alone: bool = False,
) -> Any:
    """Load a checkpoint, after verifying on every rank all that is to be read. All ranks call.

    Args:
        path: A checkpoint, a run folder, another library's file, or the URL of one.
        into: A template. Its stateful objects are restored in place, and its tensors say where
            the loaded ones go. It may have only some of the checkpoint's top-level keys.
        step: The step of a run folder; by default the one that was committed last.
        strict: If False, keys that are missing or left over are logged and are no error, and
            floating tensors take their template's precision.
        mapping: New names for dotted prefixes of the checkpoint's names: a name, a pair of a name
            and an order of axes, or None to drop. Or a function from each leaf's name to those.
        restore_rng: By default the random state is restored if `into` covers the checkpoint, and
            either holds more than weights or comes with `missing_ok`.
        missing_ok: Return None if no checkpoint was ever committed at `path`.
        fallback: If the checkpoint is damaged, load the newest whole one before it.
        cast: Convert tensors to their template's dtype. Floats may round; no other value changes.
        allow_missing: Dotted names, or patterns with `*`, of what may be absent from the
            checkpoint. A name covers all below it. Those parts of `into` stay as they are.
        alone: Load on this rank only, as a single process would. The others do not call.

    Returns:
        `into`, filled. Without it, the saved tree, with NumPy arrays for its tensors.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        CheckpointDamagedError: One of its files is not as it was written.
        CheckpointMismatchError: It does not fit `into`.
    """
    options = _Options(
        into=into,
        step=step,
        strict=strict,
        mapping=mapping,
        restore_rng=restore_rng,
        missing_ok=missing_ok,
        fallback=fallback,
        cast=cast,
        allow_missing=allow_missing,
        alone=alone,
        in_place=False,
    )
    return _find_and_load(path, options)[1]


@public_call
def resume(
    path: Location,
    state: Any,
    *,
    step: SupportsIndex | None = None,
    strict: bool = True,
    mapping: KeyMapping | None = None,
    restore_rng: bool | None = None,
    fallback: bool = False,
    cast: bool = False,
    allow_missing: str | Iterable[str] = (),
    alone: bool = False,
) -> bool:
    """Update `state` itself from the checkpoint at `path`, if there is one. All ranks call.

    Its objects, mutable containers and mutable tensors are overwritten in place, and its other
    values are replaced. It gains the keys that were saved and that it lacks. The random state is
    restored, and later saves belong to the saved run. The options are those of `load_checkpoint`.

    Returns:
        Whether a checkpoint was loaded. False only if none was ever committed at `path`.
    """
    check_updatable(state)
    options = _Options(
        into=state,
        step=step,
        strict=strict,
        mapping=mapping,
        restore_rng=restore_rng,
        missing_ok=True,
        fallback=fallback,
        cast=cast,
        allow_missing=allow_missing,
        alone=alone,
        in_place=True,
    )
    found, result = _find_and_load(path, options)
    if found:
        update(state, result)
    return found


def latest_step(path: Location) -> int | None:
    """The step that was committed last to a run folder; None if none was.

    It is no collective: it looks at the folder as this process sees it.
    """
    await_background(collective=False)
    root = open_storage(path)
    if (step := find_latest_step(root)) is not None:
        lineage.inherit_unnamed(root)
    return step
