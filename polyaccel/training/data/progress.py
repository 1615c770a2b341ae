"""Counts a `Loader`'s epochs and steps, and decides where each loop starts.

A loop that runs out is an epoch. Of the loops that are left early:

- One that took only its first batch is a peek, and the next loop starts where it did.
- One that took its last batch, or that `zip` dropped as another ran out, is an epoch.
- After any other comes a whole pass in a new order, under the same epoch's number.

A script may never finish a loop. So a third peek in a row is an ordinary break, and a second break
in a row ends the epoch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyaccel.job.current_batch import BatchLoop
from polyaccel.training.data.sources.base import BatchPart, BatchSource

_PEEKS_IN_A_ROW = 2


@dataclass(eq=False, slots=True)
class LoopStart:
    """A loop, and the `Progress` with which it began.

    Attributes:
        batches_taken: Those that moved the position.
        took_last: One of them was the epoch's last.
    """

    loop: BatchLoop
    epoch: int
    uncounted: int
    was_left: bool
    step: int
    index: int
    batches_taken: int = 0
    took_last: bool = False

    @property
    def order(self) -> int:
        """The number that decides the order of its samples."""
        return self.epoch + self.uncounted


class Progress:
    """Moves a source's position, for the one loop that may.

    Attributes:
        step: The batches yielded in all epochs.
        index: Those yielded in this one.
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self.epoch = self.step = self.index = 0
        self._uncounted = 0  # The passes that were left early, and were no epochs.
        self._was_left = False  # The last pass was left early.
        self._peeks = 0
        self._owner: LoopStart | None = None  # The loop that may move the position.
        self._checked: set[int] = set()

    def begin(self, loop: BatchLoop) -> LoopStart:
        """Hand the position to this loop."""
        if (last := self._owner) is not None:
            self._close(last, loop)
        self._owner = LoopStart(
            loop, self.epoch, self._uncounted, self._was_left, self.step, self.index
        )
        return self._owner

    def _close(self, last: LoopStart, loop: BatchLoop) -> None:
        """Count the last loop, which was left early, as a peek, an epoch or a break."""
        is_before = last.loop.yielded < loop.began  # Not so in zip(loader, loader).
        may_be_peek = last.batches_taken == 1 and is_before and self._peeks < _PEEKS_IN_A_ROW
        if not last.batches_taken:
            return
        if last.loop.partner_ran_out() and not may_be_peek:
            self._next_pass(self.epoch + 1)
        elif may_be_peek and self._source.undo_peek():
            self.step, self.index = last.step, last.index
            self._peeks += 1
        elif last.took_last:
            self._next_pass(self.epoch + 1)
        else:
            self._uncounted += not self._was_left
            self._next_pass(self.epoch + self._was_left, was_left=True)

    def _next_pass(self, epoch: int, *, was_left: bool = False) -> None:
        self._source.rewind()
        self.epoch, self.index, self._was_left, self._owner = epoch, 0, was_left, None
        self._checked.clear()

    def advance(self, start: LoopStart, part: BatchPart) -> None:
        """Move past a batch of this loop, unless a later loop has taken over."""
        if (owner := self._owner) is not start:
            if owner is None or owner.loop.is_running or owner.loop.began < start.loop.yielded:
                return
            # That loop was inside this one, and was left.
            self.epoch, self._uncounted, self._was_left = (
                start.epoch,
                start.uncounted,
                start.was_left,
            )
            self.step, self._owner = start.step + start.batches_taken, start
        if part.position is not None:  # A presharded rank's filler has none.
            self._source.advance(part)
        if start.batches_taken:
            self._peeks = 0
        start.batches_taken += 1
        start.took_last = part.is_last
        self.step += 1
        self.index = part.index + 1

    def end(self, loop: BatchLoop, *, ran_out: bool) -> None:
        """A loop has run out, or has been dropped."""
        owner = self._owner
        if owner is None:  # After a resume, zip may drop a loop before its first batch.
            is_over = not loop.taken and not ran_out and loop.partner_ran_out()
        elif owner.loop is loop:
            is_over = ran_out or loop.partner_ran_out() or (owner.took_last and loop.taken > 1)
        else:
            return
        if is_over:
            self._next_pass(self.epoch + 1)
            self._peeks = 0

    def is_new_to_ranks(self, part: BatchPart) -> bool:
        """False for a batch that a peek has shown the other ranks already."""
        is_new = part.index not in self._checked
        self._checked.add(part.index)
        return is_new

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch, and so its order. A loaded position in it is kept."""
        owner = self._owner
        is_peek = owner is not None and owner.batches_taken == 1 and self._peeks < _PEEKS_IN_A_ROW
        if epoch != self.epoch or (owner is not None and not is_peek):
            self._next_pass(epoch)
            self._uncounted = 0

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self.epoch, "step": self.step}
        if self._uncounted or self._was_left:
            state["left_early"] = (self._uncounted, self._was_left)
        return state

    def load(self, epoch: int, step: int, index: int, left_early: Sequence[Any] | None) -> None:
        self.epoch, self.step, self.index = epoch, step, index
        self._uncounted, self._was_left = left_early or (0, False)
        self._owner, self._peeks = None, 0
        self._checked.clear()
