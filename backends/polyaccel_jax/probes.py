"""JAX's probes for the conformance suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from polyaccel.plugin import Array
from polyaccel.plugin.probes import LEARNING_RATE, Network, Probes, T
from polyaccel_jax.seeding import SEEDING


class JaxProbes(Probes):
    def uniform(self, count: int, device: Any) -> jax.Array:
        return jax.random.uniform(jax.device_put(SEEDING.next_key(), device), (count,))

    def network(self, up: Array, down: Array) -> Network:
        def loss(model: Any, batch: jax.Array) -> Any:
            return ((batch @ model["up"].T @ model["down"].T) ** 2).mean()

        def step(model: Any, batch: jax.Array) -> Any:
            def descend(model: Any, batch: jax.Array) -> Any:
                grads = jax.grad(loss)(model, batch)
                return jax.tree.map(lambda w, grad: w - LEARNING_RATE * grad, model, grads)

            shardings = jax.tree.map(lambda weight: weight.sharding, model)
            return jax.jit(descend, out_shardings=shardings)(model, batch)

        plan = {"up": ("tensor", None), "down": (None, "tensor")}
        return Network({"up": up, "down": down}, plan, step)

    def compile(self, fn: Callable[..., T]) -> Callable[..., T]:
        return jax.jit(fn)


PROBES = JaxProbes()
