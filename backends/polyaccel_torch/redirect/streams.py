"""Streams and events. All work goes to the device's own stream, where it is in order anyway."""

from __future__ import annotations

import time
from typing import Any

import torch

from polyaccel_torch.redirect.target import TARGET, note


def synchronize(device: Any = None) -> None:
    TARGET.row.synchronize(TARGET.row_index(device))


class Event:
    """A timed event waits for the device as it is recorded, and reads the host's clock."""

    def __init__(self, enable_timing: bool = False, *args: object, **options: object) -> None:
        self._is_timed = enable_timing
        self.time: float | None = None

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            synchronize()
            self.time = time.perf_counter()

    def wait(self, stream: object = None) -> None: ...

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        if self.time is None or end_event.time is None:
            raise RuntimeError("Both events must be made with enable_timing=True, and recorded.")
        return (end_event.time - self.time) * 1000


class Stream:
    """Every stream of a device is the same one."""

    def __init__(self, device: Any = None, priority: int = 0, **options: object) -> None:
        note("ignored", "side streams")
        self.device_index = TARGET.index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority

    def wait_stream(self, stream: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def synchronize(self) -> None:
        synchronize(self.device)

    def query(self) -> bool:
        synchronize(self.device)
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    @property
    def cuda_stream(self) -> int:
        raise TARGET.redirection.refusal(
            "Code that takes a raw CUDA stream", "Use torch's own ops in its place."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device_index == self.device_index

    def __hash__(self) -> int:
        return self.device_index

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *error: object) -> None: ...


def current_stream(device: Any = None) -> Stream:
    stream = Stream.__new__(Stream)
    stream.device_index, stream.priority = TARGET.index_of(device), 0
    stream.device = torch.device("cuda", stream.device_index)
    return stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...
