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
from polyaccel_keras.fit.batches import Batch, count_rows, map_arrays
from polyaccel_keras.fit.noise import own_noise, seeds_of
from polyaccel_keras.fit.replica import TRAIN, Logs, Replica, batch_norms, variables_of
from polyaccel_keras.fit.whole_batch import (
    Share,
    adds_up,
    loss_and_metric_swaps,
    whole_batch_moments,
)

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
    def __init__(self, model: Any, per_rank_statistics: bool) -> None:
        super().__init__(model)
        self._share = Share()
        self._per_rank_statistics = per_rank_statistics
        self._broadcast: set[int] = set()
        self._own_statistics: list[Any] = []
        self._summed_metrics: list[Any] = []
        self._seeds: list[Any] = []
        self._steps = 0
        # On torch, Keras would average the gradients and sum the metrics a second time.
        vars(model)["ddp_model"] = False
        if type(model).get_metrics_result is keras.Model.get_metrics_result:
            vars(model)["get_metrics_result"] = partial(_own_metrics, model)

    def prepare(self, batch: Batch | None) -> None:
        super().prepare(batch and _filled(batch))
        model = self.model
        if keras.backend.backend() == "tensorflow" and model.jit_compile:
            _log.warning("XLA cannot compile the exchange of gradients, so jit_compile is off.")
            model.jit_compile = False
            self.forget_functions()
        if new := [v for v in variables_of(model) if id(v) not in self._broadcast]:
            _assign(new, pa.broadcast([variable.value for variable in new]))
            self._broadcast.update(map(id, new))
        self._seeds = seeds_of(model)
        self._swaps += loss_and_metric_swaps(self._share, model)
        self._summed_metrics = list(filter(adds_up, model.metrics))
        self._own_statistics = [
            variable
            for layer in batch_norms(model)
            if layer.trainable and self._is_per_rank(layer)
            for variable in layer.non_trainable_weights
        ]

    def _is_per_rank(self, layer: Any) -> bool:
        return self._per_rank_statistics and not layer.synchronized

    def _moments(self, layer: Any) -> Callable[..., Any]:
        own = super()._moments(layer)
        if self._is_per_rank(layer):
            return own
        return partial(whole_batch_moments, self._share, layer, own)

    def _adapt(self, optimizer: Any) -> None:
        super()._adapt(optimizer)
        vars(optimizer)["apply"] = partial(self._apply, optimizer.apply)

    def _apply(self, apply: Callable[..., Any], grads: Any, trainable_variables: Any = None) -> Any:
        share = self._share
        # Times the ranks, and then a mean, so that float16 gradients keep their size.
        weighted = [None if grad is None else share.weigh(grad, share.ranks) for grad in grads]
        return apply(pa.all_reduce(weighted, "mean"), trainable_variables)

    def _sums(self) -> list[Any]:
        return [variable for metric in self._summed_metrics for variable in metric.variables]

    def _step(self, method: Callable[..., Logs], batch: Batch) -> Logs:
        share = batch.rows / pa.all_reduce(batch.rows)
        # Rank 0 carries the sums so far, and each rank adds its part of the batch.
        if not pa.is_main_process():
            for metric in self._summed_metrics:
                metric.reset_state()
        before = [] if batch.rows else _values(self._sums())
        with self._share.during_step(share), own_noise(self._seeds):
            logs = super()._step(method, _filled(batch))
        sums = _values(self._sums())
        if not batch.rows:
            sums = before if len(before) == len(sums) else list(map(np.zeros_like, sums))

        def part(value: Any) -> Any:
            return np.where(share > 0, value, np.zeros_like(value)) * share

        sums, statistics, logs = pa.all_reduce(
            (
                sums,
                [part(value) for value in _values(self._own_statistics)],
                {name: part(np.asarray(value, np.float64)) for name, value in logs.items()},
            )
        )
        _assign([*self._sums(), *self._own_statistics], [*sums, *statistics])
        if method is TRAIN:
            self._steps += 1
            if self._steps.bit_count() == 1:  # Steps 1, 2, 4, 8...
                self.check_alike()
        return self.results({name: value.tolist() for name, value in logs.items()})

    def check_alike(self) -> None:
        weights = [w for w in self.model.weights if keras.backend.is_float_dtype(w.dtype)]
        sizes = [np.abs(_values([weight])[0]).sum(dtype=np.float64) for weight in weights]
        ranks = np.array(pa.all_gather_object(sizes))
        alike = np.isclose(ranks, ranks[0], rtol=1e-5, equal_nan=True).all(0)
        if not alike.all():
            raise errors.UnsupportedError(
                f"The ranks hold different values of {weights[alike.argmin()].path}, so they are "
                "not training one model. Only the gradients given to a Keras optimizer that is an "
                "attribute of the model are averaged. Average any other update with "
                "polyaccel.all_reduce, or set KERAS_BACKEND=jax."
            )

    def predict(self, batch: Batch) -> Any:
        outputs = super().predict(_filled(batch))
        return pa.all_gather(map_arrays(lambda output: output[: batch.rows], outputs))
