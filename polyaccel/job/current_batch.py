"""The batch that the script is working on, for all that must weigh or mask it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class CurrentBatch:
    """This rank's part of the batch that a `Loader` last yielded.

    Attributes:
        count: The real samples in this part. They are its first rows.
        rows: Its rows, with fillers and padding.
        total: The real samples in all parts together.
        ranks: The number of parts.
        weight_was_read: The script has read `loader.weight`, and so applies it itself.
    """

    count: int
    rows: int
    total: int
    ranks: int
    weight_was_read: bool = False

    @property
    def weight(self) -> float:
        """This part's size over the average part's."""
        return self.count * self.ranks / self.total


_current: CurrentBatch | None = None
_share_is_applied = False


def get() -> CurrentBatch | None:
    """The current batch; None outside a `Loader`'s loop."""
    return _current


def publish(batch: CurrentBatch | None) -> None:
    """Make `batch` the current one."""
    global _current
    _current = batch


@contextmanager
def share_applied() -> Iterator[None]:
    """A region for a backward pass whose loss has been given its share already."""
    global _share_is_applied
    before, _share_is_applied = _share_is_applied, True
    try:
        yield
    finally:
        _share_is_applied = before


def share_to_apply() -> float:
    """What the gradients of the running backward pass still have to be multiplied by."""
    if _share_is_applied or _current is None or _current.weight_was_read:
        return 1.0
    return _current.weight
