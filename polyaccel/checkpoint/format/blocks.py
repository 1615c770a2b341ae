"""Checks the blocks of the data files against their checksums, and may copy them on the way."""

from __future__ import annotations

import json
import operator
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest as checksum

from polyaccel.checkpoint.format.datafile import BLOCK
from polyaccel.checkpoint.format.folders import is_data
from polyaccel.checkpoint.format.manifest import damaged
from polyaccel.checkpoint.format.values import Json
from polyaccel.checkpoint.progress import Advance
from polyaccel.checkpoint.storage.base import Blob, FileChangedError, Storage, borrowing
from polyaccel.checkpoint.threads import for_each
from polyaccel.errors import CheckpointDamagedError
from polyaccel.plugin.tensors import Array

_MAX_AXES = 64
_BATCH = 16 << 20
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


def counts(values: Json) -> tuple[int, ...]:
    if len(values) > _MAX_AXES or not all(type(n) is int and 0 <= n < 2**62 for n in values):
        raise ValueError("it has a size or a shape that is out of range")
    return tuple(values)


class _Scratch(threading.local):
    """Each thread's buffer for a block. A new one for every block would cost page faults."""

    _bytes: memoryview | None = None

    def take(self, size: int) -> memoryview:
        if self._bytes is None or len(self._bytes) < size:
            self._bytes = np.empty(size, np.uint8).data
        return self._bytes[:size]


class DataFile:
    """A data file, opened when it is first verified."""

    blob: Blob

    def __init__(self, folder: Storage, record: Json) -> None:
        self.name: str = record["name"]
        if not is_data(self.name):
            raise ValueError(f"it names a file that is not one of its own, {self.name[:80]!r}")
        self.place = folder.child(self.name)
        self.size, self.header_size = counts([record["size"], record["header_size"]])
        self._header_checksum = record["header_checksum"]
        self.is_open = False

    def open(self) -> None:
        if self.is_open:
            return
        try:
            blob = self.place.open()
        except FileNotFoundError:
            raise damaged(self.place, "it is missing") from None
        try:
            with self.unchanged():
                self._check(blob)
        except BaseException:
            blob.close()
            raise
        self.blob, self.is_open = blob, True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Report a change of the file as damage. The load tries again if a newer save caused it."""
        try:
            yield
        except FileChangedError:
            raise damaged(self.place, "it changed while it was being read") from None

    def verify(self, blocks: list[Block], scratch: _Scratch) -> int:
        """Check neighbouring blocks, and return their length."""
        start, end = blocks[0].offset, blocks[-1].end
        # Each view of a mapping costs a lease, so views are large unless they are copies.
        at_once = BLOCK if self.blob.always_copies else _BATCH
        with self.unchanged():
            self.blob.prefetch(start, end - start)
            for run in _runs(blocks, at_once):
                if (offset := self._first_mismatch(run, scratch)) is not None:
                    name = self._name_at(offset)
                    raise damaged(self.place, f"the bytes of {name} do not match their checksum")
        return end - start

    def _first_mismatch(self, run: list[Block], scratch: _Scratch) -> int | None:
        start, size = run[0].offset, run[-1].end - run[0].offset
        with borrowing():
            if not self.blob.always_copies:
                data = self.blob.view(start, size)
            elif len(run) == 1 and (into := run[0].into) is not None:
                self.blob.read_into(start, into.data)
                return None if checksum(into.data) == run[0].checksum else start
            else:
                self.blob.read_into(start, data := scratch.take(size))
            for offset, end, expected, into in run:
                block = data[offset - start : end - start]
                if checksum(block) != expected:
                    return offset
                if into is not None:  # The block is still in the processor's cache.
                    np.copyto(into, np.frombuffer(block, np.uint8))
        if any(block.into is not None for block in run):
            self.blob.done_with(start, size)
        return None

    def _check(self, blob: Blob) -> None:
        if blob.size != self.size:
            if bytes(blob.view(0, min(blob.size, 23))) == b"version https://git-lfs":
                raise CheckpointDamagedError(
                    f"{self.place} is a Git LFS pointer. Fetch it with: git lfs pull"
                )
            change = "was truncated to" if blob.size < self.size else "has grown to"
            raise damaged(self.place, f"it {change} {blob.size} bytes, from {self.size}")
        if checksum(blob.view(0, self.header_size)).hex() != self._header_checksum:
            raise damaged(self.place, "its header does not match its checksum")

    def _name_at(self, offset: int) -> str:
        """The tensor that holds a byte. Only an error needs it, so no names are kept."""
        with suppress(RecursionError, *MALFORMED):
            for name, fields in json.loads(bytes(self.blob.view(0, self.header_size)[8:])).items():
                begin, end = fields.get("data_offsets", (0, 0))
                if begin <= offset - self.header_size < end:
                    return str(name)
        return "a tensor"


class Block(NamedTuple):
    offset: int
    end: int
    checksum: bytes
    into: Array | None


def verify_blocks(wanted: dict[DataFile, list[Block]], advance: Advance) -> None:
    """Raise `CheckpointDamagedError` unless all are as they were written. The files are open."""
    scratch = _Scratch()
    runs = [(file, run) for file in wanted for run in _runs(_in_order(wanted[file]), _BATCH)]
    for_each(lambda job: advance(job[0].verify(job[1], scratch)), runs)


def _in_order(blocks: list[Block]) -> list[Block]:
    """Sorted, and without the repeats that no copy needs."""
    distinct = {(block.offset, id(block.into)): block for block in blocks}
    return sorted(distinct.values(), key=operator.attrgetter("offset"))


def _runs(blocks: list[Block], limit: int) -> Iterator[list[Block]]:
    """Sorted blocks, with neighbours joined up to `limit` bytes, to be read in few requests."""
    run: list[Block] = []
    for block in blocks:
        if run and (block.offset != run[-1].end or block.end - run[0].offset > limit):
            yield run
            run = []
        run.append(block)
    if run:
        yield run
