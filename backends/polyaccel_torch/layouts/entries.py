"""A model's parameters and buffers, each with every place that holds it, and their values."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.shards import from_local, is_dtensor

# The bits of a NaN that a copy keeps, and that any arithmetic turns into another NaN.
_SIGNALLING_NANS = {
    torch.float32: (torch.int32, 0x7FA00000),
    torch.bfloat16: (torch.int16, 0x7FA0),
    torch.float16: (torch.int16, 0x7D00),
}


class Replaced(NamedTuple):
    """A parameter that the model no longer has, if it is still alive, and the one in its place."""

    old: weakref.ref[torch.Tensor]
    new: torch.Tensor


@dataclass(eq=False)
class Entry:
    """One parameter or buffer. A tied one has several slots, each a module and an attribute.

    Attributes:
        original: The tensor as the user gave it, until `materialise`.
        is_saved: It is in the model's `state_dict`.
        is_unfilled: Rank 0 has no values for it.
    """

    name: str
    original: Any
    is_parameter: bool
    is_saved: bool
    is_unfilled: bool = False
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)

    def get(self, slot: int = 0) -> Any:
        module, attribute = self.slots[slot]
        return private.parameters_and_buffers(module)[not self.is_parameter][attribute]

    def set(self, tensor: torch.Tensor) -> None:
        for module, attribute in self.slots:
            setattr(module, attribute, tensor)

    def describe(self) -> str:
        tensor = self.original
        frozen = ", frozen" if self.is_parameter and not tensor.requires_grad else ""
        return f"{self.name} ({tensor.dtype}{list(tensor.shape)}{frozen})"

    def empty_out(self) -> None:
        """Put a meta parameter in the model, in place of this one."""
        if self.is_parameter:
            old = self.original
            empty = torch.empty(old.shape, dtype=old.dtype, device="meta")
            self.set(nn.Parameter(empty, old.requires_grad))

    @torch.no_grad()
    def materialise(self, setup: Setup) -> Replaced | None:
        """Put this rank's part on the device, with rank 0's values or, if it has none, NaN."""
        old, current, self.original = self.original, self.get(), None
        if not current.is_meta and current.device == setup.device and not self.is_unfilled:
            _broadcast_in_place(current, setup)
            return None
        if old.layout is not torch.strided:  # No engine carries it, so each rank keeps its own.
            local = old.to(setup.device)
        elif self.is_unfilled:
            local = _blank(local_of(current).shape, old, setup.device)
        else:
            local = own_part(from_rank_0(old, old, setup), current)
            local = local.to(setup.device, copy=True, memory_format=torch.contiguous_format)
        new = from_local(current, local) if is_dtensor(current) else local
        if not self.is_parameter:
            self.set(new)
            return None
        new = nn.Parameter(new, old.requires_grad)
        vars(new).update(vars(old))
        self.set(new)
        return Replaced(weakref.ref(old), new)


def find_entries(model: nn.Module) -> list[Entry]:
    found: dict[int, Entry] = {}
    for path, module in model.named_modules():
        parameters, buffers = private.parameters_and_buffers(module)
        for attribute, tensor in (parameters | buffers).items():
            if tensor is None:
                continue
            if id(tensor) not in found:
                name = f"{path}.{attribute}".lstrip(".")
                is_saved = attribute not in private.unsaved_buffers(module)
                found[id(tensor)] = Entry(name, tensor, attribute in parameters, is_saved)
            found[id(tensor)].slots.append((module, attribute))
    return list(found.values())


def can_be_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _blank(shape: torch.Size, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    if like.dtype in _SIGNALLING_NANS:
        integer, bits = _SIGNALLING_NANS[like.dtype]
        return torch.full(shape, bits, dtype=integer, device=device).view(like.dtype)
    return torch.full(shape, math.nan if can_be_nan(like) else 0, dtype=like.dtype, device=device)


def was_computed_on(blank: torch.Tensor) -> bool:
    """Whether arithmetic has written to a tensor of NaN since `materialise` made it."""
    if blank.dtype not in _SIGNALLING_NANS:
        return False
    integer, bits = _SIGNALLING_NANS[blank.dtype]
    return bool((blank.view(integer) != bits).any())


def local_of(tensor: Any) -> torch.Tensor:
    """The memory that this rank holds of a tensor."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return local


def own_part(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of `whole`, if it is laid out as `like`."""
    if not is_dtensor(like):
        return whole
    mesh = like.device_mesh
    # Tensor parallelism, the last axis, cuts first; FSDP then cuts what it left.
    for axis in reversed(range(mesh.ndim)):
        if (dim := getattr(like.placements[axis], "dim", None)) is not None:
            length = whole.shape[dim]
            step = -(-length // mesh.size(axis))
            start = min(step * mesh.get_local_rank(axis), length)
            whole = whole.narrow(dim, start, min(step, length - start))
    return whole


def reaches_device(setup: Setup) -> bool:
    """Whether torch.distributed can send tensors that lie on the device."""
    return setup.row.is_host or setup.row.collectives not in (None, "gloo")


def from_rank_0(values: torch.Tensor | None, like: torch.Tensor, setup: Setup) -> torch.Tensor:
    """Rank 0's `values`, which have the shape and the dtype of `like`, on every rank."""
    device = setup.device if reaches_device(setup) else "cpu"
    if setup.rank == 0 and values is not None:
        whole = values.detach().to(device).contiguous()
    else:
        whole = torch.empty(like.shape, dtype=like.dtype, device=device)
    if setup.ranks > 1 and whole.numel():
        dist.broadcast(whole.view(-1).view(torch.int8), 0)  # Every engine carries int8.
    return whole


def _broadcast_in_place(tensor: torch.Tensor, setup: Setup) -> None:
    if setup.ranks > 1 and tensor.layout is torch.strided:
        whole = from_rank_0(tensor, tensor, setup)
        if setup.rank:
            # An expanded buffer holds each value once.
            index = tuple(slice(None if step else 1) for step in tensor.stride())
            tensor[index].copy_(whole[index])
