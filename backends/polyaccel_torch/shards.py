"""DTensors and their gradients, as FSDP2 and tensor parallelism make them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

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


def from_local(like: Any, local: torch.Tensor, placements: Any = None) -> Any:
    """A DTensor laid out as `like`, of which this rank holds `local`, even on the host."""
    from torch.distributed.tensor import DTensor

    mesh = like.device_mesh
    # torch would move an offloaded part to the mesh's device, unless it has no memory.
    is_offloaded = local.is_cpu and mesh.device_type != local.device.type
    made: Any = DTensor.from_local(
        local.detach().to("meta") if is_offloaded else local,
        mesh,
        placements or like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    if is_offloaded:
        made = torch.empty_like(made, device=local.device)
        made.to_local().copy_(local.detach())
    return made


def from_whole(like: Any, whole: torch.Tensor) -> Any:
    """A DTensor laid out as `like`, cut from a tensor that every rank holds."""
    return from_local(like, own_part(whole, like).to(like.device, copy=True).contiguous())


def _is_carried(tensor: torch.Tensor, mesh: Any, axis: int) -> bool:
    """Whether the mesh's engine takes a tensor from where it is."""
    if tensor.device.type == mesh.device_type:
        return True
    return tensor.is_cpu and "gloo" in dist.get_backend_config(mesh.get_group(axis))


def gather(tensor: Any) -> torch.Tensor:
    """All of a DTensor's values, where its parts are. All ranks call."""
    from torch.distributed.tensor import Replicate

    values = tensor.detach()
    if not _is_carried(values, values.device_mesh, 0):  # A script has called its `cpu`.
        return gather(values.to(values.device_mesh.device_type)).to(values.device)
    # An axis at a time, as torch would do, but without its warning about that.
    for done in range(1, values.device_mesh.ndim):
        values = values.redistribute(placements=(*[Replicate()] * done, *values.placements[done:]))
    whole: torch.Tensor = values.full_tensor()
    return whole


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
        # Offloaded gradients' sums stay on the host, as the device may lack their float64.
        sent = sent if _is_carried(sent, mesh, axis) else sent.to(mesh.device_type)
        reduced = private.mesh_all_reduce(sent, op, mesh, axis).to(vector.device)
        if len(indices) == len(grads):
            vector = reduced.clone()
        else:
            split = set(indices)
            entries = zip(reduced.unbind(), vector.unbind(), strict=True)
            vector = torch.stack(
                [new if i in split else old for i, (new, old) in enumerate(entries)]
            )
    return vector
