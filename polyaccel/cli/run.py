"""`polyaccel run`: start a script on several ranks of this host."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from polyaccel.errors import InvalidValueError, UnsupportedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=int, required=True, help="how many ranks to start")
    parser.add_argument("--backend", help="the framework, for a script that names none")
    parser.add_argument(
        "--device", help="the kind of device, such as cuda; each rank takes its own"
    )
    parser.add_argument("--parallel", metavar="LAYOUT", help="such as shard, or shard=4,tensor=2")
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="N",
        help="start all ranks again after a failure, up to N times",
    )
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script ...", help="and its own arguments"
    )


def run(args: argparse.Namespace) -> int:
    if os.name != "posix":
        raise UnsupportedError("polyaccel run needs Linux or macOS. Use torchrun or mpiexec.")
    from polyaccel.launchers.supervisor import MAX_RANKS, supervise

    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not 1 <= args.ranks <= MAX_RANKS:
        raise InvalidValueError(f"-n must be from 1 to {MAX_RANKS}, but is {args.ranks}.")
    if args.restarts < 0:
        raise InvalidValueError(f"--restarts must be at least 0, but is {args.restarts}.")
    if not words:
        raise InvalidValueError("Name the script to run: polyaccel run -n 2 train.py")
    if not args.module and not Path(words[0]).exists():
        raise InvalidValueError(f"There is no script {words[0]!r}. For a module, use -m.")
    base = dict(os.environ)
    if args.backend:
        from polyaccel.registry.table import get_framework

        base["POLYACCEL_BACKEND"] = get_framework(args.backend).name
    if args.device:
        base["POLYACCEL_DEVICE"] = args.device
    if args.parallel is not None:
        from polyaccel.job import layout

        layout.parse(args.parallel, f"--parallel {args.parallel}")
        base[layout.VARIABLE] = args.parallel
    command = [sys.executable, "-m" if args.module else "--", *words]
    return supervise(command, args.ranks, base, args.restarts).code
