"""Writes a source's tree as one file, or as the weights of a Hugging Face folder."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from polyaccel.checkpoint.foreign.safetensors_file import HEADER_LIMIT
from polyaccel.checkpoint.format.datafile import DTYPE_CODES, header
from polyaccel.checkpoint.format.source import (
    KIND,
    ByRank,
    LazyTensor,
    Placeholder,
    entries,
    named_leaves,
)
from polyaccel.checkpoint.progress import Advance, progress_bar
from polyaccel.errors import CheckpointError
from polyaccel.plugin.tensors import Array
from polyaccel.registry import table


class Exported(NamedTuple):
    """How much was written, and the names of the values that the format cannot hold."""

    tensors: int
    nbytes: int
    left_out: list[str]


def _flatten(tree: Any) -> tuple[dict[str, LazyTensor], list[str]]:
    """The tensors by their names in a safetensors file, and the names of the other values."""
    tensors: dict[str, LazyTensor] = {}
    left_out = []
    for name, leaf in named_leaves(tree):
        owner, _, last = name.rpartition(".")
        is_odd = isinstance(leaf, Placeholder) and leaf.name.startswith("tensor")
        if last == KIND or is_odd:
            raise CheckpointError(
                f"safetensors cannot hold {name if is_odd else owner} ({leaf}). Export to a .pt "
                "file, or choose a part without it."
            )
        if not isinstance(leaf, LazyTensor):
            left_out.append(name)
            continue
        if leaf.dtype.name not in DTYPE_CODES:
            raise CheckpointError(
                f"safetensors has no dtype for {name} ({leaf.dtype}). Export to a .pt file, "
                "or choose a part without it."
            )
        name = name or "tensor"
        if name in tensors or name == "__metadata__":
            raise CheckpointError(
                f"Two entries would be called {name!r} in a flat file. Export to a .pt file, "
                "which keeps the nesting."
            )
        tensors[name] = leaf
    if not tensors:
        raise CheckpointError("There are no tensors to export, and safetensors holds nothing else.")
    return tensors, left_out


def _nbytes(tensors: Mapping[str, LazyTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _write_tensors(file: BinaryIO, tensors: Mapping[str, LazyTensor], advance: Advance) -> None:
    # The format allows no padding, so the order gives each tensor its alignment.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    head = header((name, tensor.dtype, tensor.shape) for name, tensor in ordered)
    if len(head) > HEADER_LIMIT:
        raise CheckpointError("There are too many tensors for one file. Export a part at a time.")
    file.write(head)
    for _, tensor in ordered:
        file.write(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
        advance(tensor.nbytes)


def _write_safetensors(file: BinaryIO, tree: Any) -> Exported:
    tensors, left_out = _flatten(tree)
    with progress_bar("Exporting", _nbytes(tensors)) as advance:
        _write_tensors(file, tensors, advance)
    return Exported(len(tensors), file.tell(), left_out)


def _write_torch(file: BinaryIO, tree: Any) -> Exported:
    files = table.get_framework("torch").files
    arrays: dict[LazyTensor, Array] = {}

    def read(node: Any) -> Any:
        if isinstance(node, LazyTensor):
            if node not in arrays:
                arrays[node] = node.read()
            return arrays[node]
        children = entries(node)
        if children is None:
            return node
        values = {key: read(child) for key, child in children}
        if isinstance(node, dict):
            return type(node)(values)
        return (list if isinstance(node, ByRank) else type(node))(values.values())

    files.write(file, read(tree))
    leaves = list(named_leaves(tree))
    left_out = [name for name, leaf in leaves if isinstance(leaf, Placeholder)]
    return Exported(sum(isinstance(leaf, LazyTensor) for _, leaf in leaves), file.tell(), left_out)


WRITERS: dict[str, Callable[[BinaryIO, Any], Exported]] = {
    ".safetensors": _write_safetensors,
    ".pt": _write_torch,
    ".pth": _write_torch,
    ".bin": _write_torch,
}


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _draft_name() -> str:
    return f".export-{secrets.token_hex(6)}.partial"


def write_file(target: Path, tree: Any) -> Exported:
    """Write the format that the suffix names. The file takes the target's place once complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(_draft_name())
    try:
        with _durable(draft) as file:
            exported = WRITERS[target.suffix.lower()](file, tree)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return exported


def _shards(tensors: Mapping[str, LazyTensor], limit: float) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def write_folder(
    target: Path, tree: Any, stem: str, limit: float, write_configs: Callable[[Path], object]
) -> Exported:
    """Write weights in shards of at most `limit` bytes, in place of those that the folder had.

    Its other files stay. Nothing in it changes until all the new files are complete.
    """
    tensors, left_out = _flatten(tree)
    shards = _shards(tensors, limit)
    names = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    whole, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    files = dict(zip(names if len(shards) > 1 else [whole], shards, strict=True))
    is_new = not target.exists()
    draft = target / _draft_name()
    draft.mkdir(parents=True)
    try:
        write_configs(draft)
        with progress_bar("Exporting", _nbytes(tensors)) as advance:
            for name, shard in files.items():
                with _durable(draft / name) as file:
                    _write_tensors(file, shard, advance)
        if len(shards) > 1:
            places = {key: name for name, shard in files.items() for key in shard}
            listing = {"metadata": {"total_size": _nbytes(tensors)}, "weight_map": places}
            with _durable(draft / index) as file:
                file.write(json.dumps(listing, indent=2).encode())
        nbytes = sum(path.stat().st_size for path in draft.iterdir())
        # Without an index, a folder that a crash left with old and new shards does not open.
        old = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}\.safetensors")
        stale = [index, *filter(old.fullmatch, (path.name for path in target.iterdir()))]
        for name in stale + [whole] * (len(shards) > 1):
            (target / name).unlink(missing_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == index):
            path.replace(target / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()
    return Exported(len(tensors), nbytes, left_out)
