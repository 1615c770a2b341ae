"""Makes the losses, metrics and batch statistics of a rank's step those of the whole batch.

Each rank's loss is a mean over its own rows, and its gradients count by its share of the batch.
Keras's own losses and metrics are sums over samples, so each rank works on its rows alone. Any
other may mix samples, as a Dice loss or a maximum does, and is given the rows of all ranks.

All of this runs inside the step, where `tf.function` can trace only `all_reduce`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

import polyaccel as pa
from polyaccel_keras import private
from polyaccel_keras.fit.swaps import Swap, swapped

_MIX_SAMPLES = ("dice", "tversky", "circle")  # Of Keras's own losses.
_ADD_UP = ("sum_over_batch_size", "mean", "sum")  # Of its reductions.


def _is_per_sample(function: Any) -> bool:
    """Whether a loss or a metric, in any form that `compile` takes, adds up over samples."""
    if function is None or isinstance(function, str):
        return function is None or not (function.lower() in _MIX_SAMPLES or ">" in function)
    is_plain = inspect.isfunction(function) or inspect.isclass(function)
    source = function if is_plain else type(function)
    if not source.__module__.startswith("keras.") or source.__name__.lower() in _MIX_SAMPLES:
        return False
    return is_plain or _is_per_sample(private.wrapped_function(function))


def adds_up(metric: Any) -> bool:
    """Whether the metric's variables are sums over samples, which the ranks can add."""
    parts = keras.tree.flatten(private.compiled_metrics(metric) or metric)
    return all(_is_per_sample(part) and not isinstance(part, keras.Loss) for part in parts)


def _is_float(tensor: Any) -> bool:
    return bool(keras.backend.is_float_dtype(tensor.dtype))


class Share:
    """This rank's part of the batch, and the exchanges that depend on it."""

    def __init__(self) -> None:
        self.rank, self.ranks = pa.get_rank(), pa.get_world_size()
        # A variable, since the step may be compiled. Between steps, the ranks count equally.
        self._value = keras.Variable(1 / self.ranks, trainable=False, autocast=False)

    @contextmanager
    def during_step(self, share: float) -> Iterator[None]:
        self._value.assign(share)
        try:
            yield
        finally:
            self._value.assign(1 / self.ranks)

    @property
    def value(self) -> Any:
        return self._value.value

    def weigh(self, tensor: Any, factor: float = 1.0) -> Any:
        """`tensor` times the share. A filler's may be NaN, which multiplying by 0 would keep."""
        weight = ops.cast(self.value * factor, tensor.dtype)
        return ops.where(weight > 0, weight * tensor, weight)

    def unweigh(self, tensor: Any) -> Any:
        """`tensor` over the share, so that weighing gives it back; 0 for a filler."""
        return tensor * ops.cast(ops.divide_no_nan(1.0, self.value), tensor.dtype)

    def real(self, count: Any) -> Any:
        """`count`, or 0 for a filler."""
        return count * ops.cast(self.value > 0, count.dtype)

    def mean(self, name: str, tensor: Any) -> Any:
        """The mean of the ranks' tensors, by their shares. Its gradient is the same mean."""

        def averaged(own: Any) -> Any:
            def gradient(*args: Any, upstream: Any = None) -> Any:
                return self.mean(name, args[0] if upstream is None else upstream)

            return pa.all_reduce({name: self.weigh(own)})[name], gradient

        return ops.custom_gradient(averaged)(tensor)

    def in_own_row(self, tensor: Any) -> Any:
        """A row for each rank, with `tensor` in this rank's and zeros in the others."""
        rows = [tensor if r == self.rank else ops.zeros_like(tensor) for r in range(self.ranks)]
        return ops.stack(rows)

    def gather(self, name: str, value: Any) -> Any:
        """All ranks' rows of a tensor, with its mask; of a scalar, the mean.

        The gradient is right for a loss that every rank computes alike from the result.
        """
        if not ops.is_tensor(value):
            return value
        if not len(value.shape):
            return self.mean(name, value) if _is_float(value) else value
        own = self.real(ops.cast(ops.convert_to_tensor(ops.shape(value)[0]), "int32"))
        counts = pa.all_reduce({name: self.in_own_row(own)})[name]
        index = ops.arange(ops.sum(counts), dtype="int32") - ops.sum(counts[: self.rank])
        is_own = ops.logical_and(index >= 0, index < own)

        def whole(tensor: Any) -> Any:
            rows = ops.take(tensor, ops.where(is_own, index, 0), axis=0)
            keep = ops.reshape(is_own, (-1, *[1] * (len(tensor.shape) - 1)))
            placed = ops.where(keep, rows, ops.zeros_like(rows))
            result = ops.cast(pa.all_reduce({name: placed})[name], tensor.dtype)
            if not _is_float(tensor):
                return result
            return result + self.unweigh(placed - ops.stop_gradient(placed))  # It adds 0.

        gathered = whole(value)
        if (mask := private.get_mask(value)) is not None:
            private.set_mask(gathered, whole(mask))
        return gathered

    def call_on_whole_batch(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(partial(self.gather, name), (args, kwargs))
        return function(*args, **kwargs)


class _WholeBatchLoss:
    """Stands in for a loss. Its values, weighed by the ranks' shares, add up to the batch's."""

    def __init__(self, share: Share, loss: Any) -> None:
        self._share, self._loss = share, loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        share, loss = self._share, self._loss
        if not _is_per_sample(loss) or loss.reduction not in _ADD_UP:
            return share.call_on_whole_batch(loss.name, loss, y_true, y_pred, sample_weight)
        masks, call = [private.get_mask(y_pred)], loss.call

        def call_and_note_mask(*args: Any) -> Any:  # As `ignore_class` makes one.
            losses = call(*args)
            masks.append(private.get_mask(losses))
            return losses

        with swapped([(loss, "call", call_and_note_mask)]):
            value = loss(y_true, y_pred, sample_weight)
        if loss.reduction == "sum":
            return share.unweigh(value)
        if not (masks := [mask for mask in masks if mask is not None]):
            return value
        # It is a mean over this rank's unmasked steps, and counts by their number.
        steps = share.real(ops.sum(ops.cast(ops.logical_and(masks[0], masks[-1]), "float32")))
        total = pa.all_reduce({loss.name: steps})[loss.name]
        return share.unweigh(value * ops.cast(ops.divide_no_nan(steps, total), value.dtype))


def _update_mean(share: Share, update: Any, values: Any, sample_weight: Any = None) -> Any:
    """One number for the batch, such as a loss, counts once: each rank's by its share."""
    if sample_weight is None and not len(getattr(values, "shape", ())):
        sample_weight = share.value
    return update(values, sample_weight=sample_weight)


def loss_and_metric_swaps(share: Share, model: Any) -> list[Swap]:
    """For the compiled losses and metrics, and for those that a custom step has as attributes."""
    stand_in = partial(_WholeBatchLoss, share)
    swaps: list[Swap] = [
        (model, name, stand_in(value))
        for name, value in vars(model).items()
        if isinstance(value, keras.Loss) and not name.startswith("_compile")
    ]
    swaps += private.swap_compiled_losses(model, stand_in)
    for metric in model.metrics:
        update = metric.update_state
        if not adds_up(metric):
            swaps.append(
                (metric, "update_state", partial(share.call_on_whole_batch, metric.name, update))
            )
        elif type(metric) is keras.metrics.Mean:
            swaps.append((metric, "update_state", partial(_update_mean, share, update)))
    return swaps


def whole_batch_moments(
    share: Share, layer: Any, moments: Callable[..., Any], inputs: Any, mask: Any
) -> tuple[Any, Any]:
    """The mean and variance of all ranks' inputs to a batch normalisation, in one exchange."""
    mean, variance = (ops.reshape(moment, (-1,)) for moment in moments(inputs, mask))
    if mask is None:
        count = ops.cast(ops.size(inputs), mean.dtype) / mean.shape[0]
    else:
        count = ops.sum(ops.cast(mask, mean.dtype))
    own = ops.stack([mean, variance, ops.ones_like(mean) * count])
    ranks = share.mean(layer.path, share.in_own_row(share.unweigh(own)))
    means, variances, counts = ops.unstack(ranks, axis=1)
    weights = ops.stop_gradient(ops.divide_no_nan(counts, ops.sum(counts, axis=0)))
    mean = ops.sum(weights * means, axis=0)
    return mean, ops.sum(weights * (variances + ops.square(means - mean)), axis=0)
