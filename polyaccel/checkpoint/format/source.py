"""An opened checkpoint of any format: a tree whose tensors are read when they are needed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from polyaccel.checkpoint.progress import Advance
from polyaccel.checkpoint.storage.base import Blob
from polyaccel.plugin.state import KIND as KIND
from polyaccel.plugin.state import Region, Stateful
from polyaccel.plugin.tensors import Array, DType

NOT_STORED: Any = object()
"""A leaf that the file's format leaves out on purpose. Its template keeps the value it has."""


@dataclass(frozen=True)
class Placeholder:
    """A leaf that cannot be read, such as an object of an unknown class.

    Attributes:
        name: What it is.
        reason: Why it is not loaded, as a clause that follows the name.
    """

    name: str
    reason: str

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


class Origin(NamedTuple):
    """Where a tensor was when it was saved. Used to load it without a template."""

    framework: str
    on_host: bool = True


class LazyTensor(ABC):
    """A tensor that has not been read. Tied tensors are one object, met twice in the tree."""

    __slots__ = ("dtype", "nbytes", "origin", "shape")

    def __init__(self, dtype: DType, shape: tuple[int, ...], origin: Origin | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.origin = origin
        self.nbytes = math.prod(shape) * dtype.itemsize

    def request(self, region: Region | None = None) -> Request:
        """What the source must verify before the region is read."""
        return Request(self, region)

    @abstractmethod
    def read(self, region: Region | None = None) -> Array:
        """The values of a region, or all of them, in native byte order.

        The array may be a read-only view of the file, with any strides: the caller copies it.
        """

    def place(self) -> tuple[Blob, int] | None:
        """The file and the offset at which all the values lie, if as in a contiguous array."""
        return None


class ArrayTensor(LazyTensor):
    """A tensor over an array that is already in memory, or mapped."""

    __slots__ = ("_array",)

    def __init__(self, array: Array, origin: Origin | None = None) -> None:
        super().__init__(array.dtype, array.shape, origin)
        self._array = array

    def read(self, region: Region | None = None) -> Array:
        return self._array[region] if region else self._array


@dataclass(frozen=True)
class ByRank:
    """What each rank had wrapped in `PerRank`."""

    values: list[Any]


class Request(NamedTuple):
    """A region of a tensor, or all of it, that a load is going to read."""

    tensor: LazyTensor
    region: Region | None = None


class Source:
    """An opened checkpoint. Use it as a context manager.

    Attributes:
        location: Its path or URL.
        tree: Dicts, lists, tuples and `ByRank`s, over `LazyTensor`s and plain values.
        info: Plain values to show to people: "format", and where it was written.
        rng: Each rank's random state, as trees like `tree`; empty if it holds none.
        notes: What each object noted beside its state, by the object's dotted name.
    """

    def __init__(self, location: str, tree: Any, info: Mapping[str, object]) -> None:
        self.location = location
        self.tree = tree
        self.info = info
        self.rng: list[Any] = []
        self.notes: dict[str, Any] = {}

    def tree_for(self, into: Any, mapping: object) -> Any:
        """The tree to match against a template, before `mapping` is applied."""
        return self.tree

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, peers: Callable[[], Sequence[Any]]
    ) -> tuple[Stateful, Any]:
        """The adapter and the saved tree to load `owner` with, where a format has its own keys."""
        return adapter, saved

    def verify(self, requests: Iterable[Request] | None = None) -> None:
        """Raise `CheckpointDamagedError`, naming the file, unless the requests can be read whole.

        None stands for every byte. A load calls this once, before it changes anything, and so
        `read` must not fail afterwards.
        """

    def verify_with(self, requests: Iterable[Request] | None, advance: Advance) -> None:
        """`verify`, reporting its progress in bytes to `advance`."""
        self.verify(requests)

    def close(self) -> None:
        """Close the files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def join(name: str, key: object) -> str:
    """The dotted name of a child, as `mapping`, messages and the data files spell it."""
    return f"{name}.{key}" if name else str(key)


def entries(node: object) -> Iterable[tuple[Any, Any]] | None:
    """The keys and children of a container in a source's tree; None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list | tuple | deque):
        return enumerate(node)
    return enumerate(node.values) if isinstance(node, ByRank) else None


def named_leaves(node: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a source's tree, with its dotted name. An empty container is a leaf."""
    children = entries(node)
    if children is None or not node:
        yield name, node
        return
    for key, child in children:
        yield from named_leaves(child, join(name, key))
