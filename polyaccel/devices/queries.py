"""Waiting for, timing and describing the selected device."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polyaccel.devices.selection import backend_of, get_backend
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


def synchronize(device: object = None) -> None:
    """Wait for all the work queued on the selected device, or on one named as for `get_device`."""
    backend = backend_of(device)
    backend.row.synchronize(backend.index)


def empty_cache() -> None:
    """Give the framework's cached memory back to the selected device, if it keeps any."""
    backend = get_backend()
    backend.row.empty_cache(backend.index)


def memory_stats(device: object = None) -> MemoryStats:
    """A device's memory in bytes, by default the selected one's. What it does not say is None."""
    backend = backend_of(device)
    return backend.row.memory_stats(backend.index)


def device_info(device: object = None) -> DeviceInfo:
    """A device's name, size and capabilities; by default the selected one's."""
    backend = backend_of(device)
    return DeviceInfo(
        backend.framework,
        backend.kind,
        backend.index,
        backend.row.device_name(backend.index),
        backend.row.memory_stats(backend.index).total,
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
