"""Rank 0's side of a save: claim the folder, replace the manifest, and only then remove."""

from __future__ import annotations

import errno
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from polyaccel.base.log import warn_once
from polyaccel.checkpoint.format.folders import (
    Listing,
    SaveId,
    in_commit_order,
    is_data,
    list_folder,
    list_step,
    list_steps,
    step_folder,
)
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.save import lineage
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointError

logger = logging.getLogger("polyaccel")


class Commit:
    """One save to a folder: `begin`, then `finish` or `abort`.

    Of two saves at once, the one with the higher id wins: it alone may remove the other's files,
    and the other gives way before it commits. The folder's lock only makes writers take turns
    instead. Nothing relies on it, because on NFS it does not reach other hosts.

    Attributes:
        folder: The checkpoint's own folder.
        run: After `begin`, the id of the run that the save belongs to.
    """

    def __init__(self, root: Storage, step: int | None, keep: int | None) -> None:
        self._root = root
        self._step = step
        self._keep = keep
        self.folder = step_folder(root, step).keeping_permissions(
            lambda name: name == MANIFEST or is_data(name)
        )
        self.run = ""
        self._lock = ExitStack()
        self._locked = False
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
        self._locked = self._lock.enter_context(self._root.lock())
        self._refuse_link()
        listings = self._list_folders()
        self._refuse_other_runs(listings)
        # A manifest may outlive its data files, and this commit must still come after it.
        ids = (s for listing in listings for s in (*listing.own_files.values(), listing.committed))
        highest = max((save_id.sequence for save_id in ids if save_id), default=0)
        unreadable = sum(listing.error is not None for listing in listings)  # They may be later.
        self._id = SaveId(highest + unreadable + 1, secrets.token_hex(6))
        self.run = lineage.run_for(self._root, listings, self._step, self._id)
        try:
            self._mark()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._free_space(listings)
            self._mark()
        else:
            self._free_space(listings)
        self._try_commit()
        self.folder.sync()
        return self._id

    def _refuse_link(self) -> None:
        target = self.folder.link_target() if self._step is not None else None
        if target and self.folder.child(MANIFEST).is_file():
            raise CheckpointError(
                f"{self.folder} is a link to the checkpoint {target}, which this save would "
                "replace. Remove the link, or save with another step."
            )

    def _refuse_other_runs(self, listings: list[Listing]) -> None:
        """With `keep`, at the first save: a later one would fail only after hours of training."""
        if self._step is not None:
            at_risk = (s for s in listings if self._keep is not None or s.step == self._step)
            whole = [step for step in at_risk if step.has_manifest and not _is_link(step)]
            lineage.check_own(self._root, whole, self._step)

    def _mark(self) -> None:
        self.folder.make_folder()
        self.touch(self.begin().marker)

    def touch(self, name: str) -> None:
        with self.folder.child(name).create():
            pass

    def _free_space(self, listings: list[Listing]) -> None:
        """Remove what killed saves left before writing, as it may be what fills the disk."""
        for old in listings if self._locked else ():
            if _leftovers(old, self.begin()) and not _is_link(old):
                with suppress(OSError):  # It is tried again, and reported, after the commit.
                    self._remove_drafts(old)
                    listing = self._list_again(old)
                    # Data that has lost its manifest could be salvaged, so it stays for now.
                    if listing.has_manifest or not listing.finished:
                        _remove(listing, _leftovers(listing, self.begin()))

    def _try_commit(self) -> None:
        """Replace one empty file by another, to find out now if the storage cannot."""
        save_id = self.begin()
        self.touch(save_id.draft(0))
        try:
            self.folder.child(save_id.marker).replace(self.folder.child(save_id.draft(0)))
        except FileNotFoundError as error:
            raise self._gave_way() from error
        except OSError as error:
            raise CheckpointError(
                f"Could not save {self.folder}: a commit replaces one file by another, and a "
                f"trial of that failed ({error}). No data was written. A mounted bucket often "
                "cannot rename: save to its URL, such as s3://. A zonal bucket cannot copy: use "
                "a regional one."
            ) from error

    def finish(self, manifest: bytes, files: Iterable[str]) -> None:
        """Commit a manifest whose files are durable, then remove what it made obsolete."""
        save_id = self.begin()
        draft = self.folder.child(save_id.draft(0))
        with draft.create() as write:
            write(manifest)
        listings = self._fence()
        # Each is looked up by name: a shared file system may serve a listing from its cache.
        if not all(self.folder.child(name).is_file() for name in files):
            raise self._gave_way()
        self.folder.sync()
        self._publishing = True
        try:
            self.folder.child(MANIFEST).replace(draft)
        except FileNotFoundError as error:
            # NFS repeats a rename whose reply was lost, and then finds no draft.
            if list_folder(self._root, self._step).committed != save_id:
                raise self._gave_way() from error
        self.folder.sync()
        with _tolerated(self._root):
            self._remove_obsolete(listings)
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
            logger.warning("A failed save left files in %s (%s).", self.folder, error)
        finally:
            self._lock.close()

    def _list_folders(self) -> list[Listing]:
        root = list_folder(self._root, None)
        steps = list_steps(root)
        # A save may have been killed before the script gained its step=, or lost it.
        others = steps if self._step is None else [root]
        unfinished = [other for other in others if other.own_files and not other.finished]
        if self._step is None:
            if any(step.has_manifest for step in steps):
                raise CheckpointError(
                    f"{self._root} is a run folder. Pass step=, or save to a folder inside it, "
                    f"such as {self._root.child('best')}."
                )
            return [root, *unfinished]
        if root.has_manifest:
            raise CheckpointError(
                f"{self._root} holds a checkpoint that was saved without a step, so it cannot "
                "be a run folder. Choose another path, or leave out step=."
            )
        return [*steps, *unfinished]

    def _list_again(self, old: Listing) -> Listing:
        step = old.step
        return list_folder(self._root, None) if step is None else list_step(self._root, step)

    def _fence(self) -> list[Listing]:
        """Give way to a later writer, and make earlier ones give way. Returns this run's folders.

        Each writer makes its draft before it looks. So an earlier one either sees the later
        one's files here, or has its draft taken away here before the later one commits.
        """
        listings = []
        for listing in self._list_folders():
            if listing.error and listing.step == self._step:
                raise listing.error
            if listing.error or (_is_link(listing) and listing.step != self._step):
                continue
            if any(other > self.begin() for other in listing.own_files.values()):
                raise self._gave_way()
            listings.append(listing)
        return [listing for listing in listings if self._stop_earlier_writers(listing)]

    def _stop_earlier_writers(self, listing: Listing) -> bool:
        """Whether no earlier writer can still commit in the folder, so that it may be cleaned."""
        with nullcontext() if listing.step == self._step else _tolerated(listing.folder):
            self._remove_drafts(listing)
            return True
        return False

    def _remove_drafts(self, listing: Listing) -> None:
        """Remove earlier saves' drafts by name, since one may have been made after the listing."""
        for other in {other for name, other in listing.own_files.items() if not is_data(name)}:
            if other < self.begin():
                listing.folder.child(other.draft(0)).remove()

    def _gave_way(self) -> CheckpointError:
        return CheckpointError(
            f"Another process changed {self._root} during this save, which gave way and was not "
            "committed. Give each job its own path."
        )

    def _remove_obsolete(self, fenced: list[Listing]) -> None:
        save_id = self.begin()
        # A save that was unfinished at the fence may have committed just before its draft went.
        listings = [old if _is_settled(old) else self._list_again(old) for old in fenced]
        for listing in listings:
            if (
                listing.step == self._step
                and max(listing.own_files.values(), default=None) == save_id
            ):
                listing.committed = save_id  # It saves parsing the manifest that was just written.
        expired = self._expired(listings)
        for listing in listings:
            with _tolerated(listing.folder):
                if listing.step in expired:
                    self._remove_step(self._list_again(listing))
                    continue
                leftovers = _leftovers(listing, save_id, own=True)
                if leftovers or (self._locked and not listing.names and not listing.error):
                    _remove(listing, leftovers)

    def _expired(self, listings: list[Listing]) -> set[int | None]:
        """The steps beyond `keep`, but for those that a link such as run/best leads to."""
        if self._keep is None or self._step is None:
            return set()
        whole = [step for step in in_commit_order(listings) if step.has_manifest]
        old = [step for step in whole[: -self._keep] if step.step != self._step]
        # Where there is no lock, another run may have committed since this save began.
        old = [step for step in old if lineage.is_own(self._root, step, self._step)]
        linked = {self._root.child(name).link_target() for name in self._root.names()} - {None}
        return {s.step for s in old if not (linked and os.path.realpath(str(s.folder)) in linked)}

    def _remove_step(self, listing: Listing) -> None:
        if listing.error:
            raise listing.error
        if all(other < self.begin() for other in listing.own_files.values()):
            listing.folder.child(MANIFEST).remove()
            _remove(listing, list(listing.own_files))


def _is_link(listing: Listing) -> bool:
    """Whether the step is a link. Its target is another run's, so nothing in it is removed."""
    return listing.step is not None and listing.folder.link_target() is not None


def _is_settled(listing: Listing) -> bool:
    """Whether the folder holds one committed save and nothing else of polyaccel's."""
    files = listing.own_files
    return listing.has_manifest and len({*files.values()}) <= 1 and all(map(is_data, files))


def _leftovers(listing: Listing, save_id: SaveId, *, own: bool = False) -> list[str]:
    """The files of earlier saves, and if `own` of this one, that no manifest needs."""
    committed = listing.committed
    if listing.has_manifest and committed is None:
        return []  # A damaged manifest may yet be mended, and any file may be one of its own.
    return [
        name
        for name, other in listing.own_files.items()
        if (other < save_id or (own and other == save_id))
        and not (other == committed and is_data(name))
    ]


@contextmanager
def _tolerated(folder: Storage) -> Iterator[None]:
    """Log a failure to clean a folder, which must stop neither the save nor other removals."""
    try:
        yield
    except OSError as error:
        warn_once(
            f"Older files in {folder} could not be removed ({error.strerror or error}). "
            "Saving goes on, and each later save tries again."
        )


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
