"""Sending host tensors to an accelerator without waiting, through pinned memory.

The staging buffers come from torch's caching host allocator, which reuses a buffer only after the
copies that read it have finished. Everything is queued on the current stream.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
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
_KIND = attrgetter("__class__", "dtype", "is_cpu", "layout", "requires_grad", "is_nested")
_SHAPE = attrgetter("shape")


def _staging(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The tensors on `device`. One that this has no quicker way for is returned as it is."""
    if len(tensors) < FEWEST_PACKED:
        return [_send_alone(one, device) for one in tensors]
    kinds = list(map(_KIND, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return _send_one_kind(list(tensors), device)
    sent = list(tensors)
    by_kind: dict[object, list[int]] = defaultdict(list)
    for position, kind in enumerate(kinds):
        by_kind[kind].append(position)
    for positions in by_kind.values():
        group = _send_one_kind([tensors[position] for position in positions], device)
        for position, tensor in zip(positions, group, strict=True):
            sent[position] = tensor
    return sent


def _send_one_kind(tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """With many small tensors, a loop in Python over them would cost as much as their copies."""
    if not _is_plain(tensors[0]):
        return tensors
    sizes, most = list(map(torch.Tensor.numel, tensors)), SMALL_BYTES // tensors[0].itemsize
    if min(sizes) and max(sizes) <= most and all(map(torch.Tensor.is_contiguous, tensors)):
        return _send_packed(tensors, sizes, device)
    packs = [0 < size <= most and x.is_contiguous() for x, size in zip(tensors, sizes, strict=True)]
    small = list(compress(tensors, packs))
    packed = iter(_send_packed(small, list(compress(sizes, packs)), device) if small else ())
    return [
        next(packed) if is_packed else _send_alone(tensor, device)
        for tensor, is_packed in zip(tensors, packs, strict=True)
    ]


def _is_plain(tensor: torch.Tensor) -> bool:
    """It depends only on the tensor's `_KIND`."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def _can_stage(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and tensor.is_contiguous()


def _send_packed(
    tensors: list[torch.Tensor], sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    dtype, shape = tensors[0].dtype, tensors[0].shape
    unit = max(1, _ALIGNMENT // dtype.itemsize)
    # Ordinary views share a version counter, so a change to one would spoil the others' autograd.
    if shape and sizes[0] % unit == 0 and all(map(shape.__eq__, map(_SHAPE, tensors))):
        joined = torch.cat(tensors, out=_staging(sum(sizes), dtype).view(-1, *shape[1:]))
        rows = [shape[0]] * len(tensors)
        return list(joined.to(device, non_blocking=True).unsafe_split_with_sizes(rows))
    pieces, is_given, paddings = [], [], _paddings(unit, dtype)
    for tensor, size in zip(tensors, sizes, strict=True):
        pieces.append(tensor)
        is_given.append(True)
        if size % unit:
            pieces.append(paddings[-size % unit])
            is_given.append(False)
    with private.untracked_views():
        flat = private.flatten_dense(pieces)
    sent = _staging(len(flat), dtype).copy_(flat).to(device, non_blocking=True)
    with private.untracked_views():
        return list(compress(private.unflatten_dense(sent, pieces), is_given))


@cache
def _paddings(unit: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.zeros(count, dtype=dtype, device="cpu") for count in range(unit)]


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
