"""Among equal values, a kernel may report the index of any."""

from __future__ import annotations

from typing import Any

import torch

_ALONG_A_DIMENSION = {
    *("max", "min", "argmax", "argmin", "topk", "sort"),
    *("kthvalue", "median", "nanmedian", "cummax", "cummin"),
}
_POOLED_DIMENSIONS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
HAVE_TIES = {*_ALONG_A_DIMENSION, *_POOLED_DIMENSIONS}


def settle(
    op: str, given: dict[str, Any], got: list[torch.Tensor], host: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The device's outputs, with each index that is as good as the host's replaced by that."""
    source, theirs, ours = given["self"], got[-1], host[-1]
    has_indices = len(got) == 2 or op.startswith("arg")
    if not has_indices or given.get("stable") or theirs.shape != ours.shape:
        return got
    if not (source.dim() and theirs.numel()):
        return got
    dim = given.get("dim", None if op.startswith("arg") else -1)
    if op in _POOLED_DIMENSIONS:
        source, dim = source.flatten(-_POOLED_DIMENSIONS[op]), -1
    elif dim is None:
        source, dim = source.flatten(), 0
    shape = list(source.shape)
    shape[dim] = -1
    theirs, ours = theirs.reshape(shape), ours.reshape(shape)
    values = got[:-1]
    if given.get("sorted") is False:  # Any order is right, so take the host's.
        order = values[0].argsort(dim).gather(dim, host[0].argsort(dim).argsort(dim))
        values, theirs = [values[0].gather(dim, order)], theirs.gather(dim, order)
    inside = theirs.clamp(0, source.size(dim) - 1)
    chosen, wanted = source.gather(dim, inside), source.gather(dim, ours)
    as_good = (inside == theirs) & ((chosen == wanted) | (chosen.isnan() & wanted.isnan()))
    if op in ("topk", "sort"):  # No index may come twice.
        counts = torch.zeros_like(source, dtype=torch.long)
        counts.scatter_add_(dim, inside, torch.ones_like(inside))
        as_good &= counts.gather(dim, inside) == 1
    return [*values, torch.where(as_good, ours, theirs).reshape(got[-1].shape)]
