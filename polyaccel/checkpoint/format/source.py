"""An opened checkpoint of any format: a tree whose tensors are read when they are needed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from polyaccel.checkpoint.progress import Advance, ignore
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

    def can_copy_as_verified(self) -> bool:
        """Whether its source takes a `Request` for it with `into`."""
        return False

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
    """A region of a tensor, or all of it, that a load is going to read.

    Attributes:
        into: Flat bytes that get the whole tensor as it is verified, which saves reading it
            again. After an error they hold anything, so they must not be the user's.
    """

    tensor: LazyTensor
    region: Region | None = None
    into: Array | None = None


class Source:
    """An opened checkpoint. Use it as a context manager.

    Attributes:
        location: Its path or URL.
        tree: Dicts, lists, tuples and `ByRank`s, over `LazyTensor`s and plain values.
        info: Plain values to show to people: "format", and where it was written.
        rng: Each rank's random state, as trees like `tree`; empty if it holds none.
        notes: What each object noted beside its state, by the object's dotted name.
        classes: By dotted name, the label of each class that `tree` does not tell.
        differing: The names of the parts that the ranks saved with different values.
        optional_keys: Top-level keys that the format adds, and that even a resume need not take.
    """

    def __init__(self, location: str, tree: Any, info: Mapping[str, object]) -> None:
        self.location = location
        self.tree = tree
        self.info = info
        self.rng: list[Any] = []
        self.notes: dict[str, Any] = {}
        self.classes: dict[str, str] = {}
        self.differing: list[str] = []
        self.optional_keys: Collection[str] = ()

    def select_rank(self, rank: int) -> None:
        """Give `tree` that rank's values of the parts in `differing`, in place of rank 0's."""

    def tree_for(self, into: Any, mapping: object) -> Any:
        """The tree to match against a template, before `mapping` is applied."""
        return self.tree

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, peers: Callable[[], Sequence[Any]]
    ) -> tuple[Stateful, Any]:
        """The adapter and the saved tree to load `owner` with, where a format has its own keys."""
        return adapter, saved

    def verify(self, requests: Iterable[Request] | None = None, advance: Advance = ignore) -> None:
        """Raise `CheckpointDamagedError`, naming the file, unless the requests can be read whole.

        None stands for every byte. A load calls this once, before it changes anything, and so
        `read` must not fail afterwards. `advance` is told of the bytes as they are verified.
        """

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


def map_tensors(node: Any, function: Callable[[LazyTensor, str], Any], name: str = "") -> Any:
    """A source's tree, with `function` of each tensor and its name. A `ByRank` becomes a list."""
    if isinstance(node, LazyTensor):
        return function(node, name)
    children = entries(node)
    if children is None:
        return node
    values = {key: map_tensors(child, function, join(name, key)) for key, child in children}
    if isinstance(node, dict):
        return type(node)(values)
    return (list if isinstance(node, ByRank) else type(node))(values.values())
