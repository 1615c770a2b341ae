"""What goes with a parallel model: `no_sync`, `unwrap`, and the devices that its arrays span."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from polyaccel.devices.selection import Backend
from polyaccel.distributed.collectives import all_gather_object
from polyaccel.errors import DistributedError, InvalidValueError
from polyaccel.plugin.parallel import GlobalArrays
from polyaccel.registry.dispatch import framework_of, owner_of
from polyaccel.tree import flatten

T = TypeVar("T")

# For each array of a batch: its path, shape and dtype.
Shapes = tuple[tuple[str, tuple[int, ...], str], ...]

# Shapes are compared once: new ones cost a compilation anyway, which hides the round trip.
_device_ids: dict[tuple[object, Shapes], tuple[int, ...]] = {}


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
