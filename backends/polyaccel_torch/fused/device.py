"""Clipping by global norm with torch's multi-tensor kernels, whose results the host never reads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.sgd import sgd

from polyaccel_torch import private
from polyaccel_torch.fused.host import Reduce, Result, buckets

_BUCKET = 2**24
# A copy of this many elements is always allowed, and a larger one only as a small part of them all.
_LEAST_BUCKET = 2**18
# Up to this size, a tensor costs less to copy into a bucket than to launch a kernel for.
_SMALL = 2**16
# Up to this many elements in all, one copy costs less than a result for each tensor.
_JOINED = 2**21
# A device's factor cannot be looked at. From this limit up it is a normal float32 number for any
# norm up to 1e34.
_SMALLEST_LIMIT = 1e-3
DTYPES = {torch.float32, torch.float16, torch.bfloat16}
_DEVICE, _SHAPE = attrgetter("device"), attrgetter("shape")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NO_UPDATE: dict[str, Any] = dict.fromkeys(("lr", "momentum", "dampening", "weight_decay"), 0.0)

Groups = dict[torch.dtype, list[Tensor]]


class Shards(NamedTuple):
    """How the ranks combine what each measured.

    Attributes:
        reduce: Takes a vector with an entry for each gradient; or, if `alike`, with one for all.
        alike: Every gradient is split over the same ranks.
    """

    reduce: Reduce
    alike: bool


def is_capturing(device: torch.device) -> bool:
    """Whether the device's work is being recorded into a graph."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return asks is not None and bool(asks())


def _has_no_gaps(x: Tensor) -> bool:
    layout = _CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    return x.is_contiguous() or x.is_contiguous(memory_format=layout)


def have_no_gaps(values: Sequence[Tensor]) -> bool:
    """Whether each tensor fills one run of memory."""
    return all(map(Tensor.is_contiguous, values)) or all(map(_has_no_gaps, values))


def _by_dtype(values: Sequence[Tensor], dtypes: set[torch.dtype]) -> Groups:
    """The tensors that are not empty. A multi-tensor kernel takes one dtype."""
    filled = list(filter(Tensor.numel, values))
    if len(dtypes) == 1:
        return dict.fromkeys(dtypes, filled) if filled else {}
    groups: Groups = {}
    for x in filled:
        groups.setdefault(x.dtype, []).append(x)
    return groups


def _norms_of_each(groups: Groups, p: float, dtype: torch.dtype) -> list[Tensor]:
    return [n for group in groups.values() for n in private.foreach_norm(group, p, dtype=dtype)]


def _wide_norm(values: Sequence[Tensor], groups: Groups, p: float, shards: Shards | None) -> Tensor:
    # No float32 number's square overflows or underflows float64.
    dtype = torch.float32 if p == math.inf else torch.float64
    if shards is not None and not shards.alike:
        measured = (id(x) for group in groups.values() for x in group)
        by_id = dict(zip(measured, _norms_of_each(groups, p, dtype), strict=True))
        zero = values[0].new_zeros((), dtype=dtype)
        each = torch.stack([by_id.get(id(x), zero) for x in values])
    else:
        if len(groups) == 1 and sum(map(Tensor.numel, values)) <= _JOINED:
            terms = private.flatten_dense(*groups.values())
        elif groups:
            terms = torch.stack(_norms_of_each(groups, p, dtype))
        else:
            terms = values[0].new_zeros(1)
        norm: Tensor = vector_norm(terms, p, dtype=dtype)
        if shards is None:
            return norm
        each = norm.reshape(1)
    if p == math.inf:
        return shards.reduce(each, "max").max()
    return shards.reduce(each**p, "sum").sum() ** (1 / p)


def _capacity(groups: Groups) -> int:
    """How many elements to copy at a time."""
    total = sum(sum(map(Tensor.numel, group)) for group in groups.values())
    return min(max(total // 32, _LEAST_BUCKET), _BUCKET)


def _pieces(x: Tensor, capacity: int) -> Sequence[Tensor]:
    """Views that hold each element once, and about `capacity` of them at most."""
    size = x.numel()
    if size <= capacity:
        return (x,)
    if _has_no_gaps(x):
        return tuple(x.as_strided((size,), (1,)).split(capacity))
    return x.chunk(-(-size // capacity), x.shape.index(max(x.shape)))


def _narrow_norm(
    like: Tensor, groups: Groups, p: float, shards: Shards | None
) -> tuple[Tensor, Tensor]:
    """Without float64: the norm as a product, of the largest magnitude and a ratio.

    It works on buckets, since such devices, as Ascend, have no multi-tensor kernel for a maximum.
    """
    peaks, sums, capacity = [], [], _capacity(groups)
    for group in groups.values():
        for x in (x for whole in buckets(group, capacity) for x in _pieces(whole, capacity)):
            peaks.append(vector_norm(x, math.inf, dtype=torch.float32).clamp_(2.0**-126, 2.0**126))
            scaled = x.float() / peaks[-1]
            sums.append((scaled.square_() if p == 2 else scaled.abs_()).sum())
    if not peaks:
        peaks, sums = ([like.new_full((), x, dtype=torch.float32)] for x in (2.0**-126, 0.0))
    if len(peaks) == 1 and shards is None:
        return peaks[0], sums[0] ** (1 / p)
    units = torch.stack(peaks)
    unit = units.max() if shards is None else shards.reduce(units.max().reshape(1), "max")[0]
    total = (torch.stack(sums) * (units / unit) ** p).sum()
    if shards is not None:
        total = shards.reduce(total.reshape(1), "sum")[0]
    return unit, total ** (1 / p)


def _times(x: Tensor, factor: Tensor, needed: Tensor) -> Tensor:
    # A GPU changes the bits of a NaN that it multiplies by 1.
    return torch.where(needed, (x.float() * factor).to(x.dtype), x)


def _small_ones(group: Sequence[Tensor], capacity: int) -> Iterator[list[list[Tensor]]]:
    """Buckets of the small tensors. Those of one shape join and part with one call for all."""
    small = [x for x in group if x.numel() <= _SMALL]
    count = capacity // max(map(Tensor.numel, small), default=1)
    for start in range(0, len(small), count):
        by_shape: defaultdict[torch.Size, list[Tensor]] = defaultdict(list)
        for x in small[start : start + count]:
            by_shape[x.shape].append(x)
        yield list(by_shape.values())


def _scale_in_buckets(groups: Groups, factor: Tensor, in_place: bool) -> dict[int, Tensor]:
    """The new tensors by the id of the old. Small ones are scaled together."""
    needed = factor < 1
    scaled: dict[int, Tensor] = {}
    # A factor with no axes would be rounded to the gradient's own 16 bits.
    vector, capacity = factor.reshape(1), _capacity(groups)
    for group in groups.values():
        for bucket in _small_ones(group, capacity):
            stacks = [torch.stack(alike) if alike[1:] else alike[0][None] for alike in bucket]
            flat = _times(private.flatten_dense(stacks), factor, needed)
            small = list(chain.from_iterable(bucket))
            pieces = [x for stack in private.unflatten_dense(flat, stacks) for x in stack.unbind()]
            if in_place:
                private.foreach_copy_(small, pieces)
            else:
                scaled.update(zip(map(id, small), pieces, strict=True))
        for x in (x for x in group if x.numel() > _SMALL):
            scaled[id(x)] = x.mul_(vector) if in_place else _times(x, factor, needed)
    return scaled


def _factor(norm: Tensor, limit: Any) -> Tensor:
    """What to multiply by: 1 for a norm that is under the limit, or not finite."""
    bound = norm.nan_to_num(0.0, 0.0).clamp_(min=limit)
    return torch.div(limit, bound, out=norm.new_empty((), dtype=torch.float32))


def _flat_pieces(x: Tensor) -> Sequence[Tensor]:
    return _pieces(x if x.is_contiguous() else x.as_strided((x.numel(),), (1,)), _BUCKET)


def _scale_16_bits(group: list[Tensor], norm: Tensor, limit: float) -> None:
    """Clip tensors without gaps in place, with the kernel of a fused SGD that updates nothing.

    It divides gradients by a float32 number, or at a flag writes nothing. torch's other
    multi-tensor kernels round the factor to bf16, or change the bits of a NaN.
    """
    if max(map(Tensor.numel, group)) > _BUCKET or not all(map(Tensor.is_contiguous, group)):
        group = [piece for x in group for piece in _flat_pieces(x)]
    # It wants a parameter for each gradient. They share one buffer, whose values nothing uses.
    shapes = list(map(_SHAPE, group))
    sizes = {shape: shape.numel() for shape in set(shapes)}
    unused = group[0].new_empty(max(sizes.values()))
    views = {shape: unused[:size].view(shape) for shape, size in sizes.items()}
    finite = norm.nan_to_num(0.0, 0.0)
    sgd(
        list(map(views.__getitem__, shapes)),
        group,
        [],
        fused=True,
        grad_scale=torch.div(finite, limit, out=norm.new_empty((), dtype=torch.float32)),
        found_inf=torch.le(finite, limit, out=norm.new_empty((), dtype=torch.float32)),
        nesterov=False,
        maximize=False,
        **_NO_UPDATE,
    )


def _scale_in_place(groups: Groups, norm: Tensor, limit: float) -> None:
    for dtype, group in groups.items():
        if dtype is torch.float32:
            # Unlike a product, this leaves every bit as it is when the factor is 1.
            factor = _factor(norm, limit)
            private.unscale_(group, torch.empty_like(factor), factor)
        elif have_no_gaps(group):
            _scale_16_bits(group, norm, limit)
        else:
            _scale_in_buckets({dtype: group}, _factor(norm, limit), True)
        torch.autograd.graph.increment_version(group)


def clip_on_device(
    values: Sequence[Tensor],
    dtypes: set[torch.dtype],
    limit: float,
    p: float,
    in_place: bool,
    has_float64: bool,
    shards: Shards | None,
    amp_kernels: bool = False,
) -> Result | None:
    """Clip dense tensors of these `dtypes` on one device. `amp_kernels` is the row's."""
    if limit < _SMALLEST_LIMIT or p not in (1, 2, math.inf) or not dtypes <= DTYPES:
        return None
    wide = has_float64 or p == math.inf
    if len(set(map(_DEVICE, values))) > 1 or not (wide or shards is None or shards.alike):
        return None
    groups = _by_dtype(values, dtypes)
    if wide:
        norm = _wide_norm(values, groups, p, shards)
    else:
        unit, ratio = _narrow_norm(values[0], groups, p, shards)
        norm = unit * ratio
    if limit == math.inf:
        return values, norm.float()

    # A multi-tensor copy of 16-bit numbers goes through float32, which may change a NaN.
    if wide and amp_kernels and (in_place or dtypes == {torch.float32}):
        if not in_place:
            originals, values = list(values), list(map(torch.empty_like, values))
            private.foreach_copy_(values, originals)
            groups = _by_dtype(values, dtypes)
        _scale_in_place(groups, norm, limit)
        return values, norm.float()
    if wide:
        factor = _factor(norm, limit)
    else:
        factor = torch.where((norm > limit) & (ratio < math.inf), limit / ratio / unit, 1.0)
    scaled = _scale_in_buckets(groups, factor, in_place)
    return values if in_place else [scaled.get(id(x), x) for x in values], norm.float()
