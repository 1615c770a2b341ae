"""The two ways in which rank 0 learns that every rank has written its files, and commits them."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from polyaccel.checkpoint.format.datafile import FileRecord
from polyaccel.checkpoint.save.writing import Save
from polyaccel.errors import CheckpointError
from polyaccel.job.calls import named
from polyaccel.job.clock import Clock

_ADVICE = "Every rank must wait for a background save, or none."


def commit_by_collectives(save: Save) -> None:
    """A blocking save: the ranks send rank 0 the records of their files."""
    write = partial(save.write, show_progress=save.team.rank == 0)
    save.team.decide(write, lambda files: save.commit([file for own in files for file in own]))


class CommitByReceipts:
    """A background save. Its thread makes no collective, which could pair with the training loop's.

    So each rank lists its files in a receipt file. If it fails, it removes the "healthy" file.
    """

    def __init__(self, save: Save) -> None:
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="polyaccel-save", daemon=False)
        self.is_shared = save.team.size > 1
        self._save = save
        self._write_error: BaseException | None = None
        self._written = threading.Event()
        self._cancelled = threading.Event()
        self._settled = False

    def _run(self) -> None:
        save = self._save
        try:
            with save.explained():
                files = save.write(show_progress=False)
                if save.team.rank and files:
                    draft = save.folder.child(save.id.draft(save.team.rank))
                    with draft.create() as write:
                        write(json.dumps(files).encode())
                    save.folder.child(save.id.receipt(save.team.rank)).replace(draft)
                self._written.set()
                if save.team.rank == 0:
                    save.commit([*files, *self._await_receipts()])
        except BaseException as error:
            self.error = error
            if not self._written.is_set():
                self._write_error = error
            if save.team.rank in save.writers[1:]:
                with suppress(OSError):
                    save.folder.child(save.id.healthy).remove()
            save.abort()
        finally:
            self._written.set()

    def _await_receipts(self) -> Iterator[FileRecord]:
        save, clock = self._save, Clock(longest_gap=10)  # Time spent suspended does not count.
        for rank in save.writers[1:]:
            receipt = save.folder.child(save.id.receipt(rank))
            while not receipt.is_file():
                waited = clock.read()
                if waited > save.team.timeout:
                    raise CheckpointError(
                        f"Rank {rank} did not write its part of {save.folder} within "
                        f"{waited:.0f} s. If its disk is only slow, raise POLYACCEL_TIMEOUT."
                    )
                if not save.is_healthy() or self._cancelled.wait(min(1, 0.005 + waited / 10)):
                    raise CheckpointError(f"Another rank failed to write to {save.folder}.")
            with closing(receipt.open()) as blob:
                yield from map(FileRecord._make, json.loads(bytes(blob.view(0, blob.size))))

    def _await_write(self) -> None:
        self._written.wait()
        if self._write_error is not None:
            raise self._write_error

    def _await_commit(self) -> None:
        self.thread.join()
        if self.error is not None:
            raise self.error

    def settle(self) -> None:
        """Wait, and learn the other ranks' outcome. The first call is a collective."""
        if self._settled:
            return
        try:
            with named("save_checkpoint(blocking=False)", _ADVICE):
                self._save.team.gather(self._await_write)
                self._save.team.gather(self._await_commit)
        except Exception as error:
            self._cancelled.set()
            self.thread.join()
            self.error = error
            self._save.abort()  # Other ranks may have written on after rank 0 gave up.
        self._settled = True
