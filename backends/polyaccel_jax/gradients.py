"""Norms, clipping and differentiation on JAX arrays. JAX itself keeps track of shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyaccel.plugin.gradients import Axes, Differentiated, Gradients, Kind, Reduction, T, Tensor
from polyaccel_jax import models
from polyaccel_jax.meshes import is_key, is_off_mesh, without_mesh
from polyaccel_jax.offload import in_memory_of, to_device_memory


def _widen(x: Tensor) -> Tensor:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else jnp.asarray(x)


def _is_committed(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _colocate(x: Tensor, like: Tensor) -> Tensor:
    """Move `x` to the devices of `like`, as JAX refuses operands on different ones."""
    if not (_is_committed(x) and _is_committed(like)) or x.devices() == like.devices():
        return x
    where = like.sharding
    if isinstance(where, jax.sharding.NamedSharding):
        where = jax.sharding.NamedSharding(where.mesh, jax.sharding.PartitionSpec())
    return jax.device_put(x, where)


def _on_mixed_devices(tensors: Any) -> bool:
    shardings = {x.sharding for x in jax.tree.leaves(tensors) if _is_committed(x)}
    return len({frozenset(sharding.device_set) for sharding in shardings}) > 1


def _uncommit_scalar(x: Tensor) -> Tensor:
    """A norm that is tied to no device can be used under any mesh."""
    return jnp.asarray(jax.device_get(x)) if _is_committed(x) and not x.ndim else x


@functools.cache
def _compiled(rule: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(rule, static_argnums=(0, 1))


class JaxGradients(Gradients):
    fuses_reductions = True

    def kind(self, leaf: Any) -> Kind:
        dtype = getattr(leaf, "dtype", None)
        if dtype is None:
            return "other"
        if is_key(leaf) or dtype == jax.dtypes.float0:
            return "absent"
        if jnp.issubdtype(dtype, jnp.floating):
            return "real"
        return "complex" if jnp.issubdtype(dtype, jnp.complexfloating) else "other"

    def values(self, grad: Tensor) -> Tensor:
        return to_device_memory(grad)

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        return in_memory_of(grad, values)

    def whole(self, grad: Tensor) -> Tensor:
        return to_device_memory(grad)

    def with_whole(self, grad: Tensor, whole: Tensor) -> Tensor:
        return in_memory_of(grad, whole)

    def magnitude(self, x: Tensor) -> Tensor:
        return jnp.abs(_widen(x))

    def multiply(self, x: Tensor, *factors: Tensor) -> Tensor:
        product = _widen(x)
        for factor in factors:
            product = product * _colocate(factor, x).astype(jnp.finfo(product.dtype).dtype)
        return product.astype(x.dtype)

    def convert(self, x: Tensor | float, like: Tensor) -> Tensor:
        return _colocate(jnp.asarray(x).astype(like.dtype), like)

    def reduce(self, x: Tensor, op: Reduction, axes: Axes = None) -> Tensor:
        keep = axes is not None
        if op == "sum":
            return jnp.sum(x, axis=axes, keepdims=keep)
        # XLA's maximum drops a NaN on the CPU, in its vectorised loops and between shards.
        peak = jnp.max(x, axis=axes, keepdims=keep, initial=0)
        return jnp.where(jnp.isnan(x).any(axis=axes, keepdims=keep), jnp.nan, peak)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return jnp.where(_colocate(condition, y), _colocate(x, y), y)

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        first = next((x for x in scalars if _is_committed(x)), None)
        return jnp.stack([_colocate(x, first) for x in scalars])

    def is_double(self, x: Tensor) -> bool:
        return bool(x.dtype == jnp.float64)

    def is_traced(self, x: Tensor) -> bool:
        return isinstance(x, jax.core.Tracer)

    def differentiate(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        (value, aux), grads = jax.value_and_grad(fn, has_aux=True)(list(inputs))
        return Differentiated(value, aux, grads)

    def differentiate_model(
        self, fn: Callable[[Any], tuple[Tensor, Any]], argument: Any
    ) -> Differentiated | None:
        return models.differentiate(fn, argument) if models.has_constants(argument) else None

    def run(self, rule: Callable[..., T], options: object, *tensors: Any) -> T:
        chosen = rule if _on_mixed_devices(tensors) else _compiled(rule)
        if not is_off_mesh(tensors):
            return chosen(self, options, *tensors)
        with without_mesh():
            result: T = jax.tree.map(_uncommit_scalar, chosen(self, options, *tensors))
        return result

    def sum_squares(self, x: Tensor) -> Tensor:
        wide = _widen(x)
        return jnp.sum((wide * wide.conj()).real)

    def shortcut(
        self, values: Sequence[Tensor], quick: Callable[[], tuple[Tensor, T]], safe: Callable[[], T]
    ) -> T:
        # On an accelerator, a conditional makes the host wait for its predicate.
        if not self.is_traced(values[0]) or jax.default_backend() != "cpu":
            return safe()
        if jax.sharding.get_abstract_mesh().manual_axes:  # The branches' types would differ.
            return safe()
        valid, result = quick()
        chosen: T = jax.lax.cond(valid, lambda: result, safe)
        return chosen


GRADIENTS = JaxGradients()
