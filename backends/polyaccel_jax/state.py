"""JAX's arrays in checkpoints, with sharding and keys, and the objects of Flax NNX."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from polyaccel.plugin import Array, DType, errors
from polyaccel.plugin.state import (
    Blank,
    Read,
    Region,
    Shard,
    State,
    Stateful,
    TensorRef,
    aligned_array,
)
from polyaccel_jax.meshes import active_mesh, is_key, without_mesh
from polyaccel_jax.tensors import TENSORS
from polyaccel_keras import keras_adapter


def _region(index: Sequence[slice], shape: Sequence[int]) -> Region:
    """A shard's index with its bounds filled in. A key's data has further axes."""
    axes = [*index, *[slice(None)] * (len(shape) - len(index))]
    return tuple(slice(*axis.indices(size)[:2]) for axis, size in zip(axes, shape, strict=True))


def _aligned_copy(array: Any) -> Any:
    copy = aligned_array(array.dtype, array.shape)
    np.copyto(copy, array)
    return copy


def _sharding_of(template: Any) -> Any:
    """`eval_shape` gives shardings over an abstract mesh, which stands for the active one."""
    sharding = template.sharding
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    mesh = active_mesh()
    if mesh is None and any(sharding.spec):
        raise errors.InvalidTypeError("its mesh is abstract. Load under jax.set_mesh")
    return mesh and jax.NamedSharding(mesh, sharding.spec)


def _put_like(like: Any, array: Array) -> Any:
    """On the one device of `like`. The host adopts the array."""
    sharding = _sharding_of(like)
    # A committed array cannot join one on other devices, so it stays as its template is.
    committed = sharding is not None and getattr(like, "committed", True)
    device = None if committed or sharding is None else next(iter(sharding.device_set))
    with without_mesh(), jax.default_device(device) if device else nullcontext():
        return jax.device_put(array, sharding if committed else None).block_until_ready()


def _reference(variable: Any) -> TensorRef:
    return TensorRef(variable.get_raw_value, variable.set_raw_value)


class VariableState(Stateful):
    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def state(self) -> TensorRef:
        return _reference(self._variable)


class GraphState(Stateful):
    """An NNX module, optimizer or `Rngs`: its variables and arrays, by their dotted paths."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self.is_model = isinstance(root, sys.modules["flax.nnx"].Module)

    def frozen(self) -> list[str]:
        nnx = sys.modules["flax.nnx"]
        nodes = nnx.iter_graph(self._root)
        changing = nnx.Param | nnx.BatchStat | nnx.RngState
        trained = {".".join(map(str, path)) for path, node in nodes if isinstance(node, changing)}
        return [name for name in self.state() if name not in trained]

    def state(self) -> dict[str, TensorRef]:
        nnx = sys.modules["flax.nnx"]
        state = {}
        for path, node in nnx.iter_graph(self._root):
            name = ".".join(map(str, path))
            if isinstance(node, nnx.Variable):
                state[name] = _reference(node)
            elif isinstance(node, jax.Array | np.ndarray):
                state[name] = TensorRef(
                    partial(lambda array: array, node), partial(self._put, path)
                )
        return state

    def _put(self, path: Sequence[Any], array: Any) -> None:
        for key in reversed(path):
            array = {key: array}
        sys.modules["flax.nnx"].update(self._root, array)


class JaxState(State):
    def adapter(self, cls: type) -> Callable[[Any], Stateful] | None:
        if found := keras_adapter(cls):
            return found
        nnx = sys.modules.get("flax.nnx")
        if nnx is not None and issubclass(cls, nnx.Variable):
            return VariableState
        return GraphState if nnx is not None and issubclass(cls, nnx.Pytree) else None

    def is_tensor(self, cls: type) -> bool:
        return super().is_tensor(cls) or issubclass(cls, jax.ShapeDtypeStruct)

    def describe(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        if is_key(tensor):
            with without_mesh():
                tensor = jax.eval_shape(
                    jax.random.key_data, jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
                )
        return super().describe(tensor)

    def check_has_values(self, tensor: Any) -> None:
        super().check_has_values(tensor)
        if isinstance(tensor, jax.ShapeDtypeStruct):
            raise errors.InvalidTypeError("it is a ShapeDtypeStruct, which has no values")
        if tensor.is_deleted():
            raise errors.InvalidTypeError("it was deleted, or donated to a jitted function")

    def shards(self, tensor: Any) -> Sequence[Shard] | None:
        # Rank 0 alone writes an array that it holds whole.
        if tensor.is_fully_addressable or tensor.is_fully_replicated or not tensor.size:
            return None
        data = jax.random.key_data(tensor) if is_key(tensor) else tensor
        return [
            Shard(tuple(axis.start for axis in _region(shard.index, data.shape)), shard.data)
            for shard in data.addressable_shards
            if shard.replica_id == 0
        ]

    def regions(self, tensor: Any) -> Sequence[Region] | None:
        sharding = _sharding_of(tensor)
        if sharding is None or sharding.is_fully_addressable:
            return None
        shape = self.describe(tensor)[1]
        indices = sharding.addressable_devices_indices_map(tensor.shape).values()
        return [_region(index, shape) for index in indices]

    def to_host(self, tensor: Any) -> Any:
        if not tensor.size:
            dtype, shape = self.describe(tensor)
            return np.empty(shape, dtype)
        # An array caches its host copy, so read through a temporary array.
        if not is_key(tensor):
            parts = [shard.data for shard in tensor.addressable_shards]
            tensor = jax.make_array_from_single_device_arrays(tensor.shape, tensor.sharding, parts)
        return self.tensors.to_host(tensor)

    def restore(self, like: Any, read: Read) -> Any:
        sharding, shape = _sharding_of(like), self.describe(like)[1]
        if sharding is None or len(sharding.device_set) == 1:
            data = _put_like(like, _aligned_copy(read()))
        else:
            with without_mesh():
                data = jax.make_array_from_callback(
                    shape, sharding, lambda index: _aligned_copy(read(_region(index or (), shape)))
                ).block_until_ready()
        if not is_key(like):
            return data
        with without_mesh():
            return jax.random.wrap_key_data(data, dtype=like.dtype)

    def create(self, read: Read, device: Any) -> Any:
        # Uncommitted, like the Python number that it may replace beside arrays on many devices.
        with without_mesh(), jax.default_device(device):
            return jax.device_put(_aligned_copy(read())).block_until_ready()

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank | None:
        sharding = _sharding_of(like)
        devices = jax.local_devices()[:1] if sharding is None else sharding.device_set
        if is_key(like) or [device.platform for device in devices] != ["cpu"]:
            return None
        array = aligned_array(dtype, shape)
        return Blank(array, partial(_put_like, like, array))


STATE = JaxState(TENSORS)
