"""Chooses the part of a tree that is shown or exported, and its precision."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.base.arguments import suggest
from polyaccel.checkpoint.foreign import ForeignSource
from polyaccel.checkpoint.format.source import (
    LazyTensor,
    Request,
    Source,
    entries,
    map_tensors,
)
from polyaccel.errors import ConversionError, InvalidValueError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType


def everything(source: Source) -> Any:
    """The source's tree, with the optimizer and all else that a folder has beside the model."""
    return source.everything if isinstance(source, ForeignSource) else source.tree


def select_part(source: Source, name: str) -> Any:
    """The part of a source under a dotted name; with no name, its tree."""
    tree = everything(source) if name else source.tree
    if tree is not source.tree and name.partition(".")[0] in tree:
        return select(tree, name)
    return select(source.tree, name)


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


class _Cast(LazyTensor):
    __slots__ = ("_base", "_name")

    def __init__(self, base: LazyTensor, dtype: DType, name: str) -> None:
        super().__init__(dtype, base.shape, base.origin)
        self._base = base
        self._name = name

    def request(self, region: Region | None = None) -> Request:
        return self._base.request(region)

    def read(self, region: Region | None = None) -> Array:
        values = self._base.read(region)
        with np.errstate(all="ignore"):
            result = values.astype(self.dtype)
            if not (finite := np.isfinite(result)).all() and (np.isfinite(values) > finite).any():
                raise ConversionError(
                    f"{self._name} has values that are too large for {self.dtype}. Export it in "
                    "bfloat16, or leave out the dtype."
                )
        return result


def cast(tree: Any, dtype: DType) -> Any:
    """The tree with its floating tensors in `dtype`. fp8 ones, which go with a scale, stay."""
    made: dict[LazyTensor, LazyTensor] = {}

    def convert(tensor: LazyTensor, name: str) -> LazyTensor:
        own = tensor.dtype
        if own == dtype or own.itemsize < 2 or not dtypes.is_floating(own):
            return tensor
        return made.setdefault(tensor, _Cast(tensor, dtype, name))

    return map_tensors(tree, convert)
