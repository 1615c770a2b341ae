"""DTensors and their gradients, as FSDP2 and tensor parallelism make them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from polyaccel_torch import private

if TYPE_CHECKING:
    from polyaccel.plugin.gradients import Reduction


def is_dtensor(x: object) -> bool:
    """Told without importing `torch.distributed.tensor`, which takes a second."""
    return type(x) is not torch.Tensor and hasattr(x, "device_mesh")


def settle(grad: Any) -> Any:
    """Carry out a pending reduction: the norm of a sum is not found from its terms' norms."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in grad.placements]
    return grad.redistribute(placements=placements)


def from_local(grad: Any, local: torch.Tensor) -> Any:
    """A DTensor laid out like `grad`, of which this rank holds `local`."""
    return type(grad).from_local(
        local, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride()
    )


def from_whole(grad: Any, whole: torch.Tensor) -> Any:
    """A DTensor laid out like `grad`, cut from a tensor that every rank holds."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, grad.device_mesh, grad.placements, src_data_rank=None)


def own_part(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of `whole`, if it is laid out as `like`."""
    if not is_dtensor(like):
        return whole
    mesh = like.device_mesh
    # Tensor parallelism, the last axis, cuts first; FSDP then cuts what it left.
    for axis in reversed(range(mesh.ndim)):
        if (dim := getattr(like.placements[axis], "dim", None)) is not None:
            length = whole.shape[dim]
            step = -(-length // mesh.size(axis))
            start = min(step * mesh.get_local_rank(axis), length)
            whole = whole.narrow(dim, start, min(step, length - start))
    return whole


def are_split_alike(grads: Sequence[Any]) -> bool:
    """Whether all are split over the same axes of one mesh, so that one sum serves."""
    if not all(map(is_dtensor, grads)):
        return False
    layouts = {(grad.device_mesh, grad.placements) for grad in grads}
    return len({(mesh, *(p.is_replicate() for p in each)) for mesh, each in layouts}) == 1


def reduce_across(vector: torch.Tensor, grads: Sequence[Any], op: Reduction) -> torch.Tensor:
    """Reduce `vector[i]` over each mesh axis that splits `grads[i]`: one collective per axis."""
    axes: dict[tuple[Any, int], list[int]] = {}
    for index, grad in enumerate(grads):
        if is_dtensor(grad):
            for axis, placement in enumerate(grad.placements):
                if not placement.is_replicate():
                    axes.setdefault((grad.device_mesh, axis), []).append(index)
    if not axes:
        return vector
    for (mesh, axis), indices in axes.items():
        # An engine's maximum may drop a NaN on some ranks, but never an infinity.
        sent = torch.where(vector.isnan(), math.inf, vector) if op == "max" else vector
        reduced = private.mesh_all_reduce(sent.to(mesh.device_type), op, mesh, axis)
        reduced = reduced.to(vector.device)
        if len(indices) == len(grads):
            vector = reduced.clone()
        else:
            split = set(indices)
            entries = zip(reduced.unbind(), vector.unbind(), strict=True)
            vector = torch.stack(
                [new if i in split else old for i, (new, old) in enumerate(entries)]
            )
    return vector
