"""torch's autocast, its backward pass, and the vendors' gradient scalers."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

import torch

from polyaccel.plugin import DeviceSpec, errors
from polyaccel.plugin.gradients import Tensor
from polyaccel.plugin.precision import DeviceScale, Growth, Precision, Reach, Scaling
from polyaccel_torch import optimizer_calls, private
from polyaccel_torch.fused import optimizers as fused_optimizers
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


class _FakeOptimizer:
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

    def _set(self, scale: float) -> None:
        # The scale is polyaccel's, which every rank lowers alike.
        if self._scaler is None:
            self._scaler = self._make(init_scale=scale)
        elif scale != self._scale:
            self._scaler.update(float(scale))
        self._scale = scale

    def scale(self, loss: Tensor, scale: float) -> Tensor:
        self._set(scale)
        return self._scaler.scale(loss)

    def unscale(self, parameters: Sequence[Tensor], scale: float) -> bool:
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


def _stored(grad: Tensor) -> Tensor:
    return private.sparse_values(grad) if grad.is_sparse else GRADIENTS.values(grad)


def _reach(loss: Tensor) -> Reach:
    if loss.grad_fn is None:
        return Reach()
    nodes: list[Any] = [loss.grad_fn]
    leaves, seen, accumulator = [], {None, loss.grad_fn}, private.ACCUMULATE_GRAD
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                if type(following) is accumulator:
                    leaves.append(following.variable)
                else:
                    nodes.append(following)
    parameters = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
    # A reentrant checkpoint builds its part of the graph during the backward pass.
    names = [cls.__name__ for cls in set(map(type, nodes))]
    return Reach(leaves, parameters, "CheckpointFunctionBackward" not in names)


def _backward_through(loss: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    hooks = [leaf.register_hook(change) for leaf in _reach(loss).leaves]
    try:
        loss.backward()
    finally:
        for hook in hooks:
            hook.remove()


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
        needed = path and getattr(row, "needs_scaler", lambda: True)()
        return _VendorScaling(str(path)) if needed else None

    def scale_loss(self, loss: Tensor, scale: Any) -> Tensor | None:
        if not isinstance(loss, torch.Tensor):
            return None
        if not isinstance(scale, float):
            scale = scale.to(loss.device)
        return (loss.float() if loss.dtype.itemsize < 4 else loss) * scale

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def backward_nothing(self, loss: Tensor) -> None:
        # A mean over no samples divides by 0, and 0 times its gradient is NaN.
        _backward_through(loss * 0, torch.zeros_like)

    def backward_share(self, loss: Tensor, share: Tensor) -> None:
        counts = share != 0

        def unless_empty(grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            grad = grad.coalesce() if grad.is_sparse else grad
            values = torch.where(counts.to(grad.device), GRADIENTS.values(grad), 0)
            return GRADIENTS.with_values(grad, values)

        _backward_through(loss * share.to(loss.device), unless_empty)

    def multiply_grads(self, parameters: Sequence[Tensor], factor: float) -> None:
        with torch.no_grad():
            values = [_stored(grad) for each in parameters if (grad := each.grad) is not None]
            if values:
                private.foreach_mul_(values, factor)

    def step_optimizer(self, optimizer: Any) -> None:
        optimizer_calls.step(optimizer)

    def zero_grad(self, optimizer: Any) -> None:
        optimizer_calls.zero_grad(optimizer)

    def reach(self, loss: Tensor) -> Reach:
        return _reach(loss)

    version = staticmethod(private.grad_version)

    def are_zero(self, grads: Sequence[Tensor]) -> Sequence[bool]:
        with torch.no_grad():
            flags = [_stored(grad).any().to(grads[0].device) for grad in grads]
        return [not flag for flag in torch.stack(flags).tolist()]

    def fill_with_zeros(self, grad: Tensor) -> None:
        grad.detach().zero_()

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def scalar(self, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(like.device, torch.float32)
        return torch.full((), value, dtype=torch.float32, device=like.device)

    def unread_weight(self, weight: Any, row: DeviceSpec) -> Tensor | None:
        if type(weight) is not torch.Tensor or weight.numel() != 1:
            return None
        if weight.device.type != row.kind or not getattr(row, "amp_kernels", False):
            return None
        size = weight.detach().reshape(()).float()
        return size.masked_fill(size < 0, math.nan)

    def can_fuse(
        self, optimizers: Sequence[Any], parameters: Sequence[Tensor], row: DeviceSpec, skips: bool
    ) -> bool:
        return fused_optimizers.can_fuse(optimizers, parameters, row, skips)

    def overflow_flag(self, norm: Tensor) -> Tensor:
        return (norm * 0).nan_to_num_(1.0).float()

    def fused_step(
        self,
        optimizers: Sequence[Any],
        norm: Tensor | float,
        divisor: Tensor | float,
        limit: float | None,
        skip: Tensor | None,
    ) -> None:
        fused_optimizers.step(optimizers, norm, divisor, limit, skip)

    def device_scale(
        self, scale: float, good_steps: float, growth: Growth, like: Tensor
    ) -> DeviceScale:
        return fused_optimizers.TorchScale(scale, good_steps, growth, like)


PRECISION = TorchPrecision()
