"""Warnings on the logger "polyaccel"."""

import logging
from functools import lru_cache

from polyaccel.errors import printable


@lru_cache(1024)
def warn_once(message: str) -> None:
    """Log a warning that a loop would otherwise repeat at every step or save."""
    logging.getLogger("polyaccel").warning("%s", printable(message))
