"""`polyaccel conformance`: run the suite on one row, and print a table."""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from polyaccel.compare.part import comparing
from polyaccel.devices.selection import Backend
from polyaccel.testing import CHECKS, Result, Suite
from polyaccel.testing.subject import KernelVerdict

_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}
_VERDICTS = ("right", "wrong", "missing")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("--backend", metavar="B", help="the framework (default: as set_backend)")
    parser.add_argument("--device", metavar="D", help="the device (default: as set_backend)")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="run this check, or this area (such as 'seeding'); may be repeated",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, to register a row that has no entry point; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="the limit for the two-rank checks together (default: %(default)g)",
    )
    parser.add_argument("--traceback", action="store_true", help="show where each failure arose")
    parser.add_argument("--json", action="store_true", help="print the results for a program")


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Vendors print as they load, from Python and from C, which would spoil the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _host_ops(backend: Backend, results: Sequence[Result]) -> list[str] | None:
    """What the row's `host_ops` should be, if a kernel is at fault and that can mend it."""
    kernels = (kernel for result in results for kernel in result.kernels)
    faulty = {kernel.op for kernel in kernels if kernel.status != "right" and not kernel.known}
    names = {name for op in faulty if (name := comparing(backend.impl).host_op_for(op))}
    return sorted({*names, *backend.row.host_ops}) if names else None


def _kernel_table(results: Sequence[Result]) -> Iterator[str]:
    """The count of right, wrong and missing ops in each dtype, then each fault."""
    verdicts: dict[tuple[str, str], KernelVerdict] = {}
    for kernel in (kernel for result in results for kernel in result.kernels):
        earlier = verdicts.get((kernel.dtype, kernel.op))
        if earlier is None or earlier.status == "right":
            verdicts[kernel.dtype, kernel.op] = kernel
    counts = Counter((kernel.dtype, str(kernel.status)) for kernel in verdicts.values())
    if verdicts:
        yield f"\n{'kernels':<10}" + "".join(f"{status:>9}" for status in _VERDICTS)
    for dtype in dict.fromkeys(dtype for dtype, _ in verdicts):
        yield f"{dtype:<10}" + "".join(f"{counts[dtype, status]:>9}" for status in _VERDICTS)
    faults: dict[tuple[str, str], list[KernelVerdict]] = {}
    for kernel in verdicts.values():
        if kernel.status != "right":
            faults.setdefault((kernel.op, kernel.status + ", known" * kernel.known), []).append(
                kernel
            )
    for (op, status), kernels in sorted(faults.items()):
        yield f"{op} is {status} in {', '.join(kernel.dtype for kernel in kernels)}"
        yield f"  {' '.join(kernels[0].detail.split()):.300}"


def run(args: argparse.Namespace) -> int:
    """Exit with 1 if any check fails."""
    suite = Suite(args.backend, args.device, imports=args.imports, timeout=args.timeout)
    pending = suite.run(args.only)
    if args.json:
        with _output_to_stderr():
            backend, results = suite.select(), list(pending)
        report = {"framework": backend.framework, "kind": backend.kind, "index": backend.index}
        found = {"results": list(map(asdict, results)), "host_ops": _host_ops(backend, results)}
        print(json.dumps(report | found, indent=2))
        return int(any(result.status == "fail" for result in results))

    backend = suite.select()
    # Line by line, so that a driver that hangs or aborts shows how far it got.
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    console.print(f"Checking {backend}", style="bold")
    width = max(map(len, CHECKS))
    results = []
    shown = {""}  # When the ranks die, every later check has the same traceback.
    for result in pending:
        results.append(result)
        reason = " ".join(result.reason.split())
        line = f"  {result.name:<{width}}  {reason:.300}".rstrip()
        console.print(Text.assemble((result.status, _STYLES[result.status]), line))
        if args.traceback and result.traceback not in shown:
            shown.add(result.traceback)
            console.print(result.traceback)
    for line in _kernel_table(results):
        console.print(line)
    if names := _host_ops(backend, results):
        console.print("To run them on the host, add to the row:")
        console.print(f"  host_ops={{{', '.join(map(json.dumps, names))}}}")
    counts = Counter(result.status for result in results)
    console.print(
        f"{backend}: {counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped",
        style="bold",
    )
    return int(counts["fail"] > 0)
