"""Probes each framework in a child process, so that a crash is only reported.

The child prints each step before running it. If it dies, a new child runs the rest.
"""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polyaccel.devices import selection
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.registry import table

DEFAULT_TIMEOUT = 120.0
_IMPORT, _ROWS, _SELECT, _PLUGINS = "import", "rows", "select", "plugins"


@dataclass
class RowReport:
    """A row's fields, and what probing it found. `available` is None if it was not probed.

    `fp8` is "native" or "emulated" for a device that has it.
    """

    kind: str
    aliases: list[str]
    requires: str | None
    collectives: str | None
    visible_devices: str | None
    lacks: list[str]
    host_ops: list[str]
    compiler: str | None
    priority: int | None
    available: bool | None = None
    reason: str | None = None
    count: int | None = None
    name: str | None = None
    fp8: str | None = None


@dataclass
class Choice:
    """What `set_backend()` would select and the settings that chose it, or why it would fail."""

    framework: str | None = None
    framework_source: str | None = None
    kind: str | None = None
    index: int | None = None
    device_source: str | None = None
    devices_per_rank: int | None = None
    can_shard: bool | None = None
    error: str | None = None


@dataclass
class FrameworkReport:
    """What was found of one framework. `error` says why it cannot be used."""

    name: str
    version: str | None = None
    error: str | None = None
    rows: list[RowReport] = field(default_factory=list)
    plugin_errors: dict[str, str] = field(default_factory=dict)
    choice: Choice | None = None


def survey(
    frameworks: Sequence[Framework],
    *,
    probe: bool,
    select: Framework | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[FrameworkReport]:
    """Report on each framework. With `probe`, look for each row's devices too."""

    def report(framework: Framework) -> FrameworkReport:
        if not framework.is_installed():
            install = framework.install or f"pip install {framework.name}"
            return FrameworkReport(framework.name, error=f"not installed ({install})")
        skipped = [] if framework is select else [_SELECT]
        return _report(framework.name, _run_steps(framework.name, probe, skipped, timeout))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(report, frameworks))


@dataclass
class _Outcomes:
    values: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def _run_steps(name: str, probe: bool, skipped: list[str], timeout: float) -> _Outcomes:
    outcomes = _Outcomes()
    while True:
        done = [*skipped, *outcomes.values, *outcomes.errors]
        output, ending = _run_child([name, json.dumps(probe), *done], timeout)
        step: str | None = _IMPORT
        for line in output.split(b"\n")[:-1]:  # The last is empty, or was cut short.
            step, state, payload = json.loads(line)
            if step is not None and state != "started":
                (outcomes.values if state == "done" else outcomes.errors)[step] = payload
        if step is None:
            return outcomes
        outcomes.errors[step] = ending
        if step in (_IMPORT, _ROWS):
            return outcomes


def _run_child(arguments: list[str], timeout: float) -> tuple[bytes, str]:
    """The child's output, and how to describe its end if that came early."""
    command = [sys.executable, "-P", "-m", "polyaccel.cli.survey", *arguments]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired as error:
        return error.stdout or b"", f"it gave no answer in {timeout:g} s (see --timeout)"
    code = child.returncode
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return child.stdout, f"it ended the process ({how})" + (last_line and f": {last_line}")


def _report(name: str, outcomes: _Outcomes) -> FrameworkReport:
    values, errors = outcomes.values, outcomes.errors
    report = FrameworkReport(name, values.get(_IMPORT), errors.get(_IMPORT) or errors.get(_ROWS))
    for fields in values.get(_ROWS, ()):
        step = f"probe {fields['kind']}"
        found = {"available": False, "reason": errors[step]} if step in errors else values.get(step)
        report.rows.append(RowReport(**fields, **(found or {})))
    report.plugin_errors = values.get(_PLUGINS, {})
    if _SELECT in values or _SELECT in errors:
        report.choice = Choice(**values.get(_SELECT, {}), error=errors.get(_SELECT))
    return report


def _describe(row: DeviceSpec) -> dict[str, object]:
    return {
        "kind": row.kind,
        "aliases": list(row.aliases),
        "requires": row.requires,
        "collectives": row.collectives,
        "visible_devices": row.visible_devices,
        "lacks": sorted(row.lacks),
        "host_ops": sorted(row.host_ops),
        "compiler": row.compiler,
        "priority": row.priority,
    }


def _probe(row: DeviceSpec) -> dict[str, object]:
    if reason := row.why_unavailable():
        return {"available": False, "reason": reason}
    found = {"available": True, "count": int(row.count())}
    try:
        fp8 = ("emulated" if row.is_host else "native") if row.supports("fp8", 0) else None
        return {**found, "name": row.device_name(0), "fp8": fp8}
    except Exception as error:  # set_backend does not ask for the name, and would succeed.
        return {**found, "reason": f"asking its name failed ({type(error).__name__}: {error})"}


def _select(name: str) -> dict[str, object]:
    os.environ["POLYACCEL_BACKEND"] = name
    backend, _, source = selection.explain()
    return {
        "kind": backend.kind,
        "index": backend.index,
        "device_source": source,
        "devices_per_rank": backend.impl.layouts.devices_per_rank(backend.row),
        "can_shard": backend.supports("sharding"),
    }


def _steps(name: str, probe: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    # Under a launcher, a look at the devices must not join the job.
    framework = dataclasses.replace(table.get_framework(name), joins_first=False)
    table.register_framework(framework, replaces=True)
    rows: list[DeviceSpec] = []

    def load() -> str:
        framework.load()
        return str(getattr(sys.modules[name], "__version__", "unknown"))

    def list_rows() -> list[dict[str, object]]:
        rows.extend(table.rows(framework))
        return [_describe(row) for row in rows]

    yield _IMPORT, load
    yield _ROWS, list_rows
    yield _PLUGINS, table.plugin_errors
    yield _SELECT, partial(_select, name)
    # The rows that "auto" never takes come last, since loading one may block others.
    for row in rows if probe else ():
        yield f"probe {row.kind}", partial(_probe, row)


def _main(name: str, probe: str, *done: str) -> None:
    # Frameworks print as they load, so the answers get the real stdout to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def say(step: str | None, state: str, payload: object = None) -> None:
        print(json.dumps([step, state, payload]), file=answers)

    for step, take in _steps(name, json.loads(probe)):
        essential = step in (_IMPORT, _ROWS)
        if step in done and not essential:
            continue
        say(step, "started")
        try:
            say(step, "done", take())
        except Exception as error:
            say(step, "failed", f"{type(error).__name__}: {error}")
            if essential:
                break
    say(None, "done")
    os._exit(0)  # A framework's own shutdown is slow, and can hang.


if __name__ == "__main__":
    _main(*sys.argv[1:])
