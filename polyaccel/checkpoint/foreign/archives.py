"""Reads zip archives (the container of torch files) and NumPy's .npz files."""

from __future__ import annotations

import math
import mmap
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from functools import cached_property
from typing import IO

import numpy as np

from polyaccel.checkpoint.foreign.extents import Contents, Extent, ExtentTensor, File, valid_shape
from polyaccel.checkpoint.format.source import Origin
from polyaccel.checkpoint.storage.spool import BLOCK
from polyaccel.errors import CheckpointError

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Unpacker:
    """Unpacks all members into one temporary file, to use only one file descriptor."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._writing = threading.Lock()
        self._offsets: dict[zipfile.ZipInfo, int] = {}
        self._size = 0
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                self._offsets[info] = self._size
                self._size += info.file_size

    @cached_property
    def _scratch(self) -> tuple[IO[bytes], memoryview]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        file.truncate(self._size)
        return file, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def unpack(self, info: zipfile.ZipInfo) -> memoryview:
        start = end = self._offsets[info]
        view = memoryview(b"")
        with self._archive.open(info) as member:  # This checks the CRC.
            while piece := member.read(BLOCK):
                with self._writing:
                    file, view = self._scratch
                    file.seek(end)
                    end += file.write(piece)
                    file.flush()
        return view[start:end]


class Member(Extent):
    """A file in an archive. An uncompressed one is read in place."""

    def __init__(self, file: File, unpacker: _Unpacker, info: zipfile.ZipInfo) -> None:
        super().__init__(file, info.header_offset, info.file_size)
        self.info = info
        self._unpacker = unpacker
        self._bytes: memoryview | None = None

    def load(self) -> memoryview:
        if self._bytes is None:
            with self.file.parsing(f"its member {self.info.filename!r}"):
                packed = self.info.compress_type != zipfile.ZIP_STORED
                data = self._unpacker.unpack(self.info) if packed else self._locate()
                if len(data) != self.nbytes:
                    raise self.file.damaged(f"its member {self.info.filename!r} is cut short")
                self._bytes = data
        return self._bytes

    def _locate(self) -> memoryview:
        blob = self.file.blob
        magic, name, extra = _LOCAL_HEADER.unpack(blob.view(self.offset, _LOCAL_HEADER.size))
        data = blob.view(self.offset + _LOCAL_HEADER.size + name + extra, self.nbytes)
        # torch writes a CRC of 0 when it is told not to compute one.
        if magic != b"PK\x03\x04" or (self.info.CRC and zlib.crc32(data) != self.info.CRC):
            raise self.file.damaged(f"its member {self.info.filename!r} fails its checksum")
        return data


def open_archive(file: File) -> tuple[zipfile.ZipFile, dict[str, Member]]:
    """The archive, and its members by name."""
    with file.parsing("its zip directory"):
        tail = min(file.blob.size, 1 << 17)
        if b"PK\x05\x06" not in bytes(file.blob.view(file.blob.size - tail, tail))[:-18]:
            raise file.truncated("lacks the directory that ends a zip archive")
        archive = zipfile.ZipFile(file.stream())
        unpacker = _Unpacker(archive)
        infos = [info for info in archive.infolist() if not info.is_dir()]
        return archive, {info.filename: Member(file, unpacker, info) for info in infos}


def read_npz(file: File, archive: zipfile.ZipFile, members: dict[str, Member]) -> Contents:
    """The arrays of `numpy.savez` or `numpy.savez_compressed`."""
    tree = {}
    for name, member in members.items():
        with file.parsing(f"its member {name!r}"):
            tree[name.removesuffix(".npy")] = _read_npy(file, archive, member)
    return Contents("npz", tree, list(members.values()), checksummed=True)


def _read_npy(file: File, archive: zipfile.ZipFile, member: Member) -> object:
    with archive.open(member.info) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
        start = stream.tell()
    name = member.info.filename
    if dtype.kind not in "biufcSU":
        why = "pickled objects, which could run code" if dtype.hasobject else f"the dtype {dtype}"
        raise CheckpointError(
            f"Cannot load {file.location}: {name!r} holds {why}. Only numbers and strings are "
            "read from an .npz file. (NumPy saves bfloat16 and float8 as untyped bytes.)"
        )
    if not valid_shape(shape) or start + math.prod(shape) * dtype.itemsize != member.nbytes:
        raise file.damaged(f"the size of {name!r} does not fit its shape")
    strides = None
    if fortran:
        strides = tuple(math.prod(shape[:axis]) * dtype.itemsize for axis in range(len(shape)))
    tensor = ExtentTensor(
        member, dtype, shape, offset=start, strides=strides, origin=Origin("numpy")
    )
    return tensor.read().tolist() if dtype.kind in "SU" else tensor
