"""Waiting for, timing and describing the selected device."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polyaccel.devices.selection import get_backend
from polyaccel.plugin import CAPABILITIES, MemoryStats


@dataclass(frozen=True)
class DeviceInfo:
    """The selected device. `name` and `total_memory` (bytes) are None where it does not say."""

    framework: str
    kind: str
    index: int
    name: str | None
    total_memory: int | None
    capabilities: tuple[str, ...]


@dataclass
class Timing:
    """What `timer` yields. `seconds` is NaN until the block ends."""

    seconds: float = float("nan")


def synchronize() -> None:
    """Wait for all the work queued on the selected device."""
    backend = get_backend()
    backend.row.synchronize(backend.index)


def empty_cache() -> None:
    """Give the framework's cached memory back to the selected device, if it keeps any."""
    backend = get_backend()
    backend.row.empty_cache(backend.index)


def memory_stats() -> MemoryStats:
    """The selected device's memory, in bytes. What it does not report is None."""
    backend = get_backend()
    return backend.row.memory_stats(backend.index)


def device_info() -> DeviceInfo:
    """The selected device's name, size and capabilities."""
    backend = get_backend()
    return DeviceInfo(
        backend.framework,
        backend.kind,
        backend.index,
        backend.row.device_name(backend.index),
        memory_stats().total,
        tuple(sorted(filter(backend.supports, CAPABILITIES))),
    )


@contextmanager
def timer() -> Iterator[Timing]:
    """Time a block, with the work that it queues on the device and none from before it."""
    timing = Timing()
    synchronize()
    start = time.perf_counter()
    yield timing
    synchronize()
    timing.seconds = time.perf_counter() - start
