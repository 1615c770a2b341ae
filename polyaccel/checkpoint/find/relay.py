"""Opens rank 0's checkpoint on every rank, also on those that cannot see its file system."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, closing

from polyaccel.checkpoint.format.manifest import MANIFEST, damaged
from polyaccel.checkpoint.format.reader import NativeSource
from polyaccel.checkpoint.storage.base import Blob, Storage
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointError

_CHUNK = 16 << 20


def open_on_every_rank(folder: Storage, team: Team, stack: ExitStack) -> NativeSource:
    """The checkpoint in rank 0's `folder`, open until `stack` closes. A collective."""
    opened: list[NativeSource] = []

    def look() -> list[str] | None:
        try:
            opened.append(stack.enter_context(NativeSource(folder)))
        except (CheckpointError, OSError):
            if team.rank == 0:
                raise
            return None
        return opened[0].file_names[:1]  # The name holds the save's id.

    seen = team.gather(look)
    if all(names == seen[0] for names in seen):
        return opened[0]

    needs_copy = seen[team.rank] != seen[0]
    scratch: list[Storage] = []

    def make_scratch() -> None:
        if needs_copy:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="polyaccel-"))
            scratch.append(LocalStorage(name))

    team.gather(make_scratch)
    for name in team.lead(lambda: [MANIFEST, *opened[0].file_names]):
        _relay(folder.child(name), scratch[0].child(name) if needs_copy else None, team)

    def reopen() -> None:
        if needs_copy:
            opened.append(stack.enter_context(NativeSource(scratch[0])))
            opened[-1].location = folder.location

    team.gather(reopen)
    return opened[-1]


def _relay(file: Storage, copy: Storage | None, team: Team) -> None:
    blobs: list[Blob] = []
    with ExitStack() as stack:

        def start() -> int:
            try:
                blobs.append(stack.enter_context(closing(file.open())))
            except FileNotFoundError:
                raise damaged(file, "it is missing") from None
            return blobs[0].size

        size = team.lead(start)
        writes = []
        team.gather(lambda: writes.append(stack.enter_context(copy.create())) if copy else None)
        chunks = [b""]

        def read(offset: int) -> None:
            chunks[0] = bytes(blobs[0].view(offset, min(_CHUNK, size - offset)))

        def write() -> None:
            if writes:
                writes[0](chunks[0])

        for offset in range(0, size, _CHUNK):
            team.lead(lambda: read(offset))  # noqa: B023 (called at once)
            chunks[0] = team.broadcast(chunks[0])
            team.gather(write)
        team.gather(stack.close)
