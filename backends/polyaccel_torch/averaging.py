"""Averages over the ranks the gradients that no engine does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from polyaccel_torch.gradients import stored_values


@torch.no_grad()
def average_gradients(
    parameters: Iterable[Any],
    ranks: int,
    all_reduce: Callable[..., Any],
    counts: Sequence[int] = (),
) -> list[int]:
    """Average each `.grad`, and return the sums of `counts`, in one collective.

    A gradient that no rank has stays None, and one that no rank has dense stays sparse.
    """
    groups: dict[object, list[Any]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            groups.setdefault((parameter.dtype, parameter.device), []).append(parameter)
    trained = [parameter for group in groups.values() for parameter in group]
    kinds = [(p.grad is not None, p.grad is not None and not p.grad.is_sparse) for p in trained]
    for parameter, (exists, is_dense) in zip(trained, kinds, strict=True):
        if not is_dense:
            parameter.grad = parameter.grad.to_dense() if exists else torch.zeros_like(parameter)
    values = [[stored_values(parameter.grad) for parameter in group] for group in groups.values()]
    # Joined on the device, so that a lazy one runs its graph once and not for each tensor.
    parts = [torch.cat([x.reshape(-1) for x in group]).div_(ranks) for group in values]
    tallies = np.array(kinds, np.int64), np.array(counts, np.int64)
    means, (kinds_of_all, sums) = all_reduce((parts, tallies))
    for group, flat in zip(values, means, strict=True):
        for x, mean in zip(group, flat.split([x.numel() for x in group]), strict=True):
            x.copy_(mean.view(x.shape))
    for parameter, (exists, is_dense) in zip(trained, kinds_of_all.tolist(), strict=True):
        if not is_dense:
            parameter.grad = parameter.grad.to_sparse(1) if exists else None
    totals: list[int] = sums.tolist()
    return totals
