"""What a torch file's pickle gives in place of tensors, storages and unknown classes."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from polyaccel.checkpoint.format.source import Placeholder
from polyaccel.plugin.tensors import DType


class StandIn:
    """An object under construction. `finish` gives the value that it stands for."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        # Without this method, a pickle could set any attribute on the object or on its class.
        raise pickle.UnpicklingError("it alters an object that takes no state")

    def finish(self) -> object:
        raise NotImplementedError


class Unknown:
    """An object of a class that is not listed. It takes any arguments, items and state.

    Each name has a subclass of its own, since a pickle may call `__new__` on what it names.
    """

    name = "object"
    state: Any = None

    def __new__(cls, *_args: object, **_options: object) -> Unknown:
        return super().__new__(cls)

    def __call__(self, *_args: object) -> Unknown:
        return unknown(self.name)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, item: object) -> None:
        pass

    add = extend = append


def unknown(name: str) -> Unknown:
    value = Unknown()
    value.name = name
    return value


def unknown_name(value: Any) -> str | None:
    """The name of an `Unknown` or of its class; None for any other value."""
    cls = value if isinstance(value, type) else type(value)
    return str(value.name) if issubclass(cls, Unknown) else None


def placeholder(name: str) -> Placeholder:
    return Placeholder(name, "which is not plain data: polyaccel runs no code from a file")


@dataclass(frozen=True)
class TorchStorage(StandIn):
    """A byte range elsewhere in the file."""

    key: str
    dtype: DType
    nbytes: int
    quantized: str | None = None

    def finish(self) -> object:
        return placeholder("torch.Storage")


@dataclass(frozen=True)
class TorchTensor(StandIn):
    """A strided view of a storage. The offset and the strides count elements."""

    storage: TorchStorage
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False

    @property
    def span(self) -> int:
        """The number of elements from the view's first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def finish(self) -> object:
        return self


@dataclass(frozen=True)
class TorchDType(StandIn):
    """A torch dtype, or the storage class that implies one."""

    name: str
    quantized: str | None = None

    def finish(self) -> object:
        return f"torch.{self.name}"
