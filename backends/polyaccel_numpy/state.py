"""NumPy's arrays in checkpoints."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from polyaccel.plugin import Array, DType, errors
from polyaccel.plugin.state import Blank, Mutability, Read, State
from polyaccel_numpy.tensors import TENSORS


class NumpyState(State):
    def describe(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise errors.InvalidTypeError("it is a masked array. Save its data and its mask")
        dtype = tensor.dtype
        return dtype if dtype.isnative else dtype.newbyteorder(), tensor.shape

    def identity(self, tensor: Any) -> Hashable:
        if not tensor.size:
            return id(tensor)
        return tensor.__array_interface__["data"][0], tensor.dtype, tensor.shape, tensor.strides

    def restore(self, like: Any, read: Read) -> Any:
        return np.array(read(), order="C")

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank:
        array = np.empty(shape, dtype)
        return Blank(array, lambda: array)

    def mutability(self, tensor: Any) -> Mutability:
        return "writable" if tensor.flags.writeable else "immutable"

    def fill(self, tensor: Any, read: Read) -> None:
        tensor[...] = read()

    def bytes_to_fill(self, tensor: Any) -> Array | None:
        is_plain = type(tensor) is np.ndarray and tensor.dtype.isnative
        if is_plain and tensor.flags.c_contiguous and tensor.flags.writeable:
            return np.ravel(tensor).view(np.uint8)
        return None


STATE = NumpyState(TENSORS)
