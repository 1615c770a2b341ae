"""One save, as one rank sees it: agree with the others, write, and have rank 0 commit."""

from __future__ import annotations

import datetime
import json
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyaccel.base.version import __version__
from polyaccel.checkpoint.format.datafile import (
    BLOCK,
    Entry,
    FileRecord,
    split_into_files,
    write_file,
)
from polyaccel.checkpoint.format.folders import Stamp, step_folder
from polyaccel.checkpoint.format.manifest import seal
from polyaccel.checkpoint.format.values import Json, Packed
from polyaccel.checkpoint.progress import progress_bar
from polyaccel.checkpoint.save import staging
from polyaccel.checkpoint.save.commit import Commit
from polyaccel.checkpoint.state.capture import Capture
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointError, PolyaccelError

_SENT_BYTES = 256 << 10  # A rank with less than this of its own sends it to rank 0.
_VISIBLE_WITHIN = 3.0  # Seconds for which a shared file system may hide a new folder.


class Offer(NamedTuple):
    """What a rank tells the others before anything is written."""

    options: tuple[int | None, bool]
    sharded: dict[str, tuple[str, tuple[int, ...]]]
    per_rank: list[tuple[str, Json]]
    rng: Json
    sent: list[Entry]
    writes: bool


def _detached(entries: Sequence[Entry]) -> list[Entry]:
    return [replace(e, tensor=np.array(e.to_host(), e.dtype), state=None) for e in entries]


class Save:
    """Call `offer` on every rank, then `agree`, then either `run` or `run_in_background`."""

    def __init__(self, root: Storage, step: int | None, keep: int | None, team: Team) -> None:
        self.folder = step_folder(root, step)
        self.team = team
        self._step = step
        self._commit = Commit(root, step, keep)
        self._stamp: Stamp | None = None
        self._writers = [0]
        self._entries: list[Entry] = []
        self._content: dict[str, Json] = {}
        self._sharded: dict[str, tuple[str, tuple[int, ...]]] = {}

    def offer(self, state: Any, blocking: bool) -> Offer:
        capture = self._capture = Capture(state, self.team.rank)
        self._content["info"] = {
            "step": self._step,
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "polyaccel": __version__,
            "framework": capture.backend[0],
            "device": capture.backend[1],
            "world_size": self.team.size,
        }
        sends = self.team.rank > 0 and sum(e.nbytes for e in capture.own) <= _SENT_BYTES
        self._entries = capture.common + ([] if sends else capture.own)
        if not blocking:
            staging.snapshot(self._entries)
        sent = _detached(capture.own) if sends else []
        options = self._step, blocking
        writes = bool(self._entries)
        return Offer(options, capture.sharded, capture.per_rank, capture.rng, sent, writes)

    def agree(self, offers: Sequence[Offer]) -> None:
        """Settle who writes what. A collective, whose errors all ranks raise alike."""
        _check_alike(offers)
        self._sharded = offers[0].sharded
        self._writers = [rank for rank, offer in enumerate(offers) if offer.writes]
        sent = [entry for offer in offers for entry in offer.sent]
        if len(self._writers) > 1:
            self._stamp = self.team.lead(self._invite)
            sees = self.team.gather(self._sees_invitation)
            if not all(sees):
                sent += self._collect(sees.index(False))
        if self.team.rank == 0:
            self._entries += sent
            self._capture.fill_holes([offer.per_rank for offer in offers])
            self._content |= {"tree": self._capture.tree, "rng": [offer.rng for offer in offers]}
        del self._capture

    def _invite(self) -> Stamp:
        with self._explained():
            stamp = self._commit.begin()
            self._commit.touch(stamp.healthy)
        return stamp

    def _is_healthy(self) -> bool:
        assert self._stamp is not None
        return self.folder.child(self._stamp.healthy).is_file()

    def _sees_invitation(self) -> bool:
        deadline = time.monotonic() + (_VISIBLE_WITHIN if self._sharded else 0)
        while self._entries and not self._is_healthy():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
        return True

    def _collect(self, blind: int) -> list[Entry]:
        """Without a shared file system, rank 0 writes for all."""
        if self._sharded:
            raise CheckpointError(
                f"Rank {blind} cannot see the folder that rank 0 saves to, and each rank must "
                f"write its own shards of {next(iter(self._sharded))}. Save to a shared file "
                "system, or to a URL such as s3://."
            )
        own = self._entries if self.team.rank else []
        gathered = self.team.gather(lambda: _detached(own))
        self._writers = [0]
        own.clear()
        return [entry for entries in gathered for entry in entries]

    def run(self) -> None:
        files = self.team.gather(lambda: self._write(show=self.team.rank == 0))
        self.team.lead(lambda: self._finish([file for own in files for file in own]))

    def run_in_background(self, written: Callable[[], None], cancelled: threading.Event) -> None:
        """Like `run`, but with no collective, for those would cross the training loop's.

        The ranks report to rank 0 through files instead. `written` is called when this rank's
        own part has succeeded.
        """
        rank = self.team.rank
        try:
            files = self._write(show=False)
            if rank and files:
                assert self._stamp is not None
                with self._explained():
                    draft = self.folder.child(self._stamp.draft(rank))
                    with draft.create() as write:
                        write(json.dumps(files).encode())
                    self.folder.child(self._stamp.receipt(rank)).replace(draft)
        except BaseException:
            if rank and self._stamp is not None:
                with suppress(OSError):
                    self.folder.child(self._stamp.healthy).remove()
            raise
        written()
        if rank == 0:
            with self._explained():
                files += self._await_receipts(cancelled)
            self._finish(files)

    def _await_receipts(self, cancelled: threading.Event) -> Iterator[FileRecord]:
        started = time.monotonic()
        for rank in self._writers[1:]:
            assert self._stamp is not None
            receipt = self.folder.child(self._stamp.receipt(rank))
            while not receipt.is_file():
                waited = time.monotonic() - started
                if waited > self.team.timeout:
                    raise CheckpointError(
                        f"Rank {rank} did not write its part of {self.folder} within "
                        f"{waited:.0f} s. If its disk is only slow, raise POLYACCEL_TIMEOUT."
                    )
                if not self._is_healthy() or cancelled.wait(min(1, 0.005 + waited / 10)):
                    raise CheckpointError(f"Another rank failed to write to {self.folder}.")
            with closing(receipt.open()) as blob:
                yield from map(FileRecord._make, json.loads(bytes(blob.view(0, blob.size))))

    def _write(self, *, show: bool) -> list[FileRecord]:
        entries, self._entries = self._entries, []
        if not entries:
            return []
        total = sum(entry.nbytes for entry in entries)
        with self._explained(), progress_bar("Saving", total, enabled=show) as advance:
            stamp = self._stamp or self._commit.begin()
            return [
                write_file(self.folder, stamp.data(self.team.rank, number), group, advance)
                for number, group in enumerate(split_into_files(entries))
            ]

    def _finish(self, files: list[FileRecord]) -> None:
        self._check_covered(files)
        content, self._content = self._content, {}
        records = [file._asdict() | {"tensors": Packed(file.tensors)} for file in files]
        manifest = seal({**content, "block_size": BLOCK, "files": records})
        with self._explained():
            self._commit.finish(manifest, [file.name for file in files])

    def _check_covered(self, files: list[FileRecord]) -> None:
        written: Counter[str] = Counter()
        for file in files if self._sharded else ():
            for name, _, shape, *_ in json.loads(file.tensors):
                written[name] += math.prod(shape)
        for name, (_, shape) in self._sharded.items():
            if written[name] != math.prod(shape):
                raise CheckpointError(
                    f"The ranks hold {written[name]} of the {math.prod(shape)} values of {name}, "
                    "so the save was not committed. It must be one tensor, sharded over them."
                )

    def abort(self) -> None:
        """Remove what was written, unless it was committed. It may be called again."""
        self._commit.abort()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PolyaccelError:
            raise
        except OSError as error:
            raise CheckpointError(
                f"Could not save {self.folder}: {error}. No checkpoint was harmed."
            ) from error


def _check_alike(offers: Sequence[Offer]) -> None:
    first = offers[0]
    for rank, offer in enumerate(offers):
        for what, ours, theirs in (
            ("(step, blocking)", [first.options], [offer.options]),
            ("PerRank entries", [n for n, _ in first.per_rank], [n for n, _ in offer.per_rank]),
            ("sharded tensors", sorted(first.sharded.items()), sorted(offer.sharded.items())),
        ):
            if ours != theirs:
                only_ours = [item for item in ours if item not in theirs][:3] or ours[:3]
                only_theirs = [item for item in theirs if item not in ours][:3] or theirs[:3]
                raise CheckpointError(
                    f"The ranks disagree on the {what} of a save: rank 0 has {only_ours}, and "
                    f"rank {rank} has {only_theirs}. All must make the same call."
                )
