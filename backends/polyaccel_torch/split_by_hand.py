"""Notices tensor parallelism that a script applies itself, whose ranks must share their data."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from polyaccel_torch.shards import is_dtensor

_degrees: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


@cache
def watch() -> None:
    register_module_parameter_registration_hook(_note)


def _note(module: nn.Module, name: str, parameter: Any) -> None:
    if not is_dtensor(parameter):
        return
    # By its placement alone, a layer that is split looks like one that FSDP shards.
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(
        "torch.distributed.tensor.parallel"
    ):
        frame = frame.f_back
    if frame and type(module).__hash__ is object.__hash__:
        _degrees[module] = parameter.device_mesh.size()


def forget(layer: nn.Module) -> None:
    """`parallelize` split this layer, and not the script."""
    _degrees.pop(layer, None)


def tensor_degree() -> int:
    """The number of ranks over which a live layer is split; 1 if there is none."""
    return next(iter(_degrees.values()), 1) if _degrees else 1
