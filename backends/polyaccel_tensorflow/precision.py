"""TensorFlow has no autocast, and its compiled steps keep the loss scale in variables."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from polyaccel.plugin.precision import Cell, Precision


class _Variable(Cell):
    def __init__(self, value: float) -> None:
        super().__init__(tf.Variable(value, dtype=tf.float32, trainable=False))

    def read(self) -> Any:
        return self._value.read_value()

    def write(self, value: Any) -> None:
        self._value.assign(value)


class TensorFlowPrecision(Precision):
    instead_of_autocast = (
        "Call keras.mixed_precision.set_global_policy('mixed_bfloat16') or ('mixed_float16') "
        "before you build the model."
    )

    def native_dtype(self, precision: str) -> Any:
        return tf.as_dtype(super().native_dtype(precision))

    def cell(self, value: float) -> Cell:
        return _Variable(value)

    def choose(self, condition: Any, x: Any, y: Any) -> Any:
        return tf.where(condition, x, y)


PRECISION = TensorFlowPrecision()
