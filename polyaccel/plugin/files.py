"""The two optional parts for other tools' checkpoints. Each of their methods is optional too.

`files` reads the formats of a framework and of its libraries. `layers` describes a model's layers,
so that `pair_models` can load one framework's checkpoint into another's model.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol

from polyaccel.errors import UnsupportedError
from polyaccel.plugin.state import Read, Region, Stateful
from polyaccel.plugin.tensors import Array, DType


class SavedTensor(Protocol):
    """A tensor that has not been read yet."""

    dtype: DType
    shape: tuple[int, ...]

    def read(self, region: Region | None = None, /) -> Array:
        """A region, or everything. The array may be read-only."""


@dataclass(eq=False)
class DeferredTensor:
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


@dataclass(frozen=True)
class FileContext:
    """What `Files.convert` may consult.

    Attributes:
        format: The format's name, as `polyaccel checkpoint show` prints it.
        read_json: Gives a JSON file of the checkpoint's folder by name; None if there is none.
        peers: Gives every stateful object and tensor that the same call loads into.
        read_assets: Gives the other files that the checkpoint packs beside its tensors, by path.
    """

    format: str
    read_json: Callable[[str], Any]
    peers: Callable[[], Sequence[Any]]
    read_assets: Callable[[], Mapping[str, bytes]] = dict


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
        """The tree at a local path, over NumPy arrays, `DeferredTensor`s and plain values."""
        raise UnsupportedError(f"This backend does not read the format {format!r}.")

    def write(self, file: BinaryIO, tree: object) -> None:
        """Write NumPy arrays and plain values in the framework's own single-file format."""
        raise UnsupportedError("This framework has no single-file format to export to.")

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


LayerKind = Literal["dense", "convolution", "transposed convolution", "embedding", "norm", "other"]


def dense_kernel(weight: Array) -> Array:
    """(out, in) as (in, out)."""
    return weight.T


def window_first(weight: Array) -> Array:
    """(a, b, *window) as (*window, b, a)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


class Layer(NamedTuple):
    """A layer that has tensors of its own.

    Checkpoints are read in torch's layout: a dense weight is (out, in), a convolution's is
    (out, in, *window), and a transposed convolution's is (in, out, *window).

    Attributes:
        name: Its dotted name in the model.
        kind: What it computes.
        tensors: By role: "weight", "bias", "mean" and "variance". Any names, for "other".
        convert: Makes this layer's weight of one in torch's layout; None if they are the same.
        channels_last: For a convolution: flattening its output puts the channels innermost.
        epsilon: A norm's.
    """

    name: str
    kind: LayerKind
    tensors: Mapping[str, Any]
    convert: Callable[[Array], Array] | None = None
    channels_last: bool = False
    epsilon: float | None = None


class Adam(NamedTuple):
    """The tensors of an Adam optimizer's state.

    Attributes:
        parameters: Those that it trains, in its own order.
        moments: Each parameter's first and second moment. Only a target needs them.
        counts: Each tensor that counts the steps. Only a target needs them.
    """

    parameters: Sequence[Any]
    moments: Sequence[tuple[Any, Any]] = ()
    counts: Sequence[Any] = ()


class Layers:
    """The primitives behind `pair_models`. Each gives None for an object that it does not know."""

    def layers(self, model: Any) -> Sequence[Layer] | None:
        """The model's layers, in the order of their definition."""
        return None

    def adam(self, optimizer: Any, target: Any = None) -> Adam | None:
        """The state of the optimizer of a `target` model; with no target, of the source's."""
        return None
