"""Making a batch of samples, counting those that are in it, and making a batch of none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from polyaccel.errors import InvalidValueError
from polyaccel.plugin.parallel import Collate
from polyaccel.registry.dispatch import framework_of
from polyaccel.tensors.placement import to_numpy
from polyaccel.training.data.generators import GlobalGenerators
from polyaccel.training.data.rows import is_row_list, length
from polyaccel.tree import flatten, split


class Collation:
    """Collates a rank's samples, and counts those that the `collate_fn` has kept.

    A batch with fewer rows than samples may as well be packed, or have time as its first axis. So
    a sample counts as left out only if it is None, or if it makes no batch by itself either.

    Attributes:
        is_scripts_own: The script wrote `collate`, which may leave out samples or draw numbers.
    """

    def __init__(self, collate: Collate, is_scripts_own: bool) -> None:
        self.collate, self.is_scripts_own = collate, is_scripts_own
        self._has_row_per_sample: bool | None = None  # Known once a batch has had fewer rows.

    def __call__(
        self, samples: list[Any], count: int, spares: Iterable[Any] = ()
    ) -> tuple[Any, int, int]:
        """The batch, its real samples and its rows. The first `count` of `samples` are real.

        If all of them are None, the first of `spares` that is not becomes a filler.
        """
        if not self.is_scripts_own:
            return self.collate(samples), count, len(samples)
        if samples[0] is None and all(sample is None for sample in samples):
            for spare in spares:
                if spare is not None:
                    return self.collate([spare] * len(samples)), 0, len(samples)
        batch = self.collate(list(samples))
        rows = _first_length(batch)
        if rows == len(samples):
            return batch, count, rows
        kept = [sample is not None for sample in samples]
        if rows is not None and rows < sum(kept) and self._has_row_per_sample is not False:
            with GlobalGenerators().borrowed():
                alone = list(map(self._makes_a_batch, samples))
            if sum(alone) == rows:
                kept, self._has_row_per_sample = alone, True
            elif self._has_row_per_sample is None:
                self._has_row_per_sample = False
        return batch, sum(kept[:count]), sum(kept)

    def empty_batch(self, get_samples: Callable[[int], Any]) -> Any:
        """A batch of no samples. Its axis is the one on which batches of one and two differ."""
        one, two = (flatten(self.collate(get_samples(n)), is_row_list) for n in (1, 2))
        if len(one.leaves) != len(two.leaves):
            raise _no_empty_batch("its structure depends on the number of samples")
        return one.rebuild(list(map(_emptied, one.leaves, two.leaves)))

    def _makes_a_batch(self, sample: Any) -> bool:
        with suppress(Exception):  # Most fail once they have nothing left to stack.
            return bool(_first_length(self.collate([sample])))
        return False


def _first_length(batch: Any) -> int | None:
    """The rows of the first array or list in a batch; 0 for None, and None if there is none."""
    if batch is None:
        return 0
    if framework_of(batch):
        return length(batch)
    if type(batch) is list or type(batch) is tuple:
        if not (batch and framework_of(batch[0])) and is_row_list(batch):
            return len(batch)
        children: Iterable[Any] = batch
    else:
        children = node.children if (node := split(batch)) else ()
    for child in children:
        if child is not None and (rows := _first_length(child)) is not None:
            return rows
    return None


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
        f"of it: {reason}. Leave fill=True, or pass pad=True or drop_last=True."
    )
