"""An optimizer's `zero_grad` without its profiler range, and its `step` too unless it is watched.

On the host, the step's range is 7% of a small model's step, and the other costs more than its clip.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from polyaccel_torch import private

# The code of the wrapper in which torch runs a step's hooks and marks it for the profiler.
_HOOKS_AND_PROFILER = Optimizer.profile_hook_step(print).__code__


def step(optimizer: Any) -> None:
    given = optimizer.step
    scheduled = private.is_schedulers_wrapper(given)
    method = getattr(given, "__wrapped__" if scheduled else "__func__", None)
    if (
        torch.compiler.is_compiling()
        or getattr(method, "__code__", None) is not _HOOKS_AND_PROFILER
        or method is not getattr(type(optimizer), "step", None)  # A wrapper may lend another's.
        or private.is_profiling()
        or private.has_step_pre_hooks(optimizer)
        or private.has_step_post_hooks(optimizer)
    ):
        given()
        return
    if scheduled:
        private.tell_scheduler_of_step(optimizer)
    type(optimizer).step.__wrapped__(optimizer)


def zero_grad(optimizer: Any) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
