"""A batch as arrays that span the devices, for a framework that compiles one program over them."""

from __future__ import annotations

from typing import Any, TypeVar

from polyaccel.devices.selection import get_backend
from polyaccel.distributed.join import active_group
from polyaccel.errors import UnsupportedError
from polyaccel.job.calls import public_call
from polyaccel.registry.dispatch import framework_of
from polyaccel.tensors.placement import to_device
from polyaccel.training.layouts import current_mesh
from polyaccel.training.models import check_shapes, device_ids_for
from polyaccel.tree import flatten, format_path

T = TypeVar("T")


@public_call
def global_batch(batch: T, mesh: Any = None) -> T:
    """Join every rank's part of a batch into arrays that span the devices (JAX). All ranks call.

    A `jit` step over the result sees the whole batch, so its gradient needs no averaging. The
    parts must have equal shapes, as `Loader(pad=True)` makes them.

    Args:
        batch: This rank's rows.
        mesh: The mesh to split them over. The default is the one of `jax.set_mesh`, or else the
            one that `parallelize` or `get_mesh` has made. With no mesh, each rank's rows stay on
            its own device.
    """
    placed: T = to_device(batch)
    group, backend = active_group(), get_backend()
    arrays, layouts = backend.impl.parallel.global_arrays, backend.impl.layouts
    if arrays is None:
        if group is None and mesh is None:
            return placed
        raise UnsupportedError(
            f"{backend.framework} has no arrays that span the ranks. Train on each rank's own "
            'batch, with data_parallel (torch) or all_reduce(grads, "mean").'
        )
    over = layouts.batch_mesh(mesh) or layouts.batch_mesh(current_mesh())
    if group is None and over is None:
        return placed
    flat = flatten(placed)
    shapes = tuple(
        sorted(
            (format_path(path), tuple(leaf.shape), str(leaf.dtype))
            for path, leaf in zip(flat.paths(), flat.leaves, strict=True)
            if framework_of(leaf) is backend.impl
        )
    )
    devices: tuple[int, ...] = ()
    if group is None:
        check_shapes([shapes])
    else:
        # The step's own collectives are hidden in jit: this lets a rank that leaves early be named.
        group.watchdog.count("global_batch")
        devices = device_ids_for(backend, arrays, shapes)

    def join(leaf: Any) -> Any:
        if framework_of(leaf) is not backend.impl:
            return leaf
        return arrays.concatenate(leaf, devices) if over is None else over.spread(leaf)

    joined: T = flat.rebuild([join(leaf) for leaf in flat.leaves])
    return joined
