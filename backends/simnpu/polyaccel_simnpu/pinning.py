"""Pinned host memory: ordinary memory with a label, since a real allocator would take C++."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LABEL = "_is_pinned"


def _labelled(tensor: Tensor) -> Tensor:
    vars(tensor.untyped_storage())[_LABEL] = True
    return tensor


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    return _LABEL in vars(tensor.untyped_storage())


def register_pinning() -> torch.library.Library:
    """Register the kernels. They last for as long as the returned library is kept."""
    ops = torch.library.Library("aten", "IMPL")
    ops.impl("_pin_memory", lambda tensor, device=None: _labelled(tensor.clone()), "CPU")
    ops.impl("is_pinned", _is_pinned, "CPU")
    return ops


@cache
def serve_pinned_allocations() -> torch.library.Library:
    """Let `empty_strided` take `pin_memory=True`, as DDP's search for unused parameters needs.

    Small ops on the host then take up to twice as long, so this waits for a process group.
    """
    ops, op = torch.library.Library("aten", "IMPL"), torch.ops.aten.empty_strided.default
    original = torch.library.get_kernel(op, "CPU")

    def allocate(keys: Any, *args: Any, pin_memory: bool | None = None, **options: Any) -> Any:
        tensor = original.call_boxed(keys, *args, **options)
        return _labelled(tensor) if pin_memory else tensor

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        ops.impl(op, allocate, "CPU", with_keyset=True)
    return ops
