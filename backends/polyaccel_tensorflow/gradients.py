"""Norms, clipping and differentiation on TensorFlow's tensors and `IndexedSlices`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import Axes, Differentiated, Gradients, Kind, Reduction, T, Tensor
from polyaccel_tensorflow.replicas import refuse_per_replica


def _widen(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def _on_host(values: Sequence[Tensor]) -> bool:
    if tf.executing_eagerly():
        return all(":CPU:" in x.device for x in values)
    # A graph is placed after it is traced.
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


class TensorFlowGradients(Gradients):
    def kind(self, leaf: Any) -> Kind:
        refuse_per_replica(leaf)
        if not hasattr(leaf, "shape"):
            return "other"
        dtype = tf.as_dtype(leaf.dtype)
        if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)) and (
            dtype.is_floating or dtype.is_complex
        ):
            # As "other" it would pass for finite.
            raise errors.InvalidTypeError(
                f"A {type(leaf).__name__} cannot be measured or differentiated as it is. Pass "
                "its values, or a dense tensor."
            )
        if dtype.is_floating:
            return "real"
        return "complex" if dtype.is_complex else "other"

    def magnitude(self, x: Tensor) -> Tensor:
        return tf.abs(_widen(x))

    def multiply(self, x: Tensor, *factors: Tensor) -> Tensor:
        with tf.device(x.device or None):
            product = _widen(x)
            # Grappler reorders a chain of Mul to join the scalars first, and those may underflow.
            for factor in factors[:-1]:
                product = tf.math.multiply_no_nan(product, tf.cast(factor, product.dtype))
            return tf.cast(product * tf.cast(factors[-1], product.dtype), x.dtype)

    def convert(self, x: Tensor | float, like: Tensor) -> Tensor:
        if isinstance(x, float):
            with np.errstate(over="ignore"):
                return tf.constant(np.asarray(x).astype(like.dtype.as_numpy_dtype))
        return tf.cast(x, like.dtype)

    def reduce(self, x: Tensor, op: Reduction, axes: Axes = None) -> Tensor:
        reduction = tf.reduce_sum if op == "sum" else tf.reduce_max
        return reduction(x, axis=axes, keepdims=axes is not None)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        # The larger operand is the gradient, which has to stay on its device.
        with tf.device((x if y.shape.rank == 0 and x.shape.rank != 0 else y).device or None):
            return tf.where(condition, x, y)

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        if any(self.is_double(x) for x in scalars):
            scalars = [tf.cast(x, tf.float64) for x in scalars]
        return tf.stack(scalars)

    def is_double(self, x: Tensor) -> bool:
        return bool(x.dtype == tf.float64)

    def is_traced(self, x: Tensor) -> bool:
        return not tf.executing_eagerly()

    def differentiate(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        # A variable is watched itself, since the function may reach it through its model. A
        # tensor is copied, since one that is given twice is two inputs.
        given = [tf.identity(x) if isinstance(x, tf.Tensor) else x for x in inputs]
        watched = [x if isinstance(x, (tf.Tensor, tf.Variable)) else x.value for x in given]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            value, aux = fn(given)
        grads = tape.gradient(value, watched, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return Differentiated(value, aux, [tf.convert_to_tensor(grad) for grad in grads])

    def prepare(self, fn: Callable[..., T]) -> Callable[..., T]:
        if tf.executing_eagerly():
            return fn
        autograph = tf.__internal__.autograph
        converted: Callable[..., T] = autograph.tf_convert(fn, autograph.control_status_ctx())
        return converted

    def canonical(self, grad: Tensor) -> Tensor:
        if isinstance(grad, tf.Tensor):
            return grad
        if not isinstance(grad, tf.IndexedSlices):
            return tf.convert_to_tensor(grad)
        indices, positions = tf.unique(grad.indices)
        values = tf.math.unsorted_segment_sum(grad.values, positions, tf.size(indices))
        return tf.IndexedSlices(values, indices, grad.dense_shape)

    def values(self, grad: Tensor) -> Tensor:
        return grad.values if isinstance(grad, tf.IndexedSlices) else grad

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        if isinstance(grad, tf.IndexedSlices):
            return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
        return values

    def whole(self, grad: Tensor) -> Tensor:
        # A unit is a column, and the rows that slices leave out add nothing to its norm.
        return tf.convert_to_tensor(self.values(grad))

    def with_whole(self, grad: Tensor, whole: Tensor) -> Tensor:
        return self.with_values(grad, whole)

    def sum_squares(self, x: Tensor) -> Tensor:
        if x.dtype.is_complex:
            return super().sum_squares(x)
        return 2 * tf.nn.l2_loss(_widen(x))

    def shortcut(
        self, values: Sequence[Tensor], quick: Callable[[], tuple[Tensor, T]], safe: Callable[[], T]
    ) -> T:
        if not _on_host(values):
            return safe()
        right, result = quick()
        chosen: T = tf.cond(right, lambda: result, safe)
        return chosen

    def rescale(
        self, values: Sequence[Tensor], needed: Tensor, first: Tensor, second: Tensor
    ) -> Sequence[Tensor] | None:
        if not _on_host(values):
            return None

        def times(*factors: Tensor) -> Callable[[], list[Tensor]]:
            return lambda: [self.multiply(x, *factors) if factors else x for x in values]

        # A graph does not fuse, so each operation that is left out saves a pass over memory.
        def shrink() -> Any:
            return tf.cond(first == 1, times(second), times(first, second))

        scaled: Sequence[Tensor] = tf.cond(needed, shrink, times())
        return scaled


GRADIENTS = TensorFlowGradients()
