"""MindSpore's primitives for norms, clipping and differentiation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from polyaccel.plugin import Array, DeviceSpec
from polyaccel.plugin.gradients import (
    ORDINARY_SQUARES,
    Axes,
    Differentiated,
    Gradients,
    Kind,
    Reduction,
    Tensor,
)
from polyaccel_mindspore import private
from polyaccel_mindspore.devices import CPU

_REAL = (ms.float16, ms.bfloat16, ms.float32, ms.float64)
_COMPLEX = (ms.complex64, ms.complex128)
_DOUBLE = (ms.float64, ms.complex128)
# A longer float32 dot product can drift past 1e-5.
_CHUNK = 2**13


def _wide(x: Tensor) -> Any:
    return ms.float64 if x.dtype in _DOUBLE else ms.float32


def _sum_squares(arrays: Sequence[Array]) -> float:
    flats = [array.reshape(-1) for array in arrays]
    chunks = (flat[at : at + _CHUNK] for flat in flats for at in range(0, flat.size, _CHUNK))
    with np.errstate(all="ignore"):
        return sum(float(np.dot(chunk, chunk)) for chunk in chunks)


class MindSporeGradients(Gradients):
    def kind(self, leaf: object) -> Kind:
        dtype = leaf.dtype if isinstance(leaf, ms.Tensor) else None
        return "real" if dtype in _REAL else "complex" if dtype in _COMPLEX else "other"

    def magnitude(self, x: Tensor) -> Tensor:
        if x.dtype in _COMPLEX:
            return ops.real(ops.abs(x))  # abs keeps the complex dtype.
        return ops.abs(x.astype(_wide(x)))

    def multiply(self, x: Tensor, *factors: Tensor) -> Tensor:
        if x.dtype in _COMPLEX:  # No kernel multiplies a complex number by a real one.
            real, imaginary = (self.multiply(part, *factors) for part in (x.real(), x.imag()))
            return ops.Complex()(real, imaginary)
        product = x.astype(_wide(x))
        for factor in factors:
            product = product * factor.astype(product.dtype)
        return product.astype(x.dtype)

    def convert(self, x: Tensor | float, like: Tensor) -> Tensor:
        if isinstance(x, ms.Tensor):
            return x.astype(like.dtype)
        # MindSpore would read a Python float as a float32.
        with np.errstate(over="ignore"):
            value = np.array(x, np.float64 if like.dtype in _DOUBLE else np.float32)
        return ms.Tensor(value).astype(like.dtype)

    def reduce(self, x: Tensor, op: Reduction, axes: Axes = None) -> Tensor:
        keep = axes is not None
        if x.size == 0:  # The kernels would return uninitialised memory.
            shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)] if axes else []
            return ms.Tensor(np.zeros(shape, np.float32)).astype(x.dtype)
        if axes == () or x.ndim == 0:
            return x
        total = x.sum(axes, keepdims=keep)
        if op == "sum":
            return total
        # amax steps over a NaN. A sum of values that are not negative is NaN only if one is.
        return ops.where(ops.isnan(total), total, ops.amax(x, axes, keep))

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if y.dtype == ms.bfloat16:  # The CPU has no such kernel, and float32 holds every bfloat16.
            return self.where(condition, x.float(), y.float()).astype(y.dtype)
        return y if y.size == 0 else ops.where(condition, x, y)

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        dtype = ms.float64 if any(map(self.is_double, scalars)) else ms.float32
        return ops.stack([scalar.astype(dtype) for scalar in scalars])

    def is_double(self, x: Tensor) -> bool:
        return x.dtype in _DOUBLE

    def unit_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank))  # Dense and Conv weights have their outputs first.

    def differentiate(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        # A cell reads its own parameters, so those are passed as they are. Any other tensor gets
        # a new identity, or uses of it outside `inputs` would add to its gradient.
        inputs = [x if isinstance(x, ms.Parameter) else ops.stop_gradient(x) for x in inputs]
        aux: list[Any] = []

        def scalar(*arguments: Tensor) -> Tensor:
            value, rest = fn(arguments)
            aux.append(rest)
            return value

        value, grads = ms.value_and_grad(scalar, tuple(range(len(inputs))))(*inputs)
        return Differentiated(value, aux[0], grads if isinstance(grads, tuple) else (grads,))

    def quick_clip(
        self,
        grads: Sequence[Tensor],
        threshold: float,
        norm_type: float,
        in_place: bool,
        row_of: Callable[[Tensor], DeviceSpec],
    ) -> tuple[Sequence[Tensor], Tensor] | None:
        # On the CPU each eager op is a trip through a thread pool, and NumPy can read the same
        # memory directly. Autodiff would not see that, so it is for when nothing is recorded.
        if norm_type != 2 or private.executor.grad_flag():
            return None
        if not all(self.kind(x) == "real" and x.dtype == ms.float32 for x in grads):
            return None
        if not all(x.device == CPU.target for x in grads):
            return None
        arrays = [x.asnumpy() for x in grads]
        total = _sum_squares(arrays)
        if not ORDINARY_SQUARES[0] < total < ORDINARY_SQUARES[1]:
            return None
        norm = math.sqrt(total)
        if norm > threshold:
            factor = np.float32(threshold / norm)
            if factor < np.finfo(np.float32).tiny:
                return None
            grads = [ms.Tensor.from_numpy(np.asarray(array * factor)) for array in arrays]
        return grads, ms.Tensor(np.array(norm, np.float32))


GRADIENTS = MindSporeGradients()
