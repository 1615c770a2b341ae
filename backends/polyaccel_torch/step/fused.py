"""Steps in which torch's fused optimizers unscale, clip and skip, while the host never waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from polyaccel.plugin import DeviceSpec
from polyaccel_torch import private
from polyaccel_torch.step.accumulation import as_scalar
from polyaccel_torch.step.optimizers import step_optimizer
from polyaccel_torch.step.private import foreach_div

_OPTIMIZERS = (optim.AdamW, optim.Adam, optim.SGD, optim.Adagrad)
_TORCHS_MODULES = ("torch.optim.", "torch.utils.")
# A kernel takes a scalar of the CPU as an argument, with no copy.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_LARGEST = torch.finfo(torch.float32).max


def _has_torchs_step(optimizer: Any) -> bool:
    """Whether nothing of the user's could see the gradients before they are unscaled."""
    if not isinstance(optimizer, _OPTIMIZERS):
        return False
    # torch wraps the `step` of each class in use, and a scheduler wraps the instance's.
    # A wrapper copies `__module__`, so only its globals say whose it is.
    step: Any = optimizer.step
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith(_TORCHS_MODULES):
            return False
        step = getattr(step, "__wrapped__", None)
    return not private.has_step_pre_hooks(optimizer)


def _lacks_momentum(optimizer: Any) -> bool:
    """A first step of fused SGD that is skipped leaves its momentum uninitialised."""
    return any(
        parameter.grad is not None and not optimizer.state.get(parameter)
        for group in optimizer.param_groups
        if group.get("momentum")
        for parameter in group["params"]
    )


def can_fuse(
    optimizers: Sequence[Any], grads: Sequence[Tensor], row: DeviceSpec, on_host: bool
) -> bool:
    """Whether `step` serves these optimizers."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
        if not _has_torchs_step(optimizer) or (not on_host and _lacks_momentum(optimizer)):
            return False
    is_offloaded = on_host and not row.is_host
    if not (
        is_offloaded or (getattr(row, "amp_kernels", False) and grads[0].device.type == row.kind)
    ):
        return False
    if len(optimizers) > 1:  # Each writes back what it divided, so none may share a parameter.
        listed = [id(p) for o in optimizers for group in o.param_groups for p in group["params"]]
        if len(set(listed)) < len(listed):
            return False
    return len(set(map(Tensor.get_device, grads))) == 1


def overflow_flag(norm: Tensor) -> Tensor:
    """A float32 scalar: 0 if `norm` is finite, and otherwise 1."""
    return (norm * 0).nan_to_num_(1.0).float()


def scale_on_host(norm: float, divisor: float, limit: float | None) -> Tensor | None:
    """The one number that both unscales and clips. None saves writing the gradients back."""
    if limit is not None and norm > limit:
        divisor *= norm / limit if limit else math.inf
    return None if divisor == 1 else torch.tensor(divisor, dtype=torch.float32, device="cpu")


def scale_on_device(norm: Tensor, divisor: Any, limit: float | None) -> tuple[Any, Tensor]:
    """That number for a `norm` that is not read, and the `overflow_flag`."""
    is_one = isinstance(divisor, float) and divisor == 1
    if limit is None or limit > _LARGEST:
        return None if is_one else as_scalar(divisor, norm), overflow_flag(norm)
    # One launch serves both: the second is 0, or a NaN if the norm is not finite.
    ratio, zero = foreach_div([norm, norm], [limit, math.inf])
    excess = torch.fmax(ratio, _ONE).float()  # 1 for a NaN too.
    return excess if is_one else excess * divisor, zero.nan_to_num_(1.0).float()


def step(optimizers: Sequence[Any], grad_scale: Tensor | None, skip: Tensor | None) -> None:
    """Step on `.grad` over `grad_scale`, unless `skip` is 1."""
    for optimizer in optimizers:
        optimizer.grad_scale, optimizer.found_inf = grad_scale, skip
        try:
            step_optimizer(optimizer)
        finally:
            del optimizer.grad_scale, optimizer.found_inf
