"""One step of a Keras model, in one process. Subclasses take the step on several devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import keras
import numpy as np

from polyaccel_keras import private
from polyaccel_keras.fit.batches import Batch
from polyaccel_keras.fit.finite import SkippedSteps, finite_moments
from polyaccel_keras.fit.swaps import Swap, swapped

Logs = dict[str, Any]

REPLICA = "_polyaccel_replica"  # The attribute of a parallelized model.
REPLICAS: WeakSet[Replica] = WeakSet()

TRAIN: Callable[..., Logs] = keras.Model.train_on_batch
TEST: Callable[..., Logs] = keras.Model.test_on_batch


def optimizers_of(model: Any) -> dict[str, Any]:
    """The compiled optimizer, and those that a custom `train_step` keeps as attributes."""
    found = {key: value for key, value in vars(model).items() if isinstance(value, keras.Optimizer)}
    inner = {id(getattr(optimizer, "inner_optimizer", None)) for optimizer in found.values()}
    unique = {id(value): key for key, value in sorted(found.items()) if id(value) not in inner}
    return {key: found[key] for key in unique.values()}


def variables_of(model: Any) -> list[Any]:
    """The weights, the seeds of random layers, and the optimizers' variables."""
    optimizers = optimizers_of(model).values()
    return [*model.variables, *(v for optimizer in optimizers for v in optimizer.variables)]


def batch_norms(model: Any) -> list[Any]:
    layers = private.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


def as_python(logs: Logs) -> Logs:
    """Logs with their scalars as floats, as Keras gives them to callbacks."""
    arrays = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: array if array.ndim else float(array) for name, array in arrays.items()}


class Replica:
    """Runs a model's steps. After each, every rank holds the same weights and metrics.

    Attributes:
        predicts_alone: A rank can run the model without the others.
    """

    predicts_alone = True

    def __init__(self, model: Any) -> None:
        self.model, self.model_class = model, type(model)
        self._skipped = SkippedSteps()
        self._optimizers: list[Any] = []  # Those that have been adapted.
        self._swaps: list[Swap] = []
        REPLICAS.add(self)
        self.forget_functions()

    def prepare(self, batch: Batch | None) -> None:
        """Get ready for a loop. What is not built yet is built for `batch`."""
        model = self.model
        if model.steps_per_execution != 1:  # The loader and the callbacks go one step at a time.
            model.steps_per_execution = 1
            self.forget_functions()
        # On TensorFlow, a model with its own train_step and no loss need not have a `call`.
        if batch and model.compiled and (model.loss or keras.backend.backend() != "tensorflow"):
            private.build_for(model, batch.data)
        elif batch and not model.weights:
            model(batch.data[0])
        for optimizer in optimizers_of(model).values():
            if not any(optimizer is known for known in self._optimizers):
                self._optimizers.append(optimizer)
                self._adapt(optimizer)
                self.forget_functions()
        self._swaps = [
            (layer, private.BATCH_MOMENTS, partial(finite_moments, layer, self._moments(layer)))
            for layer in batch_norms(model)
        ]

    def _adapt(self, optimizer: Any) -> None:
        self._skipped.guard(optimizer)

    def _moments(self, layer: Any) -> Callable[..., Any]:
        """What gives a batch normalisation its mean and variance."""
        moments: Callable[..., Any] = getattr(layer, private.BATCH_MOMENTS)
        return moments

    def forget_functions(self) -> None:
        """Make Keras compile the model's steps again."""
        vars(self.model).update(train_function=None, test_function=None, predict_function=None)

    def step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        """Take a `TRAIN` or `TEST` step, and return the metrics since they were last reset."""
        if method is TRAIN:
            before = self._skipped.counters(optimizers_of(self.model).values())
        with swapped(self._swaps):
            logs = self._step(method, batch)
        if method is TRAIN:
            self._skipped.check(before)
        return logs

    def _step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        # Keras's methods for one batch start by resetting the metrics.
        with swapped([(self.model, "reset_metrics", lambda: None)]):
            return method(self.model, *batch.data, return_dict=True)

    def check_alike(self) -> None:
        """Raise if a custom step or layer has given the ranks different weights."""

    def predict(self, batch: Batch) -> Any:
        """The outputs for the rows of all ranks, as NumPy arrays."""
        return keras.tree.map_structure(np.asarray, self.model.predict_on_batch(batch.data[0]))

    def results(self, last: Logs | None) -> Logs:
        """The metrics, or else the `last` step's logs if a custom step reports other things."""
        results = as_python(self.model.get_metrics_result())
        return results if last is None or last.keys() == results.keys() else last
