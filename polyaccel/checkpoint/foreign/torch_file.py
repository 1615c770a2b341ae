"""The files of `torch.save`: the zip format, and the one before torch 1.6."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import IO

import numpy as np

from polyaccel.checkpoint.foreign.archives import Member
from polyaccel.checkpoint.foreign.extents import Contents, Extent, ExtentTensor, File
from polyaccel.checkpoint.foreign.pickles import (
    StandIn,
    TorchTensor,
    Unpickled,
    UnsafePickleError,
    read_pickle,
)
from polyaccel.checkpoint.format.source import ArrayTensor, Origin
from polyaccel.checkpoint.format.values import MAX_DEPTH
from polyaccel.errors import CheckpointError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array

VALUE_LIMIT = 10_000_000

_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ORIGIN = Origin("torch")


def is_legacy_torch(head: bytes) -> bool:
    """Whether these first bytes are of the format before torch 1.6."""
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def read_torch_zip(file: File, members: Mapping[str, Member], root: str) -> Contents:
    """The object in an archive whose members lie under `root`."""
    if f"{root}constants.pkl" in members:
        raise CheckpointError(
            f"Cannot load {file.location}: it is a TorchScript archive, which holds code. "
            "Open it with torch.jit.load, and save its state_dict()."
        )
    order = members.get(f"{root}byteorder")
    if order is not None and bytes(order.load()) != b"little":
        raise CheckpointError(
            f"Cannot load {file.location}: it was written on a big-endian machine. "
            "Open it with torch.load, and save it again."
        )
    with file.parsing("its pickle"):
        content = _unpickle(file, io.BytesIO(members[f"{root}data.pkl"].load()))
        extents = {}
        for key, storage in content.storages.items():
            member = members.get(f"{root}data/{key}")
            if member is None or member.nbytes < storage.nbytes:
                raise file.damaged(f"its storage {key!r} is missing or too short")
            extents[key] = member
        tree = _TreeBuilder(extents).build(content.value)
    checksummed = bool(members[f"{root}data.pkl"].info.CRC)
    return Contents("torch", tree, list(members.values()), checksummed)


def read_torch_legacy(file: File) -> Contents:
    """Five pickles, the fourth of which is the object, and then each storage after its length."""
    stream = file.stream()
    with file.parsing("its pickle"):
        try:
            _magic, _version, _machine, content, keys = (_unpickle(file, stream) for _ in range(5))
        except Exception:
            if stream.tell() < file.blob.size:
                raise
            raise file.truncated("ends within its pickle") from None
        assert isinstance(keys.value, list)
        end = stream.tell()
        extents = {}
        for key in keys.value:
            extents[key] = Extent(file, end + 8, content.storages[key].nbytes)
            end += 8 + extents[key].nbytes
        if end > file.blob.size:
            raise file.truncated(f"its tensors need {end:,}")
        tree = _TreeBuilder(extents).build(content.value)
    return Contents("torch (legacy)", tree, list(extents.values()), checksummed=False)


def _unpickle(file: File, stream: IO[bytes]) -> Unpickled:
    try:
        return read_pickle(stream)
    except UnsafePickleError as error:
        raise CheckpointError(
            f"Cannot load {file.location}: it holds {error}. polyaccel reads dense tensors and "
            "plain data from a torch file, and runs no code from it. If you trust the file, open "
            "it with torch.load(path, weights_only=False), and save the state_dict() you need."
        ) from None


class _FlaggedTensor(ExtentTensor):
    """torch conjugates and negates lazily, and saves a flag in place of the result."""

    __slots__ = ("conjugated", "negated")
    conjugated: bool
    negated: bool

    def read(self, region: Region | None = None) -> Array:
        array = super().read(region)
        array = np.conjugate(array) if self.conjugated else array
        return np.asarray(np.negative(array) if self.negated else array)


class _TreeBuilder:
    """Turns what was unpickled into a source's tree."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        self._extents = extents
        self._tensors: dict[TorchTensor, ExtentTensor] = {}
        # A pickle can share containers, so a small file can expand to a huge tree.
        self._built: dict[int, tuple[object, int, int]] = {}

    def build(self, root: object) -> object:
        return self._visit(root, 0)[0]

    def _visit(self, node: object, depth: int) -> tuple[object, int, int]:
        """The node's value, the number of values in it, and how deep they go."""
        if not isinstance(node, dict | list | tuple | set | frozenset):
            return self._leaf(node), 1, 0
        if id(node) not in self._built and depth < MAX_DEPTH:
            items = [x for pair in node.items() for x in pair] if isinstance(node, dict) else node
            visited = [self._visit(item, depth + 1) for item in items]
            values = [value for value, _, _ in visited]
            self._built[id(node)] = (
                dict(zip(values[::2], values[1::2], strict=True))
                if isinstance(node, dict)
                else type(node)(values),
                1 + sum(count for _, count, _ in visited),
                1 + max((height for _, _, height in visited), default=0),
            )
        built = self._built.get(id(node))
        if built is None or depth + built[2] > MAX_DEPTH:
            raise pickle.UnpicklingError(f"it nests deeper than the limit of {MAX_DEPTH}")
        if built[1] > VALUE_LIMIT:
            raise pickle.UnpicklingError(f"it holds more than the limit of {VALUE_LIMIT:,} values")
        return built

    def _leaf(self, node: object) -> object:
        value = node.finish() if isinstance(node, StandIn) else node
        if isinstance(value, TorchTensor):
            if value not in self._tensors:
                self._tensors[value] = self._tensor(value)
            return self._tensors[value]
        if isinstance(value, np.ndarray):
            return (
                value.tolist() if value.dtype.kind in "SU" else ArrayTensor(value, Origin("numpy"))
            )
        if isinstance(value, type):
            raise pickle.UnpicklingError("it holds a class as a value")
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        return str(value) if isinstance(value, str) else value

    def _tensor(self, saved: TorchTensor) -> ExtentTensor:
        size = saved.dtype.itemsize
        tensor = (_FlaggedTensor if saved.conjugated or saved.negated else ExtentTensor)(
            self._extents[saved.storage.key],
            saved.dtype,
            saved.shape,
            offset=saved.offset * size,
            strides=tuple(step * size for step in saved.strides),
            origin=_ORIGIN,
        )
        if isinstance(tensor, _FlaggedTensor):
            tensor.conjugated, tensor.negated = saved.conjugated, saved.negated
        return tensor
