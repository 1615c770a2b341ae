"""The names of a checkpoint's files, and what a listing of them says.

Each save has a `SaveId`, which is in the name of every file that it makes. So two saves never
share a file, polyaccel knows its own files from the user's, and a run folder's order of commits
is known without reading a manifest.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polyaccel.checkpoint.format.manifest import MANIFEST, read_manifest
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointError

_LOOKS = 100
_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_OWN_FILE = re.compile(
    r"(?:data|saving)-([0-9]{1,18})-([0-9a-f]{12})"
    r"(?:-[0-9]{1,9}-[0-9]{1,9}\.safetensors|(?:-[0-9]+)?\.(?:open|healthy|receipt|draft))"
)


class SaveId(NamedTuple):
    """Names one save. `sequence` is above that of every file it found; `token` is random."""

    sequence: int
    token: str

    def __str__(self) -> str:
        return f"{self.sequence}-{self.token}"

    def data(self, rank: int, number: int) -> str:
        return f"data-{self}-{rank}-{number}.safetensors"

    @property
    def marker(self) -> str:
        """Made first and removed last: it tells an unfinished save from a lost manifest."""
        return f"saving-{self}.open"

    @property
    def healthy(self) -> str:
        """A rank that fails in the background removes it, which works on a full disk too."""
        return f"saving-{self}.healthy"

    def receipt(self, rank: int) -> str:
        """What a rank wrote in the background, for rank 0 to put in the manifest."""
        return f"saving-{self}-{rank}.receipt"

    def draft(self, rank: int) -> str:
        return f"saving-{self}-{rank}.draft"


UNDATED = SaveId(0, "")
"""Of a checkpoint with no data files and a damaged manifest."""


def save_id_of(name: str) -> SaveId | None:
    """The save that made a file; None if polyaccel did not."""
    match = _OWN_FILE.fullmatch(name)
    return SaveId(int(match[1]), match[2]) if match else None


def is_data(name: str) -> bool:
    return name.startswith("data-") and save_id_of(name) is not None


def is_step_folder(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


def step_folder(root: Storage, step: int | None) -> Storage:
    """The folder of one step of a run; with no step, `root` itself."""
    return root if step is None else root.child(f"step-{step:08d}")


@dataclass
class Listing:
    """The files of one checkpoint's folder, at one moment. None are known after an `error`."""

    folder: Storage
    step: int | None
    names: list[str]
    error: OSError | None = None

    @property
    def has_manifest(self) -> bool:
        return MANIFEST in self.names

    @cached_property
    def own_files(self) -> dict[str, SaveId]:
        return {name: save_id for name in self.names if (save_id := save_id_of(name))}

    @cached_property
    def committed(self) -> SaveId | None:
        """The save that the manifest belongs to; None if there is none, or it cannot be read."""
        if not self.has_manifest:
            return None
        ids = {save_id for name, save_id in self.own_files.items() if is_data(name)}
        if len(ids) == 1 and not any(save_id.marker in self.own_files for save_id in ids):
            return ids.pop()
        try:
            return save_id_of(read_manifest(self.folder)["files"][0]["name"])
        except (CheckpointError, LookupError, OSError, TypeError):
            return None

    @cached_property
    def finished(self) -> SaveId | None:
        """The last save that was committed here, even if its manifest is now damaged or gone."""
        ids = set(self.own_files.values())
        if self.has_manifest:
            return self.committed or max(ids, default=UNDATED)
        whole = (
            s for s in ids if s.data(0, 0) in self.own_files and s.marker not in self.own_files
        )
        return max(whole, default=None)


def list_folder(root: Storage, step: int | None) -> Listing:
    folder = step_folder(root, step)
    return Listing(folder, step, folder.names())


def list_step(root: Storage, step: int) -> Listing:
    """Like `list_folder`, but one step that cannot be read does not stop the work on the others."""
    try:
        listing = list_folder(root, step)
        if not listing.names:
            listing.folder.check_reachable()
    except OSError as error:
        return Listing(step_folder(root, step), step, [], error)
    return listing


def list_steps(root: Listing) -> list[Listing]:
    """Every step folder of a run, committed or not."""
    matches = (_STEP.fullmatch(name) for name in root.names)
    return [list_step(root.folder, int(match[1])) for match in matches if match]


def list_run(root: Storage) -> tuple[Listing, list[Listing]]:
    """The listings of a folder and of its steps.

    A writer that rotates can hide every commit from one pass: it commits the new step after that
    was listed, and removes the old one before it is. So "none" must be seen twice alike.
    """
    earlier = None
    for _ in range(_LOOKS):
        top = list_folder(root, None)
        steps = list_steps(top)
        seen = {listing.step: listing.own_files for listing in (top, *steps)}
        if seen == earlier or any(listing.has_manifest for listing in (top, *steps)):
            return top, steps
        earlier = seen
    raise CheckpointError(f"{root} changes faster than it can be listed. Try again.")


def in_commit_order(steps: list[Listing]) -> list[Listing]:
    """The committed steps, oldest first.

    One without a manifest is what a rotation left, unless it is newer than all that have one.
    Then its manifest was lost, and it counts, so that a load reports the damage.
    """
    ordered = sorted((s for s in steps if s.finished), key=lambda s: (s.finished, s.step))
    last = max((i for i, step in enumerate(ordered) if step.has_manifest), default=-1)
    return [step for i, step in enumerate(ordered) if step.has_manifest or i > last]


def committed_steps(root: Storage) -> list[int]:
    """The steps of a run folder: those that cannot be read, and then the oldest commit first."""
    _, steps = list_run(root)
    ordered = [step for step in steps if step.error] + in_commit_order(steps)
    return [listing.step for listing in ordered if listing.step is not None]
