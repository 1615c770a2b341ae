"""Tells which of the arrays given to `all_gather` hold the row of a `Loader`'s filler.

A filler is one row, and so is a rank's own value, such as `loss.reshape(1)`. The loop's earlier
batches tell the two apart: only an array of samples had as many rows as the batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from polyaccel.errors import InvalidValueError
from polyaccel.job import current_batch


def _kind(position: int, array: Any) -> Hashable:
    return position, len(array.shape), str(array.dtype)


def find_fillers(arrays: Mapping[int, Any]) -> list[int]:
    """The keys of those that are a filler's row. The keys are their positions in the tree."""
    batches, reason = current_batch.possible()
    loop = current_batch.innermost()
    single = [key for key, array in arrays.items() if tuple(array.shape[:1]) == (1,)]
    if loop is not None and not reason and batches[0].rows > 1:
        for key, array in arrays.items():
            if len(array.shape):
                loop.gathered.setdefault(_kind(key, array), set()).add(key not in single)
    if not single or not any((batch.count, batch.rows) == (0, 1) for batch in batches):
        return []
    if reason or loop is None:
        raise current_batch.unknown_share(reason, "pass fill=False")
    # What is first gathered after an inner loop is that loop's result.
    are_samples = {k: loop.gathered.get(_kind(k, arrays[k]), {loop.is_latest()}) for k in single}
    if any(len(answers) > 1 for answers in are_samples.values()):
        raise InvalidValueError(
            "This rank's part of the batch is a filler, and all_gather cannot tell whether an "
            "array of one row is that filler or a value of the rank's own. Gather samples with "
            "loader.gather, or a rank's value as a scalar."
        )
    return [key for key, answers in are_samples.items() if True in answers]
