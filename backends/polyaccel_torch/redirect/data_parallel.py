"""`nn.DataParallel`. torch's own class runs; its CUDA transport is replaced by plain moves.

The replicas are called one after another, so each sees the part of the batch that it would on
CUDA, and the numbers are the same.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, assign, replace, wrap
from polyaccel_torch.redirect.queries import DeviceScope
from polyaccel_torch.redirect.target import TARGET, note, place


def _scatter(devices: Sequence[Any], sizes: Any, dim: int, tensor: torch.Tensor) -> Any:
    if len(devices) == 1:
        return (tensor.to(devices[0]),)
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    # Views would share one count of in-place changes, which autograd checks.
    return tuple(part.to(device, copy=True) for part, device in zip(parts, devices, strict=False))


def _gather(device: Any, dim: int, *tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(tensor).to(device) for tensor in tensors], dim)


def _copies(tensors: Sequence[torch.Tensor], devices: Sequence[Any], *size: int) -> Any:
    """As on CUDA, the first replica has the originals, so its running statistics are kept."""
    return [
        [tensor.to(device, copy=at > 0) for tensor in tensors] for at, device in enumerate(devices)
    ]


def _broadcast(devices: Sequence[Any], *tensors: torch.Tensor) -> Any:
    # A replica's weights must not be Parameters.
    return tuple(copy.view_as(copy) for copies in _copies(tensors, devices) for copy in copies)


def _apply_in_turn(
    modules: Sequence[Any], inputs: Sequence[Any], kwargs_tup: Any = None, devices: Any = None
) -> list[Any]:
    outputs = []
    for at, (module, given) in enumerate(zip(modules, inputs, strict=True)):
        args = given if isinstance(given, list | tuple) else (given,)
        with DeviceScope(devices[at] if devices else None):
            outputs.append(module(*args, **(kwargs_tup[at] if kwargs_tup else {})))
    return outputs


def install() -> None:
    parallel = torch.nn.parallel
    module = sys.modules[parallel.DataParallel.__module__]
    moves: dict[str, Function] = {"Scatter": _scatter, "Gather": _gather, "Broadcast": _broadcast}
    for name, apply in moves.items():
        getattr(private.PARALLEL_FUNCTIONS, name).apply = staticmethod(apply)
    assign(parallel.comm, "broadcast_coalesced", _copies)
    for owner in (parallel, module, sys.modules[parallel.parallel_apply.__module__]):
        assign(owner, "parallel_apply", _apply_in_turn)

    def make(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, dim, []
        if not TARGET.count():
            return
        note("redirected", "DataParallel")
        self.device_ids = [TARGET.index_of(each) for each in device_ids or range(TARGET.count())]
        first = self.device_ids[0]
        self.output_device = first if output_device is None else TARGET.index_of(output_device)
        self.src_device_obj = place(first)
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)

    replace(parallel.DataParallel, "__init__", make)

    @wrap(parallel, "data_parallel")
    def data_parallel(
        original: Function,
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        wrapper = parallel.DataParallel(module, device_ids, output_device, dim)
        return wrapper(*args, **(module_kwargs or {}))
