"""torch's autocast, its backward pass, and the vendors' gradient scalers."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

import torch

from polyaccel.plugin import DeviceSpec, errors
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import Precision, Scaling
from polyaccel_torch import private
from polyaccel_torch.gradients import GRADIENTS

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _FullPrecision(ContextDecorator, AbstractContextManager[None]):
    """Switches an enclosing autocast off, and costs next to nothing where there is none."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._was_enabled: list[bool] = []

    def __enter__(self) -> None:
        enabled = torch.is_autocast_enabled(self._device_type)
        self._was_enabled.append(enabled)
        if enabled:
            torch.set_autocast_enabled(self._device_type, False)

    def __exit__(self, *error: object) -> None:
        if self._was_enabled.pop():
            torch.set_autocast_enabled(self._device_type, True)


class _Witness:
    """Stands in for the optimizer, to learn whether a vendor's scaler would step it.

    The real step has to wait until the ranks agree.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": list(parameters)}]
        self.stepped = False

    def step(self) -> None:
        self.stepped = True


class _VendorScaling(Scaling):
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

    def scale(self, loss: Tensor, scale: float) -> Tensor:
        # One for each step: the scale is polyaccel's, which every rank lowers alike.
        if self._scaler is None or scale != self._scale:
            self._scaler, self._scale = self._make(init_scale=scale), scale
        return self._scaler.scale(loss)

    def unscale(self, parameters: Sequence[Tensor], scale: float) -> bool:
        if all(parameter.grad is None for parameter in parameters):
            return True
        if self._scaler is None:  # A second optimizer, after the same backward pass.
            self.scale(torch.zeros((), device=parameters[0].device), scale)
        scaler, self._scaler = self._scaler, None
        witness = _Witness(parameters)
        scaler.unscale_(witness)
        scaler.step(witness)
        scaler.update()
        return witness.stepped


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `loss` writes."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if type(node).__name__ == "AccumulateGrad"]


class TorchPrecision(Precision):
    def has_autocast(self) -> bool:
        return True

    def native_dtype(self, precision: str) -> torch.dtype:
        return _DTYPES.get(precision, torch.float32)

    def autocast_device(self, row: DeviceSpec, index: int) -> str:
        name: str = row.native(index).type
        return name

    def autocast(self, device: str, precision: str) -> AbstractContextManager[object]:
        if precision in _DTYPES:
            return torch.autocast(device, _DTYPES[precision])
        if torch.compiler.is_compiling():
            return torch.autocast(device, enabled=False)
        return _FullPrecision(device)

    def scaling(self, row: DeviceSpec) -> Scaling | None:
        path = getattr(row, "scaler", None)
        return _VendorScaling(path) if path else None

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def backward_nothing(self, loss: Tensor) -> None:
        # A mean over no samples divides by 0, and 0 times its gradient is NaN.
        hooks = [leaf.register_hook(torch.zeros_like) for leaf in _leaves_of(loss)]
        try:
            super().backward_nothing(loss)
        finally:
            for hook in hooks:
                hook.remove()

    def multiply_grads(self, parameters: Sequence[Tensor], factor: float) -> None:
        with torch.no_grad():
            values = [
                private.sparse_values(grad) if grad.is_sparse else GRADIENTS.values(grad)
                for parameter in parameters
                if (grad := parameter.grad) is not None
            ]
            if values:
                private.foreach_mul_(values, factor)

    def zero_grad(self, optimizer: Any) -> None:
        if getattr(optimizer.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
            optimizer.zero_grad()
            return
        # The same work without its profiler range, which costs more than a small model's clip.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


PRECISION = TorchPrecision()
