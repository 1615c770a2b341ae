"""Finding the installed plugins, without importing any."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

FRAMEWORK_GROUP = "polyaccel.frameworks"
DEVICE_GROUP = "polyaccel.devices"


@cache
def entry_points() -> tuple[EntryPoint, ...]:
    """The installed plugins of every kind, from one scan of the packages' metadata."""
    from importlib import metadata

    found = metadata.entry_points()
    groups = (FRAMEWORK_GROUP, DEVICE_GROUP, "polyaccel.launchers")
    return tuple(point for group in groups for point in found.select(group=group))
