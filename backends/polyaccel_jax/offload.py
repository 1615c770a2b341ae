"""Arrays in a device's host memory kind. The compiler schedules their copies."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp

from polyaccel.plugin import errors
from polyaccel_jax.models import with_states

HOST_KIND = "pinned_host"


def _is_offloaded(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.typeof(array).memory_space == jax.memory.Space.Host


def to_device_memory(array: Any) -> Any:
    """An offloaded array or tracer in the device's own memory. Its gradient goes to the host."""
    return jax.device_put(array, jax.memory.Space.Device) if _is_offloaded(array) else array


def in_memory_of(like: Any, array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Host) if _is_offloaded(like) else array


def _on_read(variable: Any, value: Any) -> Any:
    return to_device_memory(value)


def _on_write(variable: Any, value: Any) -> Any:
    return jax.device_put(value, jax.memory.Space.Host)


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
            if isinstance(node, nnx.Param) and any(choose(node)):
                _add_hook(node, "on_get_value", _on_read)
                _add_hook(node, "on_set_value", _on_write)
    nodes = jax.tree.leaves(with_states(model), is_variable)
    return [each for node in nodes for each in choose(node)]


def _is_weight(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 0 and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _add_hook(variable: Any, name: str, hook: Any) -> None:
    earlier = variable.get_metadata().get(name, ())
    earlier = earlier if isinstance(earlier, tuple) else (earlier,)
    if hook not in earlier:
        variable.set_metadata(name, (hook, *earlier) if hook is _on_read else (*earlier, hook))
