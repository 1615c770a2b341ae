"""The seed in force, kept so that a framework or device selected after `set_seed` gets it too."""

from __future__ import annotations

from dataclasses import dataclass, field

from polyaccel.plugin import DeviceSpec, Framework


@dataclass
class _Seed:
    value: int
    deterministic: bool | None
    told: set[Framework]  # Those that have had `deterministic`.
    given_to: set[Framework | DeviceSpec] = field(default_factory=set)


_seed: _Seed | None = None


def remember(value: int, deterministic: bool | None) -> None:
    global _seed
    if deterministic is None and _seed:
        _seed = _Seed(value, _seed.deterministic, _seed.told)
    else:
        _seed = _Seed(value, deterministic, set())


def last() -> int | None:
    return _seed.value if _seed else None


def catch_up(framework: Framework, row: DeviceSpec | None = None) -> None:
    """Seed the framework and the row, each unless it has had the seed in force."""
    if _seed is None:
        return
    if framework not in _seed.given_to:
        if _seed.deterministic is not None and framework not in _seed.told:
            framework.seeding.set_deterministic(_seed.deterministic)
            _seed.told.add(framework)
        framework.seeding.seed(_seed.value)
        _seed.given_to.add(framework)
    if row is not None and row not in _seed.given_to:
        row.seed(_seed.value)
        _seed.given_to.add(row)
