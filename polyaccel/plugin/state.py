"""A framework's `state` part: how its tensors and stateful objects enter and leave checkpoints.

The defaults of `State` are built on the `tensors` part. A framework with immutable, unsharded
tensors, whose objects have `state_dict` and `load_state_dict`, needs to write only `restore`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from polyaccel.errors import InvalidTypeError
from polyaccel.plugin.tensors import Array, DType, Tensors

Region: TypeAlias = tuple[slice, ...]
"""A box within a tensor: for each axis a slice with a start and a stop, and no step."""

Mutability: TypeAlias = Literal["variable", "writable", "immutable"]
"""Every load overwrites a variable, as others refer to it. Only `resume` does a writable tensor."""

_ALIGNMENT = 64

KIND = "__kind__"
"""The key that marks a dict as the parts of one tensor. Its value is "<framework>.<kind>"."""


Read: TypeAlias = Callable[..., Array]
"""`read()` gives a tensor's saved values, and `read(region)` a part of them.

The dtype is the one that `State.describe` gave for the template. The array may be a read-only
view of a file: copy it, and never keep it.
"""


class Shard(NamedTuple):
    """A part of a sharded tensor.

    Attributes:
        start: Where it starts on each axis.
        tensor: Its values, as an unsharded tensor.
        may_repeat: Another group of ranks may give the same shard. Only one is written.
    """

    start: tuple[int, ...]
    tensor: Any
    may_repeat: bool = False


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A getter and a setter for an immutable tensor that an object holds, as in JAX or Keras.

    A load sets them one by one, and so never holds a second copy of a whole model.
    """

    get: Callable[[], Any]
    set: Callable[[Any], object]


Held = TensorRef  # Its name in the released guide to new frameworks.


@dataclass(frozen=True, slots=True)
class NewTensor:
    """In a template: make a new tensor with the shape, device and sharding of `tensor`.

    Its dtype is `dtype`, or else that of `tensor`.
    """

    tensor: Any
    dtype: DType | None = None


@dataclass(frozen=True, slots=True)
class AnyValue:
    """In a template: accept whatever was saved. `hint` gives classes and devices where it fits."""

    hint: Any


@dataclass(frozen=True, slots=True)
class FixedValue:
    """In a template: give `value` itself, and do not read what was saved in its place."""

    value: Any


class SavedState(NamedTuple):
    """What a checkpoint stores of one object.

    Attributes:
        tree: Its tensors, `TensorRef`s and plain values.
        notes: Plain values that a later load gets as `LoadContext.notes`. A note that is a dict
            is keyed by dotted names within the object, so that a mapping can rename them.
    """

    tree: Any
    notes: Mapping[Any, Any] | None = None


@dataclass(frozen=True)
class LoadContext:
    """What a `Stateful` may consult to make its template.

    Attributes:
        saved: Gives the leaves that were saved for the object, by dotted name. A tensor among
            them has only a `shape` and a `dtype`.
        peers: Gives every stateful object and tensor that the same call loads into.
        tree: What `saved` gives, with its containers.
        notes: The notes of its `SavedState`; None if there were none.
        may_lack: Whether the call accepts that nothing was saved for a dotted name.
        before_filling: Takes a function, to call once the load is certain to go ahead and before
            any tensor that the user holds is filled.
        unseen: Takes a tensor that the template has allocated, and that the user cannot see yet.
            It is filled before anything else changes, perhaps while the file is verified.
    """

    saved: Callable[[], Mapping[str, Any]]
    peers: Callable[[], Sequence[Any]]
    tree: Any
    notes: Any
    may_lack: Callable[[str], bool]
    before_filling: Callable[[Callable[[], object]], object]
    unseen: Callable[[Any], object] = lambda tensor: None


class Stateful(ABC):
    """Reads and restores the state of one object, such as a model or an optimizer.

    A save calls `for_save`. A load calls `template`, checks the checkpoint against the result,
    fills it, and then calls `load` with it.

    Attributes:
        is_model: Whether the object is a model. A load of models alone is not a resume.
        gathers: Whether `for_save` gives the whole state to rank 0, and nothing to the others.
    """

    is_model = False
    gathers = False

    @abstractmethod
    def state(self) -> Any:
        """A tree of the object's tensors (not copies), `TensorRef`s and plain values."""

    def for_save(self, *, alone: bool) -> SavedState:
        """What to store. Every rank calls it, so it may make collectives, unless `alone`."""
        return SavedState(self.state())

    def template(self, context: LoadContext) -> Any:
        """The tree that a checkpoint must fit. Raises `CheckpointMismatchError` if none could.

        Its tensors are overwritten in place, with `State.fill`. A None accepts anything.
        """
        return self.state()

    def rename(self, key: str) -> str:
        """The object's own name for a saved key, which may carry a wrapper's prefix."""
        return key

    def frozen(self) -> Collection[str] | None:
        """The keys of `state` that training does not change; None if that is not known."""
        return None

    def load(self, state: Any) -> None:
        """Take the filled template. Its tensors and `TensorRef`s have their new values already."""


class TrialLoad(Stateful):
    """In a template: a part that can be checked only by loading it, such as a module with hooks.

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
    """How to rebuild a tensor that was saved in parts: `build` gets `template`, filled."""

    template: Any
    build: Callable[[Any], Any]


class Blank(NamedTuple):
    """A new host tensor: a load writes its values to `memory`, and then calls `finish` for it."""

    memory: Array
    finish: Callable[[], Any]


def aligned_array(dtype: DType, shape: tuple[int, ...]) -> Array:
    """An array without values, aligned so that JAX and TensorFlow adopt it with no copy."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % _ALIGNMENT)


class State(ABC):
    """How a checkpoint recognises, reads and writes the framework's tensors and objects."""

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

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank | None:
        """A tensor without values, placed as `like` is; None unless that is plain host memory.

        A load copies into it as it verifies, in place of `restore`, and so reads the file once.
        """
        return None

    def mutability(self, tensor: Any) -> Mutability:
        """Which loads may overwrite the tensor, where it is in a state by itself."""
        return "immutable"

    def fill(self, tensor: Any, read: Read) -> None:
        """Overwrite a mutable tensor with the saved values."""
        raise NotImplementedError

    def bytes_to_fill(self, tensor: Any) -> Array | None:
        """A contiguous host tensor's own memory, as flat bytes; None for any other tensor.

        A load may then read a file straight into it, in place of `fill`. For a sharded tensor it
        is the memory of this rank's one region.
        """
        return None
