"""Run the benchmarks: `python -m benchmarks [--device cuda] [module ...]`."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Case, Result, Settings, measure

MODULES = (
    "startup",
    "placement",
    "clipping",
    "collectives",
    "scale",
    "checkpoints",
    "restarts",
    "training",
    "loading",
    "sharding",
    "offloading",
    "fp8",
    "redirect",
    "compare",
    "migrate",
)
PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"


def run_module(name: str, settings: Settings) -> list[Result]:
    results = []
    for item in importlib.import_module(f"benchmarks.{name}").cases(settings):
        results.append(measure(item, settings) if isinstance(item, Case) else item)
        print(report.row(results[-1]), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("modules", nargs="*", help=f"any of: {', '.join(MODULES)} (default: all)")
    parser.add_argument("--device", default="cpu", help="a device's name (default: cpu)")
    parser.add_argument("--quick", action="store_true", help="small sizes: checks, not figures")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.modules) - set(MODULES):
        parser.error(f"no such module: {', '.join(sorted(unknown))}")
    if args.publish and args.quick:
        parser.error("--quick gives no figures to publish")

    os.environ.pop("POLYACCEL_DEVICE", None)  # It would override --device.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    settings = Settings(args.device, args.quick)
    print(report.machine(args.device), report.table([]), sep="\n\n", flush=True)
    results = []
    for name in args.modules or MODULES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results += fresh.submit(run_module, name, settings).result()
    if args.publish:
        report.publish(results, args.device, PAGE, whole=not args.modules)


if __name__ == "__main__":
    # By its importable name, which the spawned processes need in order to find `run_module`.
    importlib.import_module("benchmarks.__main__").main()
