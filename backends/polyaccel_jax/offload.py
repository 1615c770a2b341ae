"""Arrays in a device's host memory kind. The compiler schedules their copies."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from polyaccel.plugin import errors
from polyaccel_jax.models import is_nnx, with_states

HOST_KIND = "pinned_host"


def _is_offloaded(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.typeof(array).memory_space == jax.memory.Space.Host


def to_device_memory(array: Any) -> Any:
    """An offloaded array or tracer in the device's own memory. Its gradient goes to the host."""
    return jax.device_put(array, jax.memory.Space.Device) if _is_offloaded(array) else array


def in_memory_of(like: Any, array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Host) if _is_offloaded(like) else array


@cache
def _offloaded_kind(kind: Any) -> type:
    """A subclass of an NNX parameter's class, whose value is on the device when it is read."""

    def get_value(self: Any, **options: Any) -> Any:
        whole = to_device_memory(kind.get_value(self))
        return whole[options["index"]] if options.get("index", ...) is not ... else whole

    def set_value(self: Any, value: Any, **options: Any) -> None:
        if "index" in options:
            value = get_value(self).at[options["index"]].set(value)
        kind.set_value(self, in_memory_of(self.get_raw_value(), value))

    members = {"get_value": get_value, "set_value": set_value, "is_offloaded": True}
    subclass: type = type(kind)(kind.__name__, (kind,), members)
    return subclass


def check_device(device: Any) -> None:
    if all(memory.kind != HOST_KIND for memory in device.addressable_memories()):
        raise errors.UnsupportedError(
            f"JAX offloads to the memory kind {HOST_KIND!r}, which {device} does not have. Take "
            "offload out of POLYACCEL_PARALLEL, and try shard."
        )


def prepare(model: Any) -> list[bool]:
    """For each leaf of `with_states`, whether it goes to the host: weights and their moments do.

    An NNX parameter is made to come to the device whenever its layer reads it.
    """
    nnx: Any = sys.modules.get("flax.nnx")

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    def choose(node: Any) -> list[bool]:
        is_kept = is_variable(node) and not isinstance(node, nnx.Param | nnx.OptState)
        return [not is_kept and _is_weight(leaf) for leaf in jax.tree.leaves(node)]

    for holder in filter(is_nnx, jax.tree.leaves(model, is_nnx)):
        for _, node in nnx.iter_graph(holder):
            is_new = isinstance(node, nnx.Param) and not hasattr(type(node), "is_offloaded")
            if is_new and any(choose(node)):
                object.__setattr__(node, "__class__", _offloaded_kind(node.type))
    nodes = jax.tree.leaves(with_states(model), is_variable)
    return [each for node in nodes for each in choose(node)]


def _is_weight(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 0 and jnp.issubdtype(leaf.dtype, jnp.inexact)
