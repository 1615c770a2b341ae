"""JAX has no autocast, and its compiled steps carry the loss scaler as a pytree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyaccel.plugin import errors
from polyaccel.plugin.precision import Cell, Precision


class _PytreeCell(Cell):
    def read(self) -> Any:
        value = self._value
        if isinstance(value, jax.core.Tracer):
            return value
        # Only a compiler turns an operation on constants into a tracer; jax.grad alone does not.
        if isinstance(jnp.add(0, 0), jax.core.Tracer):
            raise errors.InvalidValueError(
                "A jitted function closes over this LossScaler, which would freeze its scale. "
                "Pass the scaler in as an argument, and return it with the other state."
            )
        # On the host the number is tied to no device, so local and global arrays can both use it.
        return np.float32(value)

    def write(self, value: Any) -> None:
        self._value = value if isinstance(value, jax.core.Tracer) else np.float32(value)


class JaxPrecision(Precision):
    instead_of_autocast = (
        "Give the layers dtype=polyaccel.compute_dtype(), or cast the parameters and the batch to "
        "it inside the loss function."
    )
    traced_steps_agree = True

    def __init__(self) -> None:
        self._registered: set[type] = set()

    def cell(self, value: float) -> Cell:
        return _PytreeCell(np.float32(value))

    def register(
        self,
        cls: type,
        split: Callable[[Any], tuple[Sequence[Cell], object]],
        join: Callable[[object, Sequence[Cell]], Any],
    ) -> None:
        def flatten(instance: Any) -> tuple[list[Any], object]:
            cells, settings = split(instance)
            return [Cell.read(cell) for cell in cells], settings

        def unflatten(settings: object, leaves: Any) -> Any:
            return join(settings, [_PytreeCell(leaf) for leaf in leaves])

        if cls not in self._registered:
            jax.tree_util.register_pytree_node(cls, flatten, unflatten)
            self._registered.add(cls)

    def choose(self, condition: Any, x: Any, y: Any) -> Any:
        return jnp.where(condition, x, y).astype(jnp.float32)


PRECISION = JaxPrecision()
