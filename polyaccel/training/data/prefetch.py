"""Placing batches on the device, beside the training step where the device can."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from polyaccel.devices.selection import get_backend
from polyaccel.plugin.parallel import SideStream
from polyaccel.tensors.placement import to_device
from polyaccel.training.data.sources.base import BatchPart, LoopParts
from polyaccel.tree import split

PartsOnDevice = Iterator[tuple[BatchPart, Any]]


def to_selected_device(reading: LoopParts, prefetch: int | None) -> PartsOnDevice:
    """Each part, and its batch on the device. `prefetch` is `Loader`'s."""
    parts, backend = reading.parts, get_backend()
    if reading.are_on_device:
        return ((part, part.batch) for part in parts)
    stream = None
    if prefetch != 0 and backend.supports("streams"):
        stream = backend.impl.parallel.side_stream(backend.device)
    if prefetch:
        return _ahead(parts, stream, prefetch)
    if stream is not None:
        return _overlapped(parts, stream, reading.may_read_ahead)
    return ((part, to_device(part.batch)) for part in parts)


def _ahead(parts: Iterator[BatchPart], stream: SideStream | None, depth: int) -> PartsOnDevice:
    """Start the copies of the next `depth` batches before yielding one."""
    queue: deque[Callable[[], tuple[BatchPart, Any]]] = deque()
    # Batches are read outside the side stream, so that a dataset which itself computes on the
    # device stays in order with the training step.
    for part in parts:
        queue.append(_send(part, stream))
        if len(queue) > depth:
            yield queue.popleft()()
    while queue:
        yield queue.popleft()()


def _overlapped(
    parts: Iterator[BatchPart], stream: SideStream, may_read_ahead: bool
) -> PartsOnDevice:
    """Copy beside the steps that are queued on the device, and one batch ahead if that is safe."""

    def settled() -> Iterator[BatchPart]:
        for part in parts:
            yield part
            stream.settle()  # A collate_fn may fill the same pinned buffer again.

    remaining = settled()
    for part in remaining:  # The first batch does not wait for the second.
        yield _send(part, stream)()
        break
    yield from _ahead(remaining, stream, int(may_read_ahead))


def _send(part: BatchPart, stream: SideStream | None) -> Callable[[], tuple[BatchPart, Any]]:
    """Start the copy, and return the call that hands over its result."""
    batch = None

    def place() -> list[Any]:
        nonlocal batch
        batch = to_device(part.batch, non_blocking=True)
        return list(_moved(batch))

    def receive() -> tuple[BatchPart, Any]:
        wait()
        return part, batch

    if stream is None:
        batch = to_device(part.batch, non_blocking=True)
        return lambda: (part, batch)
    wait = stream.send(place)
    return receive


def _moved(value: Any) -> Iterator[Any]:
    """The leaves that `to_device` may have made: a container's items, and its attributes too."""
    node = split(value)
    if node is None:
        yield value
        return
    for child in node.children:
        yield from _moved(child)
    for name, extra in getattr(value, "__dict__", {}).items():
        if not name.startswith("_") and name != "data" and name not in node.keys:
            yield from _moved(extra)
