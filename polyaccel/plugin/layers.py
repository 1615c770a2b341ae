"""Moved to `files`."""

from polyaccel.plugin.files import Layers

__all__ = ["Layers"]
