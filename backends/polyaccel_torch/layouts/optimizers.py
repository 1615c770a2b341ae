"""Keeps an optimizer that was made before `parallelize` training the model."""

from __future__ import annotations

import gc
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from polyaccel.plugin import errors
from polyaccel_torch.layouts.entries import Replaced, own_part
from polyaccel_torch.shards import from_local, is_dtensor

_stale = WeakTensorKeyDictionary()
_checked: WeakSet[Optimizer] = WeakSet()


def follow_parameters(replaced: list[Replaced]) -> None:
    """Give every optimizer the new parameters, and refuse a later one that has the old."""
    successors = {old: each.new for each in replaced if (old := each.old()) is not None}
    if not successors:
        return
    # torch keeps no list of optimizers. This search runs only if something holds a parameter.
    for optimizer in [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]:
        for group in vars(optimizer).get("param_groups", ()):
            for index, old in enumerate(group["params"]):
                if old in successors:
                    new = group["params"][index] = successors[old]
                    if state := optimizer.state.pop(old, None):
                        optimizer.state[new] = {k: _beside(v, new, k) for k, v in state.items()}
    if stale := {old: True for old, new in successors.items() if old is not new}:
        _stale.update(stale)
        _watch_steps()


def _beside(value: Any, parameter: Any, key: str) -> Any:
    """A slot of the optimizer's state, laid out as its parameter."""
    if key == "step" or not torch.is_tensor(value) or value.shape != parameter.shape:
        return value
    if value.is_meta:
        raise errors.InvalidValueError(
            "An optimizer has made state for parameters that had no memory. Make it after "
            "parallelize."
        )
    local = own_part(value, parameter).to(parameter.device, copy=True).contiguous()
    return from_local(parameter, local) if is_dtensor(parameter) else local


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_stale)


def _refuse_stale(optimizer: Optimizer, *arguments: object) -> None:
    if torch.compiler.is_compiling() or not _stale or optimizer in _checked:
        return
    if any(each in _stale for group in optimizer.param_groups for each in group["params"]):
        raise errors.InvalidValueError(
            "This optimizer has parameters that parallelize has replaced, so it would train "
            "nothing. Take model.parameters() after parallelize."
        )
    _checked.add(optimizer)
