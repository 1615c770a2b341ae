"""Placing batches on the device before they are asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from polyaccel.devices.selection import Backend
from polyaccel.plugin.parallel import SideStream
from polyaccel.tensors.placement import to_device
from polyaccel.tree import flatten


def prefetched(batches: Iterator[Any], backend: Backend, depth: int) -> Iterator[Any]:
    """Each batch on the device, with the copies of the next `depth` already under way."""
    stream = None
    if backend.supports("streams"):
        stream = backend.impl.parallel.side_stream(backend.device)
    queue: deque[Callable[[], Any]] = deque()
    # Batches are read outside the side stream, so that a dataset which itself computes on the
    # device stays in order with the training step.
    for batch in batches:
        queue.append(_send(batch, stream))
        if len(queue) > depth:
            yield queue.popleft()()
    while queue:
        yield queue.popleft()()


def _send(batch: Any, stream: SideStream | None) -> Callable[[], Any]:
    """Start the copy, and return the call that hands over its result."""

    def place() -> list[Any]:
        nonlocal batch
        batch = to_device(batch, non_blocking=True)
        return flatten(batch).leaves

    def receive() -> Any:
        wait()
        return batch

    if stream is None:
        batch = to_device(batch, non_blocking=True)
        return lambda: batch
    wait = stream.send(place)
    return receive
