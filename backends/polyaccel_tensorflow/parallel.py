"""Batches and running means of TensorFlow tensors.

A hand-written training step calls `all_reduce` itself. Keras's `fit` goes through `parallelize`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from polyaccel.plugin import Array
from polyaccel.plugin.parallel import Parallel


class TensorFlowParallel(Parallel):
    def take(self, tensor: Any, indices: Array) -> Any:
        return tf.gather(tensor, indices)

    def snapshot(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)  # Tensors never change, but variables do.


PARALLEL = TensorFlowParallel()
