"""A pytree or an NNX module over a mesh of all devices. The compiler does the communication."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from polyaccel.plugin import DeviceSpec, errors, is_numeric
from polyaccel.plugin.layouts import AXES, BatchMesh, DataSplit, Layouts, Options, Setup
from polyaccel_jax import meshes, offload, plans
from polyaccel_jax.models import is_nnx, named_leaves, with_states
from polyaccel_keras import keras_parallelizer

# Rank 0's values travel in groups of about this size, which bounds the host's extra memory.
_GROUP_BYTES = 2**26


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return is_numeric(leaf.dtype)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _is_local(leaf: Any) -> bool:
    """Whether the array holds this process's own values, which may differ from rank 0's."""
    return isinstance(leaf, np.ndarray) or (
        isinstance(leaf, jax.Array) and leaf.is_fully_addressable
    )


def _check_ranks_agree(description: list[str], setup: Setup) -> None:
    first, *others = setup.core.all_gather_object(description)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            difference = sorted(set(first) ^ set(theirs))[:4] or ["the order"]
            raise errors.DistributedError(
                f"Ranks 0 and {rank} gave parallelize different models or plans: they differ in "
                f"{', '.join(difference)}. Build the same model on every rank."
            )


def _from_rank_zero(leaves: Sequence[Any], setup: Setup) -> Iterator[Any]:
    """Each leaf, with rank 0's values."""
    group: list[Any] = []
    size = 0
    for count, leaf in enumerate(leaves, 1):
        group.append(leaf)
        size += leaf.nbytes if _is_local(leaf) else 0
        if size >= _GROUP_BYTES or count == len(leaves):
            sent = setup.core.broadcast([x if _is_local(x) else None for x in group])
            yield from (x if new is None else new for x, new in zip(group, sent, strict=True))
            group, size = [], 0


def _place(leaf: Any, sharding: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    return meshes.distribute(leaf, sharding)


def _updated(old: Any, new: Any) -> Any:
    if not is_nnx(old):
        return new
    sys.modules["flax.nnx"].update(old, new)
    return old


class JaxLayouts(Layouts):
    can_offload = True

    def devices_per_rank(self, row: DeviceSpec) -> int:
        return row.count()

    def batch_mesh(self, mesh: Any = None) -> BatchMesh | None:
        mesh = mesh or meshes.active_mesh()
        if mesh is None:
            return None
        if not isinstance(mesh, Mesh):
            raise errors.InvalidTypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}.")
        split = meshes.rows_of(mesh).split
        if not mesh.is_multi_process:
            split = DataSplit(jax.process_index(), jax.process_count(), split.pieces)
        return BatchMesh(split, partial(meshes.spread_rows, mesh=mesh))

    def mesh(self, setup: Setup) -> Mesh:
        # JAX's numbers for the processes need not be the ranks.
        own = [setup.row.native(index).id for index in range(setup.row.count())]
        by_id = {device.id: device for device in setup.device.client.devices()}
        devices = [by_id[number] for ids in setup.core.all_gather_object(own) for number in ids]
        # jax.make_mesh's axes are explicit, and ordinary indexing is refused under those.
        return Mesh(np.array(devices).reshape(setup.layout), AXES)

    def parallelize(self, model: Any, setup: Setup, options: Options) -> Any:
        if parallelize := keras_parallelizer(model):
            return parallelize(model, setup, options)
        if options.blocks is not None or options.recompute or options.compile:
            raise errors.UnsupportedError(
                "blocks, recompute and compile are for torch. In JAX, wrap a block in "
                "jax.checkpoint or nnx.remat, and the step in jit."
            )
        if options.per_rank_statistics:
            raise errors.UnsupportedError(
                "per_rank_statistics is for torch. A jit step over a global batch sees all rows."
            )
        if setup.offload:
            offload.check_device(setup.device)
        mesh = setup.core.get_mesh()
        entries = named_leaves(model)
        named = [(name, leaf) for name, leaf in entries if _is_array(leaf)]
        described = [f"{name} {leaf.dtype}{list(leaf.shape)}" for name, leaf in named]
        _check_ranks_agree([*described, f"plan={options.plan!r}"], setup)
        if not named:
            raise errors.InvalidTypeError(
                f"This {type(model).__name__} holds no array. Give parallelize an NNX or Equinox "
                "module, or a tree such as the result of a Linen module's init."
            )
        shardings = plans.shardings(named, options.plan, mesh)
        if setup.offload:
            chosen = zip(entries, offload.prepare(model), strict=True)
            on_host = (is_chosen for (_, leaf), is_chosen in chosen if _is_array(leaf))
            shardings = [
                each.with_memory_kind(offload.HOST_KIND) if is_chosen else each
                for each, is_chosen in zip(shardings, on_host, strict=True)
            ]
        arrays = [leaf for _, leaf in named]
        with meshes.without_mesh():
            values = _from_rank_zero(arrays, setup) if setup.ranks > 1 else arrays
            placed = map(_place, values, shardings)
            leaves = [next(placed) if _is_array(leaf) else leaf for _, leaf in entries]
        states = jax.tree.unflatten(jax.tree.structure(with_states(model)), leaves)
        return jax.tree.map(_updated, model, states, is_leaf=is_nnx)

    def state_dict(self, model: Any) -> Any:
        def flat(node: Any) -> Any:
            return dict(named_leaves(node)) if is_nnx(node) else node

        if keras_parallelizer(model):
            return {weight.path: weight.value for weight in model.weights}
        has_objects = any(map(is_nnx, jax.tree.leaves(model, is_nnx)))
        return jax.tree.map(flat, model, is_leaf=is_nnx) if has_objects else model

    def whole(self, tensor: Any) -> Any:
        with meshes.without_mesh():
            data = jax.random.key_data(tensor) if meshes.is_key(tensor) else tensor
            return np.array(meshes.gather(data))


LAYOUTS = JaxLayouts()
