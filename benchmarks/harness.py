"""Timing contenders side by side.

A benchmark module has `cases(settings)`, a generator of `Case`s (timed here) and `Result`s (for
what it measured itself, such as memory or another process's time). A case is run before the next
is asked for, so a `with` block around a `yield` cleans up after it. Each module runs in a process
of its own, with polyaccel's selection left to it.
"""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

OURS = "polyaccel"


@dataclass(frozen=True)
class Settings:
    """`quick` shrinks sizes and rounds, to check that the benchmarks still run."""

    device: str = "cpu"
    quick: bool = False


@dataclass(frozen=True)
class Target:
    """polyaccel is to be `speedup` times as fast as the fastest of `peers`.

    "Within 10%" is a speedup of 1 / 1.1.
    """

    peers: Sequence[str]
    speedup: float
    text: str


@dataclass(frozen=True)
class Contender:
    """One way to do a case's job.

    Attributes:
        run: The timed call.
        check: Raises unless what `run` returned (or did) is right. Not timed.
        before: Called before each `run`, not timed.
        after: Called with each result of `run`, not timed.
    """

    run: Callable[[], Any]
    check: Callable[[Any], object]
    before: Callable[[], object] | None = None
    after: Callable[[Any], object] | None = None


@dataclass(frozen=True)
class Case:
    """Contenders that do one job, by name. polyaccel's is called `OURS`.

    Attributes:
        rounds: How many samples each contender gives, in turn.
        calls: How many calls are averaged into one sample.
        wait: Drains the device. Called before the clock starts and before it stops.
        warms_up: If False, the call that is checked is the first sample. For calls of seconds.
    """

    name: str
    contenders: Mapping[str, Contender]
    targets: Sequence[Target] = ()
    rounds: int = 15
    calls: int = 1
    wait: Callable[[], object] = lambda: None
    warms_up: bool = True


@dataclass(frozen=True)
class Result:
    """Each contender's samples, in `unit`: "s", "bytes" or "launches". Less is better."""

    name: str
    samples: Mapping[str, Sequence[float]]
    targets: Sequence[Target] = field(default=())
    unit: str = "s"

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    def spread(self, contender: str) -> float:
        """Half the interquartile range, as a share of the median."""
        if len(self.samples[contender]) < 2 or not self.median(contender):
            return 0.0
        low, middle, high = statistics.quantiles(self.samples[contender], method="inclusive")
        return (high - low) / 2 / middle

    def speedup(self, target: Target) -> float:
        ours = self.median(OURS)
        return min(map(self.median, target.peers)) / ours if ours else float("inf")


def _sample(contender: Contender, case: Case, check: bool = False) -> float:
    run, before, after = contender.run, contender.before, contender.after
    # Without hooks the calls share one pair of clock readings, which cost as much as a fast call.
    batches, calls = (case.calls, 1) if before or after else (1, case.calls)
    elapsed = 0.0
    for _ in range(1 if check else batches):
        if before:
            before()
        case.wait()
        start = time.perf_counter()
        for _ in range(1 if check else calls):
            result = run()
        case.wait()
        elapsed += time.perf_counter() - start
        if after:
            after(result)
        if check and contender.check(result) is False:
            raise AssertionError(f"{case.name}: a contender's result is wrong")
    return elapsed / case.calls


def measure(case: Case, settings: Settings) -> Result:
    """Check every contender, then time them in turn, starting each round with the next one."""
    names = list(case.contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        checked = _sample(case.contenders[name], case, check=True)
        samples[name] += [] if case.warms_up else [checked * case.calls]
    gc.collect()
    gc.freeze()  # Otherwise a full collection lands on whichever contender is running.
    for turn in range(not case.warms_up, 2 if settings.quick else case.rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_sample(case.contenders[name], case))
    gc.unfreeze()
    return Result(case.name, samples, case.targets)
