"""Finds the checkpoint that a path and a step mean, and says why if there is none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, SupportsIndex

from polyaccel.base.arguments import check_integer
from polyaccel.base.log import warn_once
from polyaccel.checkpoint.find.absence import confirm_absent
from polyaccel.checkpoint.format.folders import (
    UNDATED,
    Listing,
    SaveId,
    in_commit_order,
    list_folder,
    list_run,
    step_folder,
)
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.format.source import Source
from polyaccel.checkpoint.storage.base import FileChangedError, Storage
from polyaccel.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    InvalidValueError,
    PolyaccelError,
)


class Candidate(NamedTuple):
    """A native checkpoint. Its save id changes when it is replaced."""

    step: int | None
    save_id: SaveId | None


def check_step(step: SupportsIndex | None) -> int | None:
    return None if step is None else check_integer("step", step, bits=63)


def _is_visible_file(place: Storage) -> bool:
    """`is_file`, but False for "forbidden", which some servers answer for every folder."""
    try:
        return place.is_file()
    except PermissionError:
        return False


def locate(root: Storage, step: int | None, fallback: bool = False) -> list[Candidate]:
    """The native checkpoint that is meant; none if none was committed.

    With `fallback`, those that were committed before it follow.
    """
    if _is_visible_file(root):
        if step is not None:
            raise InvalidValueError(f"{root} is a file and has no steps. Leave out step=.")
        return []
    manifest = step_folder(root, step).child(MANIFEST)
    if step is not None and not fallback and manifest.is_file():
        return [Candidate(step, list_folder(root, step).finished)]
    top, listings = list_run(root)
    steps = [Candidate(s.step, s.finished) for s in reversed(in_commit_order(listings))]
    # Nothing says when a step that lost both its data and its manifest's text was committed.
    # If it is the highest it may be the last, and so it is not passed over in silence.
    highest = max(steps, key=lambda candidate: candidate.step or 0, default=None)
    if highest is not None and highest.save_id == UNDATED:
        steps.sort(key=lambda candidate: candidate is not highest)
    if step is None and top.finished and (top.has_manifest or not steps):
        return [Candidate(None, top.finished)]
    for listing in listings:
        if listing.error and step in (None, listing.step):
            _pass_over(listing, steps[0].step if steps and step is None else None, fallback)
    for index, candidate in enumerate(steps):
        if step in (None, candidate.step):
            return steps[index:] if fallback else [candidate]
    # A web server gives no listing.
    if _is_visible_file(manifest) if step is None else manifest.is_file():
        return [Candidate(step, None)]
    if steps:
        if step in (older := _foreign_steps(root)):  # The job has moved here from another tool.
            return []
        known = sorted({*older, *(candidate.step or 0 for candidate in steps)})
        shown = ", ".join(map(str, known if len(known) <= 10 else ["...", *known[-10:]]))
        raise CheckpointNotFoundError(f"{root} has no step {step}. It has: {shown}.")
    if top.has_manifest:
        raise CheckpointNotFoundError(
            f"{root} holds one checkpoint, which was saved without a step. Leave out step=."
        )
    return []


def _pass_over(unreadable: Listing, latest: int | None, fallback: bool) -> None:
    """Warn of a step that cannot be listed, or raise if it is likely to be the one meant."""
    problem = f"Cannot read {unreadable.folder} ({unreadable.error})"
    if latest is None:
        raise CheckpointError(f"{problem}. Make it readable, or move it out of the run folder.")
    if (unreadable.step or 0) > latest and not fallback:
        raise CheckpointError(
            f"{problem}, which may be the latest step. Make it readable, or pass step={latest} "
            "or fallback=True to load the one before it."
        )
    warn_once(f"{problem}, so it is passed over.")


def _foreign_steps(root: Storage) -> list[int]:
    """The steps that another tool left in the folder. Its readers are imported only if needed."""
    from polyaccel.checkpoint.foreign import foreign_steps

    return foreign_steps(root)


def earlier_foreign_steps(root: Storage, step: int | None) -> list[int]:
    """Another tool's steps before `step`, or before its last, the latest first."""
    steps = [] if _is_visible_file(root) else _foreign_steps(root)[::-1]
    return steps[1:] if step is None else [earlier for earlier in steps if earlier < step]


def open_other(root: Storage, step: int | None = None) -> Source | None:
    """A checkpoint that another library wrote, if there is one."""
    from polyaccel.checkpoint.foreign import open_foreign

    if _is_visible_file(root):
        if root.location.endswith(MANIFEST):
            raise InvalidValueError(f"{root} is a checkpoint's manifest. Pass its folder.")
        return open_foreign(root)
    # The data files of a save that was never committed are not another library's checkpoint.
    source = None if list_folder(root, None).own_files else open_foreign(root, step)
    if source is None:
        root.child(MANIFEST).is_file()  # With nothing found, "forbidden" is an error after all.
    return source


def find_latest_step(root: Storage) -> int | None:
    """The step that a load would take; None if it has no step, or there is certainly none."""
    with explained(root):
        if candidates := locate(root, None):
            return candidates[0].step
        if not _is_visible_file(root):
            if steps := _foreign_steps(root):
                return steps[-1]
            confirm_absent(root)
    return None


def not_found(root: Storage, *, for_cli: bool = False) -> CheckpointNotFoundError:
    advice = "." if for_cli else ", or pass missing_ok=True to start afresh when there is none."
    if root.location.startswith(("http://", "https://")):
        option = "--step" if for_cli else "step="
        advice += f" A web server lists no steps: for a run folder, pass {option}."
    return CheckpointNotFoundError(f"No checkpoint was committed at {root}. Check the path{advice}")


@contextmanager
def explained(root: Storage) -> Iterator[None]:
    """Raise a storage's failure as `CheckpointError`, which no option of a load skips."""
    try:
        yield
    except PolyaccelError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not load {root}: {error}") from error


@contextmanager
def explained_if_changed(root: Storage) -> Iterator[None]:
    """While the user's objects are filled: if the file changes, say that they are half loaded."""
    try:
        yield
    except (FileChangedError, CheckpointError) as error:
        if not any(isinstance(e, FileChangedError) for e in (error, error.__cause__)):
            raise
        raise CheckpointError(
            f"{root} changed while it was being read, so what it was loaded into may hold only "
            "a part of it. Load it again, and have its writer rename a new file over the old one."
        ) from error
