"""Sending host tensors to an accelerator without waiting, through pinned memory.

The staging buffers come from torch's caching host allocator, which reuses a buffer only after the
copies that read it have finished. Everything is queued on the current stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import torch
from torch import Tensor

from polyaccel.plugin import read_switch
from polyaccel_torch import private

# Below this a copy's cost is its launch, so such tensors share one.
SMALL_BYTES = 64 * 1024
# Fewer than this are quicker one by one. The driver stages a small copy before it returns.
FEWEST_PACKED = 6
# A large tensor goes in pieces, so that staging one overlaps with sending the one before.
PIECE_BYTES = 16 * 1024 * 1024
# Vectorised kernels want this alignment of the tensors that they are given.
_ALIGNMENT = 16
_SHAPE = attrgetter("shape")


def _staging(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on `device`. One that this has no quicker way for is returned as it is."""
    if len(tensors) < FEWEST_PACKED:
        return _send_each(tensors, device)
    try:
        return _send_many(tensors, device)
    except RuntimeError:  # torch refuses to pack a tensor that is not dense. Few batches have one.
        if all(map(_is_dense, tensors)):
            raise
    return _send_each(tensors, device)


def _send_many(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Send the small ones of the first one's dtype in one buffer, and then the others."""
    if tensors[0].is_quantized:
        return _send_each(tensors, device)
    dtype = tensors[0].dtype
    paddings, most = _paddings(dtype), SMALL_BYTES // dtype.itemsize
    unit = len(paddings)
    pieces, slots, alone, later = [], [], [], []
    for tensor in tensors:
        if (  # Each test here costs 3% of the whole call.
            type(tensor) is Tensor
            and tensor.dtype is dtype
            and tensor.is_cpu
            and not tensor.requires_grad
            and tensor.is_contiguous()
            and 0 < (size := tensor.numel()) <= most
        ):
            pieces.append(tensor)
            if gap := -size % unit:
                pieces.append(paddings[gap])
            slots.append(size + gap)
        elif tensor.dtype is dtype:
            alone.append(tensor)
        else:
            later.append(tensor)
    if len(slots) == len(tensors):
        return _send_packed(tensors, pieces, slots, device)
    sent = _send_each(alone, device) + (_send_many(later, device) if later else [])
    copies = dict(zip(map(id, alone + later), sent, strict=True))
    small = [tensor for tensor in tensors if id(tensor) not in copies]
    packed = iter(_send_packed(small, pieces, slots, device) if small else ())
    return [copies[key] if key in copies else next(packed) for key in map(id, tensors)]


def _send_packed(
    tensors: Sequence[Tensor], pieces: list[Tensor], slots: list[int], device: torch.device
) -> list[Tensor]:
    """`pieces` are the tensors, each followed by any padding that fills its slot."""
    shape, dtype = tensors[0].shape, tensors[0].dtype
    if shape and len(pieces) == len(slots) and all(map(shape.__eq__, map(_SHAPE, tensors))):
        joined = torch.cat(pieces, out=_staging(sum(slots), dtype).view(-1, *shape[1:]))
        rows = [shape[0]] * len(slots)
        return _split(joined.to(device, None, True), rows)
    with private.untracked_views():
        flat = private.flatten_dense(pieces)
    sent = _split(_staging(flat.numel(), dtype).copy_(flat).to(device, None, True), slots)
    # Shrinking a slot to its tensor's shape moves nothing, and costs less than a second view.
    with private.untracked_views():
        return list(map(Tensor.resize_as_, sent, tensors))


def _split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    # Ordinary views share a version counter, so a change to one would spoil the others' autograd.
    with private.untracked_views():
        return list(tensor.split_with_sizes(sizes))


@cache
def _paddings(dtype: torch.dtype) -> list[Tensor]:
    """Zeros of each length that is short of the alignment."""
    zeros = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device="cpu").view(dtype)
    return [zeros[:count] for count in range(len(zeros))]


def _send_each(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    sent = []
    for tensor in tensors:
        if type(tensor) is not Tensor or not tensor.is_cpu:
            sent.append(tensor)
        elif tensor.numel() * tensor.itemsize <= SMALL_BYTES:
            sent.append(tensor.to(device, None, True))
        else:
            sent.append(_send_large(tensor, device))
    return sent


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _can_stage(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and _is_dense(tensor)
        and not (tensor.requires_grad or tensor.is_quantized)
        and tensor.is_contiguous()
    )


def _send_large(tensor: Tensor, device: torch.device) -> Tensor:
    if not _can_stage(tensor):
        return tensor
    if tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    _send_in_pieces(tensor, result)
    return result


def _send_in_pieces(tensor: Tensor, result: Tensor) -> None:
    step = PIECE_BYTES // tensor.element_size()
    for source, target in zip(
        tensor.view(-1).split(step), result.view(-1).split(step), strict=True
    ):
        target.copy_(_staging(source.numel(), source.dtype).copy_(source), non_blocking=True)


def load_into(target: Tensor, values: Tensor) -> Tensor:
    """`target.copy_(values)` for a checkpoint's values, through pinned memory if that is on."""
    if not (
        target.is_cuda
        and read_switch("POLYACCEL_PINNED_CHECKPOINTS")
        and values.nbytes > SMALL_BYTES
        and _can_stage(values)
        and type(target) is Tensor
        and target.is_contiguous()
    ):
        return target.copy_(values)
    _send_in_pieces(values, target)
    torch.cuda.current_stream(target.device).synchronize()
    return target
