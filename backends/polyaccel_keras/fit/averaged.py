"""Keras on TensorFlow and torch: each rank steps on its rows, and the gradients are averaged."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel_keras import private
from polyaccel_keras.fit.batches import Batch, count_rows, map_arrays
from polyaccel_keras.fit.noise import own_noise, seeds_of
from polyaccel_keras.fit.replica import TRAIN, Logs, Replica, optimizers_of, variables_of

_log = logging.getLogger("polyaccel")


def _own_metrics(model: Any) -> Logs:
    results = {}
    for metric in model.metrics:
        result = metric.result()
        results.update(result if isinstance(result, dict) else {metric.name: result})
    return results


def _row_of_zeros(array: Any) -> Any:
    array = pa.to_numpy(array)
    return pa.to_device(np.zeros((1, *array.shape[1:]), array.dtype))


def _filled(batch: Batch) -> Batch:
    """A rank with no sample still steps, as the others wait for its gradients."""
    return batch if count_rows(batch.data) else Batch(map_arrays(_row_of_zeros, batch.data), 0)


def _values(variables: list[Any]) -> list[Any]:
    return [keras.ops.convert_to_numpy(variable.value) for variable in variables]


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class AveragedReplica(Replica):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # This rank's rows over the average rank's. A variable, since the step may be compiled.
        self._weight = keras.Variable(1.0, dtype="float32", trainable=False)
        self._broadcast: set[int] = set()
        self._statistics: list[Any] = []
        self._seeds: list[Any] = []
        self._steps = 0
        self._has_drifted = False
        # On torch, Keras would average the gradients and sum the metrics a second time.
        vars(model)["ddp_model"] = False
        if type(model).get_metrics_result is keras.Model.get_metrics_result:
            vars(model)["get_metrics_result"] = partial(_own_metrics, model)

    def prepare(self, batch: Batch | None) -> None:
        super().prepare(batch and _filled(batch))
        model = self.model
        if any(
            getattr(loss, "reduction", None) == "sum" for loss in keras.tree.flatten(model.loss)
        ):
            raise errors.UnsupportedError(
                "The ranks' gradients are averaged, which is wrong for a loss with "
                'reduction="sum". Use the default reduction, or Keras on JAX.'
            )
        if keras.backend.backend() == "tensorflow" and model.jit_compile:
            _log.warning("XLA cannot compile the exchange of gradients, so jit_compile is off.")
            model.jit_compile = False
            self.forget_functions()
        for optimizer in optimizers_of(model).values():
            if "apply" not in vars(optimizer):
                vars(optimizer)["apply"] = partial(self._apply, optimizer.apply)
                self.forget_functions()
        if new := [v for v in variables_of(model) if id(v) not in self._broadcast]:
            _assign(new, pa.broadcast([variable.value for variable in new]))
            self._broadcast.update(map(id, new))
        self._seeds = seeds_of(model)
        self._statistics = [
            variable
            for layer in private.all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in layer.non_trainable_weights
        ]

    def _apply(self, apply: Callable[..., Any], grads: Any, trainable_variables: Any = None) -> Any:
        def weigh(grad: Any) -> Any:
            weight = keras.ops.cast(self._weight.value, grad.dtype)
            # A filler's gradient may be NaN, which multiplying by 0 would keep.
            return keras.ops.where(weight > 0, weight * grad, weight)

        weighted = [None if grad is None else weigh(grad) for grad in grads]
        return apply(pa.all_reduce(weighted, "mean"), trainable_variables)

    def step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        model, share = self.model, batch.rows / pa.all_reduce(batch.rows)
        self._weight.assign(share * pa.get_world_size())
        # A metric's variables are sums. Rank 0 carries those so far, and each adds its batch.
        if not pa.is_main_process():
            model.reset_metrics()
        before = [] if batch.rows else _values(model.metrics_variables)
        with own_noise(self._seeds):
            logs = super().step(method, _filled(batch))
        metrics = model.metrics_variables
        sums = _values(metrics)
        if not batch.rows:
            sums = before if len(before) == len(sums) else list(map(np.zeros_like, sums))

        def part(value: Any) -> Any:
            return np.where(share > 0, value, np.zeros_like(value)) * share

        sums, statistics, logs = pa.all_reduce(
            (
                sums,
                [part(value) for value in _values(self._statistics)],
                {name: part(np.asarray(value, np.float64)) for name, value in logs.items()},
            )
        )
        _assign([*metrics, *self._statistics], [*sums, *statistics])
        if method is TRAIN:
            self._steps += 1
            if self._steps.bit_count() == 1 and not self._has_drifted:  # Steps 1, 2, 4, 8...
                self._warn_of_drift()
        return self.results({name: value.tolist() for name, value in logs.items()})

    def _warn_of_drift(self) -> None:
        """A custom step or layer can change weights in ways that no rank tells the others of."""
        weights = [w for w in self.model.weights if keras.backend.is_float_dtype(w.dtype)]
        sizes = [np.abs(_values([weight])[0]).sum(dtype=np.float64) for weight in weights]
        ranks = np.array(pa.all_gather_object(sizes))
        alike = np.isclose(ranks, ranks[0], rtol=1e-5, equal_nan=True).all(0)
        self._has_drifted = not alike.all()
        if self._has_drifted and pa.is_main_process():
            _log.warning(
                "The ranks hold different values of %s, so they are not training one model. Only "
                "the gradients given to a Keras optimizer that is an attribute of the model are "
                "averaged. Average any other update with polyaccel.all_reduce.",
                weights[alike.argmin()].path,
            )

    def predict(self, batch: Batch) -> Any:
        outputs = super().predict(_filled(batch))
        return pa.all_gather(map_arrays(lambda output: output[: batch.rows], outputs))
