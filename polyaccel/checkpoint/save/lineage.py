"""Which steps of a run folder this process may replace or delete: those of its own run.

Each checkpoint records the id of its run. A process owns the runs that it began, and those that
it goes on with: see `inherit`. The steps of earlier releases record none, and count as one run
whose id is their folder's location.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from polyaccel.checkpoint.format import migrations
from polyaccel.checkpoint.format.folders import Listing, SaveId, in_commit_order
from polyaccel.checkpoint.format.manifest import read_manifest
from polyaccel.checkpoint.format.source import Source
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointError

_owned: dict[str, int] = {}
"""Each run that this process owns, with the lowest step at which a save goes on with it."""
_run_in_folder: dict[str, str] = {}
"""The run that this process last saved in each run folder, or resumed from it."""
_run_of_save: dict[tuple[str, SaveId | None], str] = {}
"""By run folder and save id, so that a manifest is read at most once."""


def _folder_above(location: str) -> str:
    return os.path.dirname(location)  # noqa: PTH120 (it may be a URL)


def _id_after_unnamed(folder: str) -> str:
    """The id of the saves that go on from a folder's unnamed steps.

    It is not random, so that a process which goes back to such a step owns those saves too.
    """
    return xxh3_64_hexdigest(folder.encode(errors="backslashreplace"))


def _own(run: str, from_step: int) -> None:
    _owned[run] = min(from_step, _owned.get(run, from_step))


def inherit(source: Source, *, resumed: bool) -> None:
    """Go on with the run of a loaded checkpoint.

    Unless it was `resumed`, the load may have been only a look. Then the run is owned only by a
    save that counts on from the loaded step.
    """
    step = 0 if resumed else source.info.get("step")
    if isinstance(step, int):
        folder = _folder_above(source.location)
        run = migrations.run_of(source.info, folder)
        _own(run, step)
        _own(folder, step)  # Its steps that name no run.
        if run == folder:
            _own(_id_after_unnamed(folder), step)
        elif resumed:
            _run_in_folder[folder] = run


def inherit_unnamed(root: Storage) -> None:
    """Own the folder's steps that name no run. Nothing tells whose those are."""
    _own(root.location, 0)


def _run_of(root: Storage, step: Listing) -> str:
    key = root.location, step.finished
    if key not in _run_of_save:
        with suppress(CheckpointError, OSError, LookupError, AttributeError):
            info = read_manifest(step.folder)["info"]
            _run_of_save[key] = migrations.run_of(info, root.location)
    return _run_of_save.get(key, root.location)  # A damaged manifest names no run.


def is_own(root: Storage, listing: Listing, step: int) -> bool:
    """Whether a save at `step` may replace or delete the listed step."""
    return _owned.get(_run_of(root, listing), step + 1) <= step


def check_own(root: Storage, at_risk: Sequence[Listing], step: int) -> None:
    """Refuse a save at `step` unless the steps that it would replace or delete are its run's."""
    if others := sorted(s.step or 0 for s in at_risk if not is_own(root, s, step)):
        shown = ", ".join(map(str, others if len(others) <= 5 else ["...", *others[-5:]]))
        harm = "this save would replace" if others == [step] else "keep= would delete"
        raise CheckpointError(
            f"{root} holds steps of another run ({shown}), which {harm}. Nothing was saved. To go "
            "on with that run, resume from it first. For a new run, save to another folder, or "
            "remove the old steps."
        )
    for listing in at_risk:
        _own(_run_of(root, listing), 0)


def run_for(root: Storage, steps: Sequence[Listing], step: int | None, save_id: SaveId) -> str:
    """The run of a new save. One without a step, such as run/best, takes that of its run folder."""
    folder = _folder_above(root.location) if step is None else root.location
    committed = in_commit_order(list(steps))
    if step is not None and committed and is_own(root, committed[-1], step):
        if (last := _run_of(root, committed[-1])) == folder:
            _run_in_folder.setdefault(folder, _id_after_unnamed(folder))
        else:
            _run_in_folder[folder] = last
    run = _run_in_folder.setdefault(folder, secrets.token_hex(8))
    _own(run, 0)
    _run_of_save[root.location, save_id] = run
    return run
