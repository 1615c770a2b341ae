"""The processes behind `launch`: one that supervises, and the ranks, which call the function.

They talk to the caller through files in a private folder. Run as a module, with a role and that
folder as arguments.
"""

from __future__ import annotations

import io
import json
import linecache
import marshal
import os
import pickle
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from polyaccel.errors import DistributedError, InvalidTypeError
from polyaccel.launchers.processes import die_with_parent
from polyaccel.launchers.supervisor import supervise

LOADING_VARIABLE = "POLYACCEL_LOADING"
PLAN, CALL, ENDING = "plan.json", "call.pickle", "ending.json"


class RankFailure(NamedTuple):
    """A rank's exception. Sorted, the first is the likeliest to have caused the others.

    Attributes:
        only_follows: It is a `DistributedError`, as ranks get when another one fails.
    """

    only_follows: bool
    when: float
    rank: int
    traceback: str
    pickled: bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops its file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def dumps(obj: object) -> bytes:
    """A pickle that holds the functions and classes of a script or notebook by value."""
    _Pickler(stream := io.BytesIO()).dump(obj)
    return stream.getvalue()


def command(role: str, folder: Path) -> list[str]:
    # -P, so that a file in the working folder cannot stand in for a module of ours.
    return [sys.executable, "-P", "-m", "polyaccel.launchers.function", role, str(folder)]


def _supervise(folder: Path) -> None:
    if tie := die_with_parent():
        tie()
    plan = json.loads((folder / PLAN).read_text())
    ending = supervise(command("rank", folder), plan["ranks"], os.environ, plan["restarts"])
    (folder / ENDING).write_text(json.dumps(ending))


def _write(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def _call(folder: Path) -> bytes:
    plan = json.loads((folder / PLAN).read_text())
    sys.path[:] = plan["path"]
    for name, lines in plan["sources"].items():
        linecache.cache[name] = (0, None, lines, name)
    os.environ[LOADING_VARIABLE] = "1"
    function, args = pickle.loads((folder / CALL).read_bytes())
    del os.environ[LOADING_VARIABLE]
    try:
        result = function(*args)
    except SystemExit as error:
        if error.code:  # As an exception, since the other ranks cannot be told of an exit's code.
            rank = os.environ["RANK"]
            raise DistributedError(
                f"launch failed: rank {rank} exited with code {error.code}."
            ) from error
        result = None
    try:
        return dumps(result)
    except Exception as error:
        raise InvalidTypeError(
            f"The function's result cannot be pickled ({error}). Return plain values or tensors."
        ) from error


def _run_rank(folder: Path) -> None:
    rank = int(os.environ["RANK"])
    path = folder / f"{rank}.raised"
    for stale in (path, path.with_suffix(".result")):  # From before a restart.
        stale.unlink(missing_ok=True)
    try:
        _write(path.with_suffix(".result"), _call(folder))
    except Exception as error:
        when, pickled = time.time(), b""
        with suppress(Exception):
            pickled = dumps(error)
        fields = (isinstance(error, DistributedError), when, rank, traceback.format_exc(), pickled)
        _write(path, pickle.dumps(fields))
        raise


if __name__ == "__main__":
    {"supervise": _supervise, "rank": _run_rank}[sys.argv[1]](Path(sys.argv[2]))
