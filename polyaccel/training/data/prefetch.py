"""Placing batches on the device, beside the training step where the device can."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from polyaccel.devices.selection import Backend
from polyaccel.plugin.parallel import SideStream
from polyaccel.tensors.placement import to_device
from polyaccel.training.data.sources.base import Step, Steps
from polyaccel.tree import split

Placed = Iterator[tuple[Step, Any]]


def placed(reading: Steps, backend: Backend, prefetch: int | None) -> Placed:
    """Each step, with its batch on the device. `prefetch` is `Loader`'s."""
    steps = reading.steps
    if reading.are_placed:
        return ((step, step.batch) for step in steps)
    stream = None
    if prefetch != 0 and backend.supports("streams"):
        stream = backend.impl.parallel.side_stream(backend.device)
    if prefetch:
        return _ahead(steps, stream, prefetch)
    if stream is not None:
        return _overlapped(steps, stream, reading.may_read_ahead)
    return ((step, to_device(step.batch)) for step in steps)


def _ahead(steps: Iterator[Step], stream: SideStream | None, depth: int) -> Placed:
    """Start the copies of the next `depth` batches before yielding one."""
    queue: deque[Callable[[], tuple[Step, Any]]] = deque()
    # Batches are read outside the side stream, so that a dataset which itself computes on the
    # device stays in order with the training step.
    for step in steps:
        queue.append(_send(step, stream))
        if len(queue) > depth:
            yield queue.popleft()()
    while queue:
        yield queue.popleft()()


def _overlapped(steps: Iterator[Step], stream: SideStream, may_read_ahead: bool) -> Placed:
    """Copy beside the steps that are queued on the device, and one batch ahead if that is safe."""

    def settled() -> Iterator[Step]:
        for step in steps:
            yield step
            stream.settle()  # A collate_fn may fill the same pinned buffer again.

    remaining = settled()
    for step in remaining:  # The first batch does not wait for the second.
        yield _send(step, stream)()
        break
    yield from _ahead(remaining, stream, int(may_read_ahead))


def _send(step: Step, stream: SideStream | None) -> Callable[[], tuple[Step, Any]]:
    """Start the copy, and return the call that hands over its result."""
    batch = None

    def place() -> list[Any]:
        nonlocal batch
        batch = to_device(step.batch, non_blocking=True)
        return list(_moved(batch))

    def receive() -> tuple[Step, Any]:
        wait()
        return step, batch

    if stream is None:
        batch = to_device(step.batch, non_blocking=True)
        return lambda: (step, batch)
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
