"""`polyaccel table`: the strategy table's rows, without looking for any device."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import asdict

from rich.console import Console
from rich.table import Column, Table

from polyaccel.cli.survey import DEFAULT_TIMEOUT, survey
from polyaccel.plugin import Framework
from polyaccel.registry import table

_FIELDS = (
    *("kind", "aliases", "priority", "requires", "collectives", "visible_devices"),
    *("compiler", "lacks", "host_ops"),
)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"expected seconds, above 0 and up to a day, got {text!r}")
    return seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="show this framework alone")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long a framework may take to answer (default: %(default)g)",
    )


def asked_for(args: argparse.Namespace) -> list[Framework]:
    """The frameworks that the command line asks about."""
    return [table.get_framework(args.backend)] if args.backend else table.frameworks()


def show(*parts: str | Table) -> None:
    """Print each part on its own lines, with names and vendors' messages as they are."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # In a file or a pipe, a row stays on one line.
        console.width = 10_000
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    for line in capture.get().splitlines():
        print(line.rstrip())


def grid(*headers: str) -> Table:
    """A table that wraps a long cell, and never cuts it short."""
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=None, pad_edge=False)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "-"
    return "-" if value is None else str(value)


def run(args: argparse.Namespace) -> int:
    reports = survey(asked_for(args), probe=False, timeout=args.timeout)
    rows = [
        {"framework": report.name} | {name: asdict(row)[name] for name in _FIELDS}
        for report in reports
        for row in report.rows
    ]
    missing = {report.name: report.error for report in reports if report.error}
    if args.json:
        print(json.dumps({"rows": rows, "unavailable": missing}, indent=2))
        return 0
    listing = grid("framework", *(name.replace("_", " ") for name in _FIELDS))
    for row in rows:
        listing.add_row(*map(_cell, row.values()))
    show(listing, *(f"No rows for {name}: {error}" for name, error in missing.items()))
    return 0
