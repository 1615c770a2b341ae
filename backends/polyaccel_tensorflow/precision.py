"""TensorFlow has no autocast, and its compiled steps keep the loss scale in variables."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from polyaccel.plugin.precision import Cell, Precision
from polyaccel_tensorflow.replicas import in_replica


class _Variable(Cell):
    def __init__(self, value: float) -> None:
        # Under a strategy, every replica computes the same new value.
        first = tf.VariableAggregation.ONLY_FIRST_REPLICA
        super().__init__(tf.Variable(value, dtype=tf.float32, trainable=False, aggregation=first))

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

    def context(self) -> Hashable:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        # Each replica runs in a thread of its own, which lasts for one strategy.run.
        return (graph, threading.get_ident()) if in_replica() else graph

    def on_all_replicas(self, finite: Any) -> Any:
        if not in_replica():
            return finite
        replica = tf.distribute.get_replica_context()
        overflowed = tf.cast([tf.logical_not(finite)], tf.float32)
        return replica.all_reduce(tf.distribute.ReduceOp.SUM, overflowed)[0] == 0

    def choose(self, condition: Any, x: Any, y: Any) -> Any:
        return tf.where(condition, x, y)


PRECISION = TensorFlowPrecision()
