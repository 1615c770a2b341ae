"""Keeps gradients and batch statistics that are not finite out of a model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel_keras import private

_LONGEST_RUN = 16  # This many skipped steps in a row end the training.


def _all_finite(gradients: Any) -> Any:
    # TensorFlow's sparse gradients have a dense_shape, and are checked by their values.
    values = [g.values if hasattr(g, "dense_shape") else g for g in gradients if g is not None]
    return ops.all(ops.stack([ops.all(ops.isfinite(v)) for v in values])) if values else True


def finite_moments(layer: Any, moments: Callable[..., Any], inputs: Any, mask: Any) -> Any:
    """A batch's mean and variance. Where one is not finite, the moving one, which so stays."""
    moving = layer.moving_mean, layer.moving_variance
    return tuple(
        ops.where(ops.isfinite(new), new, ops.cast(old, new.dtype))
        for new, old in zip(moments(inputs, mask), moving, strict=True)
    )


class SkippedSteps:
    """Makes optimizers skip gradients that are not finite, and counts the steps so skipped."""

    def __init__(self) -> None:
        self._in_use: dict[int, Any] = {}  # The optimizers that a step has applied.
        self._in_a_row = self._in_all = 0

    def guard(self, optimizer: Any) -> None:
        """Change the optimizer for good. Keras's loss scaling skips, and must, by itself."""
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return
        is_stateless = keras.backend.backend() == "jax"
        name = "stateless_apply" if is_stateless else "apply"
        guarded: Any = self._stateless_apply if is_stateless else self._apply
        vars(optimizer)[name] = partial(guarded, optimizer, getattr(optimizer, name))

    def _apply(
        self, optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        self._in_use[id(optimizer)] = optimizer
        if not optimizer.built and trainable_variables is not None:  # It cannot be in a branch.
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(list(trainable_variables))
        return ops.cond(_all_finite(grads), lambda: apply(grads, trainable_variables), lambda: None)

    def _stateless_apply(
        self,
        optimizer: Any,
        apply: Any,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        self._in_use[id(optimizer)] = optimizer
        before = list(trainable_variables), list(optimizer_variables)
        after = apply(optimizer_variables, grads, trainable_variables)
        choose = partial(ops.where, _all_finite(grads))
        return tuple(list(map(choose, *pair)) for pair in zip(after, before, strict=True))

    def counters(self, optimizers: Any) -> dict[int, int]:
        """How many steps each optimizer has applied."""
        return {id(o): int(ops.convert_to_numpy(private.step_counter(o))) for o in optimizers}

    def check(self, before: dict[int, int]) -> None:
        """After a step: say if it was skipped, and raise if too many have been."""
        after = self.counters(self._in_use.values())
        # An optimizer from before the last `compile` has no part in this step.
        applied = [count != before[key] for key, count in after.items() if key in before]
        if not applied or any(applied):
            self._in_a_row = 0
            return
        self._in_a_row, self._in_all = self._in_a_row + 1, self._in_all + 1
        if self._in_a_row == _LONGEST_RUN:
            self._in_a_row = 0
            raise errors.InvalidValueError(
                f"The gradients of {_LONGEST_RUN} steps in a row were not finite, and none was "
                "applied. Look for NaN or infinity in the data, or lower the learning rate."
            )
        if self._in_all.bit_count() == 1 and pa.is_main_process():  # The 1st, 2nd, 4th, 8th...
            logging.getLogger("polyaccel").warning(
                "A step was skipped, as its gradients were not finite (%d so far).", self._in_all
            )
