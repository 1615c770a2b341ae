"""The classes and functions that a torch file's pickle may name, and what runs in their place.

Each only builds data. A name that is not listed here becomes an inert `Unknown`.
"""

from __future__ import annotations

import datetime
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from polyaccel.base import dtypes
from polyaccel.checkpoint.foreign.extents import valid_shape
from polyaccel.checkpoint.foreign.stand_ins import (
    StandIn,
    TorchDType,
    TorchStorage,
    TorchTensor,
    Unknown,
    placeholder,
    unknown,
    unknown_name,
)
from polyaccel.checkpoint.format.source import KIND
from polyaccel.plugin.tensors import DType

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
# The dtype of the integers, and torch's name for the whole. The packed ones are not read.
_QUANTIZED_STORAGES = {
    "QInt8Storage": ("int8", "qint8"),
    "QUInt8Storage": ("uint8", "quint8"),
    "QInt32Storage": ("int32", "qint32"),
    "QUInt4x2Storage": ("uint8", "quint4x2"),
    "QUInt2x4Storage": ("uint8", "quint2x4"),
}
_CONSTANTS = re.compile(r"qu?int\d+|per_(tensor|channel)_(affine|symmetric)\w*")
_DTYPE_NAMES = {
    *_STORAGE_DTYPES.values(),
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}


@dataclass(frozen=True)
class _Function(StandIn):
    name: str
    call: Callable[..., object] | None

    def __call__(self, *args: object) -> object:
        if self.call is None:
            return unknown(self.name)
        if self.name not in _TAKE_UNKNOWNS:
            for argument in args:
                if type(argument) not in _COMMON and (name := unknown_name(argument)):
                    is_tensor = self.name.startswith("torch._utils")
                    return unknown(f"tensor of {name}"[:200] if is_tensor else name)
        return self.call(*args)

    def finish(self) -> object:
        return placeholder(self.name)


_COMMON = {int, bool, tuple, str}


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
        if not re.fullmatch(r"[A-Za-z]\d{1,9}", code):
            raise pickle.UnpicklingError("it has a NumPy dtype that does not exist")
        self.dtype = np.dtype(code)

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
        self.array: Any = _array(data, dtype, shape, "F" if fortran else "C")

    def finish(self) -> object:
        return self.array


def _array(data: bytes | str, dtype: _NumpyDType, shape: tuple[int, ...], order: Any) -> Any:
    if unknown_name(dtype) or dtype.dtype.kind not in "biufcSU":
        return unknown(f"numpy.ndarray of dtype {unknown_name(dtype) or dtype.dtype}"[:200])
    raw = data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote str.
    array = np.frombuffer(raw, dtype.dtype).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="))


def _scalar(dtype: _NumpyDType, data: bytes | str) -> object:
    if not dtype.dtype.itemsize:
        return dtype.dtype.type()
    array = _array(data, dtype, (), "C")
    return array if isinstance(array, Unknown) else array[()]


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


def _sparse(layout: str, data: tuple[Any, ...]) -> object:
    if layout == "torch.sparse_coo":
        indices, values, shape, coalesced = (*data, None)[:4]
        parts = {"indices": indices, "values": values, "coalesced": coalesced}
    else:
        compressed, plain, values, shape = data
        parts = {"compressed_indices": compressed, "plain_indices": plain, "values": values}
    return {KIND: layout, "shape": shape, **parts}


def _quantized(storage: TorchStorage, *args: Any) -> object:
    offset, shape, strides, (_scheme, scale, zero_point, *axis) = args[:4]
    if storage.quantized is None or "x" in storage.quantized:
        return unknown(f"tensor of torch.{storage.quantized}")
    return {
        KIND: "torch.quantized",
        "dtype": f"torch.{storage.quantized}",
        "values": _tensor(storage, offset, shape, strides),
        "scale": scale,
        "zero_point": zero_point,
        "axis": axis[0] if axis else None,
    }


def _device_tensor(data: object, dtype: TorchDType, *_placement: object) -> object:
    """A tensor from a device without storages, such as XLA, which torch saves through the host."""
    if isinstance(data, _NumpyArray):
        return data.array.astype(dtypes.by_name(dtype.name))
    return data


def _subclass(build: Any, cls: object, args: tuple[object, ...], _state: object) -> object:
    """A tensor subclass is read as a plain tensor, unless it keeps its values in its own way."""
    tensor = build(*args)
    return unknown(unknown_name(cls) or tensor.name) if isinstance(tensor, Unknown) else tensor


def _device(kind: str, index: int | None = None) -> str:
    return kind + ("" if index is None else f":{index:d}")


def _first(value: object, *_rest: object) -> object:
    return value


_ASCEND = "torch_npu.utils.storage._rebuild_npu_tensor"
_TAKE_UNKNOWNS = {_ASCEND, "torch._tensor._rebuild_from_type_v2", "collections.defaultdict"}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    _ASCEND: lambda *args: _tensor(*args[:4]),  # The rest includes a format on the device.
    "torch.serialization._get_layout": lambda name: name + "",
    "torch.Size": tuple,
    "torch.device": _device,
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

    def __new__(cls, text: str) -> _Text:
        return super().__new__(cls, text + "")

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
# Passed as arguments, to say what to build.
_NOT_CALLED = {"torch.Tensor", "torch.nn.parameter.Parameter", "numpy.ndarray"}
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "pathlib._local": "pathlib",
}


def stand_in_for(module: str, name: str) -> object | None:
    """What a pickle gets for a listed name; None for any other."""
    module = _MODULE_ALIASES.get(module, module)
    full = f"{module}.{name}"
    if full in _CLASSES:
        return _CLASSES[full]
    if full in _FUNCTIONS or full in _NOT_CALLED:
        return _Function(full, _FUNCTIONS.get(full))
    if module in ("torch", "torch.cuda", "torch.storage") and name in _STORAGE_DTYPES:
        return TorchDType(_STORAGE_DTYPES[name])
    if module == "torch" and name in _QUANTIZED_STORAGES:
        return TorchDType(*_QUANTIZED_STORAGES[name])
    if module == "torch" and _CONSTANTS.fullmatch(name):
        return full
    return TorchDType(name) if module == "torch" and name in _DTYPE_NAMES else None
