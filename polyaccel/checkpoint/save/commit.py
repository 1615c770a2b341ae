"""Rank 0's side of a save: claim the folder, replace the manifest, and only then remove."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from polyaccel.checkpoint.format.folders import (
    Listing,
    SaveId,
    in_commit_order,
    is_data,
    list_folder,
    list_steps,
    step_folder,
)
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointError

logger = logging.getLogger("polyaccel")


class Commit:
    """One save to a folder: `begin`, then `finish` or `abort`.

    Where the storage has a lock, writers take turns. Where it has none, the one with the highest
    id wins: it alone may remove the others' files, and they give up before they commit.
    """

    def __init__(self, root: Storage, step: int | None, keep: int | None) -> None:
        self._root = root
        self._step = step
        self._keep = keep
        self._folder = step_folder(root, step)
        self._lock = ExitStack()
        self._exclusive = False
        self._publishing = False
        self._id: SaveId | None = None

    def begin(self) -> SaveId:
        """Claim the folder. The first call does; later ones give the same id."""
        if self._id is not None:
            return self._id
        if self._root.is_file():
            raise CheckpointError(
                f"{self._root} is a file, and a checkpoint is a folder. Choose another path."
            )
        self._root.make_folder()
        self._exclusive = self._lock.enter_context(self._root.lock())
        listings = self._list_folders()
        # A manifest may outlive its data files, and this commit must still come after it.
        ids = (s for listing in listings for s in (*listing.own_files.values(), listing.committed))
        found = (save_id.sequence for save_id in ids if save_id)
        save_id = self._id = SaveId(max(found, default=0) + 1, secrets.token_hex(6))
        # What killed saves left may be all that fills the disk. Data that has lost its manifest
        # could still be salvaged, and so stays until the commit.
        for listing in listings if self._exclusive else ():
            if listing.has_manifest or not listing.finished:
                self._remove_leftovers(listing, save_id)
        self._folder.make_folder()
        self.touch(save_id.marker)
        self._folder.sync()
        return save_id

    def touch(self, name: str) -> None:
        with self._folder.child(name).create():
            pass

    def finish(self, manifest: bytes, files: Iterable[str]) -> None:
        """Commit a manifest whose files are durable, then remove what it made obsolete."""
        save_id = self.begin()
        draft = self._folder.child(save_id.draft(0))
        with draft.create() as write:
            write(manifest)
        if not self._exclusive:
            self._fence(save_id)
        # Each is looked up by name: a shared file system may serve a listing from its cache.
        if not all(self._folder.child(name).is_file() for name in files):
            raise self._gave_way()
        self._folder.sync()
        self._publishing = True
        try:
            self._folder.child(MANIFEST).replace(draft)
        except FileNotFoundError as error:
            raise self._gave_way() from error
        self._folder.sync()
        try:
            self._remove_obsolete(save_id)
        except OSError as error:
            logger.warning(
                "Saved %s, but could not remove older files (%s). The next save will try again.",
                self._folder,
                error,
            )
        self._lock.close()

    def abort(self) -> None:
        """Remove this save's files, unless it may have been committed. Never raises `OSError`."""
        try:
            if self._id is None:
                return
            listing = list_folder(self._root, self._step)
            if self._publishing and listing.has_manifest and listing.committed in (self._id, None):
                return
            _remove(listing, [name for name, s in listing.own_files.items() if s == self._id])
        except OSError as error:
            logger.warning("A failed save left files in %s (%s).", self._folder, error)
        finally:
            self._lock.close()

    def _list_folders(self) -> list[Listing]:
        root = list_folder(self._root, None)
        steps = list_steps(root)
        if self._step is None:
            if any(step.has_manifest for step in steps):
                raise CheckpointError(
                    f"{self._root} is a run folder. Pass step=, or save to a folder inside it, "
                    f"such as {self._root.child('best')}."
                )
            return [root]
        if root.has_manifest:
            raise CheckpointError(
                f"{self._root} holds a checkpoint that was saved without a step, so it cannot "
                "be a run folder. Choose another path, or leave out step=."
            )
        return steps

    def _fence(self, save_id: SaveId) -> None:
        """Give way to a later writer, and make earlier ones give way.

        Each writer makes its draft before it looks. So an earlier one either sees the later
        one's files here, or has its draft taken away here before the later one commits.
        """
        listings = self._list_folders()
        if any(other > save_id for listing in listings for other in listing.own_files.values()):
            raise self._gave_way()
        for listing in listings:
            for name, other in listing.own_files.items():
                if other < save_id and name == other.draft(0):
                    listing.folder.child(name).remove()

    def _gave_way(self) -> CheckpointError:
        return CheckpointError(
            f"Another process changed {self._root} during this save, which gave way and was not "
            "committed. Give each job its own path."
        )

    def _remove_obsolete(self, save_id: SaveId) -> None:
        listings = self._list_folders()
        for listing in listings:
            if self._exclusive and listing.step == self._step:
                listing.committed = save_id  # It saves parsing the manifest that was just written.
        expired = []
        if self._keep is not None:
            whole = [step for step in in_commit_order(listings) if step.has_manifest]
            expired = [step for step in whole[: -self._keep] if step.step != self._step]
        for listing in listings:
            if not any(listing is step for step in expired):
                self._remove_leftovers(listing, save_id)
        for listing in expired:
            listing.folder.child(MANIFEST).remove()
            _remove(
                listing, [name for name, other in listing.own_files.items() if other <= save_id]
            )

    def _remove_leftovers(self, listing: Listing, save_id: SaveId) -> None:
        committed = listing.committed
        if listing.has_manifest and committed is None:
            return  # A damaged manifest may yet be mended, and any file may be one of its own.
        leftovers = [
            name
            for name, other in listing.own_files.items()
            if other <= save_id and not (other == committed and is_data(name))
        ]
        if leftovers or (self._exclusive and not listing.names):
            _remove(listing, leftovers)


def _remove(listing: Listing, names: list[str]) -> None:
    folder, committed = listing.folder, listing.committed
    ids = {listing.own_files[name] for name in names}
    markers = [save_id.marker for save_id in ids if save_id.marker in names]
    # A power cut must not keep the removal of a checkpoint, yet undo what made it obsolete. A save
    # that never was one needs no such care, and on a full disk a sync may fail.
    if any(s.marker not in markers or (committed and s <= committed) for s in ids):
        folder.sync()
    for name in names:
        if name not in markers:
            folder.child(name).remove()
    if markers and any(map(is_data, names)):
        with suppress(OSError):
            folder.sync()
    for name in markers:
        folder.child(name).remove()
    if listing.step is not None:
        folder.remove_folder()
