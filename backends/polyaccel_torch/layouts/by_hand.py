"""Tensor parallelism that a script applies itself, whose ranks must read the same rows."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import optimizer_parameters
from polyaccel_torch.attachments import AVERAGED_BY
from polyaccel_torch.shards import is_dtensor
from polyaccel_torch.stored import Stored

_VIA_AUTOGRAD = "polyaccel_gets_gradient_from_autograd"


def checking_plain_steps(batch_parts: int) -> AbstractContextManager[object]:
    """A region in which each `optimizer.step()` makes `check_ranks_share_rows`.

    It takes torch's hook on all optimizers, since a plain loop hands polyaccel only its data. That
    is left out once a model is parallelized, and until DTensor is imported.
    """
    if AVERAGED_BY or "torch.distributed.tensor" not in sys.modules:
        return nullcontext()

    def check(optimizer: Any, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            for parameter in filter(is_dtensor, optimizer_parameters(optimizer)):
                check_ranks_share_rows(parameter, batch_parts)

    return register_optimizer_step_post_hook(check)


def check_ranks_share_rows(parameter: Any, batch_parts: int) -> None:
    """Raise if this DTensor is a split layer's, and the layer's ranks got different rows."""
    degree = parameter.device_mesh.shape[-1]
    if degree * batch_parts > dist.get_world_size() and _belongs_to_split_layer(parameter):
        raise errors.InvalidValueError(
            f"The script splits layers over {degree} ranks, which must then see the same batch. "
            "But the layout does not say so, and Loader gave them different rows. Set "
            f"POLYACCEL_PARALLEL=tensor={degree}, and pass get_mesh()['tensor'] to torch."
        )


def _belongs_to_split_layer(parameter: Any) -> bool:
    if isinstance(parameter, Stored):  # A copy of a model that parallelize has laid out.
        return False
    *outer, last = parameter.placements
    if last.is_replicate() or not all(placement.is_replicate() for placement in outer):
        return True
    # It is laid out as FSDP would. But FSDP sets a shard's gradient itself, and autograd does not.
    if _VIA_AUTOGRAD not in vars(parameter) and parameter.requires_grad:
        vars(parameter)[_VIA_AUTOGRAD] = False
        parameter.register_hook(partial(_note_gradient, vars(parameter)))
    return bool(vars(parameter).get(_VIA_AUTOGRAD))


def _note_gradient(attributes: dict[str, Any], grad: Any) -> None:
    attributes[_VIA_AUTOGRAD] = True
