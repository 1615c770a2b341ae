"""The random state that goes with a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from polyaccel import tree
from polyaccel.checkpoint.format.source import LazyTensor, Request, Source
from polyaccel.checkpoint.team import Team
from polyaccel.devices import seed_replay, seeding, selection
from polyaccel.errors import CheckpointMismatchError
from polyaccel.job import group
from polyaccel.registry import table

logger = logging.getLogger("polyaccel")


def _selection() -> AbstractContextManager[object]:
    """Select NumPy if no other framework is imported, so that none gets imported."""
    if selection.current() is None:
        first = next(iter(table.imported_frameworks()), None)
        if first is not None and first.priority is None:
            return selection.use_backend(first.name)
    return nullcontext()


def current_state() -> dict[str, Any]:
    """`get_rng_state`, the seed that `set_seed` was given, and the number of data ranks."""
    with _selection():
        return seeding.get_rng_state() | {
            "seed": seed_replay.last(),
            "data_size": group.get_topology().data_size,
        }


def _has_same_ranks(source: Source, team: Team) -> bool:
    """Whether as many ranks share the data in the same way as when the checkpoint was saved."""
    if len(source.rng) != team.size:
        return False
    saved = source.rng[0].get("data_size", team.size)
    return bool(team.size == 1 or saved == group.get_topology().data_size)


def requests(source: Source, team: Team) -> list[Request]:
    """This rank's share of the saved random states, and the one that it would restore."""
    first = [] if _has_same_ranks(source, team) else source.rng[:1]
    leaves = tree.flatten([source.rng[team.rank :: team.size], first]).leaves
    return [leaf.request() for leaf in leaves if isinstance(leaf, LazyTensor)]


def _why_not(source: Source, team: Team, *, required: bool) -> str | None:
    """Why the saved random state cannot be restored here; None if it can."""
    with _selection():
        backend = selection.get_backend()
    first = source.rng[0]
    then = f"{first['framework']} on {first['kind']} with {len(source.rng)} rank(s)"
    now = f"{backend.framework} on {backend.kind} with {team.size} rank(s)"
    if (first["framework"], first["kind"]) == (backend.framework, backend.kind):
        if _has_same_ranks(source, team):
            return None
        if any(other.get("seed") != first.get("seed") for other in source.rng):
            then += ", each with its own seed"
        elif not required or then == now:
            return None
    return f"{source.location} was saved by {then}, and this is {now}"


def plan_restore(source: Source, team: Team, *, required: bool) -> Callable[[], None]:
    """Check this rank's saved random state now, and return a function that restores it.

    At another world size or layout, every rank goes on from rank 0's state, and `seeding` gives
    the data ranks their own noise again.
    """
    if not source.rng:
        if required:
            raise CheckpointMismatchError(
                f"restore_rng=True, but {source.location} holds no random state."
            )
        return lambda: None
    if reason := _why_not(source, team, required=required):
        if required:
            raise CheckpointMismatchError(
                f"restore_rng=True, but {reason}. Pass restore_rng=False, and call set_seed."
            )
        message = "The random state was not restored: %s. restore_rng=False silences this."
        return lambda: None if team.rank else logger.warning(message, reason)
    same_ranks = _has_same_ranks(source, team)
    state = tree.map_leaves(
        lambda leaf: np.array(leaf.read()) if isinstance(leaf, LazyTensor) else leaf,
        source.rng[team.rank if same_ranks else 0],
    )
    # Only the generators know what they accept, and a refusal must come before anything changes.
    with _selection():
        before = seeding.get_rng_state()
        try:
            seeding.set_rng_state(state)
        except Exception as error:
            raise CheckpointMismatchError(
                f"The random state in {source.location} does not fit this process's generators "
                f"({type(error).__name__}: {error}). Pass restore_rng=False, and call set_seed."
            ) from error
        finally:
            seeding.set_rng_state(before)

    def restore() -> None:
        with _selection():
            seeding.resume_rng_state(state, same_ranks=same_ranks)

    return restore
