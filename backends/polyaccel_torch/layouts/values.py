"""The values of a model's tensors: this rank's part of them, rank 0's, or none yet."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from polyaccel.plugin.layouts import Setup
from polyaccel_torch.shards import is_dtensor

# The bits of a NaN that a copy keeps, and that any arithmetic turns into another NaN.
_SIGNALLING_NANS = {
    torch.float32: (torch.int32, 0x7FA00000),
    torch.bfloat16: (torch.int16, 0x7FA0),
    torch.float16: (torch.int16, 0x7D00),
}


def can_be_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def blank(shape: torch.Size, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of NaN, which stands for no values."""
    if like.dtype in _SIGNALLING_NANS:
        integer, bits = _SIGNALLING_NANS[like.dtype]
        return torch.full(shape, bits, dtype=integer, device=device).view(like.dtype)
    return torch.full(shape, math.nan if can_be_nan(like) else 0, dtype=like.dtype, device=device)


def was_computed_on(tensor: torch.Tensor) -> bool:
    """Whether arithmetic has written to a tensor of NaN since `blank` made it."""
    if tensor.dtype not in _SIGNALLING_NANS:
        return False
    integer, bits = _SIGNALLING_NANS[tensor.dtype]
    return bool((tensor.view(integer) != bits).any())


def local_of(tensor: Any) -> torch.Tensor:
    """The memory that this rank holds of a tensor."""
    with torch.no_grad():  # A DTensor cannot be detached in inference mode.
        local: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return local.detach()


def offloads(setup: Setup) -> bool:
    """Whether parameters live on the host, apart from the device that computes."""
    return setup.offload and not setup.row.is_host


def reaches_device(setup: Setup) -> bool:
    """Whether torch.distributed can send tensors that lie on the device."""
    return setup.row.is_host or setup.row.collectives not in (None, "gloo")


def from_rank_0(values: torch.Tensor | None, like: torch.Tensor, setup: Setup) -> torch.Tensor:
    """Rank 0's `values`, which have the shape and the dtype of `like`, on every rank."""
    if setup.ranks == 1 and values is not None:
        return values.detach()
    device = setup.device if reaches_device(setup) else "cpu"
    if setup.rank == 0 and values is not None:
        whole = values.detach().to(device).contiguous()
    else:
        whole = torch.empty(like.shape, dtype=like.dtype, device=device)
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.int8), 0)  # Every engine carries int8.
    return whole


def broadcast_in_place(tensor: torch.Tensor, setup: Setup) -> None:
    """Give `tensor` rank 0's values."""
    if setup.ranks > 1 and tensor.layout is torch.strided:
        whole = from_rank_0(tensor, tensor, setup)
        if setup.rank:
            # An expanded buffer holds each value once.
            index = tuple(slice(None if step else 1) for step in tensor.stride())
            tensor.data[index].copy_(whole[index])
