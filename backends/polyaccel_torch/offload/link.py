"""Carries weights to a device, and their gradients back."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from polyaccel.plugin import DeviceSpec

_BUFFER_BYTES = 8 << 20  # There are four, so 32 MiB are pinned at most, whatever the model's size.


class Link:
    """For a device without streams: each copy is complete when it returns.

    Attributes:
        window: How many bytes may be under way in each direction.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.window = 0

    def upload(self, host: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """A copy on the device, and the call to make before each use of it."""
        return host.to(self.device), lambda: None

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host. It has its values once it has been given to `complete`."""
        return tensor.to("cpu")

    def complete(self, host: Tensor) -> None:
        """Wait for the values of what `download` gave."""


class _PinnedBuffer:
    """Pinned memory, and the event after which the device no longer uses it."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.event: Any = None

    def like(self, piece: Tensor) -> Tensor:
        if self.event is not None:
            self.event.synchronize()
        if len(self._bytes) < piece.nbytes:
            size = 1 << (piece.nbytes - 1).bit_length()  # torch rounds pinned sizes up to this.
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu").pin_memory()
        return self._bytes[: piece.nbytes].view(piece.dtype)


def _pieces(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching stretches of the memory of two dense tensors with equal strides."""
    count, step = source.numel(), _BUFFER_BYTES // source.element_size()
    flat = [tensor.as_strided((count,), (1,)) for tensor in (source, target)]
    if 0 < count <= step:
        yield flat[0], flat[1]
    for start in range(0, count, step) if count > step else ():
        yield flat[0][start : start + step], flat[1][start : start + step]


def _with_target(source: Tensor, device: torch.device | str) -> tuple[Tensor, Tensor]:
    target = torch.empty_like(source, device=device)
    if target.stride() != source.stride():  # It has gaps, or is expanded.
        source = torch.empty_like(source).copy_(source)
    return source, target


class StreamLink(Link):
    """Copies through pinned buffers, on a stream for each direction, while the device computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module: Any = torch.get_device_module(device.type)
        self._up, self._down = self._module.Stream(device), self._module.Stream(device)
        self._up_buffers = deque(_PinnedBuffer() for _ in range(2))
        self._down_buffers = deque(_PinnedBuffer() for _ in range(2))
        # Autograd works on one thread for the device, and on another for the host.
        self._up_lock, self._down_lock = threading.Lock(), threading.Lock()
        self._uploads: deque[tuple[int, Any]] = deque()  # Each with the work queued before it.
        self._downloads: dict[int, tuple[Tensor, Tensor, Any]] = {}

    def _work_so_far(self) -> Any:
        return self._module.current_stream(self.device).record_event()

    def upload(self, host: Tensor) -> tuple[Tensor, Callable[[], None]]:
        with self._up_lock:
            # A weight's memory is free only when the device has used it, so stay near the device.
            self._uploads.append((host.nbytes, self._work_so_far()))
            while sum(size for size, _ in self._uploads) > self.window + host.nbytes:
                self._uploads.popleft()[1].synchronize()
            with self._module.stream(self._up):
                host, copy = _with_target(host, self.device)
                for source, target in _pieces(host, copy):
                    self._up_buffers.rotate()
                    buffer = self._up_buffers[0]
                    target.copy_(buffer.like(source).copy_(source), non_blocking=True)
                    buffer.event = self._up.record_event()
            copied = self._up.record_event()

        def before_use() -> None:
            stream = self._module.current_stream(self.device)
            stream.wait_event(copied)
            copy.record_stream(stream)

        return copy, before_use

    def download(self, tensor: Tensor) -> Tensor:
        tensor, host = _with_target(tensor.resolve_conj(), "cpu")
        computed = self._work_so_far()
        with self._down_lock:
            while sum(each.nbytes for each, *_ in self._downloads.values()) >= self.window > 0:
                self._carry(next(iter(self._downloads)))
            self._downloads[id(host)] = tensor, host, computed
        return host

    def complete(self, host: Tensor) -> None:
        with self._down_lock:
            if id(host) in self._downloads:
                self._carry(id(host))

    def _carry(self, key: int) -> None:
        """The host empties one buffer while the device fills the other."""
        tensor, host, computed = self._downloads.pop(key)
        self._down.wait_event(computed)
        filled: deque[tuple[Tensor, Tensor, Any]] = deque()

        def empty_oldest() -> None:
            pinned, target, event = filled.popleft()
            event.synchronize()
            target.copy_(pinned)

        for source, target in _pieces(tensor, host):
            if len(filled) == len(self._down_buffers):
                empty_oldest()
            self._down_buffers.rotate()
            with self._module.stream(self._down):
                pinned = self._down_buffers[0].like(source).copy_(source, non_blocking=True)
            filled.append((pinned, target, self._down.record_event()))
        while filled:
            empty_oldest()


@cache
def link_to(row: DeviceSpec, device: torch.device) -> Link:
    """The one link to a device, which all of its offloaded models share."""
    has_streams = all(row.supports(c, device.index or 0) for c in ("streams", "pinned_memory"))
    return StreamLink(device) if has_streams else Link(device)
