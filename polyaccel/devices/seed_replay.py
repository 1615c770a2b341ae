"""Remembers the last seed, for the frameworks, devices and `Loader`s that come after it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from polyaccel.plugin import DeviceSpec, Framework


@dataclass(repr=False, eq=False)
class SeedRecord:
    """The last call of `set_seed`, and what has been derived from it.

    Attributes:
        value: What the generators were given. None if `set_seed` has not been called.
        given: Its argument, which `per_rank=True` does not change.
        calls: How often it has been called.
        thread: The one that called it, whose draws the global generators are for.
        configured: The frameworks that were given `deterministic`.
        seeded: The frameworks and rows that were given `value`.
        loaders: How many `Loader`s have taken a stream: those of this rank alone, and of all ranks.
        is_parallel: A model has been made parallel, so that each data rank needs its own noise.
        is_split: Each data rank has its own noise.
        before_split: By a generator's name, a checksum of its state before the noise was split.
    """

    value: int | None = None
    given: int = 0
    calls: int = 0
    thread: threading.Thread = field(default_factory=threading.main_thread)
    deterministic: bool | None = None
    configured: set[Framework] = field(default_factory=set)
    seeded: set[Framework | DeviceSpec] = field(default_factory=set)
    loaders: list[int] = field(default_factory=lambda: [0, 0])
    is_parallel: bool = False
    is_split: bool = False
    before_split: dict[str, int] = field(default_factory=dict)


_seed: SeedRecord | None = None


def current() -> SeedRecord:
    global _seed
    if _seed is None:
        _seed = SeedRecord()
    return _seed


def remember(value: int, given: int, deterministic: bool | None, *, per_rank: bool) -> None:
    global _seed
    before, thread = current(), threading.current_thread()
    _seed = SeedRecord(value, given, before.calls + 1, thread, deterministic)
    _seed.is_parallel, _seed.is_split = before.is_parallel, per_rank
    if deterministic is None:
        _seed.deterministic, _seed.configured = before.deterministic, before.configured


def last() -> int | None:
    return current().value


def catch_up(framework: Framework, row: DeviceSpec | None = None) -> None:
    """Seed the framework and the row, unless they already have the last seed."""
    if _seed is None or _seed.value is None:
        return
    if framework not in _seed.seeded:
        if _seed.deterministic is not None and framework not in _seed.configured:
            framework.seeding.set_deterministic(_seed.deterministic)
            _seed.configured.add(framework)
        framework.seeding.seed(_seed.value)
        _seed.seeded.add(framework)
    if row is not None and row not in _seed.seeded:
        row.seed(_seed.value)
        _seed.seeded.add(row)
