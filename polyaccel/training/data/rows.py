"""The rows of a batch that is already made: counting them, and taking some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sized
from typing import Any

import numpy as np

from polyaccel.errors import InvalidValueError
from polyaccel.plugin import Array
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.schedule import Share
from polyaccel.tree import flatten, format_path, split

_SCALARS = (type(None), int, float, complex, str, bytes)


def is_row_list(value: Any) -> bool:
    """Whether a list or tuple holds an item for each sample, as a batch's strings are held."""
    if type(value) is tuple:
        return all(framework_of(item) is None and split(item) is None for item in value)
    return type(value) is list and not any(map(framework_of, flatten(value[:1]).leaves))


def length(leaf: Any) -> int | None:
    """The rows of an array or a list; None for anything else."""
    if framework_of(leaf) is not None:
        return int(leaf.shape[0]) if len(leaf.shape) else None
    return len(leaf) if type(leaf) in (list, tuple) else None


def take(leaf: Any, indices: Array) -> Any:
    """Rows of an array or a list. Anything else is returned as it is."""
    if length(leaf) is None:
        return leaf
    if framework := framework_of(leaf):
        return framework.parallel.take(leaf, indices)
    return type(leaf)(leaf[index] for index in indices.tolist())


class Rows:
    """A batch, taken apart.

    Attributes:
        count: Its samples: the length that most of its arrays have. None if it has no length.
        is_regular: Every array has that length, and no object may hide others.
    """

    def __init__(self, batch: Any) -> None:
        self._flat = flatten(batch, is_row_list)
        leaves = self._flat.leaves
        self._lengths = [length(leaf) for leaf in leaves]
        found = Counter(rows for rows in self._lengths if rows is not None)
        opaque = [
            leaf
            for leaf, rows in zip(leaves, self._lengths, strict=True)
            if rows is None and not isinstance(leaf, _SCALARS) and framework_of(leaf) is None
        ]
        self.is_regular = len(found) == 1 and not opaque
        self.count = found.most_common(1)[0][0] if found else None
        if self.count is None and opaque:
            self.count = len(opaque[0]) if isinstance(opaque[0], Sized) else 1

    def take(self, indices: Array) -> Any:
        """A batch of these rows."""
        if not self.is_regular:
            shown = [
                f"{format_path(path)} " + (f"has {n}" if n else f"is a {type(leaf).__name__}")
                for path, leaf, n in zip(
                    self._flat.paths(), self._flat.leaves, self._lengths, strict=True
                )
            ]
            raise InvalidValueError(
                "To split or pad a batch that is already made, Loader needs as many rows in each "
                f"of its arrays, but {', '.join(shown[:6])}. Give Loader the samples, with "
                "batch_size and collate_fn; or give each rank its own batches, with "
                "presharded=True and no pad."
            )
        return self._flat.rebuild([take(leaf, indices) for leaf in self._flat.leaves])

    def copy(self) -> Any:
        """The whole batch, in memory that its maker will not write to again."""
        return self._flat.rebuild(
            [
                framework.parallel.snapshot(leaf) if (framework := framework_of(leaf)) else leaf
                for leaf in self._flat.leaves
            ]
        )


def part_of(batch: Any, share: Share, widest: int = 0) -> tuple[Any, int, int, int]:
    """A rank's part of a batch, with its real rows, all of its rows, and the batch's rows.

    Padding goes by `widest`, if the batch is smaller than that.
    """
    rows = Rows(batch)
    total = rows.count
    if not total:
        raise InvalidValueError(
            "Without batch_size, each item of the data must be a batch with at least one row, but "
            f"Loader got {batch!r:.80}. If the items are samples, pass batch_size."
        )
    indices, count = share.choose(np.arange(total), max(total, widest))
    part = rows.copy() if count == len(indices) == total else rows.take(indices)
    return part, count, len(indices), total
