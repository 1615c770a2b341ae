"""A clock for timeouts, which stands still while the process is suspended."""

from __future__ import annotations

import time


class Clock:
    """Seconds since it was made. Read it often, from one thread.

    A process cannot see that it was stopped, only that much time passed between two readings. So
    no gap counts for more than `longest_gap`.
    """

    def __init__(self, longest_gap: float = 1.0) -> None:
        self.seconds = 0.0
        self._longest_gap = longest_gap
        self._read_at = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self.seconds += min(now - self._read_at, self._longest_gap)
        self._read_at = now
        return self.seconds
