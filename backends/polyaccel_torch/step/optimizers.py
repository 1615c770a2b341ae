"""Checking, stepping and clearing the optimizers that a step is given.

On the host, torch's profiler range around `step` is 7% of a small model's step, and the one around
`zero_grad` costs more than its clip. So both are skipped where nothing can see them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import is_optimizer, optimizer_parameters
from polyaccel_torch import private
from polyaccel_torch.step import notes

# The code of the wrapper in which torch runs a step's hooks and marks it for the profiler.
_HOOKS_AND_PROFILER = Optimizer.profile_hook_step(print).__code__


@functools.lru_cache(maxsize=64)
def _needs_closure(method: Any) -> bool:
    if not inspect.isfunction(method):
        return False
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return True
    except ValueError:  # It has no signature to read.
        pass
    return False


def check_optimizers(optimizer: Any) -> Sequence[Any]:
    """The optimizers that `LossScaler.step` was given, if it can step them."""
    optimizers = optimizer if isinstance(optimizer, (list, tuple)) else (optimizer,)
    for each in optimizers or (optimizer,):
        if not (is_optimizer(each) and hasattr(each, "zero_grad")):
            raise errors.InvalidTypeError(
                f"step needs a torch optimizer or a list of them, not {type(each).__name__}. A "
                "wrapper needs param_groups, step and zero_grad."
            )
        method = getattr(each.step, "__func__", None) or getattr(type(each), "step", None)
        if _needs_closure(method):
            raise errors.UnsupportedError(
                f"{type(each).__name__}.step needs a closure, so it cannot go through "
                "LossScaler.step. Call optimizer.step(closure) yourself, and in the closure call "
                "optimizer.zero_grad(), scaler.backward(loss) and scaler.unscale(optimizer). Use "
                "fp32 or bf16, since such a step cannot be skipped."
            )
    return optimizers


def optimizers_in(given: Any) -> Sequence[Any]:
    """The optimizers that `LossScaler.unscale` was given; none for parameters or gradients."""
    items = given if isinstance(given, (list, tuple)) else (given,)
    return items if all(map(is_optimizer, items)) else ()


def parameters_of(optimizers: Sequence[Any]) -> list[Tensor]:
    """Their parameters, in order. One that is listed twice comes twice."""
    parameters: list[Tensor] = []
    for optimizer in optimizers:
        parameters += optimizer_parameters(optimizer)
    return parameters


def step_optimizer(optimizer: Any) -> None:
    """`optimizer.step()`, without its profiler range unless something watches it."""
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
    """`optimizer.zero_grad()`, without its profiler range."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        notes.write(parameters_of([optimizer]), notes.Note(notes.ZEROED))  # If it keeps buffers.
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
