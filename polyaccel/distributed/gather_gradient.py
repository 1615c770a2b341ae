"""The gradient of a gather: a row gets the sum of what every rank's loss makes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from polyaccel.base.dtypes import is_inexact
from polyaccel.job import current_batch
from polyaccel.job.calls import named
from polyaccel.plugin import Framework
from polyaccel.registry.dispatch import framework_of

_Key = TypeVar("_Key")
_ADVICE = (
    "Every rank must run backward through the rows that it gathered. If they need no gradient, "
    "detach them before the gather."
)


def floating_only(leaves: Mapping[_Key, Any]) -> dict[_Key, Any]:
    """The leaves that can have a gradient."""
    found = {}
    for key, leaf in leaves.items():
        framework = framework_of(leaf)
        dtype = None if framework is None else framework.tensors.dtype_of(leaf)
        if dtype is not None and is_inexact(dtype):
            found[key] = leaf
    return found


def with_gradients(
    own: Mapping[_Key, Any],
    gathered: Mapping[_Key, Any],
    find_starts: Callable[[], Mapping[_Key, int]],
    add_up: Callable[[list[Any]], list[Any]],
) -> dict[_Key, Any]:
    """`gathered`, with each array that has a key in `own` joined to that one in the graph.

    Args:
        own: This rank's floating arrays.
        find_starts: Gives the row at which each of them starts in its result.
        add_up: Sums arrays over the ranks.
    """

    def backward(
        shapes: dict[_Key, tuple[int, ...]], grads: Sequence[Any], share_follows: bool
    ) -> list[Any]:
        # The model multiplies this rank's gradients by its share later on, but what goes to
        # other ranks must have this rank's share, and not theirs.
        share = current_batch.share_to_apply() if share_follows else 1.0
        with named("the backward pass of a gather", _ADVICE):
            starts = find_starts()
            totals = add_up([_times(grad, share) for grad in grads])
        return [
            _times(_own_rows(total, starts[key], shape), 1 / share) if share else None
            for (key, shape), total in zip(shapes.items(), totals, strict=True)
        ]

    keys_by_framework: dict[Framework, list[_Key]] = {}
    for key, leaf in own.items():
        if framework := framework_of(leaf):
            keys_by_framework.setdefault(framework, []).append(key)
    results = dict(gathered)
    for framework, keys in keys_by_framework.items():
        keys.sort(key=repr)
        attached = framework.parallel.attach_gradient(
            [framework.collectives.densify(own[key]) for key in keys],
            [gathered[key] for key in keys],
            partial(backward, {key: tuple(own[key].shape) for key in keys}),
        )
        results.update(zip(keys, attached, strict=True))
    return results


def _times(grad: Any, factor: float) -> Any:
    return grad if grad is None or factor == 1 else grad * factor


def _own_rows(total: Any, start: int, shape: tuple[int, ...]) -> Any:
    """The part of a gathered array that came from one of this shape; None if that had no rows."""
    if total is None or shape[:1] == (0,):
        return None
    if not shape:
        return total[start]
    return total[(slice(start, start + shape[0]), *map(slice, shape[1:]))]
