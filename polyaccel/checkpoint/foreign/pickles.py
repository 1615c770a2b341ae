"""Reads the pickle inside a torch file without running it, and without torch.

No name in the pickle is ever imported. Each name on a short list maps to a stand-in that only
builds data, and any other name is refused.
"""

from __future__ import annotations

import datetime
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any, NamedTuple

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.extents import valid_shape
from polyaccel.errors import CheckpointError
from polyaccel.plugin.tensors import Array, DType

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "UntypedStorage": "uint8",
}
_DTYPE_NAMES = {
    *_STORAGE_DTYPES.values(),
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}


class UnsafePickleError(CheckpointError):
    """The pickle names something that is not plain data."""


class StandIn:
    """An object under construction. `finish` gives the value that it stands for."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        # Without this method, a pickle could set any attribute on the object or on its class.
        raise pickle.UnpicklingError("it alters an object that takes no state")

    def finish(self) -> object:
        raise pickle.UnpicklingError("it holds a class, a function or a bare storage as a value")


@dataclass(frozen=True)
class TorchStorage(StandIn):
    """A byte range elsewhere in the file."""

    key: str
    dtype: DType
    nbytes: int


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
class _Function(StandIn):
    call: Callable[..., object]

    def __call__(self, *args: object) -> object:
        return self.call(*args)


@dataclass(frozen=True)
class _TorchType(StandIn):
    """A torch dtype, or the storage class that implies one."""

    name: str

    def finish(self) -> object:
        return f"torch.{self.name}"


class _Mapping(dict[object, object]):
    """Any dict subclass. Its attributes, such as a state dict's `_metadata`, are dropped."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        pass


class _Namespace(dict[object, object]):
    """A namespace, which loads as a dict of its attributes."""

    __slots__ = ()

    def __setstate__(self, state: dict[object, object]) -> None:
        self.update(state)


class _NumpyDType(StandIn):
    __slots__ = ("dtype",)

    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSU":
            raise UnsafePickleError(f"a NumPy array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # Only the byte order is taken: the rest could declare fields that hold pointers.
        self.dtype = self.dtype.newbyteorder(state[1])

    def finish(self) -> object:
        return self.dtype.name


class _NumpyArray(StandIn):
    __slots__ = ("array",)

    def __init__(self, *_placeholder: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _array(data, dtype, shape, "F" if fortran else "C")

    def finish(self) -> object:
        return self.array


def _array(data: bytes | str, dtype: _NumpyDType, shape: tuple[int, ...], order: Any) -> Array:
    raw = data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote str.
    array = np.frombuffer(raw, dtype.dtype).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="))


def _scalar(dtype: _NumpyDType, data: bytes | str) -> object:
    return _array(data, dtype, (), "C")[()] if dtype.dtype.itemsize else dtype.dtype.type()


def _bytes(data: bytes | str = b"", _encoding: str = "latin-1") -> bytes:
    # bytes(n) itself would allocate whatever the file asks for.
    return data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))


def _tensor(
    storage: TorchStorage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    _requires_grad: object = None,
    _hooks: object = None,
    flags: dict[str, bool] | None = None,
    dtype: DType | None = None,
) -> TorchTensor:
    if not isinstance(storage, TorchStorage):
        raise pickle.UnpicklingError("a tensor has no storage")
    if not all(type(n) is int and 0 <= n < 2**58 for n in (offset, *shape, *strides)):
        raise pickle.UnpicklingError("a tensor has a size or a stride that is out of range")
    tensor = TorchTensor(
        storage, storage.dtype if dtype is None else dtype, offset, tuple(shape), tuple(strides)
    )
    if tensor.span and (offset + tensor.span) * tensor.dtype.itemsize > storage.nbytes:
        raise pickle.UnpicklingError("a tensor reaches past the end of its storage")
    if len(shape) != len(strides) or not valid_shape(shape):
        raise pickle.UnpicklingError("a tensor has an impossible shape")
    if flags:
        return replace(tensor, conjugated=bool(flags.get("conj")), negated=bool(flags.get("neg")))
    return tensor


def _tensor_with_dtype(*args: Any) -> TorchTensor:
    storage, offset, shape, strides, _requires_grad, _hooks, dtype, *rest = args
    flags = rest[0] if rest else None
    return _tensor(storage, offset, shape, strides, flags=flags, dtype=dtypes.by_name(dtype.name))


def _device_tensor(data: object, dtype: _TorchType, *_placement: object) -> object:
    """A tensor from a device without storages, such as XLA, which torch saves through the host."""
    if isinstance(data, _NumpyArray):
        return data.array.astype(dtypes.by_name(dtype.name))
    return data


def _first(value: object, *_rest: object) -> object:
    return value


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _cls, args, _state: build(*args),
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "numpy.dtype": _NumpyDType,
    "numpy.core.multiarray._reconstruct": _NumpyArray,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array,
    "collections.defaultdict": lambda *_factory: {},
    "collections.deque": lambda items=(), _maxlen=None: list(items),
    "pathlib.PosixPath": PurePosixPath,
    "pathlib.PurePosixPath": PurePosixPath,
    "pathlib.WindowsPath": PureWindowsPath,
    "pathlib.PureWindowsPath": PureWindowsPath,
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.time": datetime.time,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": complex,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
}


class _Text(str):
    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        pass


_CLASSES: dict[str, type] = {
    "collections.OrderedDict": _Mapping,
    "collections.Counter": _Mapping,
    "argparse.Namespace": _Namespace,
    "types.SimpleNamespace": _Namespace,
    "torch.torch_version.TorchVersion": _Text,
    "lightning.fabric.utilities.data.AttributeDict": _Mapping,
    "lightning_fabric.utilities.data.AttributeDict": _Mapping,
    "pytorch_lightning.utilities.parsing.AttributeDict": _Mapping,
}
# Classes that a pickle only passes as arguments, such as a defaultdict's factory.
_NEVER_CALLED = {
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "numpy.ndarray",
    *(f"builtins.{name}" for name in ("dict", "list", "tuple", "str", "unicode")),
    *(f"builtins.{name}" for name in ("bool", "int", "long", "float")),
}
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "pathlib._local": "pathlib",
}


# The C unpickler sizes its memo by an index in the file, so one bad byte can ask for 64 GB.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, TorchStorage] = {}

    def find_class(self, module: str, name: str) -> object:
        module = _MODULE_ALIASES.get(module, module)
        full = f"{module}.{name}"
        if full in _CLASSES:
            return _CLASSES[full]
        if full in _FUNCTIONS:
            return _Function(_FUNCTIONS[full])
        if full in _NEVER_CALLED:
            return StandIn()
        if module in ("torch", "torch.cuda", "torch.storage") and name in _STORAGE_DTYPES:
            return _TorchType(_STORAGE_DTYPES[name])
        if module == "torch" and name in _DTYPE_NAMES:
            return _TorchType(name)
        raise UnsafePickleError(repr(full[:200]))

    def persistent_load(self, pid: tuple[Any, ...]) -> TorchStorage:
        tag, kind, key, _device, count, *view = pid
        if tag != "storage" or any(view) or type(count) is not int or count < 0:
            raise pickle.UnpicklingError("it refers to something that is not a whole storage")
        dtype = dtypes.by_name(kind.name)
        storage = TorchStorage(str(key), dtype, count * dtype.itemsize)
        if self.storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise pickle.UnpicklingError("it gives one storage two sizes")
        return storage


class Unpickled(NamedTuple):
    """Plain containers and values with `StandIn`s among them, and the storages that they use."""

    value: object
    storages: dict[str, TorchStorage]


def read_pickle(file: IO[bytes]) -> Unpickled:
    """Read one pickle, and leave the file at the byte after it."""
    unpickler = _Unpickler(file)
    return Unpickled(unpickler.load(), unpickler.storages)
