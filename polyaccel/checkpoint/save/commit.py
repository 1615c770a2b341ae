"""Rank 0's side of a save: claim the folder, replace the manifest, and only then remove."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from polyaccel.checkpoint.format.folders import (
    Listing,
    Stamp,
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
    stamp wins: it alone may remove the others' files, and they give up before they commit.
    """

    def __init__(self, root: Storage, step: int | None, keep: int | None) -> None:
        self._root = root
        self._step = step
        self._keep = keep
        self._folder = step_folder(root, step)
        self._lock = ExitStack()
        self._exclusive = False
        self._publishing = False
        self._stamp: Stamp | None = None

    def begin(self) -> Stamp:
        """Claim the folder. The first call does; later ones give the same stamp."""
        if self._stamp is not None:
            return self._stamp
        if self._root.is_file():
            raise CheckpointError(
                f"{self._root} is a file, and a checkpoint is a folder. Choose another path."
            )
        self._root.make_folder()
        self._exclusive = self._lock.enter_context(self._root.lock())
        listings = self._survey()
        # A manifest may outlive its data files, and this commit must still come after it.
        stamps = (s for listing in listings for s in (*listing.ours.values(), listing.committed))
        found = (stamp.sequence for stamp in stamps if stamp)
        stamp = self._stamp = Stamp(max(found, default=0) + 1, secrets.token_hex(6))
        # What killed saves left may be all that fills the disk. Data that has lost its manifest
        # could still be salvaged, and so stays until the commit.
        for listing in listings if self._exclusive else ():
            if listing.has_manifest or not listing.finished:
                self._clear_debris(listing, stamp)
        self._folder.make_folder()
        self.touch(stamp.marker)
        self._folder.sync()
        return stamp

    def touch(self, name: str) -> None:
        with self._folder.child(name).create():
            pass

    def finish(self, manifest: Iterable[bytes], files: Iterable[str]) -> None:
        """Commit a manifest whose files are durable, then remove what it made obsolete."""
        stamp = self.begin()
        draft = self._folder.child(stamp.draft(0))
        with draft.create() as write:
            for part in manifest:
                write(part)
        if not self._exclusive:
            self._fence(stamp)
        # Each is looked up by name: a shared file system may serve a listing from its cache.
        if not all(self._folder.child(name).is_file() for name in files):
            raise self._overtaken()
        self._folder.sync()
        self._publishing = True
        try:
            self._folder.child(MANIFEST).replace(draft)
        except FileNotFoundError as error:
            raise self._overtaken() from error
        self._folder.sync()
        try:
            self._tidy(stamp)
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
            if self._stamp is None:
                return
            listing = list_folder(self._root, self._step)
            if (
                self._publishing
                and listing.has_manifest
                and listing.committed in (self._stamp, None)
            ):
                return
            _remove(listing, [name for name, s in listing.ours.items() if s == self._stamp])
        except OSError as error:
            logger.warning("A failed save left files in %s (%s).", self._folder, error)
        finally:
            self._lock.close()

    def _survey(self) -> list[Listing]:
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

    def _fence(self, stamp: Stamp) -> None:
        """Stand in for the lock.

        Each writer makes its draft before it looks. So an earlier one either sees the later
        one's files here, or has its draft taken away here before the later one commits.
        """
        listings = self._survey()
        if any(other > stamp for listing in listings for other in listing.ours.values()):
            raise self._overtaken()
        for listing in listings:
            for name, other in listing.ours.items():
                if other < stamp and name == other.draft(0):
                    listing.folder.child(name).remove()

    def _overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"Another process changed {self._root} during this save, which gave way and was not "
            "committed. Give each job its own path."
        )

    def _tidy(self, stamp: Stamp) -> None:
        listings = self._survey()
        for listing in listings:
            if self._exclusive and listing.step == self._step:
                listing.committed = stamp  # It saves parsing the manifest that was just written.
        expired = []
        if self._keep is not None:
            whole = [step for step in in_commit_order(listings) if step.has_manifest]
            expired = [step for step in whole[: -self._keep] if step.step != self._step]
        for listing in listings:
            if not any(listing is step for step in expired):
                self._clear_debris(listing, stamp)
        for listing in expired:
            listing.folder.child(MANIFEST).remove()
            _remove(listing, [name for name, other in listing.ours.items() if other <= stamp])

    def _clear_debris(self, listing: Listing, stamp: Stamp) -> None:
        committed = listing.committed
        if listing.has_manifest and committed is None:
            return  # A damaged manifest may yet be mended, and any file may be one of its own.
        debris = [
            name
            for name, other in listing.ours.items()
            if other <= stamp and not (other == committed and is_data(name))
        ]
        if debris or (self._exclusive and not listing.names):
            _remove(listing, debris)


def _remove(listing: Listing, names: list[str]) -> None:
    folder, committed = listing.folder, listing.committed
    stamps = {listing.ours[name] for name in names}
    markers = [stamp.marker for stamp in stamps if stamp.marker in names]
    # A power cut must not keep the removal of a checkpoint, yet undo what made it obsolete. A save
    # that never was one needs no such care, and on a full disk a sync may fail.
    if any(s.marker not in markers or (committed and s <= committed) for s in stamps):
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
