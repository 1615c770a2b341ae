"""Repeats a read from a server after a fault that may pass."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PAUSES = (0.2, 0.6, 2.0, 5.0)
"""The seconds before each further attempt."""
_LONGEST_PAUSE = 60.0

logger = logging.getLogger("polyaccel")


class PassingError(OSError):
    """A fault that may pass. `retry_after` is the pause that the server asked for, in seconds."""

    def __init__(self, reason: str, location: str, retry_after: float = 0) -> None:
        super().__init__(errno.EIO, reason, location)
        self.retry_after = retry_after


def with_retries(read: Callable[[], T]) -> T:
    """The result of `read`, which is called again while it raises `PassingError`."""
    for pause in PAUSES:
        try:
            return read()
        except PassingError as error:
            wait = max(pause, min(error.retry_after, _LONGEST_PAUSE))
            level = logging.WARNING if wait > 1 else logging.INFO
            logger.log(level, "Trying again in %.1f s: %r", wait, str(error))
            time.sleep(wait)
    return read()
