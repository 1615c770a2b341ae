"""The mesh that a script has activated, and arrays over any mesh."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import DataSplit
from polyaccel_jax import private

# In a user's mesh, the names that tell whether an axis splits the batch.
_DATA_AXES = frozenset({"batch", "data", "dp", "fsdp", "replica", "replicate", "shard"})
_MODEL_AXES = frozenset({"model", "mp", "tensor", "tp"})


def is_key(tensor: Any) -> bool:
    return not isinstance(tensor.dtype, np.dtype)


def active_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`, or of `with mesh:`."""
    mesh: Mesh = private.set_mesh_value()
    if mesh.empty:
        mesh = private.legacy_mesh()
    return None if mesh.empty else mesh


def without_mesh() -> AbstractContextManager[object]:
    """A region whose computations run where their inputs are, and not on the active mesh."""
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    try:
        region: AbstractContextManager[object] = jax.set_mesh(None)
    except ValueError:  # Under a trace, which runs on the mesh anyway.
        return nullcontext()
    return region


def is_off_mesh(tree: Any) -> bool:
    """Whether a mesh is active, and the arrays do not lie on it."""
    mesh = private.set_mesh_value()
    if mesh.empty:
        return False
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return False
    meshes = [getattr(x.sharding, "mesh", None) for x in arrays if x.committed]
    return not meshes or any(one != mesh for one in meshes)


def computing_on(tree: Any) -> AbstractContextManager[object]:
    """A region in which to compute on the arrays. Under a mesh, JAX refuses any from elsewhere."""
    return without_mesh() if is_off_mesh(tree) else nullcontext()


def replicated(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def distribute(value: Any, sharding: Any) -> Any:
    """An array, of which every process has the same, under `sharding`. It shares no host memory."""
    if not isinstance(value, np.ndarray | np.generic):
        if sharding.is_fully_addressable or not value.is_fully_addressable:
            return jax.device_put(value, sharding)
        if is_key(value):
            data = distribute(jax.random.key_data(value), sharding)
            return jax.random.wrap_key_data(data, dtype=value.dtype)
    # Each device gets its own part only. device_put would compare the processes' whole arrays.
    host = np.asarray(value)
    return jax.make_array_from_callback(host.shape, sharding, lambda at: np.array(host[at]))


def gather(tensor: Any) -> Any:
    """The array whole on each of its devices. If it spans processes, all of them call."""
    if tensor.is_fully_addressable or tensor.is_fully_replicated:
        return tensor
    return jax.device_put(tensor, replicated(tensor.sharding.mesh))


class _Rows(NamedTuple):
    """How a mesh splits a batch.

    Attributes:
        sharding: The global batch's.
        split: This process's share.
        pieces: For each of this process's devices, which piece of that share it holds.
    """

    sharding: NamedSharding
    split: DataSplit
    pieces: dict[Any, int]


def _data_axes(mesh: Mesh) -> tuple[Any, ...]:
    named = tuple(name for name in mesh.axis_names if str(name).lower() in _DATA_AXES)
    return named or tuple(a for a in mesh.axis_names[:1] if str(a).lower() not in _MODEL_AXES)


@lru_cache(maxsize=16)
def rows_of(mesh: Mesh) -> _Rows:
    axes = tuple(axis for axis in _data_axes(mesh) if mesh.shape[axis] > 1)
    sharding = NamedSharding(mesh, PartitionSpec(axes) if axes else PartitionSpec())
    total = math.prod(mesh.shape[axis] for axis in axes)
    indices: Any = sharding.devices_indices_map((total,))
    held = {device: at[0].start or 0 for device, at in indices.items()}
    by_process: dict[int, set[int]] = {}
    for device, piece in held.items():
        by_process.setdefault(device.process_index, set()).add(piece)
    shares = sorted({tuple(sorted(pieces)) for pieces in by_process.values()})
    if not mesh.local_devices or {len(share) * len(shares) for share in shares} != {total}:
        raise errors.UnsupportedError(
            f"The mesh {dict(mesh.shape)} does not give the processes equal, separate parts of a "
            f"batch along {axes}. Make it of all devices, in the order of jax.devices()."
        )
    own = tuple(sorted(by_process[mesh.local_devices[0].process_index]))
    pieces = {device: own.index(held[device]) for device in mesh.local_devices}
    return _Rows(sharding, DataSplit(shares.index(own), len(shares), len(own)), pieces)


def spread_rows(tensor: Any, mesh: Mesh) -> Any:
    """One array over `mesh` of every process's `tensor`, joined along the first axis."""
    sharding, split, pieces = rows_of(mesh)
    if not tensor.is_fully_addressable:
        return distribute(tensor, sharding)
    rows, left = divmod(tensor.shape[0], split.pieces)
    if left:
        raise errors.InvalidValueError(
            f"global_batch cannot split {tensor.shape[0]} rows evenly over {split.pieces} devices. "
            "Use Loader(pad=True), and make or activate the mesh before the loop starts."
        )
    with without_mesh():
        if sharding.is_fully_addressable:
            return jax.device_put(tensor, sharding)
        parts = [jax.device_put(tensor[i * rows : (i + 1) * rows], d) for d, i in pieces.items()]
        shape = (tensor.shape[0] * split.size, *tensor.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)
