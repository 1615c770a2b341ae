"""Writes a source's tree as one file, or as the weights of a Hugging Face folder."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from polyaccel.checkpoint.foreign.safetensors_file import HEADER_LIMIT
from polyaccel.checkpoint.format.datafile import DTYPE_CODES, header
from polyaccel.checkpoint.format.source import (
    KIND,
    LazyTensor,
    Placeholder,
    map_tensors,
    named_leaves,
)
from polyaccel.checkpoint.progress import Advance, progress_bar
from polyaccel.checkpoint.storage.local import try_to_lock
from polyaccel.checkpoint.storage.permissions import (
    Permissions,
    apply_permissions,
    create_file,
    permissions_of,
)
from polyaccel.errors import CheckpointError
from polyaccel.registry import table


class ExportSummary(NamedTuple):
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


def _write_safetensors(file: BinaryIO, tree: Any) -> ExportSummary:
    tensors, left_out = _flatten(tree)
    with progress_bar("Exporting", _nbytes(tensors)) as advance:
        _write_tensors(file, tensors, advance)
    return ExportSummary(len(tensors), file.tell(), left_out)


def _write_torch(file: BinaryIO, tree: Any) -> ExportSummary:
    files = table.get_framework("torch").files
    read = cache(lambda tensor: tensor.read())  # Tied tensors stay one array.
    files.write(file, map_tensors(tree, lambda tensor, _: read(tensor)))
    leaves = list(named_leaves(tree))
    left_out = [name for name, leaf in leaves if isinstance(leaf, Placeholder)]
    return ExportSummary(
        sum(isinstance(leaf, LazyTensor) for _, leaf in leaves), file.tell(), left_out
    )


WRITERS: dict[str, Callable[[BinaryIO, Any], ExportSummary]] = {
    ".safetensors": _write_safetensors,
    ".pt": _write_torch,
    ".pth": _write_torch,
    ".bin": _write_torch,
}


@contextmanager
def _durable(path: Path, permissions: Permissions | None) -> Iterator[BinaryIO]:
    with os.fdopen(create_file(path, permissions), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _new_draft(folder: Path, output: str) -> Path:
    """A place for the unfinished `output`. What killed exports left is removed."""
    start = f".export-{xxh3_64_hexdigest(os.fsencode(output))}-"
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob(f"{start}*.partial"):
        shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink(missing_ok=True)
    # Outputs are often named by their step. A lock tells which drafts of others are still being
    # written, but it may not reach another host.
    end = f"-{xxh3_64_hexdigest(os.fsencode(socket.gethostname()))}.partial"
    for other in folder.glob(f".export-*{end}"):
        with suppress(OSError), other.open("r+b") as file:
            if other.stat().st_size and try_to_lock(file.fileno()):  # An empty one may be new.
                other.unlink()
    return folder / f"{start}{secrets.token_hex(6)}{end}"


def write_file(target: Path, tree: Any) -> ExportSummary:
    """Write the format that the suffix names. The file takes the target's place once complete."""
    draft = _new_draft(target.parent, target.name)
    try:
        with ExitStack() as until_renamed:
            with _durable(draft, permissions_of([target])) as file:
                if try_to_lock(file.fileno()):
                    until_renamed.callback(os.close, os.dup(file.fileno()))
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
) -> ExportSummary:
    """Write weights in shards of at most `limit` bytes, in place of those that the folder had.

    Its other files stay. Nothing in it changes until all the new files are complete.
    """
    tensors, left_out = _flatten(tree)
    shards = _shards(tensors, limit)
    names = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    whole, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    files = dict(zip(names if len(shards) > 1 else [whole], shards, strict=True))
    is_new = not target.exists()
    draft = _new_draft(target, stem)
    draft.mkdir(0o700)
    try:
        pattern = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}\.safetensors")
        old_shards = list(filter(pattern.fullmatch, (path.name for path in target.iterdir())))
        permissions = permissions_of(target / name for name in (whole, *old_shards))
        write_configs(draft)
        configs = [path.name for path in draft.iterdir()]
        for name in configs:
            if (own := permissions_of([target / name])) and (draft / name).is_file():
                apply_permissions(draft / name, own)
        with progress_bar("Exporting", _nbytes(tensors)) as advance:
            for name, shard in files.items():
                with _durable(draft / name, permissions) as file:
                    _write_tensors(file, shard, advance)
        made = [*configs, *files]
        if len(shards) > 1:
            places = {key: name for name, shard in files.items() for key in shard}
            listing = {"metadata": {"total_size": _nbytes(tensors)}, "weight_map": places}
            with _durable(draft / index, permissions_of([target / index]) or permissions) as file:
                file.write(json.dumps(listing, indent=2).encode())
            made.append(index)
        nbytes = sum((draft / name).stat().st_size for name in made)
        # The index goes first and comes last, so that a mix of old and new shards never opens.
        for name in [index, *old_shards] + [whole] * (len(shards) > 1):
            (target / name).unlink(missing_ok=True)
        for name in made:
            (draft / name).replace(target / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()
    return ExportSummary(len(tensors), nbytes, left_out)
