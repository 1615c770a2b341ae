"""Which axes of the mesh split each array of a model."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from polyaccel.plugin import errors
from polyaccel_jax.meshes import is_key

_log = logging.getLogger("polyaccel")
_SPLITTING_AXES = ("shard", "tensor")
# A smaller vector costs more to gather than its copies cost to keep.
_LARGE = 2**16
_EXAMPLE = '{"up.kernel": (None, "tensor"), "down.kernel": ("tensor", None)}'

# For each axis of an array, the mesh's axes that split it.
_Axes = list[tuple[str, ...]]


def _as_axes(entries: Sequence[Any]) -> _Axes:
    return [() if e is None else tuple(e) if isinstance(e, tuple | list) else (e,) for e in entries]


def _read_plan(plan: object) -> dict[str, _Axes]:
    if plan is None:
        return {}
    if not isinstance(plan, Mapping):
        raise errors.InvalidTypeError(f"In JAX, plan maps names to axes, as in {_EXAMPLE}.")
    rules = {}
    for pattern, entries in plan.items():
        if not (isinstance(pattern, str) and isinstance(entries, tuple | list | PartitionSpec)):
            raise errors.InvalidTypeError(
                f"plan gives {entries!r} for {pattern!r}. In JAX it maps a pattern of names to an "
                f"entry for each axis of the array, as in {_EXAMPLE}."
            )
        rules[pattern] = _as_axes(list(entries))
        names = [name for axis in rules[pattern] for name in axis]
        if any(name not in _SPLITTING_AXES or names.count(name) > 1 for name in names):
            raise errors.InvalidValueError(
                f"plan gives {entries!r} for {pattern!r}. Use None, and each of "
                f"{' and '.join(map(repr, _SPLITTING_AXES))} at most once."
            )
    return rules


def _matches(name: str, pattern: str) -> bool:
    """A pattern may fit the end of a name, and so an optimizer's slots follow their parameter."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def _present_axes(leaf: Any, mesh: Mesh) -> _Axes | None:
    """How the array is split already, if it lies on this mesh."""
    sharding = getattr(leaf, "sharding", None)
    if getattr(sharding, "mesh", None) not in (mesh, mesh.abstract_mesh):
        return None
    axes = _as_axes(list(leaf.sharding.spec))
    return axes + [()] * (len(leaf.shape) - len(axes))


def _add_shard(name: str, shape: Sequence[int], axes: _Axes, degree: int) -> None:
    """Put "shard" on the longest free axis that it divides."""
    is_large = math.prod(shape) >= _LARGE
    if degree == 1 or any("shard" in axis for axis in axes) or not (len(shape) > 1 or is_large):
        return
    free = [i for i, axis in enumerate(axes) if not axis and shape[i] % degree == 0]
    if free:
        axes[max(free, key=shape.__getitem__)] = ("shard",)
    elif is_large:
        _log.warning(
            "%s is not sharded: shard=%d divides no free axis of its shape %s. Pad one to a "
            "multiple.",
            *(name, degree, tuple(shape)),
        )


def _sharding(name: str, shape: Sequence[int], axes: _Axes, mesh: Mesh) -> NamedSharding:
    entries: list[Any] = []
    for length, names in zip(shape, axes, strict=True):
        if length % (degree := math.prod(mesh.shape[axis] for axis in names)):
            raise errors.InvalidValueError(
                f"plan splits an axis of {name}, of length {length}, over {degree} devices "
                f"({', '.join(names)}). Choose a degree that divides it, or another axis."
            )
        entries.append(tuple(axis for axis in names if mesh.shape[axis] > 1) or None)
    # As jit spells the shardings of its results. Any other spelling would compile a step twice.
    while entries and entries[-1] is None:
        entries.pop()
    return NamedSharding(mesh, PartitionSpec(*entries))


def shardings(leaves: Sequence[tuple[str, Any]], plan: object, mesh: Mesh) -> list[NamedSharding]:
    """A sharding for each named array: the plan's axes or its present ones, and then "shard"."""
    rules = _read_plan(plan)
    unused, result, splits_layers = set(rules), [], False
    for name, leaf in leaves:
        shape = leaf.shape
        fitting = [p for p, axes in rules.items() if len(axes) == len(shape) and _matches(name, p)]
        unused.difference_update(fitting)
        axes = list(rules[fitting[0]]) if fitting else _present_axes(leaf, mesh)
        axes = axes or [()] * len(shape)
        if not is_key(leaf):
            _add_shard(name, shape, axes, mesh.shape["shard"])
        splits_layers |= any("tensor" in axis for axis in axes)
        result.append(_sharding(name, shape, axes, mesh))
    for pattern in sorted(unused):
        near = [(name, leaf) for name, leaf in leaves if _matches(name, pattern)] or leaves
        listed = ", ".join(f"{name} {tuple(leaf.shape)}" for name, leaf in near[:8])
        raise errors.InvalidValueError(
            f"plan's {pattern!r} names no array with {len(rules[pattern])} axes. There are: "
            f"{listed}{', ...' * (len(near) > 8)}."
        )
    degree = mesh.shape["tensor"]
    if degree > 1 and not splits_layers and any(len(leaf.shape) > 1 for _, leaf in leaves):
        raise errors.InvalidValueError(
            f"The layout has tensor={degree}, but nothing says how to split the layers. Pass "
            f"parallelize a plan, such as {_EXAMPLE}, or set POLYACCEL_PARALLEL=shard."
        )
    return result
