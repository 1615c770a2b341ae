"""The ranks that save or load together, and how a failure on one reaches all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from polyaccel import errors
from polyaccel.distributed.collectives import all_gather_object, broadcast_object
from polyaccel.distributed.join import active_group

T = TypeVar("T")


class _Failure(NamedTuple):
    kind: type[errors.PolyaccelError]
    message: str


@dataclass(frozen=True)
class Team:
    """The ranks of a save or a load. Every rank must call the same methods in the same order."""

    rank: int
    size: int
    timeout: float = math.inf

    @classmethod
    def current(cls) -> Team:
        group = active_group()
        if group is None:
            return cls(0, 1)
        return cls(group.world.rank, group.world.size, group.watchdog.timeout)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank raises, all raise what the first of them did."""
        if self.size == 1:
            return [work()]
        own: Exception | None = None
        outcome: T | _Failure
        try:
            outcome = work()
        except errors.PolyaccelError as error:
            own, outcome = error, _Failure(type(error), str(error))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            own, outcome = error, _Failure(errors.CheckpointError, message)
        outcomes = all_gather_object(outcome)
        for rank, other in enumerate(outcomes):
            if isinstance(other, _Failure):
                if own is not None and other == outcome:
                    raise own
                raise other.kind(f"On rank {rank}: {other.message}") from own
        return cast("list[T]", outcomes)

    def lead(self, work: Callable[[], T]) -> T:
        """The result of work that rank 0 alone does."""
        return self.gather(lambda: [work()] if self.rank == 0 else [])[0][0]

    def broadcast(self, value: T) -> T:
        """Rank 0's value. Cheaper than `lead` for a large one."""
        return broadcast_object(value)
