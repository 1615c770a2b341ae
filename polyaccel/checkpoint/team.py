"""The ranks that save or load together, and how a failure on one reaches all."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from polyaccel import errors
from polyaccel.distributed.collectives import all_gather_object, broadcast_object, gather_object
from polyaccel.distributed.join import active_group
from polyaccel.job.calls import current_call, named

T = TypeVar("T")
U = TypeVar("U")

_ADVICE = "Every rank must make this call. For one rank to make it by itself, pass alone=True."
_CAN_BE_ALONE = ("save_checkpoint", "load_checkpoint", "resume")


class _Failure(NamedTuple):
    rank: int
    kind: type[errors.PolyaccelError]
    message: str


def _advised() -> AbstractContextManager[None]:
    name, advice = current_call()
    return named(name, _ADVICE if name in _CAN_BE_ALONE else advice)


@dataclass(frozen=True)
class Team:
    """The ranks of a save or a load. Every rank must call the same methods in the same order."""

    rank: int
    size: int
    timeout: float = math.inf

    @classmethod
    def current(cls, alone: bool = False) -> Team:
        group = None if alone else active_group()
        if group is None:
            return cls(0, 1)
        return cls(group.world.rank, group.world.size, group.watchdog.timeout)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results. If any rank raises, all do."""
        if self.size == 1:
            return [work()]
        outcome, error = self._attempt(work)
        with _advised():
            outcomes = all_gather_object(outcome)
        _raise(_first_failure(outcomes), outcome, error)
        return cast("list[T]", outcomes)

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result. If any rank raises, all do."""
        return self.run_and_compare(work, lambda _: None)[0]

    def run_and_compare(
        self, work: Callable[[], T], summarize: Callable[[T], U]
    ) -> tuple[T, list[U]]:
        """As `run`, and in the same round, every rank's summary of its result."""
        results: list[T] = []

        def keep_and_summarize() -> U:
            results.append(work())
            return summarize(results[0])

        summaries = self.gather(keep_and_summarize)
        return results[0], summaries

    def decide(self, work: Callable[[], T], answer: Callable[[list[T]], U]) -> U:
        """Run `work` on every rank, and `answer` on rank 0 with all results. All get the answer."""
        if self.size == 1:
            return answer([work()])
        outcome, error = self._attempt(work)
        with _advised():
            outcomes = gather_object(outcome)
        reply: object = _first_failure(outcomes or [])
        if outcomes and reply is None:
            outcome, error = self._attempt(lambda: answer(cast("list[T]", outcomes)))
            reply = outcome
        reply = self.broadcast(reply)
        _raise(_first_failure([reply]), outcome, error)
        return cast("U", reply)

    def _attempt(self, work: Callable[[], object]) -> tuple[object, Exception | None]:
        try:
            return work(), None
        except errors.PolyaccelError as error:
            return _Failure(self.rank, type(error), str(error)), error
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            return _Failure(self.rank, errors.CheckpointError, message), error

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result or its error to every rank."""
        return self.gather(lambda: [work()] if self.rank == 0 else [])[0][0]

    def broadcast(self, value: T) -> T:
        """Rank 0's value. Cheaper than `lead` for a large one."""
        if self.size == 1:
            return value
        with _advised():
            return broadcast_object(value)


def _first_failure(outcomes: list[object]) -> _Failure | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, _Failure)), None)


def _raise(failure: _Failure | None, own: object, error: Exception | None) -> None:
    """Raise a rank's failure, as this rank's own error if that says the same."""
    if failure is None:
        return
    if error and isinstance(own, _Failure) and own[1:] == failure[1:]:
        raise error
    raise failure.kind(f"On rank {failure.rank}: {failure.message}") from error
