"""The batch that the script is working on, for all that must weigh or mask it.

The rule: it is the batch that a running loop over a `Loader` last yielded. Three things put that in
doubt, and the rest of this module notices them:

- Loops side by side, as under `zip`: another loop has yielded a batch that nothing has used yet.
- Reading ahead: the loop runs in another thread, or the script still holds an earlier batch.
- Kept batches, as under `list` or `cycle`: no loop runs, but the script holds a loop's arrays.

A doubt never picks another share. If all the batches in question are split alike, it does not
matter which is meant. If they are not, the reader gets an error.
"""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from polyaccel.errors import InvalidValueError

_SIDE_BY_SIDE = "several Loaders have yielded one, as under zip"
_READ_AHEAD = "the Loader is read ahead of the step, by a wrapper or a thread"
KEPT = "the script has kept batches of a loop that is over, as list() and cycle() do"

_Arrays = list[weakref.ref[Any]]


@dataclass(eq=False, slots=True)
class CurrentBatch:
    """This rank's part of the batch that a `Loader` last yielded.

    Attributes:
        count: The real samples in this part. They are its first rows.
        rows: Its rows, with fillers and padding.
        total: The real samples in all parts together.
        ranks: The number of parts.
        may_be_filled: If the parts differ, one may have a filler or padding. Alike on all ranks.
        weight_was_read: The script has read `loader.weight`, and so applies it itself.
        awaits_step: It is a micro-batch whose gradient waits for the optimizer's step.
        find_total: Set where a `collate_fn` may have left out samples on another rank. It asks
            the ranks for the true `total`, so all of them must read such a batch, or none.
    """

    count: int
    rows: int
    total: int
    ranks: int
    may_be_filled: bool = False
    weight_was_read: bool = False
    awaits_step: bool = False
    find_total: Callable[[int], int] | None = None

    @property
    def weight(self) -> float:
        """This part's size over the average part's."""
        return self.count * self.ranks / self.total if self.total else 0.0

    def settle(self) -> None:
        """Make `total` exact."""
        if self.find_total is not None:
            self.total, self.find_total = self.find_total(self.count), None

    @property
    def split(self) -> tuple[int, int, int, int] | None:
        """What tells this share from another; None for equal parts with only real rows."""
        if self.count == self.rows and self.count * self.ranks == self.total:
            return None
        return self.count, self.rows, self.total, self.ranks


class BatchLoop:
    """One loop over a `Loader`, from `iter()` on. Times are ticks of a common counter.

    Attributes:
        first: The first batch that it yielded.
        batch: The last.
        taken: How many it has yielded.
        is_used: A backward pass, a metric or an evaluation has used `batch`.
        may_be_ahead: It had yielded several batches before one was read. The script has skipped
            them, or reads ahead. None until one is read.
        is_read_ahead: And the script still held an earlier batch at the last reading; or the loop
            runs in the background.
        gathered: What `all_gather` has learned of the arrays in this loop.
        by_split: The last of its batches with each `split`.
    """

    def __init__(self) -> None:
        self.batch: CurrentBatch | None = None
        self.taken = 0
        self.is_running, self.is_used, self.is_read_ahead = True, False, False
        self.first: CurrentBatch | None = None
        self.may_be_ahead: bool | None = None
        self.gathered: dict[Hashable, set[bool]] = {}
        self.began = self.yielded = self.yielded_before = next(_clock)
        self.by_split: dict[tuple[int, int, int, int] | None, CurrentBatch] = {}
        self._thread = 0
        self._first_arrays: _Arrays = []
        self._earlier_arrays: _Arrays = []
        self._last_arrays: _Arrays = []

    def __getstate__(self) -> dict[str, Any]:
        """For a copy of a `Loader`."""
        return vars(BatchLoop()) | {"is_running": False}

    def follow(self, last: BatchLoop) -> None:
        """Go on from the `Loader`'s last loop, whose end may be read ahead together with this."""
        if last.may_be_ahead and not last.is_used and last.batch is not None:
            self.may_be_ahead, self._last_arrays = True, last._last_arrays
            self.by_split[last.batch.split] = last.batch

    def publish(self, batch: CurrentBatch) -> None:
        """Make `batch` the current one."""
        global _has_padded, _last_yield, _running
        _has_padded |= 0 < batch.count < batch.rows
        self.batch = self.by_split[batch.split] = batch
        self.first = self.first or batch
        if self._last_arrays:
            self._earlier_arrays, self._last_arrays = self._last_arrays, []
        self.taken += 1
        self.is_used, self._thread = False, threading.get_ident()
        self.yielded_before = self.yielded
        self.yielded = _last_yield = next(_clock)
        if not _running or _running[-1] is not self:
            with _lock:
                _running = [*(loop for loop in _running if loop is not self), self]

    def watch(self, arrays: Iterable[Any]) -> None:
        """Note `batch`'s arrays, to tell later whether the script still holds it."""
        for array in arrays:
            with suppress(TypeError):
                self._last_arrays.append(weakref.ref(array))
        if self.taken == 1:
            self._first_arrays = self._last_arrays

    def end(self, *, ran_out: bool) -> None:
        """The loop yields no more."""
        global _last_to_run_out, _running, _ended
        self.is_running = False
        with _lock:
            _running = [loop for loop in _running if loop is not self]
            ended = (*_ended, self)
            _ended = [loop for loop in ended if loop.is_draining() or loop.may_be_in_use()]
        if ran_out:
            _last_to_run_out = self.began, next(_clock)

    def partner_ran_out(self) -> bool:
        """Whether a loop beside this one has just run out, which is how `zip` leaves the others."""
        began, ended = _last_to_run_out
        return began < self.yielded < ended and _last_yield < ended

    def was_uneven(self) -> bool:
        """Whether one of its batches had unequal parts, a filler or padding."""
        return any(self.by_split)

    def is_latest(self) -> bool:
        """Whether no other loop has yielded since this one did."""
        return self.yielded == _last_yield

    def is_draining(self) -> bool:
        """For a loop that has ended: whether batches that were read ahead may be still to come."""
        return self.is_read_ahead and self.is_latest()

    def may_be_in_use(self) -> bool:
        """For a loop that has ended: whether the script may be on a peeked or an uneven batch."""
        is_held = [array() is not None for array in self._first_arrays]
        if self.taken == 1:
            return self.is_latest() or any(is_held)
        if not self.was_uneven():
            return False
        if self.may_be_ahead is None:
            return any(is_held)
        # A wrapper that reads ahead and keeps only copies shows itself by a step after the end.
        return (self.may_be_ahead and self.is_latest()) or (bool(is_held) and all(is_held))

    def note_reader(self) -> None:
        """Something asks for this loop's batch."""
        if self.may_be_ahead is None:
            self.may_be_ahead = self.taken > 1
        if self._thread != threading.get_ident() == threading.main_thread().ident:
            self.is_read_ahead = True
        elif self.may_be_ahead:
            earlier = self._earlier_arrays
            self.is_read_ahead = not earlier or any(array() is not None for array in earlier)


_clock = itertools.count(1)
_lock = threading.RLock()  # The collector may end a loop while another is being ended.
_running: list[BatchLoop] = []  # In the order of their last yields.
_ended: list[BatchLoop] = []
_last_yield = _collected_at = 0
_last_to_run_out = (0, 0)
_share_is_applied = _has_padded = False


def _unused_beside(last: BatchLoop, others: list[BatchLoop], in_backward: bool) -> list[BatchLoop]:
    """Those of the other running loops whose batches may be in use together with that of `last`."""
    if in_backward and not last.is_used:
        for loop in others:  # One that was left open after a peek has no part in a later one.
            loop.is_used |= loop.taken == 1 and loop.yielded < last.began
    # A loop inside another hides that one's batch from a metric, but a loss may hold both.
    since = 0 if in_backward else last.yielded_before
    return [loop for loop in others if not loop.is_used and loop.yielded > since]


def _kept(ended: list[BatchLoop]) -> list[BatchLoop]:
    """The ended loops whose batches the script holds, if one of them was uneven."""
    global _collected_at
    kept = [loop for loop in ended if loop.may_be_in_use()]
    if not any(loop.was_uneven() for loop in kept):
        return []
    if any(loop.taken > 1 and loop.yielded > _collected_at for loop in kept):
        # Garbage may be all that holds a batch: a compiler leaves its first input in a cycle.
        _collected_at = next(_clock)
        gc.collect()
        return _kept(kept)
    return kept


def _loops_in_use(in_backward: bool) -> tuple[list[BatchLoop], str]:
    """The loops whose batches the script may be working on, and the doubt, if there is one."""
    running, ended = _running, _ended
    if ended and ended[-1].is_draining():
        return [*running[-1:], ended[-1]], _READ_AHEAD
    if not running:
        return _kept(ended), KEPT
    last = running[-1]
    last.note_reader()
    beside = _unused_beside(last, running[:-1], in_backward)
    return [*beside, last], _READ_AHEAD if last.is_read_ahead else _SIDE_BY_SIDE if beside else ""


def _one_of_each_split(loops: list[BatchLoop], doubt: str) -> list[CurrentBatch]:
    """The batches in question: the last of each loop that is side by side, and else any."""
    batches = {loop.batch.split: loop.batch for loop in loops if loop.batch}
    if doubt != _SIDE_BY_SIDE:
        for loop in loops:
            batches = loop.by_split.copy() | batches
    return list(batches.values())


def possible(*, uses: bool = False, in_backward: bool = False) -> tuple[list[CurrentBatch], str]:
    """The batches that may be the current one, and, unless that is the only one, why it is unknown.

    It never raises and never communicates. With `uses`, the caller is done with the batch.
    """
    loops, doubt = _loops_in_use(in_backward)
    if not loops:
        return [], ""
    batch, first = loops[-1].batch, loops[-1].first
    assert batch is not None and first is not None
    if doubt:
        if any(one.weight_was_read for loop in loops for one in [*loop.by_split.values()]):
            batch.weight_was_read = True
        others = [one for one in _one_of_each_split(loops, doubt) if one is not batch]
        if others or doubt == KEPT:
            return [*others, batch], doubt
    for loop in loops:
        loop.is_used |= uses
    if doubt == _READ_AHEAD and batch.split is None:
        # Which of the evenly split batches it is cannot be told, so all count as the first.
        first.weight_was_read |= batch.weight_was_read
        return [batch if first.split else first], ""
    return [batch], ""


def innermost() -> BatchLoop | None:
    """The running loop that last yielded a batch."""
    running = _running
    return running[-1] if running else None


def note_evaluation() -> None:
    """A model runs without gradients, so the batch last yielded is part of no later loss."""
    if loop := innermost():
        loop.is_used = True


def unknown_share(reason: str, way_out: str) -> InvalidValueError:
    """The error for a reader that needs a share which `possible` could not tell."""
    return InvalidValueError(
        f"polyaccel cannot tell which batch is in use, since {reason}. That matters, because a "
        "batch has a filler or padding, or does not divide evenly between the ranks. Loop over "
        "one Loader directly; or pass drop_last=True and a batch size that the ranks divide; or "
        f"{way_out}."
    )


def _is_peek(batch: CurrentBatch) -> bool:
    """Whether it is the only batch of its loop, as when a script overfits one."""
    is_only = any(loop.batch is batch and loop.taken == 1 for loop in _ended)
    return is_only and not batch.may_be_filled


def _resolve(weight: Any, *, in_backward: bool) -> CurrentBatch | None:
    batches, reason = possible(uses=in_backward, in_backward=in_backward)
    if not batches:
        return None
    batch = batches[-1]
    if not reason or (reason == KEPT and len(batches) == 1 and _is_peek(batch)):
        batch.settle()
        return batch
    if in_backward:
        matters = any(one.ranks > 1 for one in batches)
    else:  # A kept batch may go through the model just to show its shapes.
        matters = reason != KEPT and any(one.may_be_filled and one.split for one in batches)
    if weight is not None:  # The batch would then only tell a filler, which weighs nothing.
        is_zero = isinstance(weight, int | float) and weight == 0
        matters = matters and not is_zero and not all(one.count for one in batches)
    if matters and not batch.weight_was_read:
        raise unknown_share(
            reason, "read loader.weight as each batch is drawn, and multiply its loss by that"
        )
    return None


def get(weight: Any = None) -> CurrentBatch | None:
    """The current batch; None if there is none, or if it is one of several whose shares differ.

    Args:
        weight: What the script has given for the batch's loss, if anything.

    Raises:
        InvalidValueError: One of those may have a filler or padding.
    """
    return _resolve(weight, in_backward=False)


@contextmanager
def share_applied(weight: Any = None) -> Iterator[None]:
    """A region for a backward pass whose loss has its share already. `weight` is as for `get`."""
    global _share_is_applied
    if _running or _ended:
        _resolve(weight, in_backward=True)
    before, _share_is_applied = _share_is_applied, True
    try:
        yield
    finally:
        _share_is_applied = before


def share_to_apply() -> float:
    """What the gradients of the running backward pass still have to be multiplied by."""
    batch = None if _share_is_applied else _resolve(None, in_backward=True)
    return 1.0 if batch is None or batch.weight_was_read else batch.weight


def is_share_applied() -> bool:
    """Whether the loss of the running backward pass has its share, from the step or the script."""
    return _share_is_applied or any(batch.weight_was_read for batch in possible()[0])


def has_padded() -> bool:
    """Whether any batch so far had padding. A compiler can follow this, unlike `get`."""
    return _has_padded
