"""Turns the redirect on, in this process and in every Python process that it starts."""

from __future__ import annotations

import atexit
import gc
import importlib.util
import json
import os
from collections.abc import Sequence
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

from polyaccel.base.plugins import FRAMEWORK_GROUP, entry_points
from polyaccel.errors import InvalidTypeError
from polyaccel.redirect.hooks import when_imported, when_set
from polyaccel.redirect.journal import Journal
from polyaccel.redirect.program import PROGRAM

# What a child needs to know. Python runs startup/sitecustomize.py in it, which reads this.
_INHERITED = "_POLYACCEL_REDIRECT"
_PACKAGES = "POLYACCEL_REDIRECT_PACKAGES"
_STARTUP = str(Path(__file__).with_name("startup"))

_journal: Journal | None = None


def redirect_cuda(*, packages: Sequence[str] = ()) -> None:
    """From now on, "cuda" means the selected device, here and in child processes.

    The device is the one that `set_backend` has selected, or would select. If that is CUDA,
    nothing changes. accelerate, transformers and Lightning are sent to the device too. A summary
    goes to rank 0's stderr at exit. It cannot be undone, and a second call only adds packages.

    Args:
        packages: Installed packages that count as the program, and so hear that CUDA is here.
            They add to those in `POLYACCEL_REDIRECT_PACKAGES`.
    """
    if isinstance(packages, str):
        raise InvalidTypeError(f"packages are several names. Write packages=[{packages!r}].")
    if packages:
        os.environ[_PACKAGES] = ",".join([*_named_packages(), *packages])
    PROGRAM.add(_named_packages())
    if _journal is not None:
        return
    if _INHERITED not in os.environ:
        journal = Journal.create()
        atexit.register(journal.close)
        frameworks = _redirectable_frameworks()
        os.environ[_INHERITED] = json.dumps({"frameworks": frameworks, "journal": journal.path})
    inherit()


def inherit() -> None:
    """Redirect this process, if it or an ancestor has called `redirect_cuda`."""
    global _journal
    if _journal is not None or _INHERITED not in os.environ:
        return
    settings = json.loads(os.environ[_INHERITED])
    _journal = Journal(settings["journal"])
    PROGRAM.add(_named_packages())
    _keep_startup_on_path()
    when_set("PYTHONPATH", _keep_startup_on_path)
    for name in settings["frameworks"]:
        when_imported(name, partial(_install, name, _journal))


def _keep_startup_on_path() -> None:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if paths[:1] != [_STARTUP]:
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))


def _named_packages() -> list[str]:
    return os.environ.get(_PACKAGES, "").replace(",", " ").split()


def _redirectable_frameworks() -> list[str]:
    """Those whose backend has the part. Asking the registry would import NumPy."""
    names = []
    for point in (each for each in entry_points() if each.group == FRAMEWORK_GROUP):
        package = importlib.util.find_spec(point.module.partition(".")[0])
        if package and PathFinder.find_spec("redirect", package.submodule_search_locations or []):
            names.append(point.name)
    return names


def _install(name: str, journal: Journal, module: object) -> None:
    # The patches are all kept, and making them would set off a full collection of the framework.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from polyaccel.redirect.redirection import Redirection
        from polyaccel.registry import table

        Redirection(table.get_framework(name), journal).install()
    finally:
        if was_collecting:
            gc.enable()
