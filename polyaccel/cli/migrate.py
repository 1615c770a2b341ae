"""`polyaccel migrate`: take the branches for GPUs and NPUs out of a code base."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import track

from polyaccel.errors import FrameworkUnavailableError, printable
from polyaccel.migrate import files
from polyaccel.migrate.findings import Finding, Status
from polyaccel.registry import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="folders or files")
    parser.add_argument("--write", action="store_true", help="change the files; print no diff")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if there is any finding; print no diff"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument("--device", help="also report what this kind of device lacks, such as npu")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="skip the files and folders that match, such as 'third_party' or '*_pb2.py'",
    )


def _root(paths: list[Path]) -> Path:
    """Where `git apply` is to be run: here, or else in the folder that holds all the paths."""
    resolved = [path.resolve() for path in paths]
    if all(path.is_relative_to(Path.cwd()) for path in resolved):
        return Path.cwd()
    return Path(os.path.commonpath([path if path.is_dir() else path.parent for path in resolved]))


def _describe(finding: Finding) -> str:
    cell = "" if finding.cell is None else f"cell {finding.cell}:"
    place = f"{printable(finding.file, keep='')}:{cell}{finding.line}"
    return f"{place}: {finding.status} [{finding.code}] {printable(finding.advice, keep='')}"


def _summary(counts: Counter[Status], read: int, changed: int, is_written: bool) -> str:
    text = (
        f"{counts[Status.REWRITTEN]} {'rewritten' if is_written else 'to rewrite'} in {changed} of "
        f"{read} file{'s' * (read != 1)}; {counts[Status.NEEDS_PERSON]} for a person; "
        f"{counts[Status.CANNOT_MOVE]} cannot move."
    )
    return text + (" Nothing was changed: add --write." if changed and not is_written else "")


def run(args: argparse.Namespace) -> int:
    if find_spec("libcst") is None:
        raise FrameworkUnavailableError(
            "polyaccel migrate needs LibCST. Install it with: pip install 'polyaccel[migrate]'"
        )
    from polyaccel.migrate.gaps import Gaps
    from polyaccel.migrate.migration import Migration

    paths = files.find(args.paths, args.exclude)
    migration = Migration(_root(args.paths), write=args.write)
    if args.device:
        migration.gaps = Gaps.of(table.get_row(table.get_framework("torch"), args.device.lower()))
    console = Console(stderr=True)
    progress = track(
        migration.run(paths),
        "Migrating",
        len(paths),
        auto_refresh=False,  # Its thread would be running when the workers are forked.
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    results = list(progress)
    findings = [finding for result in results for finding in result.findings]
    diffs = [result.diff for result in results if result.diff]
    counts = Counter(finding.status for finding in findings)
    if args.json:
        report = {
            "files": len(paths),
            "changed": len(diffs),
            "written": args.write,
            "counts": {status: counts[status] for status in Status},
            "findings": list(map(asdict, findings)),
            "diff": b"".join(diffs).decode(errors="surrogateescape"),
        }
        print(json.dumps(report, indent=2))
    else:
        if not (args.write or args.check):
            sys.stdout.buffer.write(b"\n".join([b"".join(diffs), b""]) if diffs else b"")
            sys.stdout.buffer.flush()
        order = list(Status)
        for finding in sorted(findings, key=lambda each: order.index(each.status)):
            print(_describe(finding))
        print(_summary(counts, len(paths), len(diffs), args.write))
    return int((args.check and bool(findings)) or any(result.failed for result in results))
