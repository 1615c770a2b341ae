"""Trees: any nesting of containers, with tensors and other values as leaves."""

from polyaccel.tree.traverse import (
    MAX_DEPTH,
    Flat,
    Path,
    flatten,
    format_path,
    map_leaves,
    map_once,
    split,
    too_deep,
)

__all__ = [
    "MAX_DEPTH",
    "Flat",
    "Path",
    "flatten",
    "format_path",
    "map_leaves",
    "map_once",
    "split",
    "too_deep",
]
