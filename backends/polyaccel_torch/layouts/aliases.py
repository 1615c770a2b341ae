"""Lets `kept = weight.data; weight.data = other` leave the old values in `kept`, as torch does.

FSDP gathers from the memory that a parameter's shard had at first. So a parameter keeps its memory,
and it is the tensors detached from it that move.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

# For each storage, by id, the local parts of the tensors that were detached onto it.
_DETACHED: WeakKeyDictionary[torch.UntypedStorage, WeakValueDictionary[int, torch.Tensor]]
_DETACHED = WeakKeyDictionary()


@torch.no_grad()
def note_detached(alias: Any) -> None:
    local = alias.to_local()
    _DETACHED.setdefault(local.untyped_storage(), WeakValueDictionary())[id(local)] = local


@torch.no_grad()
def set_data(tensor: Any, values: torch.Tensor) -> None:
    """Give a DTensor other values, and leave its old ones to whatever shares its memory."""
    own = tensor.to_local()
    detached = _DETACHED.get(own.untyped_storage(), WeakValueDictionary())
    if isinstance(values, type(tensor)) and id(values.to_local()) in detached:
        return  # The end of `weight.data += x`.
    detached.pop(id(own), None)
    if not isinstance(tensor, nn.Parameter):
        own.data = own.clone()
    elif detached:
        old = own.clone()
        for local in detached.values():
            local.data = old
        _DETACHED[old.untyped_storage()] = _DETACHED.pop(own.untyped_storage())
    tensor.copy_(values)
