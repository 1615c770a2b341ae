"""`polyaccel compare`: run a script once, and name each op that its device gets wrong."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from polyaccel.cli import run as launcher
from polyaccel.compare import rank
from polyaccel.errors import InvalidValueError

_NOTHING_COMPARED = (
    "polyaccel: the script ran no op on a device. Name one with --device, and add --redirect if "
    "the script was written for CUDA."
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options, and those of `polyaccel run`."""
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report for a program")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    parser.add_argument(
        "--reproducers",
        type=Path,
        default=Path("polyaccel-compare"),
        metavar="FOLDER",
        help="where to save a script for each wrong op (default: %(default)s)",
    )
    launcher.configure(parser)


def _check_writable(option: str, path: Path | None, script: str) -> None:
    """Before the run, which may be long."""
    if path is None:
        return
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidValueError(f"Cannot write {option} {path}. Name a file in an existing folder.")
    if path.suffix == ".py" or path.resolve() == Path(script).resolve():
        raise InvalidValueError(f"{option} would overwrite {path}. Give it a file of its own.")


def run(args: argparse.Namespace) -> int:
    """Exit with 1 if an op differs; else with the script's code; or with 2 if nothing ran."""
    if args.steps is not None and args.steps < 1:
        raise InvalidValueError(f"--steps must be at least 1, but is {args.steps}.")
    for option, path in (("--json", args.json), ("--html", args.html)):
        _check_writable(option, path, args.command[0] if args.command else "")
    with tempfile.TemporaryDirectory(prefix="polyaccel-compare-") as folder:
        reproducers = str(args.reproducers.absolute())
        settings = rank.Settings(folder, reproducers, args.steps, select=not args.redirect)
        runner = ["-m", "polyaccel.compare", json.dumps(settings)]
        code = launcher.start(args, runner + ["-m", "polyaccel.redirect"] * args.redirect)
        report = rank.collect(settings)
    if args.json:
        args.json.write_text(report.to_json() + "\n", "utf-8")
    if args.html:
        args.html.write_text(report.to_html(), "utf-8")
    print(report)
    if code:
        print("polyaccel: the script failed, so the report covers only what ran.", file=sys.stderr)
    elif not report.compared:
        print(_NOTHING_COMPARED, file=sys.stderr)
        return 2
    return 1 if report.differences else code if code >= 0 else 128 - code
