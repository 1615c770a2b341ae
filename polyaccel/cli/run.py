"""`polyaccel run`: start a script on this host, on one rank or on several.

Another command that runs a script takes the same options through `configure`, and calls `start`.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from polyaccel.base.variables import check_variables, parse_precision
from polyaccel.errors import DeviceUnavailableError, InvalidValueError, UnsupportedError

_REDIRECT = ("-m", "polyaccel.redirect")


def configure(parser: argparse.ArgumentParser) -> None:
    # argparse would refuse a script's `--r`, as short for both --restarts and --redirect.
    parser.allow_abbrev = False
    parser.add_argument(
        "-n",
        "--ranks",
        default="1",
        metavar="N",
        help="how many ranks to start (default 1), or auto for one on each device",
    )
    parser.add_argument("--backend", help="the framework, for a script that names none")
    parser.add_argument(
        "--device", help="the kind of device, such as cuda; each rank takes its own"
    )
    parser.add_argument("--precision", help="such as bf16, fp16, fp32 or auto")
    parser.add_argument("--parallel", metavar="LAYOUT", help="such as shard, or shard=4,tensor=2")
    parser.add_argument(
        "--redirect", action="store_true", help="run a script written for CUDA on the device"
    )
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
    from polyaccel.launchers import alone, device_use

    variables = _environment(args)
    device = variables.get("POLYACCEL_DEVICE", "").strip()
    if args.redirect or device.lower() in ("", "auto"):  # A redirected run reports by itself.
        code = start(args, _REDIRECT if args.redirect else (), may_replace_process=True)
    else:
        with device_use.DeviceUse() as use:
            code = start(args, variables=use.variables)
            if code == 0 and not use.was_seen():
                print(f"polyaccel: {device_use.explain_unused(device)}", file=sys.stderr)
    return alone.exit_code_or_signal(code)


def start(
    args: argparse.Namespace,
    runner: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    *,
    may_replace_process: bool = False,
) -> int:
    """Run the script that `args` names, and return its exit code (-n if signal n ended one rank).

    Args:
        args: Parsed by a parser that `configure` has filled.
        runner: Python's arguments for a module that runs the script, such as
            `["-m", "polyaccel.redirect"]`. It is given `[-m] script ...`.
        variables: Added to each rank's environment.
        may_replace_process: Nothing follows this call, so one rank may take over this process.
    """
    if os.name != "posix":
        raise UnsupportedError("polyaccel run needs Linux or macOS. Use torchrun or mpiexec.")
    from polyaccel.launchers import alone, supervisor

    if args.restarts < 0:
        raise InvalidValueError(f"--restarts must be at least 0, but is {args.restarts}.")
    command = [sys.executable, *runner, *_script(args)]
    environment = _environment(args)
    ranks = _count_ranks(args, environment)
    environment |= variables or {}
    if ranks > 1:
        return supervisor.supervise(command, ranks, environment, args.restarts).code
    if may_replace_process and not args.restarts:
        alone.become(command, environment)
    return alone.run(command, environment, args.restarts)


def _script(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise InvalidValueError("Name the script to run: polyaccel run train.py")
    if args.module:
        return ["-m", *words]
    if not os.path.exists(words[0]):  # noqa: PTH110  # Path.exists raises for a long name.
        raise InvalidValueError(f"There is no script {words[0]!r}. For a module, use -m.")
    return [str(Path(words[0]).absolute()), *words[1:]] if words[0].startswith("-") else words


def _environment(args: argparse.Namespace) -> dict[str, str]:
    """This process's variables, with those that the options stand for. A bad option raises."""
    check_variables()
    environment = dict(os.environ)
    if args.backend:
        from polyaccel.registry.table import get_framework

        environment["POLYACCEL_BACKEND"] = get_framework(args.backend).name
    if args.device:
        environment["POLYACCEL_DEVICE"] = args.device
    if args.precision is not None:
        parse_precision(args.precision, f"--precision {args.precision}")
        environment["POLYACCEL_PRECISION"] = args.precision
    if args.parallel is not None:
        from polyaccel.job import layout

        layout.parse(args.parallel, f"--parallel {args.parallel}")
        environment[layout.VARIABLE] = args.parallel
    return environment


def _count_ranks(args: argparse.Namespace, environment: Mapping[str, str]) -> int:
    from polyaccel.launchers.supervisor import MAX_RANKS

    text = args.ranks.strip().lower()
    if text == "auto":
        return _count_devices(args.redirect, environment)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_RANKS):
        raise InvalidValueError(f"-n must be from 1 to {MAX_RANKS}, or auto, but is {args.ranks}.")
    return int(text)


def _count_devices(redirect: bool, environment: Mapping[str, str]) -> int:
    """Asked in a process of its own, which lets go of the devices before the ranks start."""
    # A redirect lets CUDA_VISIBLE_DEVICES hide the devices of any kind.
    command = [sys.executable, "-P", *(_REDIRECT if redirect else ()), "-m", __name__]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise DeviceUnavailableError(f"-n auto cannot count the devices: {reason}")
    return int(done.stdout.split()[-1])


def _print_rank_count() -> None:
    from polyaccel.devices.request import choose_device
    from polyaccel.devices.selection import get_backend
    from polyaccel.errors import PolyaccelError

    try:
        backend = get_backend()
    except PolyaccelError as error:
        sys.exit(str(error))
    names_one = choose_device(backend.impl, None).index is not None
    print(1 if backend.row.is_host or names_one else backend.row.count())


if __name__ == "__main__":
    _print_rank_count()
