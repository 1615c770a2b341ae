"""Parameters that stay whole in a split model: those that FSDP or the plan leaves out.

Optimizers and checkpoints need them to be DTensors like the rest, and the model's code needs
plain tensors. So they are replicated DTensors, except while their module runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from polyaccel.plugin.layouts import AXES
from polyaccel_torch import private
from polyaccel_torch.layouts.entries import Entry
from polyaccel_torch.layouts.swapping import Swap, swap_while_running


@private.eagerly  # Compiled, it would give an unused parameter a gradient of zeros.
def _as_plain(kind: str, sum_over: Any, parameter: Any) -> Any:
    """`sum_over` is a mesh, if each of its ranks has only a part of the gradient."""
    local = parameter.to(kind).to_local()
    if sum_over is not None and local.requires_grad:
        local.register_hook(partial(_sum, sum_over.get_group()))
    return local


def _sum(group: Any, grad: torch.Tensor) -> torch.Tensor:
    total = grad.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def axes_in_use(mesh: Any) -> tuple[str, ...]:
    """The axes that the parameters of a split model lie on."""
    replicate, shard, tensor = (size > 1 for size in mesh.shape)
    used = (replicate, replicate or shard, tensor)  # HSDP needs both of its axes.
    return tuple(axis for axis, is_used in zip(AXES, used, strict=True) if is_used)


def replicate_rest(
    model: nn.Module,
    entries: list[Entry],
    blocks: list[nn.Module],
    summed: set[nn.Module],
    mesh: Any,
) -> None:
    """Replicate the parameters that neither the plan nor FSDP will make DTensors of."""
    own: dict[nn.Module, list[Swap]] = {}
    for entry in entries:
        parameter = entry.get()
        if not entry.is_parameter or isinstance(parameter, DTensor):
            continue
        if not entry.stays_whole and mesh["tensor"].size() == 1:
            continue
        over = mesh[axes_in_use(mesh)] if entry.stays_whole else mesh["tensor"]
        whole = DTensor.from_local(parameter.detach(), over, [Replicate()] * over.ndim)
        entry.set(nn.Parameter(whole, parameter.requires_grad))
        for module, name in entry.slots:
            summed_over = mesh["tensor"] if module in summed else None
            as_plain = partial(_as_plain, mesh.device_type, summed_over)
            store = private.parameters_and_buffers(module)[0]
            own.setdefault(module, []).append(Swap(store, name, as_plain))
    boundaries = set(blocks)

    def reachable(module: nn.Module) -> Iterator[Swap]:
        """A module's code may read its children's parameters, short of another block's."""
        yield from own.get(module, ())
        for child in module.children():
            if child not in boundaries:
                yield from reachable(child)

    for module in model.modules():
        swap_while_running(module, list(reachable(module)))
