"""`polyaccel doctor`: what is available here, what would be selected, and why."""

from __future__ import annotations

import argparse
import json
import os
import platform
from dataclasses import asdict, dataclass, replace

from polyaccel.base.version import __version__
from polyaccel.cli.survey import Choice, FrameworkReport, RowReport, survey
from polyaccel.cli.table import asked_for, configure, grid, show
from polyaccel.devices.request import choose_framework
from polyaccel.errors import PolyaccelError
from polyaccel.job.layout import CHOICE
from polyaccel.launchers.detect import detect
from polyaccel.registry import table

__all__ = ["configure", "run"]


@dataclass
class _Launcher:
    name: str | None = None
    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    error: str | None = None


@dataclass
class _Layout:
    """What was asked for, and its degrees on this job's devices, or why it cannot work."""

    source: str | None = None
    degrees: dict[str, int] | None = None
    error: str | None = None


@dataclass
class _Report:
    polyaccel: str
    python: str
    frameworks: list[FrameworkReport]
    selected: Choice
    launcher: _Launcher
    layout: _Layout
    plugin_errors: dict[str, str]


def _launcher() -> _Launcher:
    try:
        launch = detect(os.environ)
    except PolyaccelError as error:
        return _Launcher(error=str(error))
    return _Launcher(launch.name, launch.rank, launch.size, launch.local_rank)


def _layout(selected: Choice, launcher: _Launcher) -> _Layout:
    source = None
    try:
        request = CHOICE.request()
        source = request.source
        layout = request.fit(launcher.size or 1, selected.devices_per_rank or 1)
    except PolyaccelError as error:
        return _Layout(source, error=str(error))
    return _Layout(source, layout._asdict())


def _examine(args: argparse.Namespace) -> _Report:
    frameworks = asked_for(args)
    try:
        chosen, source = choose_framework(args.backend)
        selected = Choice(chosen.name, "--backend" if args.backend else source)
    except PolyaccelError as error:
        chosen, selected = None, Choice(error=str(error))
    reports = survey(frameworks, probe=True, select=chosen, timeout=args.timeout)
    errors = table.plugin_errors()
    for report in reports:
        errors |= report.plugin_errors
        if report.name == selected.framework:
            selected = replace(
                report.choice or Choice(error=report.error),
                framework=selected.framework,
                framework_source=selected.framework_source,
            )
    launcher = _launcher()
    layout = _layout(selected, launcher)
    python = platform.python_version()
    return _Report(__version__, python, reports, selected, launcher, layout, errors)


def _details(row: RowReport) -> str:
    if not row.available:
        return row.reason or ""
    by_name = ", only when asked for by name" if row.priority is None else ""
    trouble = f"; {row.reason}" if row.reason else ""
    gaps = (("lacks", row.lacks), ("runs on the host", row.host_ops))
    stated = "".join(f"; {what}: {', '.join(names)}" for what, names in gaps if names)
    fp8 = f"; fp8: {row.fp8}" if row.fp8 else ""
    return f"{row.count} x {row.name or row.kind}{by_name}{trouble}{stated}{fp8}"


def _describe_choice(choice: Choice) -> str:
    framework = f"{choice.framework} (chosen by: {choice.framework_source})"
    if choice.error:
        return f"nothing. {framework + ': ' if choice.framework else ''}{choice.error}"
    return f"{framework} on {choice.kind}:{choice.index} (chosen by: {choice.device_source})"


def _describe_launcher(launcher: _Launcher) -> str:
    return launcher.error or (
        f"{launcher.name or 'none'}, rank {launcher.rank} of {launcher.size}, "
        f"local rank {launcher.local_rank}"
    )


def _describe_layout(layout: _Layout, choice: Choice) -> str:
    degrees = ",".join(f"{axis}={degree}" for axis, degree in (layout.degrees or {}).items())
    found = layout.error or f"{degrees} (chosen by: {layout.source or 'default'})"
    return found + ("; this device cannot shard a model" if choice.can_shard is False else "")


def _show(report: _Report) -> None:
    listing = grid("framework", "device", "available", "details")
    for framework in report.frameworks:
        label = f"{framework.name} {framework.version or ''}"
        if framework.error:
            listing.add_row(label, "-", "no", framework.error)
        for row in framework.rows:
            answer, style = ("yes", "green") if row.available else ("no", None)
            listing.add_row(label, row.kind, answer, _details(row), style=style)
    show(
        f"polyaccel {report.polyaccel}, Python {report.python}\n",
        listing,
        f"\nSelected: {_describe_choice(report.selected)}",
        f"Launcher: {_describe_launcher(report.launcher)}",
        f"Layout: {_describe_layout(report.layout, report.selected)}",
        f"Plugin errors: {len(report.plugin_errors) or 'none'}",
        *(f"  {name}: {error}" for name, error in report.plugin_errors.items()),
    )


def run(args: argparse.Namespace) -> int:
    report = _examine(args)
    if args.json:
        found = asdict(report)
        for framework in found["frameworks"]:  # These are given once, for all frameworks.
            del framework["choice"], framework["plugin_errors"]
        for name in ("devices_per_rank", "can_shard"):
            found["layout"][name] = found["selected"].pop(name)
        print(json.dumps(found, indent=2))
    else:
        _show(report)
    return 0
