"""Trees: any nesting of containers, with tensors and other values as leaves."""

from .traverse import Flat, flatten, format_path, map_leaves, map_once, split, too_deep

__all__ = ["Flat", "flatten", "format_path", "map_leaves", "map_once", "split", "too_deep"]
