"""The vendor's own gradient scaler, for a chip whose row names one."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyaccel.plugin import DeviceSpec, errors


class _FakeOptimizer:
    """Stands in for the optimizer, to learn whether a vendor's scaler would step it.

    The real step has to wait until the ranks agree.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": list(parameters)}]
        self.stepped = False

    def step(self) -> None:
        self.stepped = True


class VendorScaler:
    """Drives a `GradScaler`. Some devices flag an overflow in a register that only it can read."""

    def __init__(self, path: str) -> None:
        try:
            self._make = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise errors.PluginError(
                f"The device's row names the scaler {path!r}, which cannot be loaded ({error}). "
                "Update the vendor's package, or correct the row."
            ) from error
        self._scaler: Any = None
        self._scale = 0.0

    def _set(self, scale: float) -> None:
        # The scale is polyaccel's, which every rank lowers alike.
        if self._scaler is None:
            self._scaler = self._make(init_scale=scale)
        elif scale != self._scale:
            self._scaler.update(float(scale))
        self._scale = scale

    def scale(self, loss: Tensor, scale: float) -> Tensor:
        self._set(scale)
        scaled: Tensor = self._scaler.scale(loss)
        return scaled

    def unscale(self, parameters: Sequence[Tensor], scale: float) -> bool:
        """Divide each `.grad` by `scale`. False if the device saw an overflow."""
        if not parameters:
            return True
        if all(parameter.grad is None for parameter in parameters):
            # The other ranks wait for this one in the scaler's own all_reduce.
            parameters = [torch.zeros((), device=parameters[0].device, requires_grad=True)]
            parameters[0].grad = torch.zeros_like(parameters[0])
        if self._scaler is None:  # The loss was scaled by hand.
            self.scale(torch.zeros((), device=parameters[0].device), scale)
        self._set(scale)
        optimizer = _FakeOptimizer(parameters)
        try:
            self._scaler.unscale_(optimizer)
            self._scaler.step(optimizer)
        finally:
            self._scaler.update(float(scale))
        return optimizer.stepped


def vendor_scaler(row: DeviceSpec) -> VendorScaler | None:
    """The scaler that the row names, if this chip needs it."""
    path = getattr(row, "scaler", None)
    needed = path and getattr(row, "needs_scaler", lambda: True)()
    return VendorScaler(str(path)) if needed else None
