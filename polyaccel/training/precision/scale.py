"""The loss scale, and the rule by which it falls and grows."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polyaccel.errors import InvalidValueError
from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.precision import Cell, Growth, Precision

# A scale that reached 0 or infinity could never come back.
MIN_SCALE, MAX_SCALE = 2.0**-24, 2.0**64
# Steps are counted in float32.
_MAX_INTERVAL = 2**24


class Settings(NamedTuple):
    """All of a scaler that a compiled step does not change."""

    part: Precision
    row: DeviceSpec
    enabled: bool
    growth: Growth


def _require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise InvalidValueError(f"LossScaler's {name} must be {expected}, but is {value!r}.")


def check_scale(name: str, scale: float) -> float:
    _require(MIN_SCALE <= scale <= MAX_SCALE, name, scale, "from 2**-24 to 2**64")
    return float(scale)


def check_growth(interval: int, factor: float, backoff: float) -> Growth:
    _require(1 <= interval <= _MAX_INTERVAL, "growth_interval", interval, "from 1 to 2**24")
    _require(1 <= factor < math.inf, "growth_factor", factor, "1 or more")
    _require(0 < backoff <= 1, "backoff_factor", backoff, "above 0, up to 1")
    return Growth(interval, factor, backoff, MIN_SCALE, MAX_SCALE)


class Scale:
    """The scale, and the number of steps since it changed."""

    def __init__(self, settings: Settings, cells: Sequence[Cell]) -> None:
        self.settings = settings
        self.cells = tuple(cells)

    def read(self) -> tuple[Any, ...]:
        return tuple(cell.read() for cell in self.cells)

    def update(self, before: Sequence[Any], finite: Any) -> None:
        """Write the state that follows `before`."""
        choose, growth = self.settings.part.choose, self.settings.growth
        scale, good = before
        good = choose(finite, good + 1, 0.0)
        grow = good >= growth.interval
        scale = choose(grow, scale * growth.factor, scale)
        scale = choose(finite, scale, scale * growth.backoff)
        scale = choose(scale > MAX_SCALE, MAX_SCALE, choose(scale < MIN_SCALE, MIN_SCALE, scale))
        self.cells[0].write(scale)
        self.cells[1].write(choose(grow, 0.0, good))

    def count_step(self, finite: bool) -> None:
        self.update(self.read(), finite)

    def state(self) -> dict[str, float]:
        scale, good = self.read()
        return {"scale": float(scale), "good_steps": int(good)}

    def load(self, saved: Mapping[str, float]) -> None:
        state = self.convert(saved)
        expected = {"scale", "good_steps"}
        _require(set(state) == expected, "state", state, "a dict of 'scale' and 'good_steps'")
        scale, good = check_scale("scale", state["scale"]), float(state["good_steps"])
        _require(good >= 0, "good_steps", good, "0 or more")
        self.cells[0].write(scale)
        self.cells[1].write(good)

    def convert(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """The state of torch's `GradScaler` as this one's. Any other is returned as it is."""
        if not saved:  # It was disabled.
            return self.state()
        if not {"scale", "_growth_tracker"} <= saved.keys():
            return saved
        names = ("growth_interval", "growth_factor", "backoff_factor")
        pairs = zip(names, self.settings.growth, strict=False)
        if other := [f"{key}={saved[key]}" for key, ours in pairs if saved.get(key, ours) != ours]:
            logging.getLogger("polyaccel").warning(
                "The saved GradScaler had %s. To go on with that, pass it to LossScaler.",
                ", ".join(other),
            )
        # It has no bounds of its own, and falls to 0 in a run that has diverged.
        scale = min(max(saved["scale"], MIN_SCALE), MAX_SCALE)
        return {"scale": scale, "good_steps": saved["_growth_tracker"]}
