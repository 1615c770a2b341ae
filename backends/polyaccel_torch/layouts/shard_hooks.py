"""Makes a split model's parameters `ShardedWeight`s, and keeps their gradients laid out alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from polyaccel_torch import private
from polyaccel_torch.layouts.gathering import mean_in_shards, weigh_gradients_by
from polyaccel_torch.layouts.shard_reads import ShardedWeight, marked

_REGISTER_HOOK: Any = torch.Tensor.register_hook  # Behind FSDP, the method refuses.


def gather_when_read(parameters: Iterable[Any], share_to_apply: Callable[[], float]) -> None:
    """Let code outside the engine's hooks use these parameters as ordinary ones."""
    weigh_gradients_by(share_to_apply)
    private.allow_foreach(ShardedWeight)
    for parameter in parameters:
        if isinstance(marked(parameter), ShardedWeight) and parameter.requires_grad:
            with private.without_subclasses():
                like = torch.empty_like(parameter, device="meta")
            _REGISTER_HOOK(parameter, partial(_laid_out, like, parameter.device))
            parameter.register_post_accumulate_grad_hook(_mark_gradient)


def _laid_out(like: Any, device: torch.device, grad: Any) -> Any:
    """A gradient, laid out as its parameter. An embedding's is not, nor an autograd Function's."""
    if grad is None or getattr(grad, "placements", None) == like.placements:
        return grad
    if isinstance(grad, DTensor):
        return grad.redistribute(placements=like.placements)
    return mean_in_shards(grad, like, device)


def _mark_gradient(parameter: Any) -> None:
    """A compiled optimizer's guards read the gradient's class, without calling `grad`."""
    marked(parameter.grad)
