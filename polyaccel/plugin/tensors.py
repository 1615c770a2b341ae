"""A framework's `tensors` part: what a tensor is, and how it gets to and from the host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from polyaccel.errors import ConversionError, UnsupportedError
from polyaccel.plugin.device import DeviceSpec

DType = np.dtype[Any]
Array = np.ndarray[Any, DType]


class Node(NamedTuple):
    """One level of a tree. `rebuild` makes a like container from new children."""

    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Placement:
    """Where `to_device` sends tensors, and how.

    Attributes:
        row: The device's row.
        device: The framework's own device object.
        dtype: What floating leaves are cast to; None leaves them.
        copy: True always copies, False never does (and raises if it must), None as needed.
        non_blocking: A copy to an accelerator may return before it is complete. Never set for
            the host.
        keep_graph: A parameter gives a plain tensor through which gradients reach it, in place
            of a new parameter.
        sharding: The framework's own description of how to spread tensors over devices, if the
            caller gave one. `device` is then one of those.
        named: The caller named the device. If not, a tensor that spans several of the row's
            devices stays on them.
        lacks: Which of "float64" and "int64" to narrow to 32 bits, since the device lacks them.
    """

    row: DeviceSpec
    device: Any
    dtype: DType | None = None
    copy: bool | None = None
    non_blocking: bool = False
    keep_graph: bool = False
    sharding: Any = None
    named: bool = False
    lacks: Set[str] = frozenset()

    def allow_copy(self, purpose: str) -> None:
        """Raise if the caller forbade copies. `purpose` completes "a copy is needed to"."""
        if self.copy is False:
            raise ConversionError(
                f"copy=False, but a copy is needed to {purpose}. Leave out `copy` to allow one."
            )


class Shortcuts(NamedTuple):
    """Quicker ways than `Tensors.move`, for one placement.

    Attributes:
        is_placed: Tests that a tensor is on the device already. False only means "ask `move`".
        upload: Sends many tensors at once, without waiting. It returns as they are those that it
            has no quicker way for, and `move` follows.
    """

    is_placed: Callable[[Any], bool] = lambda tensor: False
    upload: Callable[[Sequence[Any]], list[Any]] | None = None


class Tensors(ABC):
    """The primitives on a framework's tensors. Dtypes are NumPy's, with ml_dtypes' additions."""

    sharding_types: ClassVar[tuple[type, ...]] = ()
    """The classes that say how to spread a tensor over devices. `Devices.parse` gives the first."""

    @abstractmethod
    def is_tensor(self, cls: type) -> bool:
        """Whether instances of `cls` are this framework's tensors (or variables, or tracers)."""

    def is_module(self, cls: type) -> bool:
        """Whether instances of `cls` own tensors and move in place: models and optimizers."""
        return False

    def splitter(self, cls: type) -> Callable[[Any], Node] | None:
        """How to open a container that is registered with the framework; None for any other."""
        return None

    @abstractmethod
    def dtype_of(self, tensor: Any) -> DType | None:
        """The tensor's dtype; None if it does not hold numbers (strings, random keys)."""

    def parse_dtype(self, dtype: object) -> DType | None:
        """The NumPy dtype for one of the framework's own dtype objects; None for any other."""
        return None

    def default_float(self) -> DType:
        """What foreign float64 becomes."""
        return np.dtype(np.float32)

    def storable(self, dtype: DType) -> DType | None:
        """The dtype in which the framework holds such values (it may be narrower), or None."""
        return dtype

    @abstractmethod
    def device_of(self, tensor: Any) -> tuple[str, int]:
        """The kind and index of the device that holds the tensor (the first, if several do)."""

    def is_traced(self, tensor: Any) -> bool:
        """Whether the tensor is a compiler's stand-in, which has no values yet."""
        return False

    @abstractmethod
    def to_host(self, tensor: Any) -> Array:
        """The values, complete on return. The array may share the tensor's memory."""

    def view(self, tensor: Any) -> Array | None:
        """An array over the tensor's own memory, or None if its values would need a copy."""
        return None

    @abstractmethod
    def from_host(self, array: Array, device: Any) -> Any:
        """A tensor on the native `device`, bit for bit, that shares no memory with `array`.

        `array` has native byte order and a `storable` dtype, but any strides and alignment.
        """

    def share(self, array: Array, device: Any) -> Any | None:
        """A tensor over the memory of `array`, or None if the framework cannot make one."""
        return None

    def lend(self, tensor: Any, dtype: DType) -> Any | None:
        """The values as `dtype`, on the tensor's device, for another framework's `copy_lent`.

        The result has `__dlpack__`, is contiguous, aligned to 64 bytes and complete. None sends
        the tensor through the host.
        """
        return None

    def copy_lent(self, lent: Any, device: Any) -> Any | None:
        """A copy on `device` of what `lend` gave, complete on return; None if there is no way."""
        return None

    @abstractmethod
    def move(self, tensor: Any, to: Placement) -> Any:
        """One of the framework's own tensors, placed; itself, if nothing needs doing."""

    def shortcuts(self, to: Placement) -> Shortcuts:
        """The framework's quicker ways to carry out a placement, if it has any."""
        return Shortcuts()

    def move_module(self, module: Any, to: Placement) -> None:
        """Move, in place, an object for which `is_module` holds."""
        raise NotImplementedError

    @contextmanager
    def host_scope(
        self, host: Any, copies: Sequence[tuple[Any, Any]], layers: Sequence[Any]
    ) -> Iterator[None]:
        """The context of a `run_on_host` call, in which ops run on the native device `host`.

        `copies` pairs each tensor argument with its copy on the host. A write to the copy must
        reach the argument, or be refused, as it is here. The weights of `layers` must be usable.
        """
        before = [np.array(self.to_host(copy)) for _, copy in copies]
        yield
        for values, (_, copy) in zip(before, copies, strict=True):
            if values.tobytes() != self.to_host(copy).tobytes():
                raise UnsupportedError(
                    "A function under run_on_host changed a tensor argument in place, which on "
                    "this framework reaches only its copy on the host. Return the new values."
                )

    def move_other(self, value: Any, to: Placement) -> Any:
        """Place an object that is no tensor or container, but has its own `to` method.

        `to.dtype` is for its floating tensors alone.
        """
        return value.to(to.device)
