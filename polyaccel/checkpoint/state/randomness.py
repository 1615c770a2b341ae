"""The random state that goes with a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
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


def _set_state(state: dict[str, Any]) -> None:
    with _selection():
        seeding.set_rng_state(state)


def _layout_changed(source: Source, team: Team) -> bool:
    """Whether the same number of ranks now shares the data in another way."""
    saved = source.rng[0].get("data_size", team.size) if source.rng else None
    return len(source.rng) == team.size > 1 and saved != group.get_topology().data_size


def requests(source: Source, team: Team) -> list[Request]:
    """This rank's share of the saved random states."""
    first = source.rng[:1] if _layout_changed(source, team) else []
    leaves = tree.flatten([source.rng[team.rank :: team.size], first]).leaves
    return [leaf.request() for leaf in leaves if isinstance(leaf, LazyTensor)]


def _read(saved: Any) -> Any:
    return tree.map_leaves(lambda x: np.array(x.read()) if isinstance(x, LazyTensor) else x, saved)


def has_another_seed(source: Source, team: Team) -> bool:
    """Whether this process was given a seed, and the one that saved is known not to have had it."""
    if not source.rng:
        return False
    saved, now = source.rng[team.rank % len(source.rng)], current_state()
    with _selection():
        seed_of = selection.get_backend().impl.seeding.seed_of
    ours = seed_of(now["host"]) if now["seed"] is None else now["seed"]
    theirs = saved.get("seed")
    if ours is not None and theirs is None and saved["framework"] == now["framework"]:
        with suppress(Exception):  # `plan_restore` reports a state that does not fit.
            theirs = seed_of(_read(saved["host"]))
    return ours is not None and ours != theirs and (theirs is not None or "seed" in saved)


def plan_restore(source: Source, team: Team, *, required: bool) -> Callable[[], None]:
    """Check this rank's saved random state, and return a function that restores it."""
    if not source.rng:
        if required:
            raise CheckpointMismatchError(
                f"restore_rng=True, but {source.location} holds no random state."
            )
        return lambda: None
    with _selection():
        backend = selection.get_backend()
    saved = source.rng[team.rank % len(source.rng)]
    then = f"{saved['framework']} on {saved['kind']} with {len(source.rng)} rank(s)"
    now = f"{backend.framework} on {backend.kind} with {team.size} rank(s)"
    if then == now and _layout_changed(source, team):
        # Ranks that share a batch must draw the same numbers, or their replicas drift apart.
        saved = source.rng[0]
        if any(other.get("seed", ()) != saved.get("seed") for other in source.rng):
            then += ", each with its own seed, in another layout"
    if then != now:
        reason = f"{source.location} was saved by {then}, and this is {now}"
        if required:
            raise CheckpointMismatchError(
                f"restore_rng=True, but {reason}. Pass restore_rng=False, and call set_seed."
            )

        def warn() -> None:
            if team.rank == 0:
                logger.warning(
                    "The random state was not restored: %s. restore_rng=False silences this.",
                    reason,
                )

        return warn
    state = _read(saved)
    # Only the generators know what they accept, and a refusal must come before anything changes.
    before = current_state()
    try:
        _set_state(state)
    except Exception as error:
        raise CheckpointMismatchError(
            f"The random state in {source.location} does not fit this process's generators "
            f"({type(error).__name__}: {error}). Pass restore_rng=False, and call set_seed."
        ) from error
    finally:
        _set_state(before)
    return partial(_set_state, state)
