"""Training one model on several ranks."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

from polyaccel.devices.selection import Backend, current, get_backend
from polyaccel.distributed.collectives import all_gather_object, broadcast
from polyaccel.distributed.join import active_group
from polyaccel.errors import DistributedError, InvalidValueError, UnsupportedError
from polyaccel.job.group import get_world_size
from polyaccel.job.layout import CHOICE, VARIABLE
from polyaccel.plugin.parallel import GlobalArrays
from polyaccel.registry.dispatch import framework_of, owner_of
from polyaccel.tensors.placement import to_device
from polyaccel.tree import flatten, map_leaves

T = TypeVar("T")
_log = logging.getLogger("polyaccel")

# For each array of a batch: its path, shape and dtype.
Shapes = tuple[tuple[str, tuple[int, ...], str], ...]

# Shapes are compared once: new ones cost a compilation anyway, which hides the round trip.
_device_ids: dict[tuple[object, Shapes], tuple[int, ...]] = {}


def data_parallel(model: T, **options: Any) -> T:
    """Make a model train as one across the ranks, from rank 0's weights. All ranks call.

    On one rank the model is returned as it is.

    Args:
        model: For torch, a module on this rank's device: it is wrapped in
            `DistributedDataParallel`, which averages gradients during `backward`. For JAX, a tree
            of parameters or optimizer state: it is replicated, ready for a `jit` step over a
            `global_batch`.
        **options: Passed to the wrapper, such as `find_unused_parameters=True`.

    Raises:
        UnsupportedError: The framework's gradients are averaged by your own `all_reduce`, or
            the layout splits the model, which takes `parallelize`.
    """
    group = active_group()
    _check_serves_layout(model)
    if group is None:
        return model
    backend = get_backend()
    owner = owner_of(model) or backend.impl
    arrays = owner.parallel.global_arrays
    if arrays is None:
        wrapped: T = owner.parallel.wrap(model, backend.row, backend.device, options)
        return wrapped
    if options:
        raise InvalidValueError(
            f"data_parallel takes no options on {owner.name}, and got {', '.join(options)}."
        )
    devices = device_ids_for(backend, arrays, ())
    placed = to_device(broadcast(unwrap(model)))
    replicated: T = map_leaves(
        lambda leaf: arrays.replicate(leaf, devices) if framework_of(leaf) else leaf, placed
    )
    return replicated


def no_sync(model: object, enabled: bool = True) -> AbstractContextManager[object]:
    """A region whose gradients accumulate on this rank, without being averaged yet.

    Put both the forward and the backward pass of every micro-batch but the last inside it. It
    does nothing for a model on one rank, or when `enabled` is false.
    """
    owner = owner_of(model) if enabled else None
    return nullcontext() if owner is None else owner.layouts.no_sync(model)


def unwrap(model: T) -> T:
    """The model without its wrappers.

    A torch module comes out of `DistributedDataParallel`, `DataParallel` and `torch.compile`.
    Replicated JAX arrays become this rank's own, without a copy.
    """
    flat = flatten(model)
    leaves = [_unwrap_leaf(leaf) for leaf in flat.leaves]
    if all(new is old for new, old in zip(leaves, flat.leaves, strict=True)):
        return model
    local: T = flat.rebuild(leaves)
    return local


def _check_serves_layout(model: object) -> None:
    """Raise if the layout splits the model, and warn if one device a rank leaves others idle."""
    request, ranks = CHOICE.request(), get_world_size()
    backend = get_backend() if request.source else current()
    if backend is None or owner_of(model) not in (None, backend.impl):
        return
    devices = backend.impl.layouts.devices_per_rank(backend.row)
    if request.fit(ranks, devices).splits_model:
        raise UnsupportedError(
            f"{request.source} splits the model over the devices, but data_parallel gives each "
            f"a whole copy. Call parallelize(model) in its place, or set {VARIABLE}=replicate."
        )
    if devices > 1:
        way_out = "Call parallelize(model), which uses them all"
    elif ranks == 1 and not backend.row.is_host and (devices := backend.row.count()) > 1:
        way_out = f"Start a rank for each with `polyaccel run -n {devices}`, or hide the others"
    else:
        return
    _warn_once(
        f"data_parallel trains on 1 of this process's {devices} {backend.kind} devices. {way_out}."
    )


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def _unwrap_leaf(leaf: Any) -> Any:
    owner = owner_of(leaf)
    if owner is None:
        return leaf
    if framework_of(leaf) is None:
        return owner.layouts.unwrap(leaf)
    arrays = owner.parallel.global_arrays
    return arrays.localize(leaf) if arrays else leaf


def device_ids_for(backend: Backend, arrays: GlobalArrays, shapes: Shapes) -> tuple[int, ...]:
    """Each rank's device id, after checking that all have the same `shapes`."""
    key = (backend.device, shapes)
    if key not in _device_ids:
        answers = all_gather_object((arrays.identify(backend.device), shapes))
        check_shapes([theirs for _, theirs in answers])
        _device_ids[key] = tuple(device for device, _ in answers)
    return _device_ids[key]


def check_shapes(ranks: list[Shapes]) -> None:
    def describe(shapes: Shapes, other: Shapes) -> str:
        differing = [entry for entry in shapes if entry not in other][:3]
        listed = ", ".join(f"{path} as {dtype}{list(shape)}" for path, shape, dtype in differing)
        return listed or "no such array"

    first = ranks[0]
    for rank, shapes in enumerate(ranks):
        if shapes != first:
            raise DistributedError(
                f"global_batch needs the same arrays on every rank, but rank 0 has "
                f"{describe(first, shapes)} and rank {rank} has {describe(shapes, first)}. "
                "Loader(pad=True) gives every rank the same number of rows."
            )
    for path, shape, _ in first:
        if not shape:
            raise InvalidValueError(
                f"global_batch joins arrays along their first axis, and {path} has none. Pass a "
                "value that all ranks share to the step directly."
            )
