"""The folders of `torch.distributed.checkpoint`, read without torch and without running code.

`.metadata` is a pickle that says where each chunk of each tensor lies. A chunk, like any value
that is not a tensor, is a small torch file within one of the data files.
"""

from __future__ import annotations

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.archives import open_archive
from polyaccel.checkpoint.foreign.extents import (
    Check,
    Contents,
    Extent,
    File,
    ForeignTensor,
    LimitError,
    OpenFiles,
    checks_for,
    overlap,
    valid_shape,
    whole_region,
)
from polyaccel.checkpoint.foreign.pickles import read_pickle
from polyaccel.checkpoint.foreign.stand_ins import TorchDType, unknown_name
from polyaccel.checkpoint.foreign.torch_file import read_torch_zip, torch_root
from polyaccel.checkpoint.format.source import LazyTensor, Origin, Placeholder
from polyaccel.checkpoint.format.values import MAX_DEPTH
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.errors import CheckpointDamagedError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType

METADATA = ".metadata"
_SPLIT_AXES = 8


class _DataFiles:
    """Opens a data file when it is first needed: a rank may need few of them."""

    def __init__(self, folder: Storage, metadata: File, opened: OpenFiles) -> None:
        self.metadata = metadata
        self._folder = folder
        self._opened = opened
        self._files: dict[str, File] = {}
        self._opening = threading.Lock()

    def _file(self, name: str) -> File:
        if not name.strip(".") or not set(name).isdisjoint("/\\:\0"):
            raise self.metadata.damaged(f"it names {name!r}, which is not a file of its folder")
        with self._opening:
            if name not in self._files:
                try:
                    self._files[name] = self._opened.open(self._folder.child(name))
                except FileNotFoundError:
                    raise CheckpointDamagedError(
                        f"{self._folder.child(name)} is missing, though {METADATA} lists it. "
                        "Each rank wrote its own files: gather them all in one folder."
                    ) from None
            return self._files[name]

    def refuse_transforms(self, where: dict[str, Any]) -> None:
        if where.get("transform_descriptors"):
            raise self.metadata.unread(
                "its data is compressed or encrypted by an extension. Load it with "
                "torch.distributed.checkpoint, and save it again without one."
            )

    def read(self, where: dict[str, Any]) -> Any:
        """The value at a position that the metadata gives."""
        with self.metadata.parsing("a position in it"):
            self.refuse_transforms(where)
            file, (offset, length) = self._file(where["relative_path"]), _span(where)
            if offset + length > file.blob.size:
                raise file.truncated(f"{METADATA} describes {offset + length:,}")
            inner = Extent(file, offset, length).as_file()
            _, members = open_archive(inner)
            return read_torch_zip(inner, members, torch_root(members)).tree


def _sizes(numbers: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(numbers)
    if len(sizes) > 32 or not all(type(n) is int and 0 <= n < 2**58 for n in sizes):
        raise ValueError("a size or an offset is out of range")
    return sizes


def _span(where: dict[str, Any]) -> tuple[int, ...]:
    return _sizes([where["offset"], where["length"]])


@dataclass(eq=False)
class _Chunk:
    files: _DataFiles
    where: dict[str, Any]
    dtype: DType
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @cached_property
    def tensor(self) -> LazyTensor:
        found = self.files.read(self.where)
        expected = self.dtype, self.shape
        if not isinstance(found, LazyTensor) or (found.dtype, found.shape) != expected:
            raise self.files.metadata.damaged("a chunk in the data files is not as it says")
        return found

    def verify(self) -> int:
        return sum(check() for check in checks_for([self.tensor.request()]))


class _ChunkedTensor(ForeignTensor):
    __slots__ = ("_chunks",)

    def __init__(self, dtype: DType, shape: tuple[int, ...], chunks: list[_Chunk]) -> None:
        super().__init__(dtype, shape, Origin("torch"))
        self._chunks = chunks

    def _overlaps(self, region: Region) -> Iterator[tuple[_Chunk, Region, Region]]:
        """Each chunk that the region meets, with the common box in the chunk and in the region."""
        for chunk in self._chunks:
            inside, outside = [], []
            for axis, start, size in zip(region, chunk.start, chunk.shape, strict=True):
                low, high = max(axis.start, start), min(axis.stop, start + size)
                inside.append(slice(low - start, high - start))
                outside.append(slice(low - axis.start, high - axis.start))
            if all(axis.start < axis.stop for axis in inside):
                yield chunk, tuple(inside), tuple(outside)

    def checks(self, region: Region | None) -> Iterable[Check]:
        return [chunk.verify for chunk, _, _ in self._overlaps(region or whole_region(self.shape))]

    def read(self, region: Region | None = None) -> Array:
        region = region or whole_region(self.shape)
        overlaps = list(self._overlaps(region))
        if len(overlaps) == 1:
            return overlaps[0][0].tensor.read(overlaps[0][1])
        array = np.zeros([axis.stop - axis.start for axis in region], self.dtype)
        for chunk, inside, outside in overlaps:
            array[outside] = chunk.tensor.read(inside)
        return array


def _tile(chunks: list[_Chunk], shape: tuple[int, ...]) -> bool:
    """Whether the chunks hold each value of the shape exactly once.

    A box is the sum of its corners, with alternating signs. So the chunks tile the whole if their
    corners cancel out to its own. That takes linear time, where comparing pairs would not.
    """
    if not chunks:
        return 0 in shape
    axes = [i for i, size in enumerate(shape) if any(c.shape[i] != size for c in chunks)]
    if len(axes) > _SPLIT_AXES:
        raise LimitError(f"a tensor is split along more than the limit of {_SPLIT_AXES} axes")
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(-1, (0,) * len(shape), shape), *((1, c.start, c.shape) for c in chunks)]
    for sign, start, sizes in boxes:
        for far in product((0, 1), repeat=len(axes)):
            corner = tuple(start[i] + sizes[i] * at for i, at in zip(axes, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())


def _tensor(files: _DataFiles, name: str, entry: dict[str, Any], places: dict[Any, Any]) -> object:
    kind = entry["properties"].state[0]
    if not isinstance(kind, TorchDType):
        return Placeholder(f"tensor of {unknown_name(kind)}", "which polyaccel does not read")
    dtype, shape = dtypes.by_name(kind.name), _sizes(entry["size"])
    chunks = []
    for box in entry["chunks"]:
        start, sizes = _sizes(box.state["offsets"]), _sizes(box.state["sizes"])
        if 0 in sizes:
            continue
        where = places.pop((name, start))
        inside = all(at + n <= size for at, n, size in zip(start, sizes, shape, strict=True))
        files.refuse_transforms(where)
        spare = _span(where)[1] - math.prod(sizes) * dtype.itemsize
        if not inside or spare < 0:
            raise files.metadata.damaged(f"a chunk of {name!r} is too large")
        if not spare:  # A torch file is longer than its tensor.
            raise files.metadata.unread(
                "its tensors were saved with serialization_format=SAFETENSORS. Load it with "
                "torch.distributed.checkpoint, and save it again in the default format."
            )
        chunks.append(_Chunk(files, where, dtype, start, sizes))
    if not valid_shape(shape) or not _tile(chunks, shape):
        raise files.metadata.damaged(f"the chunks of {name!r} do not cover it")
    return _ChunkedTensor(dtype, shape, chunks)


def _with_lists(node: Any) -> Any:
    """DCP spells a dict's keys as text, so integers are the positions in a list."""
    if not isinstance(node, _Branch):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    if all(type(key) is int for key in children) and sorted(children) == [*range(len(children))]:
        return [children[index] for index in range(len(children))] if children else {}
    return children


class _Branch(dict[Any, Any]):
    """A container that DCP flattened, as against a value that is itself a dict."""


def read_dcp(folder: Storage, opened: OpenFiles) -> Contents:
    """The nested state, with each tensor whole whatever ranks wrote it."""
    file = opened.open(folder.child(METADATA))
    files = _DataFiles(folder, file, opened)
    with file.parsing("its pickle"):
        metadata: Any = read_pickle(file.stream(), file.blob.size).value
        fields = metadata.state
        places = {}
        for index, where in fields["storage_data"].items():
            start = index.state.get("offset")
            places[index.state["fqn"], None if start is None else _sizes(start)] = where.state
        spans = defaultdict(list)
        for where in fields["storage_data"].values():
            spans[where.state["relative_path"]].append(_span(where.state))
        if any(map(overlap, spans.values())):
            raise file.damaged("it gives two entries the same bytes")
        paths = fields.get("planner_data") or {}
        tree = _Branch()
        for name, entry in fields["state_dict_metadata"].items():
            path = paths.get(name, (name,))
            if len(path) > MAX_DEPTH or not all(type(key) in (str, int) for key in (name, *path)):
                raise file.damaged("the name of an entry is not text, or nests too deep")
            parent = tree
            for key in path[:-1]:
                parent = parent.setdefault(key, _Branch())
            if path[-1] in parent:
                raise file.damaged(f"it gives two entries the place of {name!r}")
            if entry.name.endswith("BytesStorageMetadata"):
                parent[path[-1]] = files.read(places.pop((name, None)))
            else:
                parent[path[-1]] = _tensor(files, name, entry.state, places)
        return Contents("torch.distributed.checkpoint", _with_lists(tree), checksummed=True)
