"""How rank 0 finds the ranks that keep others waiting: it asks each which step it has reached."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from polyaccel.job.calls import Call
from polyaccel.job.monitor.peers import name_ranks

POLL_SECONDS = 1.0  # How long rank 0 waits for the ranks to say where they are.


class Question(NamedTuple):
    """A rank has waited long in a step, and asks for whom."""

    rank: int
    step: int
    call: Call
    is_overdue: bool


class Inquiry:
    """One round of asking, which serves all the questions that come while it lasts."""

    def __init__(self, size: int, now: float) -> None:
        self._size, self._deadline = size, now + POLL_SECONDS
        self.questions: list[Question] = []
        self.steps: dict[int, int] = {}

    def is_over(self, now: float) -> bool:
        return now > self._deadline or len(self.steps) == self._size

    def answers(self, departed: Collection[int]) -> Iterator[tuple[Question, str]]:
        """Each question, with who is to blame."""
        present = set(range(self._size)) - set(departed)

        @cache
        def blame(step: int, has_finished: bool) -> str:
            if silent := present - set(self.steps):
                return f"no response from {name_ranks(silent)}"
            if has_finished:
                return (
                    f"{name_ranks(present)} did not finish. "
                    "Call shutdown() on every rank before long work on one"
                )
            if behind := [rank for rank in present if self.steps[rank] < step]:
                return f"{name_ranks(behind)} did not reach it"
            return "every rank reached it, so the engine or the network is slow or stuck"

        for question in self.questions:
            yield question, blame(question.step, question.rank in departed)
