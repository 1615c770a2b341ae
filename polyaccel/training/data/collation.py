"""Making a batch of samples, and a batch of none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyaccel.errors import InvalidValueError
from polyaccel.plugin.parallel import Collate
from polyaccel.registry.dispatch import framework_of
from polyaccel.tensors.placement import to_numpy
from polyaccel.training.data.rows import is_row_list
from polyaccel.tree import flatten, split


def stack(samples: list[Any]) -> Any:
    """Collate for frameworks with no way of their own: numbers stack, and the rest is listed."""
    first = samples[0]
    node = None if framework_of(first) else split(first)
    if node is None:
        if not (framework_of(first) or isinstance(first, int | float | complex)):
            return samples
        arrays = to_numpy(samples)
        shapes = {np.shape(array) for array in arrays}
        if len(shapes) > 1:
            raise InvalidValueError(
                f"Samples of shapes {min(shapes)} and {max(shapes)} cannot be stacked. Pass a "
                "collate_fn that pads them."
            )
        return np.stack(arrays)
    fields = []
    for sample in samples:
        other = split(sample)
        fields.append(dict(zip(other.keys, other.children, strict=True)) if other else {})
        if fields[-1].keys() != fields[0].keys():
            raise InvalidValueError(
                f"Samples with the keys {list(fields[0])} and {list(fields[-1])} cannot be "
                "stacked. Pass a collate_fn that joins them."
            )
    return node.rebuild([stack([field[key] for field in fields]) for key in node.keys])


def collate_columns(collate: Collate, samples: list[Mapping[str, Any]]) -> Any:
    """Collate the rows of a table, in which a list is one value and not a tuple of fields."""
    if not isinstance(samples[0], Mapping):
        return collate(samples)
    batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        first = next((leaf for value in values for leaf in flatten(value).leaves), None)
        if isinstance(values[0], Mapping):
            batch[key] = collate_columns(collate, values)
        elif framework_of(values[0]):
            batch[key] = collate(values)
        elif isinstance(first, int | float) and not any(value is None for value in values):
            try:
                batch[key] = np.array(values)
            except ValueError:
                raise InvalidValueError(
                    f"The lists in the column {key!r} differ in length, and cannot be stacked. "
                    "Pass a collate_fn that pads them."
                ) from None
        else:
            batch[key] = values
    return batch


def empty_batch(one: Any, two: Any) -> Any:
    """A batch of no samples. Its axis is the one on which batches of `one` and `two` differ."""
    single, double = flatten(one, is_row_list), flatten(two, is_row_list)
    if len(single.leaves) != len(double.leaves):
        raise _no_empty_batch("its structure depends on the number of samples")
    return single.rebuild(
        [_emptied(*pair) for pair in zip(single.leaves, double.leaves, strict=True)]
    )


def _emptied(one: Any, two: Any) -> Any:
    if type(one) in (list, tuple):
        return one[:0] if len(one) != len(two) else one
    if one is None or isinstance(one, str | int | float):
        return one
    if framework_of(one) is None:
        raise _no_empty_batch(f"it holds a {type(one).__name__}")
    small, large = tuple(one.shape), tuple(two.shape)
    if small and len(small) == len(large):
        sizes = list(zip(small, large, strict=True))
        if small == large:  # It has no row for each sample.
            return one
        if axes := [axis for axis, (a, b) in enumerate(sizes) if b == 2 * a > 0]:
            return one[(slice(None),) * min(axes, key=small.__getitem__) + (slice(0),)]
    raise _no_empty_batch(f"an array has the shape {small} for one sample, and {large} for two")


def _no_empty_batch(reason: str) -> InvalidValueError:
    return InvalidValueError(
        "This batch has fewer samples than there are ranks, and Loader cannot make an empty part "
        f"of it: {reason}. Pass fill=True, pad=True or drop_last=True."
    )
