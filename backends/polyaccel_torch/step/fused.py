"""Steps in which torch's fused optimizers unscale, clip and skip, while the host never waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from polyaccel.plugin import DeviceSpec
from polyaccel_torch import private
from polyaccel_torch.step.optimizers import step_optimizer

_OPTIMIZERS = (optim.AdamW, optim.Adam, optim.SGD, optim.Adagrad)
_TORCHS_MODULES = ("torch.optim.", "torch.utils.")
# A kernel takes a scalar of the CPU as an argument, with no copy.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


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


def can_fuse(optimizers: Sequence[Any], grads: Sequence[Tensor], row: DeviceSpec) -> bool:
    """Whether `step` serves these optimizers."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
        if not _has_torchs_step(optimizer) or (not row.is_host and _lacks_momentum(optimizer)):
            return False
    if not getattr(row, "amp_kernels", False) or grads[0].device.type != row.kind:
        return False
    if len(optimizers) > 1:  # Each writes back what it divided, so none may share a parameter.
        listed = [id(p) for o in optimizers for group in o.param_groups for p in group["params"]]
        if len(set(listed)) < len(listed):
            return False
    return len(set(map(Tensor.get_device, grads))) == 1


def _grad_scale(norm: Tensor | float, divisor: Any, limit: float | None) -> Tensor | None:
    """The one number that both unscales and clips. None saves writing the gradients back."""
    if limit is not None and limit < math.inf:
        if isinstance(norm, Tensor):
            excess = torch.fmax(norm / limit, _ONE).float()  # 1 for a NaN too.
            return excess if isinstance(divisor, float) and divisor == 1 else excess * divisor
        if norm > limit:
            divisor *= norm / limit if limit else math.inf
    if isinstance(divisor, Tensor):
        return divisor
    if divisor == 1:
        return None
    if isinstance(norm, Tensor):
        return norm.new_full((), divisor, dtype=torch.float32)
    return torch.tensor(divisor, dtype=torch.float32, device="cpu")


def step(
    optimizers: Sequence[Any],
    norm: Tensor | float,
    divisor: Tensor | float,
    limit: float | None,
    skip: Tensor | None,
) -> None:
    """Unless `skip` is 1, step on `.grad` over `divisor`, clipped from `norm` to `limit`."""
    grad_scale = _grad_scale(norm, divisor, limit)
    for optimizer in optimizers:
        optimizer.grad_scale, optimizer.found_inf = grad_scale, skip
        try:
            step_optimizer(optimizer)
        finally:
            del optimizer.grad_scale, optimizer.found_inf
