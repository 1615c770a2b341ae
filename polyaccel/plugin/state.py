"""A framework's `state` part: how its tensors and stateful objects enter and leave checkpoints.

The defaults of `State` are built on the `tensors` part. A framework with immutable, unsharded
tensors, whose objects have `state_dict` and `load_state_dict`, needs to write only `restore`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

import numpy as np

from polyaccel.errors import InvalidTypeError, UnsupportedError
from polyaccel.plugin.tensors import Array, DType, Tensors

Region: TypeAlias = tuple[slice, ...]
"""A box within a tensor: for each axis a slice with a start and a stop, and no step."""

KIND = "__kind__"
"""The key that marks a dict as the parts of one tensor. Its value is "<framework>.<kind>"."""


class Read(Protocol):
    """Gives saved values, in the shape and dtype that `describe` gave for the template."""

    def __call__(self, region: Region | None = None, /) -> Array:
        """A region, or everything. It may be a read-only view of a file: copy it, never keep it."""


class Shard(NamedTuple):
    """A part of a sharded tensor: where it starts on each axis, and an unsharded tensor."""

    start: tuple[int, ...]
    tensor: Any


@dataclass(frozen=True, slots=True)
class Held:
    """In a `Stateful`'s tree: an immutable tensor that its owner can swap for another.

    A load swaps them one by one, and so never holds a second copy of a whole model.
    """

    get: Callable[[], Any]
    set: Callable[[Any], object]


@dataclass(frozen=True, slots=True)
class Like:
    """In a template: a new tensor, placed like `tensor`. `dtype` overrides the one it expects."""

    tensor: Any
    dtype: DType | None = None


@dataclass(frozen=True, slots=True)
class Loose:
    """In a template: whatever was saved, with the classes and devices of `hint` where they fit."""

    hint: Any


@dataclass(frozen=True, slots=True)
class Kept:
    """In a template: `value` itself. Whatever was saved in its place is not read."""

    value: Any


@dataclass(frozen=True)
class Context:
    """What a `Stateful` may consult to make its template.

    Attributes:
        saved: Gives the leaves that were saved for the object, by dotted name. A tensor among
            them has only a `shape` and a `dtype`.
        peers: Gives every stateful object and tensor that the same call loads into.
        tree: What `saved` gives, with its containers.
        notes: What `Stateful.notes` gave at the save; None if that is not known.
        may_lack: Whether the call accepts that nothing was saved for a dotted name.
    """

    saved: Callable[[], Mapping[str, Any]]
    peers: Callable[[], Sequence[Any]]
    tree: Any = None
    notes: Any = None
    may_lack: Callable[[str], bool] = lambda name: False


class Stateful(ABC):
    """Reads and restores the state of one object, such as a model or an optimizer.

    Attributes:
        is_model: Whether the object is a model. A load of models alone is not a resume.
        gathers: Whether `state` gives the whole state to rank 0, and nothing to the others.
    """

    is_model = False
    gathers = False

    @abstractmethod
    def state(self) -> Any:
        """A tree of the object's tensors (not copies), `Held`s and plain values."""

    def template(self, context: Context) -> Any:
        """The tree that a checkpoint must fit. Raises `CheckpointMismatchError` if none could.

        Its tensors are overwritten in place, with `State.fill`. A None accepts anything.
        """
        return self.state()

    def rename(self, key: str) -> str:
        """The object's own name for a saved key, which may carry a wrapper's prefix."""
        return key

    def before_save(self) -> None:
        """Called on every rank before `state` is taken for a save. It may make collectives."""
        return None

    def gathered(self) -> Any:
        """For one that `gathers`: the state that the script has gathered on this rank, or None."""
        return None

    def notes(self) -> Any:
        """Plain values that are saved beside the state, for a later load's `Context`."""
        return None

    def frozen(self) -> Collection[str] | None:
        """The keys of `state` that training does not change; None if that is not known."""
        return None

    def prepare(self) -> None:
        """Called once the load is certain to go ahead, before any object's tensors are filled."""
        return None

    def load(self, state: Any) -> None:
        """Take the filled template. Its tensors and `Held`s have their new values already."""


class Tentative(Stateful):
    """In a template: a part that only its own code can check, by loading it.

    It is loaded before anything else, and undone if the load is then refused. Its template must
    overwrite nothing, and its `load` may raise `CheckpointMismatchError`.

    Attributes:
        missing: After `load`, its keys for which nothing was saved.
        left_over: After `load`, the saved keys that it did not take.
    """

    missing: Sequence[str] = ()
    left_over: Sequence[str] = ()

    @abstractmethod
    def undo(self) -> None:
        """Take back all that `load` did, even if that raised."""


class Assembly(NamedTuple):
    """How a tensor is made of its saved parts: their template, and what takes the filled one."""

    template: Any
    build: Callable[[Any], Any]


class State(ABC):
    """The primitives of saving and loading."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def adapter(self, cls: type) -> Callable[[Any], Stateful] | None:
        """What wraps instances of `cls`; None unless they are stateful objects of the framework.

        Any other object with `state_dict` and `load_state_dict` is handled by the core.
        """
        return None

    def is_tensor(self, cls: type) -> bool:
        """Whether `describe` takes instances of `cls`: tensors, and abstract templates for them."""
        return self.tensors.is_tensor(cls)

    def parser(self, cls: type) -> Callable[[str], Any] | None:
        """For values that are saved as their `str` (devices, dtypes): what makes one again."""
        return None

    def parts(self, tensor: Any) -> dict[str, Any] | None:
        """A sparse, quantised or wrapped tensor as `KIND`, dense tensors and plain values.

        None for a dense tensor. `describe` and the methods after it get only dense ones.
        """
        return None

    def assembly(self, saved: Mapping[str, Any], like: Any, *, in_place: bool) -> Assembly:
        """The inverse of `parts`, or `InvalidTypeError`. `like` is None without a template."""
        raise InvalidTypeError(f"it was saved as a {saved[KIND]}, which this framework lacks")

    def describe(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        """The dtype and the whole shape, or `InvalidTypeError` with why it cannot be stored."""
        dtype = self.tensors.dtype_of(tensor)
        if dtype is None:
            raise InvalidTypeError(f"its dtype, {tensor.dtype}, does not hold numbers")
        return dtype, tuple(tensor.shape)

    def check_has_values(self, tensor: Any) -> None:
        """Raise `InvalidTypeError` with the reason, if the tensor is only a stand-in."""
        if self.tensors.is_traced(tensor):
            raise InvalidTypeError("it is being traced. Call this outside the compiled function")

    def identity(self, tensor: Any) -> Hashable:
        """A key that is equal for tied tensors, while they are alive."""
        return id(tensor)

    def shards(self, tensor: Any) -> Sequence[Shard] | None:
        """The shards that this rank writes; None if the tensor is not sharded.

        Over all ranks they cover the tensor exactly once. An empty tensor is never sharded.
        """
        return None

    def may_repeat(self, tensor: Any) -> bool:
        """Whether several groups of ranks may each give all `shards`. One group's are written."""
        return False

    def sample(self, tensor: Any, step: int) -> Array | None:
        """Every `step`th value of a large tensor on a device; None if that is not cheap."""
        return None

    def regions(self, tensor: Any) -> Sequence[Region] | None:
        """What `restore` and `fill` will read on this rank; None for everything."""
        return None

    def to_host(self, tensor: Any) -> Array:
        """The values of an unsharded tensor, as `describe` gives them. It may share memory."""
        return self.tensors.to_host(tensor)

    def staging(self, nbytes: int, tensor: Any) -> Array:
        """Bytes for snapshots of the tensor's device. Asked only of a row with "pinned_memory"."""
        return np.empty(nbytes, np.uint8)

    def snapshot(self, copies: Sequence[tuple[Any, Array]]) -> None:
        """Copy each tensor into its contiguous array, which lies in `staging`.

        The copies may be left queued: each device's row is synchronised afterwards.
        """
        for tensor, array in copies:
            np.copyto(array, self.to_host(tensor))

    @abstractmethod
    def restore(self, like: Any, read: Read) -> Any:
        """A new tensor with the saved values, and the device and sharding of `like`."""

    def create(self, read: Read, device: Any) -> Any:
        """A new tensor with the saved values on a native device, where there is no template."""
        return self.tensors.from_host(read(), device)

    def is_variable(self, tensor: Any) -> bool:
        """Whether others refer to the tensor itself, so that even a bare one is loaded in place."""
        return False

    def is_writable(self, tensor: Any) -> bool:
        """Whether `fill` can overwrite the tensor. `resume` then does, even if it is bare."""
        return self.is_variable(tensor)

    def fill(self, tensor: Any, read: Read) -> None:
        """Overwrite a mutable tensor with the saved values."""
        raise NotImplementedError

    def bytes_to_fill(self, tensor: Any) -> Array | None:
        """A contiguous host tensor's own memory, as flat bytes; None for any other tensor.

        A load may then read a file straight into it, in place of `fill`. For a sharded tensor it
        is the memory of this rank's one region.
        """
        return None

    def write_file(self, file: BinaryIO, tree: object) -> None:
        """Write NumPy arrays and plain values in the framework's own single-file format."""
        raise UnsupportedError("This framework has no single-file format to export to.")
