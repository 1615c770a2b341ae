"""Batches and running means of TensorFlow tensors.

A hand-written training step calls `all_reduce` itself. Keras's `fit` goes through `parallelize`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from polyaccel.plugin import Array
from polyaccel.plugin.parallel import Backward, LoaderSettings, Parallel
from polyaccel.plugin.seeding import Seeding
from polyaccel_keras import guard_keras_loop
from polyaccel_tensorflow import private

_LARGEST_SEED = 4  # Keras's has two integers, and a tf.random.Generator's three.


class _PipelineSeeds(Seeding):
    """The seed variables of the random layers that a pipeline maps. They outlive an epoch."""

    def __init__(self, dataset: Any) -> None:
        self._variables = [
            variable
            for variable in private.pipeline_variables(dataset)
            if variable.dtype.is_integer and (variable.shape.num_elements() or 0) <= _LARGEST_SEED
        ]

    def seed(self, seed: int) -> None:
        """The layers keep the seeds that the script gave them."""

    def get_state(self) -> list[Any]:
        return [variable.numpy().tolist() for variable in self._variables]

    def set_state(self, state: list[Any]) -> None:
        if len(state) == len(self._variables):  # Or else its samples tell if it is another one.
            for variable, value in zip(self._variables, state, strict=True):
                variable.assign(value)


class TensorFlowParallel(Parallel):
    def take(self, tensor: Any, indices: Array) -> Any:
        return tf.gather(tensor, indices)

    def open_loader(self, settings: LoaderSettings) -> LoaderSettings:
        if isinstance(settings.data, tf.data.Dataset):
            return replace(settings, pipeline=_PipelineSeeds(settings.data))
        return settings

    def guard_split_loop(self, parts: int) -> AbstractContextManager[object]:
        return guard_keras_loop()

    def attach_gradient(
        self, inputs: Sequence[Any], results: Sequence[Any], backward: Backward
    ) -> Sequence[Any]:
        def gradient(*grads: Any) -> list[Any]:
            dense = [
                tf.zeros_like(result) if grad is None else tf.convert_to_tensor(grad)
                for grad, result in zip(grads, results, strict=True)
            ]
            pairs = zip(backward(dense, False), tensors, strict=True)
            return [tf.zeros_like(tensor) if grad is None else grad for grad, tensor in pairs]

        tensors = [tf.convert_to_tensor(tensor) for tensor in inputs]
        attached: list[Any] = tf.custom_gradient(lambda *_: (list(results), gradient))(*tensors)
        return attached

    def snapshot(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)  # Tensors never change, but variables do.


PARALLEL = TensorFlowParallel()
