"""The loss scale in torch: applying it, and keeping it on the device for steps that never wait."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from polyaccel.plugin import errors
from polyaccel.plugin.precision import Cell, StepSetup
from polyaccel_torch import private
from polyaccel_torch.fused.device import is_capturing
from polyaccel_torch.step.accumulation import Number
from polyaccel_torch.step.vendor import VendorScaler


class MovableCell(Cell):
    """A number on the host, until `move` makes it a tensor. Reading it then waits."""

    _highest = math.inf

    def read(self) -> float:
        return float(self._value)

    def unread(self) -> Number:
        return self._value

    def write(self, value: Any) -> None:
        if isinstance(self._value, Tensor):
            self._value.fill_(min(float(value), self._highest))  # A graph may point at it.
        else:
            self._value = float(value)

    def move(self, tensor: Tensor, highest: float = math.inf) -> None:
        value, self._value, self._highest = self._value, tensor, highest
        self.write(value)


class LossScale:
    """One scaler's scale.

    Attributes:
        enabled: Whether losses are scaled.
        vendor: The scaler that this chip needs for that, if any.
    """

    def __init__(self, setup: StepSetup) -> None:
        self._growth = setup.growth
        self._scale: Any = setup.cells[0]
        self._good_steps: Any = setup.cells[1]
        self.enabled = False
        self.vendor: VendorScaler | None = None

    def current(self, *, frozen: bool = False) -> Number:
        """The scale, without a wait. A `frozen` one is safe from later updates."""
        scale = self._scale.unread() if self.enabled else 1.0
        return scale.clone() if frozen and isinstance(scale, Tensor) else scale

    def apply(self, loss: Tensor, scale: Number) -> Tensor:
        """`loss` times `scale`, in 32 bits or more: the product of an fp16 loss would overflow."""
        if not self.enabled:
            return loss
        loss = loss.float() if loss.dtype.itemsize < 4 else loss
        if self.vendor:
            return self.vendor.scale(loss, scale)
        return loss * (scale.to(loss.device) if isinstance(scale, Tensor) else float(scale))

    def update_on_device(self, overflow: Tensor, empty: Tensor | None) -> None:
        """Count a step. The flags are float32 0 or 1, and an `empty` step changes nothing."""
        growth, interval = self._growth, math.ceil(self._growth.interval)
        if not isinstance(self._scale.unread(), Tensor):
            if is_capturing(overflow.device):
                raise errors.UnsupportedError(
                    "A graph would reset this LossScaler at each replay. Take a few steps before "
                    "the capture, as torch also needs, so that the scale is on the device."
                )
            self._scale.move(overflow.new_empty((), dtype=torch.float32))
            # torch's kernel grows the scale when the count equals the interval, and not above it.
            self._good_steps.move(overflow.new_empty((), dtype=torch.int32), interval - 1)
        scale, good_steps = self._scale.unread(), self._good_steps.unread()
        if empty is not None:
            good_steps.sub_(empty.int())
        private.update_scale_(scale, good_steps, overflow, growth.factor, growth.backoff, interval)
        scale.clamp_(growth.lowest, growth.highest)
