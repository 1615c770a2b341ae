"""Clipping by global norm on the CPU, where the norm can be read at no cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from polyaccel.plugin.gradients import ORDINARY_SQUARES, Reduction
from polyaccel_torch import private

Result = tuple[Sequence[Tensor], Tensor]
Reduce = Callable[[Tensor, Reduction], Tensor]

# torch's CPU norm adds in running float32 sums, whose error grows with the length. So a tensor is
# measured in rows, which are also shared out among the threads. The 2-norm of contiguous real
# numbers keeps a sum for each SIMD lane, and any other keeps one. These lengths hold the worst case
# under 8e-6, with AVX's eight lanes or the four of other CPUs.
_SIMD_ROW = 2048 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 1024
_SCALAR_ROW = 64
# From this size on, float32 is measured in parts, with rows so short that doing it twice over
# still holds that bound.
_LARGE, _PARTS, _SHORT_ROW = 2**18, 4, 256
# Up to this size, a tensor among few costs less to copy than to measure with a call of its own.
_SMALL = 4096
_FEW = 64
# Below this many elements torch does not wake its threads, and the data stays in the cache.
_HOST_BUCKET = 2**15 - 1
_SMALLEST_FACTOR = 1e-36
_CPU = torch.device("cpu")


def buckets(values: Sequence[Tensor], capacity: int) -> Iterator[Tensor]:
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


def _row_norms_by_parts(x: Tensor) -> list[Tensor]:
    """The 2-norms of the short rows of a contiguous tensor, and the elements that are left over.

    A core reads memory faster from several places at once, so the rows are taken from each part in
    turn. A part has an odd number of them, so that the parts reach a new page at different times.
    """
    rows = (x.numel() // (_PARTS * _SHORT_ROW) - 1) | 1
    part = rows * _SHORT_ROW
    in_turn = x.as_strided((rows, _PARTS, _SHORT_ROW), (_SHORT_ROW, part, 1))
    return [vector_norm(in_turn, 2, 2), x.view(-1)[_PARTS * part :]]


def _terms(values: Sequence[Tensor], p: float) -> list[Tensor]:
    """A few short tensors that together have the norm of `values`."""
    terms: list[Tensor] = []
    small: list[Tensor] = []
    of_large: list[Tensor] = []
    held = 0
    largest = _SMALL if len(values) < _FEW else _HOST_BUCKET // 2
    for x in values:
        size = x.numel()
        if size >= _LARGE and p == 2 and x.dtype is torch.float32 and x.is_contiguous():
            of_large += _row_norms_by_parts(x)
        elif size > largest:
            terms += _row_norms(x, p)
        elif size:
            small.append(x)
            held += size
    if of_large:
        terms += _row_norms_by_parts(private.flatten_dense(of_large))
    if len(small) < _FEW and held <= _HOST_BUCKET:
        return terms + small
    return terms + [norms for x in buckets(small, _HOST_BUCKET) for norms in _row_norms(x, p)]


def _over_ranks(own: Tensor, p: float, reduce: Reduce) -> Tensor:
    own = own.reshape(1)
    return reduce(own, "max") if p == math.inf else reduce(own**p, "sum") ** (1 / p)


def clip_on_host(
    values: Sequence[Tensor], limit: float, p: float, in_place: bool, reduce: Reduce | None = None
) -> Result | None:
    """Reading the norm is free here, so gradients under the limit are read once and not written.

    With `reduce` they are shards, all split alike. Either every rank then returns None, or none.
    """
    terms = private.flatten_dense(_terms(values, p) or [values[0].new_zeros(1)])
    if terms.is_complex():
        terms = terms.abs()
    own = vector_norm(terms, p, dtype=torch.float64)
    norm = (own if reduce is None else _over_ranks(own, p, reduce)).item()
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
