"""Data parallelism for a device whose tensors no engine carries, such as mps and xla.

DistributedDataParallel cannot serve there even with a hook, because it also sends its own
bookkeeping as tensors on the model's device.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.attachments import AVERAGED_BY

AVERAGERS: WeakKeyDictionary[torch.nn.Module, HostAverager] = WeakKeyDictionary()


def _can_thaw(parameter: torch.Tensor) -> bool:
    is_ordinary = type(parameter) is torch.nn.Parameter and not parameter.is_inference()
    return is_ordinary and parameter.is_floating_point()


class HostAverager:
    """Averages a model's gradients through the host at the end of each backward pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        layouts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(layouts, [(t.shape, t.dtype, t.requires_grad) for t in tensors])
        for rank, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise errors.DistributedError(
                    f"Rank {rank}'s model has other parameters or buffers than rank 0's. Build "
                    "the same model on every rank."
                )
        with torch.no_grad():
            for tensor in tensors:
                host = tensor.detach().cpu().contiguous()
                dist.broadcast(host.view(-1).view(torch.uint8), 0)
                tensor.copy_(host)
        self._parameters = [p for p in model.parameters() if p.requires_grad or _can_thaw(p)]
        AVERAGED_BY.update(dict.fromkeys(map(id, self._parameters), self))
        self._enabled = True
        self._queued_for = -1
        for parameter in self._parameters:
            is_trained = parameter.requires_grad  # A frozen one takes no hook, but keeps one.
            parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            parameter.requires_grad_(is_trained)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._enabled = self._enabled, False
        try:
            yield
        finally:
            self._enabled = before

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        backward = private.current_backward_id()
        if self._enabled and backward != self._queued_for:
            self._queued_for = backward
            private.after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        parameters = [p for p in self._parameters if p.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        has_grad = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32)
        # Joined on the device, so that a lazy one runs its graph once and not for each tensor.
        flat = torch.cat([grad.reshape(-1) for grad in grads])
        host = torch.cat([flat.cpu(), has_grad])
        dist.all_reduce(host)
        means = (host[: len(flat)] / dist.get_world_size()).to(flat.device)
        parts = means.split([grad.numel() for grad in grads])
        anywhere = host[len(flat) :].ne(0).tolist()
        for parameter, grad, part, used in zip(parameters, grads, parts, anywhere, strict=True):
            if used:
                parameter.grad = grad.copy_(part.view(grad.shape))
