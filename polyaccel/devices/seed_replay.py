"""Remembers the last seed, for frameworks and devices selected after `set_seed`."""

from __future__ import annotations

from dataclasses import dataclass, field

from polyaccel.plugin import DeviceSpec, Framework


@dataclass(repr=False, eq=False)
class _Seed:
    """The last call of `set_seed`, and what has been given it."""

    value: int
    deterministic: bool | None
    configured: set[Framework]  # Given `deterministic`.
    seeded: set[Framework | DeviceSpec] = field(default_factory=set)


_seed: _Seed | None = None


def remember(value: int, deterministic: bool | None) -> None:
    global _seed
    if deterministic is None and _seed:
        _seed = _Seed(value, _seed.deterministic, _seed.configured)
    else:
        _seed = _Seed(value, deterministic, set())


def last() -> int | None:
    return _seed.value if _seed else None


def catch_up(framework: Framework, row: DeviceSpec | None = None) -> None:
    """Seed the framework and the row, unless they already have the last seed."""
    if _seed is None:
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
