"""Runs a script or a module in this process, as the `python` command would."""

from __future__ import annotations

import builtins
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_script(command: Sequence[str]) -> None:
    """Run `[-m] script argument ...` as `__main__`. Its exceptions and `SystemExit` pass through.

    The script stays `__main__` afterwards, which `runpy`'s public calls would undo: its threads
    and exit handlers may still pickle its classes.
    """
    is_module = command[0] == "-m"
    sys.argv = list(command[is_module:])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        run_as_main(sys.argv[0])
        return
    path = Path(sys.argv[0]).absolute()
    if not path.exists():
        print(f"polyaccel: there is no script {str(path)!r}.", file=sys.stderr)
        sys.exit(2)
    if path.is_dir():
        sys.path[: not sys.flags.safe_path] = [str(path)]
        run_as_main("__main__", alter_argv=False)
        return
    if not sys.flags.safe_path:  # `python -m` has put the working folder there.
        sys.path[0] = str(path.resolve().parent)
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
