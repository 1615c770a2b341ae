"""A framework's `files` part: the checkpoint formats of the framework and of its libraries.

The part is optional, and so is each of its methods.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from polyaccel.errors import UnsupportedError
from polyaccel.plugin.state import Read, Region, Stateful
from polyaccel.plugin.tensors import Array, DType


class SavedTensor(Protocol):
    """A tensor that has not been read yet."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, region: Region | None = None, /) -> Array:
        """A region, or everything. The array may be read-only."""


@dataclass(frozen=True, eq=False)
class Deferred:
    """A tensor that a backend reads or computes when it is needed.

    Attributes:
        sources: The saved tensors that `read` reads. They are verified in its place. With no
            sources, it is verified by being read.
        elementwise: A region of it needs only the same region of its sources.
    """

    dtype: DType
    shape: tuple[int, ...]
    read: Read
    sources: Sequence[SavedTensor] = ()
    elementwise: bool = False

    @classmethod
    def cast(cls, tensor: SavedTensor, dtype: DType) -> Deferred:
        """The tensor in another dtype."""

        def read(region: Region | None = None, /) -> Array:
            return tensor.read(region).astype(dtype)

        return cls(dtype, tensor.shape, read, (tensor,), elementwise=True)


@dataclass(frozen=True)
class FileContext:
    """What `Files.convert` may consult.

    Attributes:
        format: The format's name, as `polyaccel checkpoint show` prints it.
        read_json: Gives a JSON file of the checkpoint's folder by name; None if there is none.
        peers: Gives every stateful object and tensor that the same call loads into.
    """

    format: str
    read_json: Callable[[str], Any]
    peers: Callable[[], Sequence[Any]]


class Conversion(NamedTuple):
    """How another tool's entries fit an object.

    Attributes:
        saved: The entries under the names that the object's `Stateful` uses.
        optional: Top-level keys of the object that this format leaves out on purpose.
        adapter: A `Stateful` to use in place of the object's usual one.
    """

    saved: Any
    optional: Collection[str] = ()
    adapter: Stateful | None = None


class ModelFolder(NamedTuple):
    """How a model is laid out in a Hugging Face folder.

    Attributes:
        tensors: What to write, under the names that the model's library expects.
        write_configs: Writes the files that go beside the weights into a folder.
        stem: The weight file's name without its suffix.
    """

    tensors: Mapping[str, SavedTensor]
    write_configs: Callable[[Path], object]
    stem: str = "model"


class Files:
    """Reads a framework's formats with its own libraries, and fits them to its objects."""

    def read(self, format: str, path: Path) -> Any:
        """The tree at a local path: containers over NumPy arrays, `Deferred`s and plain values."""
        raise UnsupportedError(f"This backend does not read the format {format!r}.")

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, context: FileContext
    ) -> Conversion | None:
        """Fit what another tool saved to a stateful object; None if it needs nothing.

        It reads no tensor and changes no value. It may raise `CheckpointMismatchError`.
        """
        return None

    def model_folder(
        self, model: Any, tensors: Mapping[str, SavedTensor], dtype: DType | None
    ) -> ModelFolder | None:
        """The folder for a model of a library that has one; None for any other object.

        `tensors` is the model's state, with tied tensors as one object. The caller casts the
        result's floating tensors to `dtype`, which is given here for the configuration.
        """
        return None
