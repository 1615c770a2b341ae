"""One rank's part of a save: agree with the others on who writes what, and write it."""

from __future__ import annotations

import datetime
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from polyaccel.base.version import __version__
from polyaccel.checkpoint.format.datafile import (
    BLOCK,
    Entry,
    FileRecord,
    split_into_files,
    write_file,
    write_through_host,
)
from polyaccel.checkpoint.format.folders import SaveId
from polyaccel.checkpoint.format.manifest import encode_manifest
from polyaccel.checkpoint.format.values import Json
from polyaccel.checkpoint.progress import progress_bar
from polyaccel.checkpoint.save import pinned, staging
from polyaccel.checkpoint.save.commit import Commit
from polyaccel.checkpoint.state import classes, replicas
from polyaccel.checkpoint.state.capture import Capture
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointError, PolyaccelError

_SENT_BYTES = 256 << 10  # A rank with less than this of its own sends it to rank 0.
_VISIBLE_WITHIN = 3.0  # Seconds for which a shared file system may hide a new folder.


class Proposal(NamedTuple):
    """What a rank tells rank 0 before anything is written.

    Attributes:
        options: The step, and whether the save blocks.
        sent: Its own tensors, if they are so small that rank 0 writes them.
        writes: How many tensors it has to write itself.
        The others are as in `Capture`.
    """

    options: tuple[int | None, bool]
    sent: list[Entry]
    writes: int
    sharded: dict[str, tuple[str, tuple[int, ...]]]
    shard_checksums: dict[replicas.ShardId, int]
    per_rank: list[tuple[str, Json]]
    differences: list[Json]
    classes: dict[str, str]
    rng: Json


def _host_copies(entries: Sequence[Entry]) -> list[Entry]:
    return [replace(e, tensor=np.array(e.to_host(), e.dtype), state=None) for e in entries]


class Save:
    """One rank's part of one save: `agree`, then `write` and `commit`, which `protocols` call."""

    def __init__(self, root: Storage, step: int | None, keep: int | None, team: Team) -> None:
        self.team = team
        self._step = step
        self._commit = Commit(root, step, keep)
        self.folder = self._commit.folder
        self._id: SaveId | None = None
        self.writers = [0]
        self._entries: list[Entry] = []
        self._content: dict[str, Json] = {}
        self._sharded: dict[str, tuple[str, tuple[int, ...]]] = {}

    @property
    def id(self) -> SaveId:
        """The save's id. If only rank 0 writes, its first use claims the folder."""
        return self._id or self._commit.begin()

    def _take(self, state: Any) -> None:
        self._capture = Capture(state, self.team.rank, self.team.size)

    def _propose(self, first: replicas.Fingerprint | None, blocking: bool) -> Proposal:
        capture = self._capture
        if first is not None and self.team.rank:
            capture.keep_differences_from(first)
        self._content["info"] = {
            "step": self._step,
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "polyaccel": __version__,
            "framework": capture.backend[0],
            "device": capture.backend[1],
            "world_size": self.team.size,
        }
        self._sharded = capture.sharded
        sends = self.team.rank > 0 and sum(e.nbytes for e in capture.own) <= _SENT_BYTES
        self._entries = capture.common + ([] if sends else capture.own)
        if not blocking:
            staging.snapshot(self._entries)
        return Proposal(
            (self._step, blocking),
            _host_copies(capture.own) if sends else [],
            len(self._entries),
            capture.sharded,
            capture.shard_checksums,
            capture.per_rank,
            capture.differences,
            capture.classes,
            capture.rng,
        )

    def agree(self, state: Any, blocking: bool) -> None:
        """Capture the state, compare it with rank 0's, and settle who writes what. A collective."""
        first = self.team.decide(lambda: self._take(state), lambda _: self._capture.fingerprint)
        self.writers, self._id, repeated = self.team.decide(
            lambda: self._propose(first, blocking), self._assign
        )
        shards = list(self._capture.shard_checksums)
        del self._capture
        if theirs := {shards[position] for position in repeated[self.team.rank]}:
            self._entries = [
                e for e in self._entries if not e.window or (e.name, e.window.start) not in theirs
            ]
        if len(self.writers) > 1:
            sees = self.team.gather(self._sees_folder)
            if not all(sees):
                self._send_to_rank_0(sees.index(False))

    def _assign(
        self, proposals: Sequence[Proposal]
    ) -> tuple[list[int], SaveId | None, list[tuple[int, ...]]]:
        """On rank 0: the ranks that write, the save's id if several do, and what each skips."""
        _check_alike(proposals)
        if len(proposals) == 1:
            self._check_covered((entry.name, entry.shape) for entry in self._entries)
        self._entries += [entry for proposal in proposals for entry in proposal.sent]
        self._content |= _describe(self._capture, proposals)
        repeated = replicas.repeated_shards([proposal.shard_checksums for proposal in proposals])
        writers = [r for r, p in enumerate(proposals) if p.writes > len(repeated[r]) or not r]
        if len(writers) == 1:
            return writers, None, repeated
        with self.explained():
            self._commit.touch(self.id.healthy)
        return writers, self.id, repeated

    def is_healthy(self) -> bool:
        return self.folder.child(self.id.healthy).is_file()

    def _sees_folder(self) -> bool:
        deadline = time.monotonic() + (_VISIBLE_WITHIN if self._sharded else 0)
        while self._entries and not self.is_healthy():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
        return True

    def _send_to_rank_0(self, unshared: int) -> None:
        """Without a shared file system, rank 0 writes for all."""
        if self._sharded:
            raise CheckpointError(
                f"Rank {unshared} cannot see the folder that rank 0 saves to, and each rank must "
                f"write its own shards of {next(iter(self._sharded))}. Save to a shared file "
                "system, or to a URL such as s3://."
            )
        own = self._entries if self.team.rank else []
        self.team.decide(lambda: _host_copies(own), lambda sent: self._entries.extend(chain(*sent)))
        self.writers = [0]
        own.clear()

    def write(self, *, show_progress: bool) -> list[FileRecord]:
        entries, self._entries = self._entries, []
        if not entries:
            return []
        total = sum(entry.nbytes for entry in entries)
        how = pinned.write_through_pinned if pinned.is_enabled() else write_through_host
        with self.explained(), progress_bar("Saving", total, enabled=show_progress) as advance:
            return [
                write_file(self.folder, self.id.data(self.team.rank, number), group, advance, how)
                for number, group in enumerate(split_into_files(entries))
            ]

    def commit(self, files: list[FileRecord]) -> None:
        self._check_covered((row[0], row[2]) for file in files for row in file.tensors)
        content, self._content = self._content, {}
        records = [file._asdict() for file in files]
        with self.explained():
            self._commit.begin()
            content["info"]["run"] = self._commit.run
            manifest = encode_manifest({**content, "block_size": BLOCK, "files": records})
            self._commit.finish(manifest, [file.name for file in files])

    def _check_covered(self, pieces: Iterable[tuple[str, Sequence[int]]]) -> None:
        written: Counter[str] = Counter()
        for name, piece in pieces if self._sharded else ():
            written[name] += math.prod(piece)
        for name, (_, shape) in self._sharded.items():
            if written[name] != math.prod(shape):
                raise CheckpointError(
                    f"The ranks hold {written[name]} of the {math.prod(shape)} values of {name}, "
                    "so the save was not committed. It must be one tensor, sharded over the ranks "
                    "that save: a sharded one cannot be saved with alone=True."
                )

    def abort(self) -> None:
        """Remove what was written, unless it was committed. It may be called again."""
        self._commit.abort()

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except PolyaccelError:
            raise
        except OSError as error:
            raise CheckpointError(
                f"Could not save {self.folder}: {error}. No checkpoint was harmed."
            ) from error


def _describe(capture: Capture, proposals: Sequence[Proposal]) -> dict[str, Json]:
    """On rank 0: the fields of the manifest that hold the state of all ranks."""
    capture.fill_holes([proposal.per_rank for proposal in proposals])
    labels: dict[str, str] = {}
    for proposal in proposals:
        for name, label in proposal.classes.items():
            labels[name] = label if labels.get(name, label) == label else classes.MIXED
    by_label: dict[str, list[str]] = {}
    for name, label in labels.items():
        by_label.setdefault(label, []).append(name)
    differences = [proposal.differences for proposal in proposals]
    replicas.announce([part["name"] for own in differences for part in own])
    optional = {
        "notes": capture.notes,
        "classes": by_label,
        "differences": differences if any(differences) else None,
    }
    fields = {"tree": capture.tree, "rng": [proposal.rng for proposal in proposals]}
    return fields | {key: value for key, value in optional.items() if value}


def _check_alike(proposals: Sequence[Proposal]) -> None:
    first = proposals[0]
    for rank, proposal in enumerate(proposals):
        for what, ours, theirs in (
            ("(step, blocking)", [first.options], [proposal.options]),
            ("PerRank entries", [n for n, _ in first.per_rank], [n for n, _ in proposal.per_rank]),
            ("sharded tensors", sorted(first.sharded.items()), sorted(proposal.sharded.items())),
        ):
            if ours != theirs:
                only_ours = [item for item in ours if item not in theirs][:3] or ours[:3]
                only_theirs = [item for item in theirs if item not in ours][:3] or theirs[:3]
                raise CheckpointError(
                    f"The ranks disagree on the {what} of a save: rank 0 has {only_ours}, and "
                    f"rank {rank} has {only_theirs}. All must make the same call."
                )
