"""NumPy's arrays and scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyaccel.plugin import Array, DType, Placement, Tensors, errors, is_floating, is_numeric
from polyaccel.plugin.tensors import Shortcuts


class NumpyTensors(Tensors):
    def is_tensor(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic) and not issubclass(cls, str | bytes)

    def dtype_of(self, tensor: Any) -> DType | None:
        dtype: DType = tensor.dtype
        return dtype if is_numeric(dtype) else None

    def parse_dtype(self, dtype: object) -> DType | None:
        if isinstance(dtype, np.dtype):
            return dtype
        if isinstance(dtype, type) and (dtype is float or issubclass(dtype, np.generic)):
            return np.dtype(dtype)
        return None

    def default_float(self) -> DType:
        return np.dtype(np.float64)

    def device_of(self, tensor: Any) -> tuple[str, int]:
        return "cpu", 0

    def to_host(self, tensor: Any) -> Array:
        # np.ma is imported lazily, and only a subclass can be a masked array.
        if type(tensor) is not np.ndarray and np.any(np.ma.getmask(tensor)):
            raise errors.ConversionError(
                "A masked array would lose its mask. Pass `array.filled(value)` instead."
            )
        return np.asarray(tensor)

    def view(self, tensor: Any) -> Array | None:
        return self.to_host(tensor) if isinstance(tensor, np.ndarray) else None

    def from_host(self, array: Array, device: Any) -> Any:
        return np.array(array, order="C")

    def share(self, array: Array, device: Any) -> Any | None:
        return array

    def shortcuts(self, to: Placement) -> Shortcuts:
        return Shortcuts(is_placed=lambda tensor: True)

    def move(self, tensor: Any, to: Placement) -> Any:
        if to.dtype is not None and is_floating(tensor.dtype) and tensor.dtype != to.dtype:
            to.allow_copy(f"cast {tensor.dtype} to {to.dtype}")
            return tensor.astype(to.dtype)
        return tensor.copy() if to.copy else tensor


TENSORS = NumpyTensors()
