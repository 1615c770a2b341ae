"""Tensor parallelism that a script applies itself, whose ranks must read the same rows."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from polyaccel.plugin import errors

_VIA_AUTOGRAD = "polyaccel_gets_gradient_from_autograd"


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
    *outer, last = parameter.placements
    if last.is_replicate() or not all(placement.is_replicate() for placement in outer):
        return True
    # It is laid out as FSDP would. But FSDP sets a shard's gradient itself, and autograd does not.
    if _VIA_AUTOGRAD not in vars(parameter) and parameter.requires_grad:
        vars(parameter)[_VIA_AUTOGRAD] = False
        parameter.register_post_accumulate_grad_hook(_note_gradient)
    return bool(vars(parameter).get(_VIA_AUTOGRAD))


def _note_gradient(parameter: Any) -> None:
    vars(parameter)[_VIA_AUTOGRAD] = True
