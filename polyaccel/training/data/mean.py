"""A weighted mean over batches and ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from polyaccel.base.dtypes import is_complex
from polyaccel.distributed.collectives import all_reduce, gather_values
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.job import current_batch
from polyaccel.job.calls import public_call
from polyaccel.job.current_batch import CurrentBatch
from polyaccel.job.group import get_topology, get_world
from polyaccel.plugin import Array
from polyaccel.plugin.parallel import LocalValues
from polyaccel.registry.dispatch import framework_of, row_of
from polyaccel.training.data.gathering import one_per_part

# Updates on an accelerator are read in groups, so that the host waits once for this many steps.
MAX_PENDING = 64


class MeanState(TypedDict):
    """The sums over all ranks: of each value times its weight, and of the weights."""

    total: float
    weight: float


class Mean:
    """A weighted mean of all that every rank has added, summed in float64.

    `update` is local. `compute`, `count` and `state_dict` are collectives, which all ranks call;
    they change nothing, so they can be read at any time, and again.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget what this rank has added."""
        self._total = 0.0
        self._weight = 0.0
        self._pending: list[tuple[Any, Any, CurrentBatch | None]] = []

    def update(self, value: Any, weight: Any = None) -> None:
        """Add a number, or each element of an array of any framework.

        In a loop over a `Loader`, the current batch's filler and padding are left out.

        Args:
            value: One value for each sample, or a batch's mean.
            weight: A number, or an array that matches the leading axes of `value`, such as a mask
                of tokens. The default is 1 for each element of an array, and for a single number
                the real samples in this rank's part of the current batch, if there is one. A value
                with weight 0 is ignored, even the NaN that is the mean of an empty batch.
        """
        batch = _batch_of(value, weight)
        size = weight if weight is not None else 1 if batch is None else batch.count
        if type(size) in (int, float) and size > 0 and (number := _number(value)) is not None:
            if batch is None or batch.count:
                self._total += number * size
                self._weight += size
            return
        value_shape, value_is_remote = _inspect("value", value)
        weight_shape, weight_is_remote = _inspect("weight", size)
        if value_shape[: len(weight_shape)] != weight_shape:
            raise InvalidValueError(
                f"Weights of shape {weight_shape} do not fit values of shape {value_shape}. Give "
                "one number, or an array that matches the values' leading axes."
            )
        if not (value_is_remote or weight_is_remote):
            self._add(value, weight, batch)
            return
        self._pending.append((_snapshot(value), _snapshot(weight), batch))
        if len(self._pending) >= MAX_PENDING:
            self._drain()

    @public_call
    def compute(self) -> float:
        """The mean over all ranks; NaN if nothing was added."""
        state = self.state_dict()
        return state["total"] / state["weight"] if state["weight"] else math.nan

    @public_call
    def count(self) -> float:
        """The sum of the weights over all ranks: with the default weight, the number of values."""
        return self.state_dict()["weight"]

    @public_call
    def state_dict(self) -> MeanState:
        """The sums over all ranks, so that a run can resume at any world size."""
        self._drain()
        total, weight = self._total, self._weight
        topology, ranks = get_topology(), get_world().size
        if topology.data_size < ranks:  # Ranks that got the same samples count once.
            data_ranks, *sums = gather_values((topology.data_rank, total, weight))
            total, weight = (sum(one[rank] for rank in one_per_part(data_ranks)) for one in sums)
        elif ranks > 1:
            total, weight = all_reduce((total, weight))
        return MeanState(total=total, weight=weight)

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Go on from saved sums. All ranks call."""
        total, weight = float(state["total"]), float(state["weight"])
        self.reset()
        if get_topology().data_rank == 0:
            self._total, self._weight = total, weight

    def _drain(self) -> None:
        while self._pending:
            self._add(*self._pending.pop(0))

    def _add(self, value: Any, weight: Any, batch: CurrentBatch | None) -> None:
        values, is_replica, is_whole = _read(value)
        if weight is None and batch is not None and not values.ndim:
            weight = batch.count
        weights = np.ones(())
        if weight is not None:
            # A weight of the rank's own, such as its count, is its share of a replicated value.
            weights, is_replica, _ = _read(weight)
        if not weights.min(initial=0) >= 0:
            raise InvalidValueError(f"A weight must be 0 or more, not {weights.min()}.")
        if values.shape[: weights.ndim] != weights.shape:
            raise InvalidValueError("The values and their weights are not sharded alike.")
        if batch is not None and batch.count < batch.rows:
            real = _real_rows(values, batch, is_whole=is_whole, is_weighed=weight is not None)
            if real is not None:
                values = np.atleast_1d(values)[:real]
                weights = weights[:real] if weights.ndim else weights
        if is_replica:
            return
        if weights.ndim:
            weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
            weights = np.broadcast_to(weights, values.shape)
            used = weights > 0
            self._total += float((values[used] * weights[used]).sum())
            self._weight += float(weights.sum())
        elif weights:
            self._total += float(values.sum()) * float(weights)
            self._weight += values.size * float(weights)


def _batch_of(value: Any, weight: Any) -> CurrentBatch | None:
    """The batch that `value` is of; None if there is none, or if the script's weight must do."""
    batches, reason = current_batch.possible(uses=True)
    if not reason:
        return batches[0] if batches else None
    shape = tuple(getattr(value, "shape", ()))
    if shape:
        matters = any(batch.count < batch.rows == shape[0] for batch in batches)
    else:
        matters = reason != current_batch.KEPT  # Outside a loop, a number may be anything.
    if matters and weight is None:
        raise current_batch.unknown_share(
            reason,
            "read loader.count as each batch is drawn, and give Mean that or a mask as weight",
        )
    return None


def _real_rows(
    values: Array, batch: CurrentBatch, *, is_whole: bool, is_weighed: bool
) -> int | None:
    """How many leading rows of `values` are of real samples; None if all of it counts."""
    length = values.shape[:1]
    if not is_whole and length == (batch.rows,):
        return batch.count
    if length == (batch.total,):  # The rows of all ranks, as after a gather.
        return None
    if not is_whole and not batch.count:
        return 0
    if is_weighed or length == (batch.count,):
        return None
    raise InvalidValueError(
        f"Mean cannot tell which values of the shape {values.shape} are of padding: this rank's "
        f"part of the batch has {batch.rows} rows, of which {batch.count} are real. Give it a row "
        "for each of those, or a mask as weight."
    )


def _number(value: Any) -> float | None:
    """The value of a scalar that is free to read, as a step's loss on the CPU is."""
    if type(value) in (int, float):
        return float(value)
    framework = framework_of(value)
    return None if framework is None else framework.parallel.number(value)


def _inspect(name: str, value: Any) -> tuple[tuple[int, ...], bool]:
    """The shape of an argument, and whether reading it would wait for an accelerator."""
    if isinstance(value, int | float):
        return (), False
    framework = framework_of(value)
    if framework is None:
        raise InvalidTypeError(
            f"Mean's {name} must be a number or an array, not a {type(value).__name__}."
        )
    if framework.tensors.is_traced(value):
        raise UnsupportedError(
            "Mean.update cannot be traced. Return the value from the compiled function, and "
            "update the mean outside it."
        )
    dtype = framework.tensors.dtype_of(value)
    if dtype is None or is_complex(dtype):
        raise InvalidTypeError(f"Mean's {name} must hold real numbers, not {value.dtype}.")
    return tuple(value.shape), not row_of(value).is_host


def _snapshot(value: Any) -> Any:
    framework = framework_of(value)
    return value if framework is None else framework.parallel.snapshot(value)


def _read(value: Any) -> LocalValues:
    framework = framework_of(value)
    is_replica = is_whole = False
    if framework is not None:
        arrays = framework.parallel.global_arrays
        if arrays is None:
            value = framework.tensors.to_host(value)
        else:
            value, is_replica, is_whole = arrays.local_values(value)
    return LocalValues(np.asarray(value, np.float64), is_replica, is_whole)
