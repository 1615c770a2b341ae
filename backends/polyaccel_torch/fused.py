"""Clipping by global norm in few kernels. Each function gives None for what it cannot get right."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from polyaccel.plugin.gradients import ORDINARY_SQUARES, Reduction
from polyaccel_torch import private

Result = tuple[Sequence[Tensor], Tensor]

# torch's CPU norm adds in running float32 sums, whose error grows with the length. So a tensor is
# measured in rows, which are also shared out among the threads. The 2-norm of contiguous real
# numbers keeps a sum for each SIMD lane, and any other keeps one. These lengths hold the worst case
# under 8e-6, with AVX's eight lanes or the four of other CPUs.
_SIMD_ROW = 2048 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 1024
_SCALAR_ROW = 64
# Up to this size, a tensor among few costs less to copy than to measure with a call of its own.
_SMALL = 4096
_FEW = 64
# Below this many elements torch does not wake its threads, and the data stays in the cache.
_HOST_BUCKET = 2**15 - 1
_DEVICE_BUCKET = 2**24
_SMALLEST_FACTOR = 1e-36
# A device's factor cannot be looked at. From this limit up it is a normal float32 number for any
# norm up to 1e34.
_SMALLEST_DEVICE_LIMIT = 1e-3
_CPU = torch.device("cpu")
_FUSABLE = (torch.float32, torch.float16, torch.bfloat16)


def _buckets(values: Sequence[Tensor], capacity: int) -> Iterator[Tensor]:
    """Every element once. Copying small tensors together costs less than a kernel for each."""
    by_shape: defaultdict[torch.Size, list[Tensor]] = defaultdict(list)
    for x in values:
        by_shape[x.shape].append(x)
    odd: list[Tensor] = []
    held = 0
    for shape, alike in by_shape.items():
        size = shape.numel()
        if size * 2 > capacity:
            yield from alike
        elif size and shape and len(alike) > 8:
            # Tensors of one shape join without a flat view of each, which is most of the cost.
            count = capacity // size
            yield from (torch.cat(alike[i : i + count]) for i in range(0, len(alike), count))
        elif size:
            for x in alike:
                if held + size > capacity:
                    yield private.flatten_dense(odd)
                    odd, held = [], 0
                odd.append(x)
                held += size
    if odd:
        yield private.flatten_dense(odd)


def _row_norms(x: Tensor, p: float) -> list[Tensor]:
    dtype, size = x.dtype, x.numel()
    wide = torch.float32 if dtype.itemsize < 4 else None
    row = _SIMD_ROW if p == 2 and not dtype.is_complex else _SCALAR_ROW
    x = x.contiguous()
    even = math.gcd(size, row)
    if even == row or size <= even * _FEW:  # Shorter rows, if they are few, save a second call.
        return [vector_norm(x.view(-1, even), p, 1, dtype=wide)]
    x, whole = x.view(-1), size - size % row
    rows = [vector_norm(x[:whole].view(-1, row), p, 1, dtype=wide)] if whole else []
    return [*rows, vector_norm(x[whole:], p, keepdim=True, dtype=wide)]


def _terms(values: Sequence[Tensor], p: float) -> list[Tensor]:
    """A few short tensors that together have the norm of `values`."""
    terms: list[Tensor] = []
    small: list[Tensor] = []
    held = 0
    largest = _SMALL if len(values) < _FEW else _HOST_BUCKET // 2
    for x in values:
        size = x.numel()
        if size > largest:
            terms += _row_norms(x, p)
        elif size:
            small.append(x)
            held += size
    if len(small) < _FEW and held <= _HOST_BUCKET:
        return terms + small
    return terms + [norms for x in _buckets(small, _HOST_BUCKET) for norms in _row_norms(x, p)]


def clip_on_host(values: Sequence[Tensor], limit: float, p: float, in_place: bool) -> Result | None:
    """Reading the norm is free here, so gradients under the limit are read once and not written."""
    parts = _terms(values, p)
    if not parts:
        return None
    terms = private.flatten_dense(parts)
    if terms.is_complex():
        terms = terms.abs()
    norm = vector_norm(terms, p, dtype=torch.float64).item()
    wide = torch.float64 if terms.dtype is torch.float64 else torch.float32
    low, high = ORDINARY_SQUARES
    if not (norm < high and (p == math.inf or norm > low ** (1 / p))):
        return None
    if norm > limit:
        if limit / norm < _SMALLEST_FACTOR:
            return None
        factor = torch.scalar_tensor(limit / norm, dtype=wide, device=_CPU)
        if in_place:
            # Backwards, because the last tensors are still in the cache.
            private.foreach_mul_(list(reversed(values)), factor)
        else:
            values = [(x * factor).to(x.dtype) for x in values]
    return values, torch.scalar_tensor(norm, dtype=wide, device=_CPU)


def _scale(values: Sequence[Tensor], factor: Tensor, in_place: bool) -> Sequence[Tensor]:
    if in_place:
        singles = [x for x in values if x.dtype is torch.float32]
        if singles:
            private.foreach_mul_(singles, factor)
        if len(singles) < len(values):
            # A factor with no axes would be rounded to the gradient's own 16 bits.
            vector = factor.reshape(1)
            for x in values:
                if x.dtype is not torch.float32:
                    x.mul_(vector if x.dim() else factor)
        return values
    if all(x.dtype is torch.float32 for x in values):
        return private.foreach_mul(list(values), factor)
    return [(x.float() * factor).to(x.dtype) for x in values]


def _norms_of_each(values: Sequence[Tensor], p: float, dtype: torch.dtype) -> Tensor:
    """One multi-tensor kernel for each dtype."""
    groups: dict[torch.dtype, list[int]] = {}
    for index, x in enumerate(values):
        if x.numel():
            groups.setdefault(x.dtype, []).append(index)
    norms: list[Any] = [None] * len(values)
    for indices in groups.values():
        found = private.foreach_norm([values[index] for index in indices], p, dtype=dtype)
        for index, norm in zip(indices, found, strict=True):
            norms[index] = norm
    return torch.stack([values[0].new_zeros((), dtype=dtype) if n is None else n for n in norms])


def _factor_in_float32(values: Sequence[Tensor], limit: float, p: float) -> tuple[Tensor, Tensor]:
    """For a device without float64: divide by the largest magnitude before squaring."""
    unit = _norms_of_each(values, math.inf, torch.float32).max().clamp(2.0**-126, 2.0**126)
    totals = [unit.new_zeros(())]
    for x in _buckets(values, _DEVICE_BUCKET):
        scaled = x.float() / unit
        totals.append((scaled.square_() if p == 2 else scaled.abs_()).sum())
    ratio = torch.stack(totals).sum() ** (1 / p)
    norm = unit * ratio
    return norm, torch.where((norm > limit) & (ratio < math.inf), limit / ratio / unit, 1.0)


def clip_on_device(
    values: Sequence[Tensor],
    limit: float,
    p: float,
    in_place: bool,
    has_float64: bool,
    across_shards: Callable[[Tensor, Reduction], Tensor] | None,
) -> Result | None:
    """Multi-tensor kernels on one device, whose results the host never reads."""
    device = values[0].device
    if 0 < limit < _SMALLEST_DEVICE_LIMIT:
        return None
    if p not in (1, 2, math.inf) or any(
        x.dtype not in _FUSABLE or x.device != device for x in values
    ):
        return None
    if has_float64 or p == math.inf:
        # No float32 number's square overflows or underflows float64.
        norms = _norms_of_each(values, p, torch.float32 if p == math.inf else torch.float64)
        if across_shards is None:
            norm = vector_norm(norms, p)
        elif p == math.inf:
            norm = across_shards(norms, "max").max()
        else:
            norm = across_shards(norms**p, "sum").sum() ** (1 / p)
        if limit == math.inf:
            return values, norm.float()
        factor = torch.where((norm > limit) & (norm < math.inf), limit / norm, 1.0)
    elif across_shards is None:
        norm, factor = _factor_in_float32(values, limit, p)
    else:
        return None
    return values if limit == math.inf else _scale(values, factor.float(), in_place), norm.float()
