"""One step of a Keras model, in one process. Subclasses take the step on several devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from polyaccel_keras import private
from polyaccel_keras.fit.batches import Batch

Logs = dict[str, Any]

# Keras's own, taken before `entry.install` wraps them.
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
        self.model = model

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

    def forget_functions(self) -> None:
        """Make Keras compile the model's steps again."""
        vars(self.model).update(train_function=None, test_function=None, predict_function=None)

    def step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        """Take a `TRAIN` or `TEST` step, and return the metrics since they were last reset."""
        # Keras's methods for one batch start by resetting the metrics.
        vars(self.model)["reset_metrics"] = lambda: None
        try:
            return method(self.model, *batch.data, return_dict=True)
        finally:
            del vars(self.model)["reset_metrics"]

    def predict(self, batch: Batch) -> Any:
        """The outputs for the rows of all ranks, as NumPy arrays."""
        return keras.tree.map_structure(np.asarray, self.model.predict_on_batch(batch.data[0]))

    def results(self, last: Logs | None) -> Logs:
        """The metrics, or else the `last` step's logs if a custom step reports other things."""
        results = as_python(self.model.get_metrics_result())
        return results if last is None or last.keys() == results.keys() else last
