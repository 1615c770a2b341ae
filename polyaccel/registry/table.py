"""The strategy table: the frameworks, and a row for each device of each.

Built-in and vendors' entries alike come from entry points. A framework's entry point is named
for the framework. A row's is named `<framework>.<kind>`, so that it is loaded only when needed.
"""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from polyaccel.base.arguments import suggest
from polyaccel.base.plugins import DEVICE_GROUP, FRAMEWORK_GROUP, entry_points
from polyaccel.errors import (
    FrameworkUnavailableError,
    InvalidValueError,
    PluginError,
    UnknownDeviceError,
)
from polyaccel.plugin.device import API_VERSION, DeviceSpec
from polyaccel.plugin.framework import Framework

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@dataclass(frozen=True, kw_only=True, eq=False)
class BrokenRow(DeviceSpec):
    """Stands in the table for a plugin that failed to load."""

    reason: str

    def count(self) -> int:
        return 0

    def diagnose(self) -> str:
        return self.reason


@dataclass(repr=False, eq=False)
class _Section:
    """One framework's part of the table."""

    rows: dict[str, DeviceSpec]
    unloaded: list[EntryPoint]


_lock = threading.RLock()
_sections: dict[str, _Section] = {}
_errors: dict[str, str] = {}


def _check_api(entry: Framework | DeviceSpec, label: str) -> None:
    if entry.api_version > API_VERSION:
        raise PluginError(
            f"{label} needs plugin API version {entry.api_version}, and this polyaccel has "
            f"version {API_VERSION}. Upgrade polyaccel."
        )


def _record_failure(point: EntryPoint, error: Exception) -> str:
    reason = f"its plugin ({point.value}) failed to load: {type(error).__name__}: {error}"
    _errors[point.name] = reason
    return reason


def _add_framework(known: dict[str, Framework], framework: Framework, replaces: bool) -> None:
    if not isinstance(framework, Framework):
        raise PluginError(f"Expected a Framework, got {type(framework).__name__}.")
    _check_api(framework, f"The framework {framework.name!r}")
    if framework.name in known and not replaces:
        raise PluginError(
            f"The framework {framework.name!r} is registered already. "
            "Pass replaces=True to take its place."
        )
    known[framework.name] = framework
    _sections.pop(framework.name, None)


@cache
def _frameworks() -> dict[str, Framework]:
    known: dict[str, Framework] = {}
    for point in entry_points():
        if point.group == FRAMEWORK_GROUP:
            try:
                _add_framework(known, point.load(), replaces=False)
            except Exception as error:
                _record_failure(point, error)
    return known


def register_framework(framework: Framework, *, replaces: bool = False) -> None:
    """Add a framework in this process. An installed package uses an entry point instead."""
    with _lock:
        _add_framework(_frameworks(), framework, replaces)


def frameworks() -> list[Framework]:
    """Every framework that has a backend, installed or not, the preferred first."""
    with _lock:
        return sorted(_frameworks().values(), key=_preference)


def imported_frameworks() -> list[Framework]:
    """The frameworks that this process has imported, the preferred first."""
    return [f for f in frameworks() if sys.modules.get(f.name) is not None]


def _preference(entry: Framework | DeviceSpec) -> float:
    return float("inf") if entry.priority is None else -entry.priority


def get_framework(name: str) -> Framework:
    """The framework with that name or alias."""
    word = name.strip().lower()
    known = frameworks()
    for framework in known:
        if word == framework.name or word in framework.aliases:
            return framework
    if word in _errors:
        raise FrameworkUnavailableError(f"Cannot use {word!r}: {_errors[word]}")
    if not known:
        raise PluginError(
            "No backend is registered: polyaccel finds them through its package metadata. "
            "Install it with pip in place of putting its source on the path."
        )
    raise InvalidValueError(f"Unknown framework {name!r}. {suggest(word, (f.name for f in known))}")


def _section(framework: Framework) -> _Section:
    if framework.name not in _sections:
        built_in = {row.kind: row for row in framework.devices.rows}
        points = [
            point
            for point in entry_points()
            if point.group == DEVICE_GROUP and point.name.partition(".")[0] == framework.name
        ]
        # Importing the framework may have run a vendor's register_device, and so this function.
        _sections.setdefault(framework.name, _Section(built_in, points))
    return _sections[framework.name]


def register_device(row: DeviceSpec, *, replaces: bool = False) -> None:
    """Add a row in this process. An installed package uses an entry point instead."""
    if not isinstance(row, DeviceSpec) or not hasattr(row, "framework"):
        raise PluginError(
            f"Expected a backend's row, such as a TorchDevice, got {type(row).__name__}."
        )
    label = f"The row ({row.framework}, {row.kind})"
    _check_api(row, label)
    for name in (row.kind, *row.aliases):
        if not name or name != name.strip().lower() or ":" in name or name == "auto":
            raise PluginError(
                f"{label} cannot be called {name!r}: a name is in lower case, has no colon "
                "and is not 'auto'."
            )
    with _lock:
        taken = _section(get_framework(row.framework)).rows
        if taken.get(row.kind, row) is not row and not replaces:
            raise PluginError(f"{label} exists already. Pass replaces=True to take its place.")
        taken[row.kind] = row


def _load_plugins(framework: Framework, kind: str | None = None) -> None:
    """Load the framework's row plugins: all, or those for one kind."""
    section = _section(framework)
    for point in list(section.unloaded):
        named = point.name.partition(".")[2]
        if kind not in (None, named) or point not in section.unloaded:
            continue
        section.unloaded.remove(point)
        try:
            loaded = point.load()
            if callable(loaded):
                loaded()
            else:
                register_device(loaded)
            if named not in section.rows:
                raise PluginError(f"it gives no {framework.name} row of the kind {named!r}.")
        except Exception as error:
            reason = _record_failure(point, error)
            row = BrokenRow(kind=named, reason=reason, priority=None)
            object.__setattr__(row, "framework", framework.name)
            section.rows.setdefault(named, row)


def load_before_start(framework: Framework, kind: str | None = None) -> None:
    """Import what rows require, where the framework would not notice it once it has started.

    A row that "auto" never takes is loaded only if `kind` names it.
    """
    with _lock:
        if not any(row.loads_first for row in framework.devices.rows):
            return
        _load_plugins(framework)
        for row in list(_section(framework).rows.values()):
            if row.priority is not None or kind in (row.kind, *row.aliases):
                with suppress(Exception):  # Probing the row reports it.
                    row.load()


def rows(framework: Framework | str) -> list[DeviceSpec]:
    """A framework's rows, the preferred first. Imports the framework."""
    framework = get_framework(framework) if isinstance(framework, str) else framework
    with _lock:
        load_before_start(framework)
        _load_plugins(framework)
        known = _section(framework).rows
        found = [row for row in framework.devices.discover() if row.kind not in known]
        return sorted([*known.values(), *found], key=_preference)


def get_row(framework: Framework | str, kind: str) -> DeviceSpec:
    """The row with that kind or alias, available or not."""
    framework = get_framework(framework) if isinstance(framework, str) else framework
    word = kind.strip().lower()
    with _lock:
        _load_plugins(framework, word)
        if word in (known := _section(framework).rows):
            return known[word]
    every = rows(framework)
    for row in every:
        if word == row.kind or word in row.aliases:
            return row
    raise UnknownDeviceError(
        f"{framework.name} has no device called {kind!r}. "
        f"{suggest(word, (row.kind for row in every))} Any other needs its vendor's plugin."
    )


def plugin_errors() -> dict[str, str]:
    """Why each plugin that was tried so far failed, by the name of its entry point."""
    known = {framework.name for framework in frameworks()}
    misnamed = {
        point.name: f"its entry point in {DEVICE_GROUP} is not named '<framework>.<kind>'"
        for point in entry_points()
        if point.group == DEVICE_GROUP and point.name.partition(".")[0] not in known
    }
    return misnamed | _errors
