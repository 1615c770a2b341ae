"""TensorFlow's tensors and variables, Keras's included: recognising, converting and moving them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from polyaccel.plugin import Array, DType, Placement, Tensors, errors, is_floating, is_numeric
from polyaccel_tensorflow import private
from polyaccel_tensorflow.devices import DEVICES
from polyaccel_tensorflow.replicas import (
    in_replica,
    is_mirrored,
    is_per_replica,
    refuse_per_replica,
)

_COMPOSITES = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)
# TensorFlow aborts the process when a kernel meets a buffer that is aligned to less.
_ALIGNMENT = 64


def _is_keras(cls: type, *names: str) -> bool:
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "tensorflow":
        return False
    return issubclass(cls, tuple(getattr(keras, name) for name in names))


def _unwrap(tensor: Any) -> Any:
    """The tf.Variable inside a Keras variable; anything else as it is."""
    if isinstance(tensor, (tf.Tensor, tf.Variable, *_COMPOSITES)):
        return tensor
    refuse_per_replica(tensor)
    return tensor.value


def _is_on(tensor: Any, device: str) -> bool:
    return bool(tensor.device == device)


def _may_stay(tensor: Any, to: Placement) -> bool:
    """A strategy has placed its variables, and a replica's tensors, itself."""
    return _is_on(tensor, to.device) or (not to.named and (is_mirrored(tensor) or in_replica()))


class TensorFlowTensors(Tensors):
    def is_tensor(self, cls: type) -> bool:
        native = issubclass(cls, (tf.Tensor, tf.Variable, *_COMPOSITES))
        return native or is_per_replica(cls) or _is_keras(cls, "Variable")

    def is_module(self, cls: type) -> bool:
        return issubclass(cls, tf.Module) or _is_keras(cls, "Layer", "Optimizer", "Metric")

    def dtype_of(self, tensor: Any) -> DType | None:
        refuse_per_replica(tensor)
        return self.parse_dtype(tf.as_dtype(tensor.dtype))

    def parse_dtype(self, dtype: object) -> DType | None:
        if not isinstance(dtype, tf.DType) or not dtype.is_numpy_compatible:
            return None
        parsed: DType = np.dtype(dtype.as_numpy_dtype)
        return parsed if is_numeric(parsed) else None

    def storable(self, dtype: DType) -> DType | None:
        try:
            tf.as_dtype(dtype)
        except TypeError:
            return None
        return dtype

    def device_of(self, tensor: Any) -> tuple[str, int]:
        tensor = _unwrap(tensor)
        name = (tensor.values if isinstance(tensor, _COMPOSITES) else tensor).device
        kind, index = DEVICES.parse(name) or ("cpu", 0)  # A traced tensor has no device yet.
        return kind, index or 0

    def is_traced(self, tensor: Any) -> bool:
        tensor = _unwrap(tensor)
        if isinstance(tensor, _COMPOSITES):
            return self.is_traced(tensor.values)
        if isinstance(tensor, tf.Variable):
            return not tf.executing_eagerly()
        return bool(tf.is_symbolic_tensor(tensor))

    def to_host(self, tensor: Any) -> Array:
        tensor = _unwrap(tensor)
        if isinstance(tensor, tf.RaggedTensor):
            raise errors.ConversionError(
                "A RaggedTensor has no array form. Pad it with its to_tensor() first."
            )
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
        elif not isinstance(tensor, tf.Tensor):
            tensor = tf.convert_to_tensor(tensor)
        if tensor.dtype == tf.string:
            return np.array(tensor.numpy(), dtype=object)
        if not tensor.dtype.is_numpy_compatible:
            raise errors.ConversionError(f"A {tensor.dtype.name} tensor has no NumPy form.")
        # `numpy()` makes a copy, but NumPy cannot read a scalar of bfloat16 without it.
        array = np.asarray(tensor if tensor.shape.rank else tensor.numpy()).view()
        array.flags.writeable = False
        return array

    def view(self, tensor: Any) -> Array | None:
        is_plain = isinstance(tensor, tf.Tensor) and not self.is_traced(tensor)
        # A scalar is handed over by value.
        if is_plain and tensor.shape.rank and self.device_of(tensor)[0] == "cpu":
            return self.to_host(tensor)
        return None

    def from_host(self, array: Array, device: Any) -> Any:
        with tf.device(device):
            # TensorFlow may keep using an aligned array's memory.
            tensor = tf.constant(np.array(array, order="C"), tf.as_dtype(array.dtype))
            return tensor if _is_on(tensor, device) else tf.identity(tensor)

    def share(self, array: Array, device: Any) -> Any | None:
        flags = array.flags
        if not (flags.c_contiguous and flags.writeable and array.dtype.isbuiltin == 1):
            return None
        if array.ctypes.data % _ALIGNMENT or not array.size:
            return None
        tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return tensor if _is_on(tensor, device) else None

    def move(self, tensor: Any, to: Placement) -> Any:
        if isinstance(tensor, _COMPOSITES):
            return self._move_composite(tensor, to)
        if is_per_replica(type(tensor)) and not (to.named or to.copy or to.dtype is not None):
            return tensor
        inner = _unwrap(tensor)
        current = self.dtype_of(inner)
        if current is None:  # Strings and handles live where TensorFlow put them.
            return tensor
        dtype = to.dtype if to.dtype is not None and is_floating(current) else current
        if dtype == current and not to.copy and _may_stay(inner, to):
            return tensor
        traced = self.is_traced(inner)
        if not traced or dtype != current:
            to.allow_copy(f"turn {current} on {inner.device} into {dtype} on {to.device}")
        with tf.device(to.device):
            moved = tf.identity(inner)
            if dtype != current:
                moved = tf.cast(moved, dtype)
            elif to.copy:
                moved = _deep_copy(moved)
            if isinstance(inner, tf.Variable) and not (to.keep_graph or traced):
                cls = tf.Variable if tensor is inner else type(tensor)
                return cls(moved, trainable=tensor.trainable, dtype=dtype.name)
        return moved

    def _move_composite(self, tensor: Any, to: Placement) -> Any:
        parts = tf.nest.flatten(tensor, expand_composites=True)
        moved = [None if part is None else self.move(part, to) for part in parts]
        if all(new is old for new, old in zip(moved, parts, strict=True)):
            return tensor
        return tf.nest.pack_sequence_as(tensor, moved, expand_composites=True)

    def move_module(self, module: Any, to: Placement) -> None:
        name = type(module).__name__
        variables = list(module.variables)
        if to.dtype is not None and any(
            (dtype := self.dtype_of(v)) is not None and is_floating(dtype) and dtype != to.dtype
            for v in variables
        ):
            raise errors.UnsupportedError(
                f"A built {name} cannot change its dtype. Call keras.config.set_dtype_policy"
                f"({to.dtype.name!r}) before building it."
            )
        misplaced = [v for v in variables if not _may_stay(_unwrap(v), to)]
        if any(is_mirrored(_unwrap(variable)) for variable in misplaced):
            raise errors.UnsupportedError(
                f"A tf.distribute strategy has placed this {name}. Build another outside its "
                "scope, and copy the weights with set_weights."
            )
        if any(isinstance(variable, tf.Variable) for variable in misplaced):
            raise errors.UnsupportedError(
                f"A tf.Variable cannot change its device, and this {name} has some that are not "
                f"on {to.device}. Build it after set_backend, or under tf.device(get_device())."
            )
        with tf.device(to.device):
            for variable in misplaced:
                from polyaccel_keras.private import VARIABLE_STORAGE

                old = variable.value
                new = tf.Variable(
                    tf.identity(old),
                    trainable=old.trainable,
                    name=variable.name,
                    aggregation=old.aggregation,
                    synchronization=old.synchronization,
                )
                # A built optimizer knows a variable by its id.
                setattr(new, private.VARIABLE_ID, getattr(old, private.VARIABLE_ID))
                setattr(variable, VARIABLE_STORAGE, new)
        for traced in ("train_function", "test_function", "predict_function"):
            if misplaced and getattr(module, traced, None) is not None:
                setattr(module, traced, None)  # It holds the old variables.

    @contextmanager
    def host_scope(self, host: Any, copies: object, layers: object) -> Iterator[None]:
        # Tensors cannot be written to, and an op reads a variable from any device.
        with tf.device(host):
            yield


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _deep_copy(tensor: Any) -> Any:
    """`tf.identity` shares its input's buffer, and DeepCopy has no gradient of its own."""
    return tf.raw_ops.DeepCopy(x=tensor), lambda gradient: gradient


TENSORS = TensorFlowTensors()
