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

    def look() -> NativeSource | None:
        try:
            return stack.enter_context(NativeSource(folder))
        except (CheckpointError, OSError):
            if team.rank == 0:
                raise
            return None

    # The name of a data file holds the save's id.
    source, seen = team.run_and_compare(look, lambda found: found and found.file_names[:1])
    if seen[team.rank] != seen[0]:
        source = None
    if source and all(names == seen[0] for names in seen):
        return source

    def make_scratch() -> Storage:
        return LocalStorage(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyaccel-")))

    scratch = team.run(lambda: None if source else make_scratch())
    for name in team.broadcast([MANIFEST, *source.file_names] if source else []):
        _relay(folder.child(name), scratch and scratch.child(name), team)

    def open_copy() -> NativeSource:
        assert scratch is not None
        copy = stack.enter_context(NativeSource(scratch))
        copy.location = folder.location
        return copy

    return team.run(lambda: source or open_copy())


def _relay(file: Storage, copy: Storage | None, team: Team) -> None:
    """Send rank 0's `file` to each rank that has a place for a `copy`."""
    with ExitStack() as stack:

        def open_original() -> Blob | None:
            try:
                return None if team.rank else stack.enter_context(closing(file.open()))
            except FileNotFoundError:
                raise damaged(file, "it is missing") from None

        blob, sizes = team.run_and_compare(open_original, lambda blob: blob.size if blob else 0)
        write = team.run(lambda: copy and stack.enter_context(copy.create()))

        def send(offset: int) -> None:
            length = min(_CHUNK, sizes[0] - offset)
            chunk = team.broadcast(
                team.run(lambda: bytes(blob.view(offset, length) if blob else b""))
            )
            team.run(lambda: write and write(chunk))

        for offset in range(0, sizes[0], _CHUNK):
            send(offset)
        team.run(stack.close)
