"""Reads zip archives (the container of torch files) and NumPy's .npz and .npy files."""

from __future__ import annotations

import math
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO

import numpy as np

from polyaccel.checkpoint.foreign.extents import (
    Check,
    Contents,
    Extent,
    ExtentTensor,
    File,
    overlap,
    valid_shape,
)
from polyaccel.checkpoint.format.source import Origin, Placeholder
from polyaccel.checkpoint.storage.base import borrowing
from polyaccel.checkpoint.storage.spool import BLOCK, ScratchFile

_END = b"PK\x05\x06"
_UTF8_NAME = 1 << 11
_CRC_STEP = 4 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Unpacker:
    """Unpacks all members into one temporary file, to use only one file descriptor."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._offsets: dict[zipfile.ZipInfo, int] = {}
        size = 0
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                self._offsets[info] = size
                size += info.file_size
        self._scratch = ScratchFile(size) if size else None

    def unpack(self, info: zipfile.ZipInfo) -> memoryview:
        if self._scratch is None:
            return memoryview(b"")
        start = end = self._offsets[info]
        with self._archive.open(info) as member:  # This checks the CRC.
            while piece := member.read(BLOCK):
                self._scratch.write(end, piece)
                end += len(piece)
        return self._scratch.contents[start:end]


class Member(Extent):
    """A file in an archive. An uncompressed one is read in place."""

    def __init__(
        self, file: File, unpacker: _Unpacker, info: zipfile.ZipInfo, has_crc: bool
    ) -> None:
        super().__init__(file, info.header_offset, info.file_size)
        self.info = info
        self._has_crc = has_crc
        self._unpacker = unpacker
        self._unpacked: memoryview | None = None
        self._start: int | None = None

    def verify(self) -> int:
        if self._start is None and self._unpacked is None:
            with self.file.parsing(f"its member {self.info.filename!r}"):
                if self.info.compress_type == zipfile.ZIP_STORED:
                    self._start = self._locate()
                elif len(data := self._unpacker.unpack(self.info)) == self.nbytes:
                    self._unpacked = data
                else:
                    raise self._damaged("is cut short")
        return self.nbytes

    def check(self, start: int, length: int) -> Check:
        return self.verify  # One checksum covers the whole member.

    def view(self, start: int, length: int) -> memoryview:
        self.verify()
        if self._unpacked is not None:
            return self._unpacked[start : start + length]
        assert self._start is not None
        return super().view(self._start + start, length)

    def read(self) -> bytes:
        return bytes(self.view(0, self.nbytes))

    def _damaged(self, why: str) -> Exception:
        return self.file.damaged(f"its member {self.info.filename!r} {why}")

    def _locate(self) -> int:
        """Check the member, and return how far its data lies behind its header."""
        blob = self.file.blob
        if not 0 <= self.offset <= blob.size - _LOCAL_HEADER.size:
            raise self._damaged("lies outside the file")
        magic, name, extra = _LOCAL_HEADER.unpack(blob.view(self.offset, _LOCAL_HEADER.size))
        start: int = _LOCAL_HEADER.size + name + extra
        first = self.offset + start
        if first + self.nbytes > blob.size:
            raise self._damaged("is cut short")
        encoding = "utf-8" if self.info.flag_bits & _UTF8_NAME else "cp437"
        own_name = bytes(blob.view(self.offset + _LOCAL_HEADER.size, name))
        if own_name != self.info.orig_filename.encode(encoding):
            raise self._damaged("is not where the directory says")
        blob.prefetch(first, self.nbytes)
        crc = 0
        if self._has_crc:
            for at in range(0, self.nbytes, _CRC_STEP):
                with borrowing():
                    crc = zlib.crc32(blob.view(first + at, min(_CRC_STEP, self.nbytes - at)), crc)
        if magic != b"PK\x03\x04" or crc != self.info.CRC:
            raise self._damaged("fails its checksum")
        return start


def open_archive(file: File) -> tuple[zipfile.ZipFile, dict[str, Member]]:
    """The archive, and its members by name."""
    with file.parsing("its zip directory"):
        length = min(file.blob.size, 1 << 17)
        tail = bytes(file.blob.view(file.blob.size - length, length))
        if (end := tail.rfind(_END, 0, -18)) < 0:
            raise file.truncated("lacks the directory that ends a zip archive")
        archive = zipfile.ZipFile(file.stream())
        infos = archive.infolist()
        _check_directory(file, infos, int.from_bytes(tail[end + 10 : end + 12], "little"))
        unpacker = _Unpacker(archive)
        has_crc = any(info.CRC for info in infos)  # torch can be told to write 0 for all.
        files = (info for info in infos if not info.is_dir())
        return archive, {info.filename: Member(file, unpacker, info, has_crc) for info in files}


def _check_directory(file: File, infos: Sequence[zipfile.ZipInfo], count: int) -> None:
    """No checksum covers the directory, and zipfile believes whatever it says."""
    if count not in (len(infos) & 0xFFFF, 0xFFFF):  # The field is too short for a large archive.
        raise file.damaged(f"its zip directory lists {len(infos)} of its {count} members")
    if len({info.filename for info in infos}) < len(infos):
        raise file.damaged("its zip directory lists a member twice")
    if overlap((info.header_offset, _LOCAL_HEADER.size + info.compress_size) for info in infos):
        raise file.damaged("the members in its zip directory overlap")
    for info in infos:
        is_stored = info.compress_type == zipfile.ZIP_STORED
        if (is_stored and info.compress_size != info.file_size) or (
            info.is_dir() and info.file_size
        ):
            raise file.damaged(f"its zip directory gives {info.filename!r} a wrong size")


def read_npz(file: File, archive: zipfile.ZipFile, members: dict[str, Member]) -> Contents:
    """The arrays of `numpy.savez` or `numpy.savez_compressed`."""
    tree = {}
    for name, member in members.items():
        with file.parsing(f"its member {name!r}"), archive.open(member.info) as stream:
            tree[name.removesuffix(".npy")] = _read_array(member, stream, repr(name))
    return Contents("npz", tree, checksummed=True, extents=list(members.values()))


def read_npy(file: File) -> Contents:
    """The array of `numpy.save`."""
    with file.parsing("its header"):
        return Contents("npy", _read_array(Extent(file, 0, file.blob.size), file.stream(), "it"))


def _read_array(extent: Extent, stream: IO[bytes], name: str) -> object:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    start = stream.tell()
    if dtype.hasobject:
        return Placeholder("numpy.ndarray of pickled objects", "which could run code")
    if dtype.kind not in "biufcSUMm" or not dtype.itemsize:
        why = "which is not read. NumPy saves bfloat16 and float8 as untyped bytes"
        return Placeholder(f"numpy.ndarray of dtype {str(dtype)[:80]}", why)
    end = start + math.prod(shape) * dtype.itemsize
    if valid_shape(shape) and end > extent.nbytes == extent.file.blob.size:
        raise extent.file.truncated(f"its header describes {end:,}")
    if (
        valid_shape(shape)
        and end + 6 < extent.nbytes
        and bytes(extent.view(end, 6)) == b"\x93NUMPY"
    ):
        raise extent.file.unread(
            "it holds several arrays, one after another. Read them with numpy.load from an open "
            "file, and save them with numpy.savez."
        )
    if not valid_shape(shape) or end != extent.nbytes:
        raise extent.file.damaged(f"the size of {name} does not fit its shape")
    strides = None
    if fortran:
        strides = tuple(math.prod(shape[:axis]) * dtype.itemsize for axis in range(len(shape)))
    tensor = ExtentTensor(
        extent, dtype, shape, offset=start, strides=strides, origin=Origin("numpy")
    )
    if dtype.kind in "SU":
        return tensor.read().tolist() if tensor.nbytes else []
    return tensor
