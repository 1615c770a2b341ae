"""A model's parameters and buffers, each with every place that holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.layouts.values import (
    blank,
    broadcast_in_place,
    from_rank_0,
    local_of,
    offloads,
)
from polyaccel_torch.replaced import replace
from polyaccel_torch.shards import from_local, is_dtensor, own_part


@dataclass(eq=False)
class Entry:
    """One parameter or buffer. A tied one has several slots, each a module and an attribute.

    Attributes:
        original: The tensor as the user gave it, until `materialise`.
        is_saved: It is in the model's `state_dict`.
        is_unfilled: Rank 0 has no values for it.
        stays_whole: FSDP leaves this parameter alone.
    """

    name: str
    original: Any
    is_parameter: bool
    is_saved: bool
    is_unfilled: bool = False
    stays_whole: bool = False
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
    def materialise(self, setup: Setup) -> None:
        """Put this rank's part where it lives, with rank 0's values or, if it has none, NaN."""
        home = torch.device("cpu") if self.is_parameter and offloads(setup) else setup.device
        old, current, self.original = self.original, self.get(), None
        if not current.is_meta and current.device == home and not self.is_unfilled:
            broadcast_in_place(current, setup)
            return
        if old.layout is not torch.strided:  # No engine carries it, so each rank keeps its own.
            local = old.to(home)
        elif self.is_unfilled:
            local = blank(local_of(current).shape, old, home)
        else:
            local = own_part(from_rank_0(old, old, setup), current)
            local = local.to(home, copy=True, memory_format=torch.contiguous_format)
        new = from_local(current, local) if is_dtensor(current) else local
        self.set(replace(old, nn.Parameter(new, old.requires_grad)) if self.is_parameter else new)


def check_still_split(entries: list[Entry], is_own: Callable[[Any], bool]) -> None:
    """Raise if another tensor has taken a split one's place. An engine would ignore it."""
    for entry in entries:
        module, attribute = entry.slots[0]
        current = private.parameters_and_buffers(module)[0].get(attribute)
        if not is_own(current):
            raise errors.InvalidValueError(
                f"{entry.name} is sharded, and was replaced after parallelize, as pruning and "
                "functional_call do. Copy the values into it, replace its whole layer, or make "
                "the change before parallelize."
            )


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
