"""Finding the loose parameters: those of an optimizer that no parallel model averages.

A loss's learned temperature is one. Left alone, each rank would train its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import StepSetup

_CHECKED = "polyaccel_same_on_all_ranks"


def find_loose(setup: StepSetup, parameters: Sequence[Tensor], batch: Any) -> list[Tensor]:
    """Those that the step must average. It is the same list on every rank."""
    averaged = setup.averaged(parameters, batch.ranks if batch else 1)
    if all(averaged) or not setup.average:
        return []
    if batch is not None and batch.ranks == 1 and not any(averaged):
        return []  # Over `Loader(shard=False)`, this rank may be training alone.
    pairs = zip(parameters, averaged, strict=True)
    return [each for each, is_averaged in pairs if not is_averaged and each.requires_grad]


def _digest(parameters: Sequence[Tensor]) -> int:
    digest = xxhash.xxh32()
    for parameter in parameters:
        digest.update(repr(parameter.shape).encode())
        digest.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()


def check_same_on_all_ranks(setup: StepSetup, loose: Sequence[Tensor]) -> None:
    """Raise unless the ranks hold the same values, the first time that a parameter is met."""
    if new := [each for each in loose if not getattr(each, _CHECKED, False)]:
        digest = _digest(new)
        highest, negated_lowest = setup.all_reduce((digest, -digest), "max")
        if highest != -negated_lowest:
            shapes = ", ".join(str(list(each.shape)) for each in new[:3])
            raise errors.DistributedError(
                f"The optimizer has {len(new)} parameter(s) outside any parallelized model (of "
                f"shapes {shapes}), and they differ between the ranks, so their gradients cannot "
                "be averaged. Give their module to parallelize, or build it after set_seed and "
                "before the loop. If each rank is to train its own, use LossScaler(average=False)."
            )
        for parameter in new:
            setattr(parameter, _CHECKED, True)
