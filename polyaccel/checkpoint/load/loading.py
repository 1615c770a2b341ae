"""`load_checkpoint`: find, match and verify on every rank, and only then change anything."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, SupportsIndex

from polyaccel.checkpoint.find.attempts import open_and_verify
from polyaccel.checkpoint.find.opening import check_step, explained_if_changed, find_latest_step
from polyaccel.checkpoint.format.source import Source, entries, named_leaves
from polyaccel.checkpoint.load.mapping import KeyMapping, apply_mapping
from polyaccel.checkpoint.load.matching.filling import ReadPlan, request_bytes
from polyaccel.checkpoint.load.matching.matcher import Matcher, UndoableLoad
from polyaccel.checkpoint.load.matching.report import Report, check_patterns
from polyaccel.checkpoint.load.updating import check_updatable, update
from polyaccel.checkpoint.progress import progress_bar
from polyaccel.checkpoint.save.saving import await_background
from polyaccel.checkpoint.state import randomness
from polyaccel.checkpoint.storage.locations import Location, open_storage
from polyaccel.checkpoint.team import Team
from polyaccel.job.calls import public_call

logger = logging.getLogger("polyaccel")


@dataclass(frozen=True)
class _Options:
    into: Any
    strict: bool = True
    mapping: KeyMapping | None = None
    restore_rng: bool | None = None
    cast: bool = False
    allow_missing: Sequence[str] = ()
    in_place: bool = False


class _Load:
    """The load of one opened checkpoint. Only `apply` changes the user's objects."""

    def __init__(self, source: Source, options: _Options, team: Team, stack: ExitStack) -> None:
        self._source, self._options, self._team, self._stack = source, options, team, stack
        self._reads = ReadPlan(strict=options.strict, cast=options.cast)
        self._report = Report(source.location, options.strict, options.allow_missing)
        if options.mapping is not None:  # Notes go by name, and names may have changed.
            source.notes = {}
        self._matcher = Matcher(
            options.into, source, team, self._reads, self._report, in_place=options.in_place
        )
        self._restore_rng: Callable[[], None] = lambda: None
        self._undo: list[UndoableLoad] = []
        self._result = None

    def verify(self) -> None:
        source, options, reads = self._source, self._options, self._reads
        unmapped = source.tree_for(options.into, options.mapping)
        saved = apply_mapping(unmapped, options.mapping)
        self._make = self._matcher.run(saved)
        self._report.check()
        whole = self._takes_all(unmapped, saved)
        # A full load verifies even an unused random state, to notice all damage.
        rng = randomness.requests(source, self._team) if whole or options.restore_rng else []
        # Each byte is verified, and then copied.
        total = 2 * (reads.nbytes() + sum(map(request_bytes, rng)))
        bar = progress_bar("Loading", total, enabled=self._team.rank == 0)
        reads.advance = self._stack.enter_context(bar)
        source.verify_with(chain(reads.requests(), rng), reads.advance)
        self._report.misfits += [check.problem for check in reads.checks if not check.holds()]
        self._report.check()
        if options.restore_rng or (options.restore_rng is None and whole and self._resumes()):
            required = bool(options.restore_rng)
            self._restore_rng = randomness.plan_restore(source, self._team, required=required)

    def _takes_all(self, unmapped: Any, saved: Any) -> bool:
        """Whether the load covers every top-level key, and its mapping drops nothing."""
        if self._report.skipped:
            return False
        if self._options.mapping is None or entries(saved) is None:
            return True
        return len(list(named_leaves(saved))) == len(list(named_leaves(unmapped)))

    def _resumes(self) -> bool:
        """Weights alone, loaded under another seed, start a new run."""
        return self._options.into is not None and not (
            self._matcher.only_models and randomness.has_another_seed(self._source, self._team)
        )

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
            self._report.warn(self._reads.casts)
            if self._options.in_place:
                self._report.warn_of_skipped()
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


def _find_and_load(
    path: Location,
    step: SupportsIndex | None,
    options: _Options,
    *,
    fallback: bool,
    missing_ok: bool,
    alone: bool,
) -> tuple[bool, Any]:
    """Whether a checkpoint was found, and the result of loading it."""
    root = open_storage(path)
    wanted = check_step(step)
    await_background(collective=not alone)
    team = Team.current(alone)

    def verify(source: Source, stack: ExitStack) -> _Load:
        load = _Load(source, options, team, stack)
        team.gather(load.verify)
        return load

    with ExitStack() as stack:
        load = open_and_verify(
            root, wanted, verify, team, stack, fallback=fallback, missing_ok=missing_ok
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
        restore_rng: By default the random state is restored if `into` covers the checkpoint and
            the framework, kind of device and world size are the same. Models alone, loaded under
            another seed than the saver's, leave it as it is.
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
    options = _Options(into, strict, mapping, restore_rng, cast, check_patterns(allow_missing))
    return _find_and_load(
        path, step, options, fallback=fallback, missing_ok=missing_ok, alone=alone
    )[1]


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
    values are replaced. The options are those of `load_checkpoint`.

    Returns:
        Whether a checkpoint was loaded. False only if none was ever committed at `path`.
    """
    check_updatable(state)
    patterns = check_patterns(allow_missing)
    options = _Options(state, strict, mapping, restore_rng, cast, patterns, in_place=True)
    found, result = _find_and_load(
        path, step, options, fallback=fallback, missing_ok=True, alone=alone
    )
    if found:
        update(state, result)
    return found


def latest_step(path: Location) -> int | None:
    """The step that was committed last to a run folder; None if none was.

    It is no collective: it looks at the folder as this process sees it.
    """
    await_background(collective=False)
    return find_latest_step(open_storage(path))
