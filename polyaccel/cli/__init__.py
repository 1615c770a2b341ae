"""The `polyaccel` command. Each subcommand is a module with `configure` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from polyaccel.base.version import __version__
from polyaccel.errors import PolyaccelError

_COMMANDS = {
    "run": "start a script, on one local rank or several",
    "compare": "run a script, and name each op that its device gets wrong",
    "migrate": "rewrite a code base so that it names no device",
    "doctor": "show what is available here, what would be selected, and why",
    "table": "print the strategy table",
    "conformance": "check a device's row against the contract",
    "checkpoint": "show, verify or export a checkpoint",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="polyaccel", description="One training script on any accelerator."
    )
    parser.add_argument("--version", action="version", version=f"polyaccel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # Import only this one, for a quick start.
            module = importlib.import_module(f"polyaccel.cli.{name}")
            module.configure(command)
            command.set_defaults(_run=module.run)
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = args._run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (PolyaccelError, OSError) as error:
        print(f"polyaccel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return code
