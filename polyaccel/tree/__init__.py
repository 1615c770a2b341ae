"""Trees: any nesting of containers, with tensors and other values as leaves."""

from polyaccel.tree.traverse import (
    Flat,
    flatten,
    format_path,
    leaves_by_id,
    map_leaves,
    map_once,
    split,
    too_deep,
)

__all__ = [
    "Flat",
    "flatten",
    "format_path",
    "leaves_by_id",
    "map_leaves",
    "map_once",
    "split",
    "too_deep",
]
