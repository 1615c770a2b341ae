"""MLX's arrays, to and from NumPy's."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from polyaccel.plugin import Tensors, dtype_by_name, is_floating

_NAMES = ["bool", "bfloat16", "float16", "float32", "float64", "complex64"]
_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TO_MLX = {dtype_by_name(name): getattr(mx, name.replace("bool", "bool_")) for name in _NAMES}
TO_NUMPY = {native: dtype for dtype, native in TO_MLX.items()}


class MlxTensors(Tensors):
    def is_tensor(self, cls):
        return issubclass(cls, mx.array)

    def is_module(self, cls):
        return issubclass(cls, nn.Module)

    def dtype_of(self, tensor):
        return TO_NUMPY[tensor.dtype]

    def parse_dtype(self, dtype):
        return TO_NUMPY[dtype] if isinstance(dtype, mx.Dtype) else None

    def storable(self, dtype):
        return dtype if dtype in TO_MLX else None

    def device_of(self, tensor):
        return mx.default_device().type.name, 0  # An array belongs to no device.

    def to_host(self, tensor):
        if tensor.dtype == mx.bfloat16:  # Python's buffers have no format for it.
            return np.array(tensor.view(mx.uint16)).view(TO_NUMPY[mx.bfloat16])
        return np.array(tensor)

    def from_host(self, array, device):
        # As bytes: mx.array would narrow float64, and does not know NumPy's bfloat16.
        if not array.size:
            return mx.zeros(array.shape, TO_MLX[array.dtype])
        raw = mx.array(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return raw.view(TO_MLX[array.dtype]).reshape(array.shape)

    def move(self, tensor, to):
        dtype = self.dtype_of(tensor)
        if to.dtype is not None and to.dtype != dtype and is_floating(dtype):
            to.allow_copy(f"cast {dtype} to {to.dtype}")
            return tensor.astype(TO_MLX[to.dtype])
        return mx.array(tensor) if to.copy else tensor

    def move_module(self, module, to):
        if to.dtype is not None:
            module.set_dtype(TO_MLX[to.dtype])


TENSORS = MlxTensors()
