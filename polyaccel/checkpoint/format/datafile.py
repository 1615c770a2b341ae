"""Writes standard safetensors files, one tensor at a time, with checksums taken on the way.

The safetensors library needs every tensor on the host at once and cannot report what it wrote.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

from polyaccel.base import dtypes
from polyaccel.checkpoint.storage.base import Storage, Write
from polyaccel.errors import CheckpointError, InvalidTypeError
from polyaccel.plugin.state import State
from polyaccel.plugin.tensors import Array, DType

BLOCK = 4 << 20
"""The bytes under one checksum: few enough to be still in the cache when they are written."""
CHECKSUM_DIGITS = 16
_FILE_BYTES = 2 << 30
_FILE_TENSORS = 10_000  # Bounds the memory for a file's header and its rows in the manifest.

DTYPE_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_AS_BYTES = re.compile(r"complex128|u?int[24]|float[468]_e\dm\d\w*")
_TEXT_OR_TIME = re.compile(r"(<U|\|S)[1-9]\d{0,7}|<[Mm]8(\[\d{0,9}[a-zA-Z]{1,2}\])?")


@lru_cache(256)
def dtype_name(dtype: DType) -> str:
    """The dtype's name in a manifest, or `InvalidTypeError`."""
    if dtype.name in DTYPE_CODES or _AS_BYTES.fullmatch(dtype.name):
        return dtype.name
    if dtype.kind in "USMm" and _TEXT_OR_TIME.fullmatch(code := dtype.newbyteorder("<").str):
        return code
    raise InvalidTypeError(f"its dtype, {dtype}, has no portable form")


@lru_cache(256)
def parse_dtype(name: str) -> DType:
    """The inverse of `dtype_name`."""
    if name in DTYPE_CODES or _AS_BYTES.fullmatch(name):
        return dtypes.by_name(name)
    if _TEXT_OR_TIME.fullmatch(name):
        return np.dtype(name)
    raise ValueError(f"it has an unknown dtype, {name[:40]!r}")


class Window(NamedTuple):
    """Where a shard lies in its tensor."""

    start: tuple[int, ...]
    whole: tuple[int, ...]


@dataclass(slots=True)
class Entry:
    """A tensor or a shard to be written. Without a `state`, `tensor` is a NumPy array."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    origin: str
    tensor: Any
    state: State | None = None
    window: Window | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_host(self) -> Array:
        array: Array = self.tensor if self.state is None else self.state.to_host(self.tensor)
        return array


class FileRecord(NamedTuple):
    """A data file as the manifest lists it. Its tensors follow the header, with no gaps."""

    name: str
    size: int
    header_size: int
    header_checksum: str
    tensors: Sequence[Sequence[Any]]


def header(tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> bytes:
    """The start of a safetensors file for these names, dtypes and shapes, in this order."""
    fields = ['"__metadata__":{"format":"pt"}']  # transformers refuses a file without it.
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + math.prod(shape) * dtype.itemsize
        code = DTYPE_CODES.get(dtype_name(dtype))
        if code is None:
            code, shape = "U8", (*shape, dtype.itemsize)
        sizes = ",".join(map(str, shape))
        fields.append(
            f'{quoted(name)}:{{"dtype":"{code}","shape":[{sizes}],"data_offsets":[{offset},{end}]}}'
        )
        offset = end
    text = ("{" + ",".join(fields) + "}").encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def _keys(entries: Iterable[Entry]) -> Iterator[tuple[str, DType, tuple[int, ...]]]:
    """Names within a file. One rank may hold several shards of a tensor."""
    for entry in entries:
        start = "" if entry.window is None else f"@{list(entry.window.start)}".replace(" ", "")
        yield entry.name + start, entry.dtype, entry.shape


def split_into_files(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """The contents of each file. The format allows no padding, so order gives the alignment."""
    group: list[Entry] = []
    size = 0
    for entry in sorted(entries, key=lambda e: -(e.dtype.itemsize & -e.dtype.itemsize)):
        if group and (size + entry.nbytes > _FILE_BYTES or len(group) == _FILE_TENSORS):
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.nbytes
    if group:
        yield group


def write_through_host(entry: Entry, write: Write) -> str:
    """Write a tensor's bytes, and return the checksums of its blocks."""
    array = entry.to_host()
    if array.shape != entry.shape or array.dtype.itemsize != entry.dtype.itemsize:
        raise CheckpointError(f"{entry.name} changed its shape or dtype while it was being saved.")
    data = np.ascontiguousarray(array, entry.dtype).reshape(-1).view(np.uint8).data
    sums = []
    for start in range(0, len(data), BLOCK):
        sums.append(checksum(block := data[start : start + BLOCK]))
        write(block)
    return "".join(sums)


def write_file(
    folder: Storage,
    name: str,
    entries: Sequence[Entry],
    advance: Callable[[int], None],
    write_tensor: Callable[[Entry, Write], str],
) -> FileRecord:
    """Write the entries durably. `advance` is told of the bytes as they go."""
    head = header(_keys(entries))
    size = len(head) + sum(entry.nbytes for entry in entries)
    rows: list[Sequence[Any]] = []
    with folder.child(name).create() as write:

        def write_and_advance(data: bytes | memoryview) -> None:
            write(data)
            advance(len(data))

        write(head)
        for entry in entries:
            sums = write_tensor(entry, write_and_advance)
            row = (entry.name, dtype_name(entry.dtype), entry.shape, entry.origin, sums)
            rows.append(row + (entry.window or ()))
    return FileRecord(name, size, len(head), checksum(head), rows)
