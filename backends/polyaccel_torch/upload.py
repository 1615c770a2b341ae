"""Sending host tensors to an accelerator without waiting, through pinned memory.

The staging buffers come from torch's caching host allocator, which reuses a buffer only after the
copies that read it have finished. Everything is queued on the current stream.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import torch

from polyaccel_torch import private

# Below this a copy's cost is its launch, so such tensors share one.
SMALL_BYTES = 64 * 1024
# Fewer than this are quicker one by one. The driver stages a small copy before it returns.
FEWEST_PACKED = 6
# A large tensor goes in pieces, so that staging one overlaps with sending the one before.
PIECE_BYTES = 16 * 1024 * 1024
# Vectorised kernels want this alignment of the tensors that they are given.
_ALIGNMENT = 16
_KIND = attrgetter("dtype", "shape", "is_cpu", "requires_grad")


def _staging(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The tensors on `device`. One that this has no quicker way for is returned as it is."""
    if len(tensors) < FEWEST_PACKED:
        return [_send_alone(one, device) for one in tensors]
    if _are_alike(tensors):
        shape = tensors[0].shape
        joined = _staging(shape.numel() * len(tensors), tensors[0].dtype).view(-1, *shape[1:])
        rows = [shape[0]] * len(tensors)
        return list(_send_and_split(torch.cat(list(tensors), out=joined), rows, device))
    sent = list(tensors)
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if _can_stage(tensor):
            if 0 < tensor.nbytes <= SMALL_BYTES:
                small[tensor.dtype].append(position)
            else:
                sent[position] = _send_alone(tensor, device)
    for positions in small.values():
        packed = _send_packed([tensors[position] for position in positions], device)
        for position, tensor in zip(positions, packed, strict=True):
            sent[position] = tensor
    return sent


def _can_stage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and tensor.is_contiguous()
    )


def _are_alike(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all are small and of one kind, so that they join and split with no call for each."""
    first = tensors[0]
    if not (_can_stage(first) and first.ndim and 0 < first.nbytes <= SMALL_BYTES):
        return False
    try:
        return (
            first.nbytes % _ALIGNMENT == 0
            and set(map(type, tensors)) == {torch.Tensor}
            and all(map(_KIND(first).__eq__, map(_KIND, tensors)))
            and all(map(torch.Tensor.is_contiguous, tensors))
        )
    except RuntimeError:  # A nested tensor has no shape, and a compressed sparse one no strides.
        return False


def _send_packed(tensors: list[torch.Tensor], device: torch.device) -> Sequence[torch.Tensor]:
    first = tensors[0]
    unit = max(1, _ALIGNMENT // first.element_size())
    pieces: list[torch.Tensor] = []
    sizes, starts = [], []
    for tensor in tensors:
        starts.append(len(pieces))
        pieces.append(tensor)
        sizes.append(tensor.numel())
        if gap := -sizes[-1] % unit:
            pieces.append(_padding(gap, first.dtype))
            sizes.append(gap)
    joined = _staging(sum(sizes), first.dtype).copy_(private.flatten_dense(pieces))
    parts = _send_and_split(joined, sizes, device)
    return [
        parts[start] if tensor.ndim == 1 else parts[start].view_as(tensor)
        for start, tensor in zip(starts, tensors, strict=True)
    ]


@cache
def _padding(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype, device="cpu")


def _send_and_split(
    joined: torch.Tensor, rows: list[int], device: torch.device
) -> Sequence[torch.Tensor]:
    # Ordinary views share a version counter, so a change to one would spoil the others' autograd.
    return joined.to(device, non_blocking=True).unsafe_split_with_sizes(rows)


def _send_alone(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if type(tensor) is torch.Tensor and tensor.numel() * tensor.itemsize <= SMALL_BYTES:
        return tensor.to(device, None, True)
    if not _can_stage(tensor):
        return tensor
    if tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    _send_in_pieces(tensor, result)
    return result


def _send_in_pieces(tensor: torch.Tensor, result: torch.Tensor) -> None:
    step = PIECE_BYTES // tensor.element_size()
    for source, target in zip(
        tensor.view(-1).split(step), result.view(-1).split(step), strict=True
    ):
        target.copy_(_staging(source.numel(), source.dtype).copy_(source), non_blocking=True)


def load_into(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`target.copy_(values)` for a checkpoint's values, through pinned memory if that is on."""
    if not (
        target.is_cuda
        and os.environ.get("POLYACCEL_PINNED_CHECKPOINTS", "").strip() == "1"
        and values.nbytes > SMALL_BYTES
        and _can_stage(values)
        and type(target) is torch.Tensor
        and target.is_contiguous()
    ):
        return target.copy_(values)
    _send_in_pieces(values, target)
    torch.cuda.current_stream(target.device).synchronize()
    return target
