"""The formats that are read by their own libraries: HDF5 here, and the others in a backend."""

from __future__ import annotations

import importlib
import io
import math
import struct
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.archives import Member
from polyaccel.checkpoint.foreign.extents import (
    Contents,
    File,
    OpenFiles,
    parsing,
    valid_shape,
)
from polyaccel.checkpoint.foreign.source import MODEL, as_source_tree
from polyaccel.checkpoint.format.source import Placeholder
from polyaccel.checkpoint.storage.base import Storage
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.checkpoint.storage.spool import BLOCK
from polyaccel.errors import CheckpointFormatError
from polyaccel.plugin.files import DeferredTensor
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType
from polyaccel.registry import table

KERAS_WEIGHTS = "model.weights.h5"
_ASSETS = "assets/"
_OPTIMIZER = "optimizer"
_HEAP_ENTRY = struct.Struct("<H6xQ")  # An index and a size. The heap's own header is as long.
_BEST_COMPRESSION = 1100  # gzip cannot pass 1032 to 1.


class Format(NamedTuple):
    """A format that a backend reads.

    Attributes:
        module: The library that it needs, and `package` what installs that.
        is_flat: The model's and the optimizer's entries are mixed, and each takes its own.
    """

    name: str
    framework: str
    module: str
    package: str
    checksummed: bool = False
    is_flat: bool = False


FLAX = Format("flax msgpack", "jax", "flax.serialization", "flax")
ORBAX = Format("Orbax", "jax", "orbax.checkpoint", "orbax-checkpoint")
TENSORFLOW = Format("tf.train.Checkpoint", "tensorflow", "tensorflow", "tensorflow", True)
MINDSPORE = Format("MindSpore", "mindspore", "mindspore", "mindspore", is_flat=True)


def _require(module: str, package: str, location: str, format: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CheckpointFormatError(
            f"{location} is in the {format} format, which is read with {package}, and that "
            f"cannot be imported ({error}). Install it with: pip install {package}"
        ) from error


def read_with(
    format: Format, place: Storage, opened: OpenFiles, beside: Mapping[str, Storage] = {}
) -> Contents:
    """Read a file or folder through its backend. It needs the files `beside` it too."""
    _require(format.module, format.package, place.location, format.name)
    path = Path(place.location)
    if not isinstance(place, LocalStorage):  # The libraries take only paths.
        scratch = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        with parsing(place.location, "it"):
            for name, other in {path.name: place, **beside}.items():
                _download(other, scratch / name)
        path = scratch / path.name
    with parsing(place.location, f"its {format.name} data"):
        found = table.get_framework(format.framework).files.read(format.name, path)
        tree = as_source_tree(found, place.location)
    parts = dict.fromkeys((MODEL, _OPTIMIZER), lambda: tree) if format.is_flat else None
    return Contents(format.name, tree, format.checksummed, parts=parts)


def _download(place: Storage, target: Path) -> None:
    if not place.is_file():
        target.mkdir()
        for name in place.names():
            if name == Path(name).name and name not in ("", ".."):
                _download(place.child(name), target / name)
        return
    with OpenFiles() as opened, target.open("xb") as copy:
        blob = opened.open(place).blob
        for at in range(0, blob.size, 8 * BLOCK):
            copy.write(blob.view(at, min(8 * BLOCK, blob.size - at)))
        opened.check_unchanged()


def read_keras_archive(members: Mapping[str, Member], opened: OpenFiles) -> Contents:
    """The weights in a .keras file. Its configuration names code, and is not read."""
    assets = {n.removeprefix(_ASSETS): m for n, m in members.items() if n.startswith(_ASSETS)}
    contents = read_hdf5(members[KERAS_WEIGHTS].as_file(), opened)
    return contents._replace(checksummed=True, extents=list(members.values()), assets=assets)


class _HeapCheckingStream(io.BufferedReader):
    """Checks each heap of strings as libhdf5 reads it: a damaged one would loop there for ever."""

    def __init__(self, file: File) -> None:
        super().__init__(file.stream().detach())
        self._file = file

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if count >= _HEAP_ENTRY.size and bytes(memoryview(buffer)[:5]) == b"GCOL\x01":
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        blob, header = self._file.blob, _HEAP_ENTRY.size
        end = start + _HEAP_ENTRY.unpack(blob.view(start, header))[1]
        at = start + header
        while at + header <= end <= blob.size:
            index, size = _HEAP_ENTRY.unpack(blob.view(at, header))
            if not (length := header + -(-size // 8) * 8 if index else size):  # 0 is free space.
                break
            at += length
        if not at <= end < at + header:
            raise self._file.damaged("the lengths in its heap of strings do not add up")


def read_hdf5(file: File, opened: OpenFiles) -> Contents:
    """The datasets of an HDF5 file, nested as its groups are. Empty groups are left out."""
    h5py = _require("h5py", "h5py", file.location, "HDF5")
    tree: dict[str, Any] = {}
    with file.parsing("its HDF5 structure"):
        root = opened.enter_context(h5py.File(_HeapCheckingStream(file), "r"))
        links: dict[str, Any] = {}
        root.visititems_links(links.__setitem__)
        for path, link in links.items():
            if not isinstance(link, h5py.HardLink):
                leaf: Any = Placeholder("an HDF5 link", "which is not followed")
            elif isinstance(node := root[path], h5py.Dataset):
                added = _unstored_bytes(node, file.blob.size)
                leaf = file.expansion.refusal(added, node.shape) or _dataset(h5py, node)
            elif isinstance(node, h5py.Datatype):  # So appears a dataset that has lost its shape.
                leaf = Placeholder("an HDF5 type with no data", "as when a tensor is damaged")
            else:
                continue
            *groups, name = path.split("/")
            parent = tree
            for group in groups:
                parent = parent.setdefault(group, {})
            parent[name] = leaf
        tree = as_source_tree(tree, file.location)
        if not isinstance(root.get("vars", getlink=True), h5py.HardLink) and "layers" not in tree:
            return Contents("HDF5", tree)
    parts = {MODEL: lambda: tree}
    if _OPTIMIZER in tree:
        parts[_OPTIMIZER] = lambda: tree[_OPTIMIZER]
    return Contents("Keras", tree, parts=parts)


def _filters(dataset: Any) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]


def _unstored_bytes(dataset: Any, file_size: int) -> int:
    """A dataset may declare any shape: what was never written reads as its fill value."""
    stored = min(dataset.id.get_storage_size(), file_size)
    declared = math.prod(dataset.shape or ()) * dataset.dtype.itemsize
    return max(0, int(declared - stored * (_BEST_COMPRESSION if _filters(dataset) else 1)))


def _dataset(h5py: Any, dataset: Any) -> object:
    if dataset.external or dataset.is_virtual:
        return Placeholder("an HDF5 dataset that lies in other files", "which are not opened")
    if dataset.shape is None:
        return None
    if lacking := [code for code in _filters(dataset) if not h5py.h5z.filter_avail(code)]:
        why = "which h5py lacks. Import hdf5plugin first"
        return Placeholder(f"tensor packed with HDF5's filter {lacking[0]}", why)
    if h5py.check_string_dtype(dataset.dtype) and dataset.size <= dataset.id.get_storage_size():
        text = dataset.asstr(errors="replace")[()]
        return text if isinstance(text, str) else np.asarray(text)
    is_bfloat16 = str(dataset.attrs.get("dtype")) == "bfloat16"  # Keras's way to store it.
    dtype = dtypes.by_name("bfloat16") if is_bfloat16 else dataset.dtype.newbyteorder("=")
    if not dtypes.is_numeric(dtype) or not valid_shape(dataset.shape):
        return Placeholder(f"an HDF5 dataset of {str(dtype)[:80]}", "which is not read")
    return DeferredTensor(dtype, dataset.shape, partial(_read_dataset, dataset, dtype))


def _read_dataset(dataset: Any, dtype: DType, region: Region | None = None, /) -> Array:
    array = np.asarray(dataset[region or ()])
    return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)
