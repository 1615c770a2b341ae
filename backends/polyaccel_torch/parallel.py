"""Batches, and the side stream that copies them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from polyaccel.plugin import Array, DeviceSpec
from polyaccel.plugin.parallel import Backward, Indexer, LoaderSettings, Parallel, SideStream
from polyaccel.plugin.seeding import Seeding
from polyaccel_keras import guard_keras_loop
from polyaccel_torch import loaders, upload

# The dtypes that torch can view and that to_device leaves as they are.
_VIEWABLE = frozenset(
    np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32")
)
# Each step that the host is ahead of the device keeps a batch in the device's memory.
_MAX_STEPS_AHEAD = 3
_HOLDS_NO_TENSOR = (type(None), int, float, complex, str, bytes, np.ndarray, np.generic, PurePath)
_streams: dict[tuple[int, torch.device], SideStream] = {}


def _view_on(array: Any, device: torch.device) -> torch.Tensor | None:
    """`array` as a plain tensor on `device`, if that takes no copy."""
    if type(array) is torch.Tensor:
        here = array.device == device or (array.is_cpu and device.type == "cpu")
        return array if here and array.layout is torch.strided else None
    if (
        device.type == "cpu"
        and type(array) is np.ndarray
        and array.dtype in _VIEWABLE
        and array.flags.carray
    ):
        return torch.from_numpy(array)
    return None


def _rows_for(source: torch.Tensor, indices: Array) -> torch.Tensor:
    """Indices into `source`, in 32 bits where they fit, since a device may lack int64."""
    return torch.from_numpy(indices.astype(np.int32) if len(source) < 2**31 else indices)


def _take_pinned(source: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if source.nbytes // len(source) * len(rows) <= upload.SMALL_BYTES:
        return source.index_select(0, rows)  # Small tensors are packed into one buffer later.
    shape = (len(rows), *source.shape[1:])
    pinned = torch.empty(shape, dtype=source.dtype, device="cpu", pin_memory=True)
    return torch.index_select(source, 0, rows, out=pinned)


def _pinned_indexer(arrays: Sequence[Any]) -> Indexer | None:
    host = torch.device("cpu")
    sources = [tensor for array in arrays if (tensor := _view_on(array, host)) is not None]
    if len(sources) < len(arrays) or any(t.requires_grad or t.is_quantized for t in sources):
        return None
    return lambda indices: [_take_pinned(t, torch.from_numpy(indices)) for t in sources]


class TorchSideStream(SideStream):
    """One for each device, like the allocator's cache of this stream's memory."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device = module, device
        self._stream = module.Stream(device)
        self._has_opaque_leaves = False
        self._copied: Any = None
        self._steps: deque[Any] = deque()

    def send(self, place: Callable[[], list[Any]]) -> Callable[[], None]:
        if self._has_opaque_leaves:
            # record_stream cannot reach the tensors inside an object, so their memory may be
            # reused, by any later loop, only after the steps queued so far.
            self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            leaves = place()
        copied = self._copied = self._stream.record_event()
        tensors = []
        for leaf in leaves:
            if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
                if leaf.device == self._device:
                    tensors.append(leaf)
            elif not isinstance(leaf, _HOLDS_NO_TENSOR):
                self._has_opaque_leaves = True

        def receive() -> None:
            consumer = self._module.current_stream(self._device)
            consumer.wait_event(copied)
            for tensor in tensors:
                # Or the allocator would give this memory to a later copy as soon as the batch
                # is dropped, while the step that reads it is still queued.
                tensor.record_stream(consumer)

        return receive

    def settle(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
        self._steps.append(self._module.current_stream(self._device).record_event())
        if len(self._steps) > _MAX_STEPS_AHEAD:
            self._steps.popleft().synchronize()


class _Collective(torch.autograd.Function):
    """Gives results that are computed already a place in the graph."""

    @staticmethod
    def forward(ctx: Any, results: Any, needed: list[bool], backward: Any, *inputs: Any) -> Any:
        ctx.find_gradients, ctx.needed = backward, needed
        ctx.layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        outputs = tuple(result.clone() for result in results)  # A view could not be written to.
        ctx.mark_non_differentiable(
            *(o for o, is_n in zip(outputs, needed, strict=True) if not is_n)
        )
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        wanted = [grad if needed else None for grad, needed in zip(grads, ctx.needed, strict=True)]
        found = ctx.find_gradients(wanted, True)
        own = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(found, ctx.layouts, strict=True)
        ]
        return None, None, None, *own


class TorchParallel(Parallel):
    collate = staticmethod(loaders.collate)

    def take(self, tensor: Any, indices: Array) -> Any:
        return tensor.index_select(0, _rows_for(tensor, indices).to(tensor.device))

    def indexer(
        self, arrays: Sequence[Any], row: DeviceSpec, device: Any, *, pinned: bool = False
    ) -> Indexer | None:
        if pinned:
            return _pinned_indexer(arrays)
        sources = [tensor for array in arrays if (tensor := _view_on(array, device)) is not None]
        if len(sources) < len(arrays):
            return None
        on_host = row.is_host
        # Without streams (mps), an unfinished copy may read the indices once they are freed.
        non_blocking = row.supports("streams", device.index or 0)

        def index(indices: Array) -> list[Any]:
            if on_host:
                rows = torch.from_numpy(indices)
            else:
                rows = _rows_for(sources[0], indices).to(device, non_blocking=non_blocking)
            return [source.index_select(0, rows) for source in sources]

        return index

    @contextmanager
    def guard_split_loop(self, parts: int) -> Iterator[None]:
        from polyaccel_torch.layouts.by_hand import checking_plain_steps

        with guard_keras_loop(), checking_plain_steps(parts):
            yield

    def open_loader(self, settings: LoaderSettings) -> LoaderSettings:
        return loaders.open_loader(settings)

    def host_generator(self, value: Any = None) -> Seeding | None:
        value = torch.default_generator if value is None else value
        return loaders.TorchGenerator(value) if isinstance(value, torch.Generator) else None

    def enter_worker(self, index: int, count: int, seed: int, data: Any) -> Callable[[], bool]:
        return loaders.enter_worker(index, count, seed, data)

    def reduce_tensor(self, tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        return loaders.reduce_tensor(tensor)

    def side_stream(self, device: Any) -> SideStream | None:
        module = torch.get_device_module(device.type)
        key = id(module), device
        if key not in _streams:
            _streams[key] = TorchSideStream(module, device)
        return _streams[key]

    def attach_gradient(
        self, inputs: Sequence[Any], results: Sequence[Any], backward: Backward
    ) -> Sequence[Any]:
        needed = [tensor.requires_grad for tensor in inputs]
        if not (torch.is_grad_enabled() and any(needed)):
            return results
        apply: Callable[..., Sequence[Any]] = _Collective.apply
        return apply(results, needed, backward, *inputs)

    def number(self, tensor: Any) -> float | None:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_floating_point()
        if is_plain and not tensor.dim() and not torch.compiler.is_compiling():
            return float(tensor.item())
        return None

    def snapshot(self, tensor: Any) -> Any:
        return tensor.detach().clone()


PARALLEL = TorchParallel()
