"""Arrays that span the ranks, over which `jax.jit` averages gradients by itself."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from polyaccel.plugin import Array, errors
from polyaccel.plugin.parallel import GlobalArrays, LocalValues, Parallel
from polyaccel_jax.meshes import computing_on, rows_of
from polyaccel_keras import guard_keras_loop

AXIS = "batch"


@cache
def _sharding(platform: str, devices: tuple[int, ...], split: bool) -> NamedSharding:
    by_id = {device.id: device for device in jax.devices(platform)}
    mesh = Mesh(np.array([by_id[number] for number in devices]), (AXIS,))
    return NamedSharding(mesh, PartitionSpec(AXIS) if split else PartitionSpec())


def _assemble(tensor: Any, shape: tuple[int, ...], devices: tuple[int, ...], split: bool) -> Any:
    sharding = _sharding(tensor.device.platform, devices, split)
    return jax.make_array_from_single_device_arrays(shape, sharding, [tensor])


class JaxGlobalArrays(GlobalArrays):
    def identify(self, device: Any) -> int:
        return int(device.id)

    def concatenate(self, tensor: Any, devices: tuple[int, ...]) -> Any:
        shape = (tensor.shape[0] * len(devices), *tensor.shape[1:])
        return _assemble(tensor, shape, devices, split=True)

    def replicate(self, tensor: Any, devices: tuple[int, ...]) -> Any:
        return _assemble(tensor, tensor.shape, devices, split=False)

    def localize(self, tensor: Any) -> Any:
        if tensor.is_fully_addressable:
            return tensor
        if not tensor.is_fully_replicated:
            raise errors.InvalidValueError(
                f"An array of shape {tensor.shape} is sharded over the ranks, so this rank has no "
                "whole copy of it. Gather it with polyaccel.full_state_dict."
            )
        return tensor.addressable_data(0)

    def local_values(self, tensor: Any) -> LocalValues:
        if tensor.is_fully_addressable:
            return LocalValues(np.asarray(tensor))
        shards = tensor.addressable_shards
        if tensor.is_fully_replicated:
            is_replica = all(shard.replica_id for shard in shards)
            return LocalValues(np.asarray(shards[0].data), is_replica, is_whole=True)
        # Ranks that share a batch each hold its rows. Of any other copies, only the first counts.
        mesh = getattr(tensor.sharding, "mesh", None)
        spec = getattr(tensor.sharding, "spec", ())
        is_batch = mesh is not None and tuple(spec)[:1] == tuple(rows_of(mesh).sharding.spec)
        blocks: dict[int, dict[str, Any]] = {}
        for shard in shards:
            if is_batch or shard.replica_id == 0:
                blocks.setdefault(shard.index[0].start or 0, {})[str(shard.index)] = shard
        rows = [_whole_rows(tensor, list(blocks[start].values())) for start in sorted(blocks)]
        return LocalValues(np.concatenate([np.empty((0, *tensor.shape[1:]), tensor.dtype), *rows]))


def _whole_rows(tensor: Any, shards: list[Any]) -> Array:
    """The rows that `shards` make up together."""
    rows = np.empty((shards[0].data.shape[0], *tensor.shape[1:]), tensor.dtype)
    if sum(shard.data.size for shard in shards) != rows.size:
        raise errors.UnsupportedError(
            f"An array of shape {tensor.shape} is sharded over the ranks on another axis than its "
            "first. Reduce it to one value for each sample first."
        )
    for shard in shards:
        rows[:, *shard.index[1:]] = np.asarray(shard.data)
    return rows


@jax.jit
def _take(tensor: Any, indices: Array) -> Any:
    sharding = jax.typeof(tensor).sharding
    if any(sharding.spec):  # Explicit axes: JAX does not choose the result's sharding itself.
        return tensor.at[indices].get(out_sharding=NamedSharding(sharding.mesh, PartitionSpec()))
    return tensor[indices]


class JaxParallel(Parallel):
    global_arrays = JaxGlobalArrays()

    def take(self, tensor: Any, indices: Array) -> Any:
        with computing_on(tensor):
            return _take(tensor, indices)  # Eager indexing dispatches several programs.

    def guard_split_loop(self, parts: int) -> AbstractContextManager[object]:
        return guard_keras_loop()

    def snapshot(self, tensor: Any) -> Any:
        with computing_on(tensor):
            return tensor.copy()  # The caller may donate the original to its next step.


PARALLEL = JaxParallel()
