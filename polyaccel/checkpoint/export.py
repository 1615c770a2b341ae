"""Writes any checkpoint out as one file that other tools can read."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from polyaccel.base.arguments import suggest
from polyaccel.checkpoint.foreign.safetensors_file import HEADER_LIMIT
from polyaccel.checkpoint.format.datafile import DTYPE_CODES, header
from polyaccel.checkpoint.format.source import ByRank, LazyTensor, Source, entries, named_leaves
from polyaccel.checkpoint.progress import progress_bar
from polyaccel.errors import CheckpointError, InvalidValueError
from polyaccel.plugin.tensors import Array
from polyaccel.registry import table


class Exported(NamedTuple):
    """How many tensors were written, and the names of the values that the format cannot hold."""

    tensors: int
    left_out: list[str]


def select(tree: Any, name: str, above: str = "") -> Any:
    """The part of a source's tree under a dotted name, which may be a prefix of flat keys."""
    name = name.rstrip(".")
    if not name:
        return tree
    children = {str(key): child for key, child in entries(tree) or ()}
    if name in children:
        return children[name]
    prefix = f"{name}."
    if below := {k.removeprefix(prefix): v for k, v in children.items() if k.startswith(prefix)}:
        return below
    for key, child in children.items():
        if name.startswith(f"{key}."):
            return select(child, name.removeprefix(f"{key}."), f"{above}{key}.")
    depth = name.count(".") + 1
    known = dict.fromkeys(above + ".".join(key.split(".")[:depth]) for key in children)
    hint = suggest(above + name, list(known)[:50]) if known else "Leave out its last part."
    raise InvalidValueError(f"The checkpoint has no part {above + name!r}. {hint}")


def _write_safetensors(file: BinaryIO, tree: Any) -> Exported:
    tensors: dict[str, LazyTensor] = {}
    left_out = []
    for name, leaf in named_leaves(tree):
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
    # The format allows no padding, so the order gives each tensor its alignment.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    head = header((name, tensor.dtype, tensor.shape) for name, tensor in ordered)
    if len(head) > HEADER_LIMIT:
        raise CheckpointError("There are too many tensors for one file. Export a part at a time.")
    file.write(head)
    with progress_bar("Exporting", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for _, tensor in ordered:
            file.write(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
            advance(tensor.nbytes)
    return Exported(len(tensors), left_out)


def _write_torch(file: BinaryIO, tree: Any) -> Exported:
    state = table.get_framework("torch").state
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

    state.write_file(file, read(tree))
    return Exported(sum(isinstance(leaf, LazyTensor) for _, leaf in named_leaves(tree)), [])


WRITERS: dict[str, Callable[[BinaryIO, Any], Exported]] = {
    ".safetensors": _write_safetensors,
    ".pt": _write_torch,
    ".pth": _write_torch,
    ".bin": _write_torch,
}


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A temporary file that replaces `target` once complete."""
    draft = target.with_name(f".export-{secrets.token_hex(6)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def export(source: Source, target: Path, part: str = "") -> Exported:
    """Verify a part of the source, and write it in the format that the target's suffix names."""
    write = WRITERS.get(target.suffix.lower())
    if write is None:
        raise InvalidValueError(
            f"Cannot tell a format from the name {target.name!r}. "
            f"End it with one of: {', '.join(WRITERS)}."
        )
    tree = select(source.tree, part)
    source.verify(leaf.request() for _, leaf in named_leaves(tree) if isinstance(leaf, LazyTensor))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(target) as file:
            return write(file, tree)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error.strerror or error}.") from error
