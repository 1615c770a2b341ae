"""Opens the checkpoint that a load means on every rank, and tries again if a writer replaces it."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeAlias, TypeVar

from polyaccel.checkpoint.find.absence import confirm_absent
from polyaccel.checkpoint.find.opening import (
    Candidate,
    check_step,
    earlier_foreign_steps,
    explained,
    locate,
    not_found,
    open_other,
)
from polyaccel.checkpoint.find.relay import open_on_every_rank
from polyaccel.checkpoint.format.folders import step_folder
from polyaccel.checkpoint.format.source import Source
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.storage.locations import Location, open_storage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointDamagedError, CheckpointError

T = TypeVar("T")
Verify: TypeAlias = Callable[[Source, ExitStack], T]
Opener: TypeAlias = Callable[[ExitStack], Source | None]

logger = logging.getLogger("polyaccel")

_ATTEMPTS = 50


def open_and_verify(
    root: Storage,
    step: int | None,
    verify: Verify[T],
    team: Team,
    stack: ExitStack,
    *,
    fallback: bool,
    missing_ok: bool,
) -> T | None:
    """What `verify` makes of the checkpoint, which is open until `stack` closes. A collective.

    None, with `missing_ok`, if it is certain that nothing was ever committed.
    """
    with explained(root):
        verified = _open_any(root, step, fallback, verify, team, stack)
        if verified is None:
            if not missing_ok:
                raise not_found(root)
            team.lead(partial(confirm_absent, root))
    return verified


@contextmanager
def open_source(path: Location, step: int | None = None) -> Iterator[Source]:
    """Open a checkpoint of any format, in this process alone. No tensor is read yet."""
    root, alone = open_storage(path), Team.current(alone=True)
    with ExitStack() as stack:
        with explained(root):
            source = _open_any(root, check_step(step), False, lambda found, _: found, alone, stack)
        if source is None:
            raise not_found(root, for_cli=True)
        yield source


def _open_any(
    root: Storage, step: int | None, fallback: bool, verify: Verify[T], team: Team, stack: ExitStack
) -> T | None:
    """polyaccel's own checkpoint, or else another tool's; None if there is neither."""
    if candidates := _find(root, step, fallback, team):
        return _open_native(root, step, fallback, candidates, verify, team, stack)
    steps = [step, *(team.lead(partial(earlier_foreign_steps, root, step)) if fallback else ())]
    openers = [(f"step {s} of {root}", partial(_open_foreign, root, s, team)) for s in steps]
    return _first_undamaged(openers, verify, team, stack)


def _find(root: Storage, step: int | None, fallback: bool, team: Team) -> list[Candidate]:
    look = partial(locate, root, step, fallback)
    candidates = team.lead(look)
    if candidates or team.size == 1:
        return candidates
    # After a restart on other hosts, the checkpoint may be on a disk that is no longer rank 0's.
    seen = team.gather(lambda: bool(look()))
    if any(seen) and not (candidates := team.lead(look)):
        raise CheckpointError(
            f"Rank {seen.index(True)} sees a checkpoint at {root}, and rank 0 sees none. Copy it "
            "to rank 0's host, or use a shared file system."
        )
    return candidates


def _open_native(
    root: Storage,
    step: int | None,
    fallback: bool,
    candidates: list[Candidate],
    verify: Verify[T],
    team: Team,
    stack: ExitStack,
) -> T | None:
    for _ in range(_ATTEMPTS):
        folders = (step_folder(root, candidate.step) for candidate in candidates)
        openers = ((str(each), partial(open_on_every_rank, each, team)) for each in folders)
        try:
            return _first_undamaged(openers, verify, team, stack)
        except CheckpointDamagedError:
            # It is no damage if another process has just replaced or rotated the checkpoint.
            earlier, candidates = candidates, _find(root, step, fallback, team)
            if not candidates or candidates[0] == earlier[0]:
                raise
        gc.collect()  # The tensors that the attempt had filled.
    raise CheckpointError(
        f"{root} was replaced {_ATTEMPTS} times before it could be read. Have its writer keep "
        "more steps, or save less often."
    )


def _first_undamaged(
    openers: Iterable[tuple[str, Opener]], verify: Verify[T], team: Team, stack: ExitStack
) -> T | None:
    """Try each checkpoint, given with its name, in turn. None if the first is not there."""
    first = None
    for name, opener in openers:
        if first is not None:
            first = CheckpointDamagedError(*first.args)  # Without the frames, which hold tensors.
            gc.collect()
            if team.rank == 0:
                logger.warning("Falling back to %s: %s", name, first)
        with ExitStack() as attempt:
            try:
                if (source := opener(attempt)) is None:
                    break
                verified = verify(source, attempt)
            except CheckpointDamagedError as error:
                first = first or error
                continue
            stack.push(attempt.pop_all())
            return verified
    if first is not None:
        raise first
    return None


def _open_foreign(root: Storage, step: int | None, team: Team, stack: ExitStack) -> Source | None:
    def look() -> Source | None:
        source = open_other(root, step)
        return source and stack.enter_context(source)

    source, found = team.run_and_compare(look, bool)
    if any(found) and not all(found):
        raise CheckpointError(
            f"Rank {found.index(False)} cannot see {root}. A file from another library must be "
            "where every rank can read it."
        )
    return source
