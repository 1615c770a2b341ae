"""Each framework's own way to make and read a tensor: the tests' independent answer."""

import ml_dtypes
import numpy as np

NAMES = ("torch", "jax", "tensorflow", "numpy")
DIRECTIONS = [(source, target) for source in NAMES for target in NAMES if source != target]


def make(framework, array):
    array = np.array(array)
    if framework == "torch":
        import torch

        raw = torch.tensor(list(array.tobytes()), dtype=torch.uint8)
        dtype = getattr(torch, array.dtype.name)
        return (raw.view(dtype) if array.size else torch.empty(0, dtype=dtype)).reshape(array.shape)
    if framework == "jax":
        import jax

        with jax.enable_x64(True):
            return jax.numpy.array(array)
    if framework == "tensorflow":
        import tensorflow as tf

        return tf.constant(array)
    return array


def read(framework, tensor):
    """The values, after asserting that the tensor is the framework's."""
    if framework == "torch":
        import torch

        assert isinstance(tensor, torch.Tensor)
        name = str(tensor.dtype).removeprefix("torch.")
        flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
        raw = bytes(flat.view(torch.uint8).tolist()) if flat.numel() else b""
        return np.frombuffer(raw, getattr(ml_dtypes, name, name)).reshape(tuple(tensor.shape))
    if framework == "jax":
        import jax

        assert isinstance(tensor, jax.Array)
    elif framework == "tensorflow":
        import tensorflow as tf

        assert isinstance(tensor, tf.Tensor)
        return np.array(tensor.numpy(), tensor.dtype.as_numpy_dtype)
    else:
        assert isinstance(tensor, np.ndarray)
    return np.array(tensor)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
