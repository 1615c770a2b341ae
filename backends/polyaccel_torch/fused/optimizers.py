"""Steps in which torch's fused optimizers unscale, clip and skip, while the host never waits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from polyaccel.plugin import DeviceSpec, errors
from polyaccel.plugin.precision import Cell, DeviceScale, Growth
from polyaccel_torch import optimizer_calls, private

_OPTIMIZERS = (optim.AdamW, optim.Adam, optim.SGD, optim.Adagrad)
_TORCHS_MODULES = ("torch.optim.", "torch.utils.")
# A kernel takes a scalar of the CPU as an argument, with no copy.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def is_capturing(device: torch.device) -> bool:
    """Whether the device's work is being recorded into a graph."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return asks is not None and bool(asks())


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


def _would_keep_garbage(optimizer: Any) -> bool:
    """A first step of fused SGD that is skipped leaves its momentum uninitialised."""
    return any(
        parameter.grad is not None and not optimizer.state.get(parameter)
        for group in optimizer.param_groups
        if group.get("momentum")
        for parameter in group["params"]
    )


def can_fuse(
    optimizers: Sequence[Any], parameters: Sequence[Tensor], row: DeviceSpec, skips: bool
) -> bool:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
        if not _has_torchs_step(optimizer) or (skips and _would_keep_garbage(optimizer)):
            return False
    if not getattr(row, "amp_kernels", False) or parameters[0].device.type != row.kind:
        return False
    if len(optimizers) > 1:  # Each writes back what it divided, so none may share a parameter.
        listed = [id(p) for o in optimizers for group in o.param_groups for p in group["params"]]
        if len(set(listed)) < len(listed):
            return False
    return len(set(map(Tensor.get_device, parameters))) == 1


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
    grad_scale = _grad_scale(norm, divisor, limit)
    for optimizer in optimizers:
        optimizer.grad_scale, optimizer.found_inf = grad_scale, skip
        try:
            optimizer_calls.step(optimizer)
        finally:
            del optimizer.grad_scale, optimizer.found_inf


class _TensorCell(Cell):
    def __init__(self, tensor: Tensor, highest: float) -> None:
        super().__init__(tensor)
        self._highest = highest

    def read(self) -> float:
        return float(self._value)

    def write(self, value: float) -> None:
        self._value.fill_(min(value, self._highest))  # In place, for a graph that points at it.


class TorchScale(DeviceScale):
    def __init__(self, scale: float, good_steps: float, growth: Growth, like: Tensor) -> None:
        if is_capturing(like.device):
            raise errors.UnsupportedError(
                "A graph would reset this LossScaler at each replay. Take a few steps before the "
                "capture, as torch also needs, so that the scale is on the device."
            )
        self._growth = growth
        self.tensor = like.new_empty((), dtype=torch.float32)
        self._good_steps = like.new_empty((), dtype=torch.int32)
        # torch's kernel grows the scale when the count equals the interval, and not above it.
        most_steps = math.ceil(growth.interval) - 1
        self.cells = _TensorCell(self.tensor, math.inf), _TensorCell(self._good_steps, most_steps)
        self.cells[0].write(scale)
        self.cells[1].write(good_steps)

    def update(self, overflow: Tensor, empty: Tensor | None) -> None:
        growth = self._growth
        if empty is not None:
            self._good_steps.sub_(empty.int())
        interval = math.ceil(growth.interval)
        private.update_scale_(
            self.tensor, self._good_steps, overflow, growth.factor, growth.backoff, interval
        )
        self.tensor.clamp_(growth.lowest, growth.highest)
