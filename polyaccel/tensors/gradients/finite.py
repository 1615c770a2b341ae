"""Whether, and where, a tree holds a NaN or an infinity."""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from polyaccel import tree
from polyaccel.base.tracing import untraced
from polyaccel.errors import InvalidTypeError, UnsupportedError
from polyaccel.plugin.gradients import Gradients, Tensor
from polyaccel.registry import dispatch
from polyaccel.tensors.gradients import rules
from polyaccel.tensors.gradients.inputs import (
    GradSet,
    ParamGrads,
    TreeGrads,
    describe,
    open_parameters,
    part_of,
)


def _by_framework(given: Any, flat: tree.Flat) -> tuple[list[TreeGrads], list[int]]:
    """The floating tensors of each framework, and where Python's own numbers are not finite."""
    groups: dict[type, tuple[Gradients, list[int]]] = {}
    numbers = []
    for position, leaf in enumerate(flat.leaves):
        part = part_of(leaf)
        if part is None:
            if isinstance(leaf, (float, complex)) and not cmath.isfinite(leaf):
                numbers.append(position)
        elif part.kind(leaf) in ("real", "complex"):
            groups.setdefault(type(part), (part, []))[1].append(position)
        elif not hasattr(leaf, "shape"):
            raise InvalidTypeError(
                f"{describe(flat, position)} does not hold its gradients. Pass the gradients, "
                "or its variables."
            )
    return [TreeGrads(part, given, flat, at) for part, at in groups.values()], numbers


def _is_finite(found: GradSet) -> Tensor:
    part = found.part
    if part is None or not found.grads:
        return np.True_
    if found.own_clip:
        return found.own_clip(math.inf, 2.0) < math.inf
    # The largest magnitude is finite exactly when every element is. A sum could overflow.
    return rules.norm_of(part, found.grads, math.inf) < math.inf


def _nonfinite(found: GradSet) -> list[int]:
    """Indices into `found.grads`, for one wait on the device."""
    part = found.part
    if part is None or not found.grads:
        return []
    if found.is_traced():
        raise UnsupportedError(
            "find_nonfinite has to read the values, and a compiler is tracing them. Use "
            "all_finite here, or return the tree and call find_nonfinite on the result."
        )
    flags = part.run(rules.finite_flags, None, [part.canonical(grad) for grad in found.grads])
    framework = dispatch.framework_of(flags)
    assert framework is not None
    return [index for index, finite in enumerate(framework.tensors.to_host(flags)) if not finite]


def nonfinite_paths(found: GradSet) -> list[str]:
    """The paths of the gradients that hold a NaN or an infinity."""
    indices = _nonfinite(found)
    paths = found.paths() if indices else []
    return [paths[index] for index in indices]


@untraced
def all_finite(tree: Any) -> Tensor:
    """Whether no leaf holds a NaN or an infinity, as a native boolean scalar.

    Of a torch module, an optimizer or parameters, the `.grad` is checked. Leaves that are not
    floating or complex count as finite.
    """
    opened = open_parameters(tree)
    if isinstance(opened, ParamGrads):
        return _is_finite(opened)
    sets, numbers = _by_framework(*opened)
    if not sets:
        return np.bool_(not numbers)
    # One framework gives the answer. A traced one has to, since it cannot be read.
    main = next((found for found in sets if found.is_traced()), sets[0])
    others = not numbers and all(_is_finite(found) for found in sets if found is not main)
    verdict = _is_finite(main)
    return verdict if others else verdict & False


@untraced
def find_nonfinite(tree: Any) -> list[str]:
    """The paths, such as `encoder.layers[0].weight`, of what fails `all_finite`.

    It waits for the device once. With sharded gradients every rank must call it.
    """
    opened = open_parameters(tree)
    if isinstance(opened, ParamGrads):
        return nonfinite_paths(opened)
    return _paths_in_tree(*opened)


def _paths_in_tree(given: Any, flat: tree.Flat) -> list[str]:
    sets, positions = _by_framework(given, flat)
    positions += [found.positions[index] for found in sets for index in _nonfinite(found)]
    paths = flat.paths() if positions else []
    return [tree.format_path(paths[position]) for position in sorted(positions)]
