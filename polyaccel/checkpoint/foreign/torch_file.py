"""The files of `torch.save`: the zip format, and the one before torch 1.6."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from polyaccel.checkpoint.foreign.archives import Member
from polyaccel.checkpoint.foreign.extents import (
    Contents,
    Extent,
    ExtentTensor,
    File,
    LimitError,
)
from polyaccel.checkpoint.foreign.pickles import (
    VALUE_LIMIT,
    PickleContents,
    UnreadableStorageError,
    read_pickle,
)
from polyaccel.checkpoint.foreign.stand_ins import StandIn, TorchTensor, placeholder, unknown_name
from polyaccel.checkpoint.format.source import ArrayTensor, Origin, Placeholder
from polyaccel.checkpoint.format.values import MAX_DEPTH
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array

_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_VIEWS = 4  # How often a storage's bytes may be viewed, as by a flat buffer and its parts.
_ORIGIN = Origin("torch")


def is_legacy_torch(head: bytes) -> bool:
    """Whether these first bytes are of the format before torch 1.6."""
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def torch_root(members: Mapping[str, Member]) -> str:
    """The folder of an archive under which torch put everything; empty if it is not torch's."""
    pickles = (name for name in members if name.endswith("/data.pkl") and name.count("/") == 1)
    return next(pickles, "").removesuffix("data.pkl")


def read_torch_zip(file: File, members: Mapping[str, Member], root: str) -> Contents:
    """The object in an archive whose members lie under `root`."""
    if f"{root}constants.pkl" in members:
        raise file.unread(
            "it is a TorchScript archive, which holds code. "
            "Open it with torch.jit.load, and save its state_dict()."
        )
    order = members.get(f"{root}byteorder")
    if order is not None and order.read() != b"little":
        raise file.unread(
            "it was written on a big-endian machine. Open it with torch.load, and save it again."
        )
    with file.parsing("its pickle"):
        content = _unpickle(file, io.BytesIO(members[f"{root}data.pkl"].read()))
        extents = {}
        for key, storage in content.storages.items():
            member = members.get(f"{root}data/{key}")
            if member is None or member.nbytes < storage.nbytes:
                raise file.damaged(f"its storage {key!r} is missing or too short")
            extents[key] = member
        tree = _TreeBuilder(file, extents).build(content.value)
    checksummed = bool(members[f"{root}data.pkl"].info.CRC)
    return Contents("torch", tree, checksummed, list(members.values()))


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
        # The format has no checksums. Its lengths are all that shows inserted or lost bytes.
        for key, extent in extents.items():
            count = int.from_bytes(file.blob.view(extent.offset - 8, 8), "little")
            if count * content.storages[key].dtype.itemsize != extent.nbytes:
                raise file.damaged(f"its storage {key!r} is not where its pickle says")
        rest = bytes(file.blob.view(end, min(32, file.blob.size - end)))
        if rest and not is_legacy_torch(rest):  # Several objects may be saved in a row.
            raise file.damaged(f"{file.blob.size - end:,} bytes follow its last tensor")
        tree = _TreeBuilder(file, extents).build(content.value)
    return Contents("torch (legacy)", tree)


def _unpickle(file: File, stream: IO[bytes]) -> PickleContents:
    try:
        size = len(stream.getvalue()) if isinstance(stream, io.BytesIO) else file.blob.size
        return read_pickle(stream, size)
    except UnreadableStorageError as error:
        raise file.unread(
            f"it holds a {error}, which polyaccel does not read. Open it with torch.load, and "
            "save it again with a newer torch."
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


def _container(node: Any, values: list[object]) -> object:
    """A container like `node`. A dict's `values` are its keys and its values, in turns."""
    is_dict = isinstance(node, dict)
    keys = values[::2] if is_dict else values if isinstance(node, set | frozenset) else []
    if odd := next((key for key in keys if isinstance(key, Placeholder)), None):
        return placeholder(f"{'dict keyed by' if is_dict else 'set of'} {odd.name}")
    return dict(zip(keys, values[1::2], strict=True)) if is_dict else type(node)(values)


class _TreeBuilder:
    """Turns what was unpickled into a source's tree."""

    def __init__(self, file: File, extents: Mapping[str, Extent]) -> None:
        self._file = file
        self._extents = extents
        self._tensors: dict[TorchTensor, ExtentTensor | Placeholder] = {}
        self._viewed: Counter[str] = Counter()
        # A pickle can share containers, so a small file can expand to a huge tree.
        self._built: dict[int, tuple[object, int, int]] = {}

    def build(self, root: object) -> object:
        return self._visit(root, 0)[0]

    def _visit(self, node: object, depth: int) -> tuple[object, int, int]:
        """The node's value, the number of values in it, and how deep they go."""
        if not isinstance(node, dict | list | tuple | set | frozenset):
            if id(node) in self._built:
                return self._built[id(node)]
            leaf = self._leaf(node)
            if isinstance(leaf, list | bytes | str) and leaf is not node:  # Copy it only once.
                self._built[id(node)] = leaf, 1, 0
            return leaf, 1, 0
        if id(node) not in self._built and depth < MAX_DEPTH:
            items = [x for pair in node.items() for x in pair] if isinstance(node, dict) else node
            visited = [self._visit(item, depth + 1) for item in items]
            values = [value for value, _, _ in visited]
            self._built[id(node)] = (
                _container(node, values),
                1 + sum(count for _, count, _ in visited),
                1 + max((height for _, _, height in visited), default=0),
            )
        built = self._built.get(id(node))
        if built is None or depth + built[2] > MAX_DEPTH:
            raise LimitError(f"it nests deeper than the limit of {MAX_DEPTH}")
        if built[1] > VALUE_LIMIT:
            raise LimitError(f"it holds more than the limit of {VALUE_LIMIT:,} values")
        return built

    def _leaf(self, node: object) -> object:
        value = node.finish() if isinstance(node, StandIn) else node
        if isinstance(value, TorchTensor):
            if value not in self._tensors:
                self._tensors[value] = self._tensor(value)
            return self._tensors[value]
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "SU":
                return value.tolist() if value.size else []
            return ArrayTensor(value, Origin("numpy"))
        if name := unknown_name(value):
            return placeholder(name)
        if isinstance(value, type):
            return placeholder("class")
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        return str(value) if isinstance(value, str) else value

    def _tensor(self, saved: TorchTensor) -> ExtentTensor | Placeholder:
        size = saved.dtype.itemsize
        storage, span = saved.storage, saved.span * size
        # A view adds its repeated values, and all of itself once its storage is viewed too often.
        viewed = self._viewed[storage.key] + span
        stored = span if viewed <= _VIEWS * storage.nbytes else 0
        added = max(0, math.prod(saved.shape) * size - stored)
        if refusal := self._file.expansion.refusal(added, saved.shape):
            return refusal
        self._viewed[storage.key] = viewed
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
