"""Native tensors for each framework, and answers from float64 NumPy to compare with."""

import math

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import polyaccel as pa
from polyaccel import tree

BF16 = np.dtype(ml_dtypes.bfloat16)


def native(arrays):
    """NumPy arrays on the selected backend, each in its own dtype."""

    def convert(x):
        if x is None:
            return None
        return pa.to_device(x, dtype="float64" if x.dtype == np.float64 else None)

    return tree.map_leaves(convert, arrays)


def f32(*values):
    return np.array(values, np.float32)


def host(x):
    return np.asarray(pa.to_numpy(x))


def wide(x):
    x = host(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def true_norm(arrays, p=2.0):
    size = np.concatenate([np.abs(wide(x)).ravel() for x in arrays] + [np.zeros(1)])
    peak = size.max()
    if p == math.inf or peak == 0:
        return peak
    return peak * ((size / peak) ** p).sum() ** (1 / p)


def shrunk(x, norm, limit):
    return wide(x) / norm * limit if norm > limit else wide(x)


def true_clip(arrays, limit, mode="norm", p=2.0, params=None, unit_axis=-1):
    if mode == "norm":
        norm = true_norm(arrays, p)
        return [shrunk(x, norm, limit) for x in arrays]
    if mode == "tensor_norm":
        return [shrunk(x, true_norm([x], p), limit) for x in arrays]
    if mode == "value":
        return [np.clip(wide(x), -limit, limit) for x in arrays]

    def unit(g, w):
        return shrunk(g, true_norm([g], p), limit * max(true_norm([w], p), 1e-3))

    def units(g, w):
        if g.ndim < 2 or g.size == 0:
            return unit(g, w)
        pairs = zip(np.moveaxis(g, unit_axis, 0), np.moveaxis(w, unit_axis, 0), strict=True)
        return np.stack([unit(*pair) for pair in pairs], unit_axis)

    return [units(host(g), host(w)) for g, w in zip(arrays, params, strict=True)]


def assert_close(actual, expected):
    """Right to the last place or two of the dtype, or flushed where that is subnormal."""
    info = ml_dtypes.finfo(host(actual).dtype)
    rtol = max(float(info.eps), 1e-5)
    atol = max(float(info.smallest_subnormal), 2e-38)
    np.testing.assert_allclose(wide(actual), expected, rtol=rtol, atol=atol)


def assert_same_bits(actual, expected):
    actual, expected = host(actual), host(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def compiled(framework, function):
    if framework == "torch":
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="eager")
    if framework == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    return tf.function(function)


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "this would wait"
        return func(*args, **(kwargs or {}))


def holding(grads):
    """Parameters whose `.grad` are these very tensors."""
    parameters = [torch.nn.Parameter(torch.empty_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters
