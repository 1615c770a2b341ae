"""`launch`: running a function on several ranks, from a notebook or a running program."""

from __future__ import annotations

import codecs
import json
import linecache
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, overload

from polyaccel.base.arguments import check_integer, read_variable
from polyaccel.devices import selection
from polyaccel.distributed import device_pool
from polyaccel.errors import DistributedError, InvalidTypeError, InvalidValueError, UnsupportedError
from polyaccel.job.group import get_world
from polyaccel.launchers import function, pool
from polyaccel.launchers.processes import Ending
from polyaccel.launchers.supervisor import MAX_RANKS

_T = TypeVar("_T")
_CLEAN_UP_SECONDS = 5.0  # How long interrupted ranks get before they are killed.


class _RankTraceback(Exception):
    """Shows a rank's traceback as the cause of its exception."""


@overload
def launch(fn: Callable[..., _T], *args: Any, ranks: int, restarts: int = 0) -> list[_T]: ...
@overload
def launch(
    fn: Callable[..., _T],
    *args: Any,
    each: Iterable[Any],
    ranks: int | None = None,
    restarts: int = 0,
) -> list[_T | Exception]: ...
def launch(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int | None = None,
    each: Iterable[Any] | None = None,
    restarts: int = 0,
) -> list[Any]:
    """Call `fn(*args)` on several ranks of this host, and return each rank's result.

    The ranks are fresh processes, so this process may have used its accelerator already. `fn`, what
    it refers to, the arguments and the results are pickled. A failure raises the exception of the
    first rank to fail, with that rank's traceback as its cause.

    Args:
        fn: Any function, also one defined in a notebook. It does what a script would.
        ranks: How many ranks to start.
        each: Run independent tasks instead: `fn(item, *args)` for each item, in a process that
            sees one device. `ranks` of them run at once, by default one for each device. A task
            that fails gives its exception as its result, and the others go on.
        restarts: How many times to start all ranks, or the one task, again after a failure.

    Raises:
        DistributedError: A rank was killed, or exited with a code other than 0.
    """
    if not callable(fn):
        raise InvalidTypeError(f"launch takes a function and then its arguments, not {fn!r}.")
    if ranks is None and each is None:
        raise InvalidTypeError("launch needs ranks=N for one job, or each=items for several tasks.")
    size = 1 if ranks is None else check_integer("ranks", ranks, least=1)
    plan = {
        "ranks": size,
        "restarts": check_integer("restarts", restarts),
        "path": [str(Path(entry).absolute()) for entry in sys.path],
        "sources": _sources_without_files(),
    }
    _check_can_launch(size, is_loading=bool(read_variable(function.LOADING_VARIABLE)))
    with tempfile.TemporaryDirectory(prefix="polyaccel-launch-") as name:
        folder = Path(name)
        (folder / function.CALL).write_bytes(_pickle_call(fn, args))
        (folder / function.PLAN).write_text(json.dumps(plan))
        if each is not None:
            return _run_tasks(folder, each, ranks)
        _run(function.command("supervise", folder))
        return _results(folder, size)


def _run_tasks(folder: Path, items: Iterable[Any], at_once: int | None) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InvalidTypeError(f"each takes a list with an item for each task, not {items!r}.")
    calls = [_pickle_call(pool.SharedCall(folder / function.CALL), (item,)) for item in items]
    if calls:
        _run(pool.prepare(folder, calls, device_pool.slots(at_once)))
    results = []
    for number in range(len(calls)):
        try:
            results += _results(folder / str(number), 1)
        except Exception as error:
            results.append(error)
    return results


def _results(folder: Path, ranks: int) -> list[Any]:
    """What each rank of a job that has ended returned. Raises if it failed."""
    ending = Ending(1, "the process that supervises the ranks failed")
    with suppress(FileNotFoundError):
        ending = Ending(*json.loads((folder / function.ENDING).read_text()))
    paths = [folder / f"{rank}.result" for rank in range(ranks)]
    if not ending.code and all(map(Path.exists, paths)):
        return [pickle.loads(path.read_bytes()) for path in paths]
    raised = [function.RankFailure(*pickle.loads(p.read_bytes())) for p in folder.glob("*.raised")]
    # A rank that was killed leaves no exception, and the others' are only its effects.
    if not raised or (ending.code != 1 and ending.rank not in [one.rank for one in raised]):
        reason = ending.reason or "a rank exited before the function returned"
        raise DistributedError(f"launch failed: {reason}.")
    first = min(raised)
    try:
        error = pickle.loads(first.pickled)
    except Exception:  # Its class cannot be pickled, or made again from its arguments.
        error = DistributedError(f"Rank {first.rank} raised {first.traceback.splitlines()[-1]}")
    raise error from _RankTraceback(f"on rank {first.rank}:\n{first.traceback.rstrip()}")


def _check_can_launch(ranks: int, is_loading: bool) -> None:
    if os.name != "posix":
        raise UnsupportedError("launch needs Linux or macOS. Use torchrun or mpiexec.")
    if ranks > MAX_RANKS:
        raise InvalidValueError(f"ranks must be from 1 to {MAX_RANKS}, not {ranks}.")
    if is_loading:
        raise InvalidValueError(
            "Importing the function's module calls launch again, and would for ever. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if (size := get_world().size) > 1:
        raise UnsupportedError(
            f"This process is one of {size} ranks already, and each would launch {ranks} more. "
            "Call the function directly, or run this script without a launcher."
        )


def _pickle_call(fn: object, args: tuple[Any, ...]) -> bytes:
    try:
        return function.dumps((fn, args))
    except Exception as error:
        raise InvalidTypeError(
            f"launch cannot send the function or its arguments to the ranks ({error}). A global "
            "variable that it uses is sent too. Make such an object inside the function."
        ) from error


def _sources_without_files() -> dict[str, list[str]]:
    """A notebook's cells, which a rank's traceback could not quote otherwise."""
    entries = [(name, entry) for name, entry in list(linecache.cache.items()) if len(entry) == 4]
    return {name: entry[2] for name, entry in entries if entry[1] is None}


def _environment() -> dict[str, str]:
    """The ranks default to this process's selection."""
    defaults = {}
    if backend := selection.current():
        defaults["POLYACCEL_BACKEND"] = backend.framework
        if backend.row.is_host or backend.row.priority is None:  # "auto" might take another.
            defaults["DEVICE_CATEGORY"] = backend.kind

    return {**defaults, **os.environ}


def _run(command: list[str]) -> None:
    with subprocess.Popen(
        command,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as supervisor:
        try:
            _relay(supervisor)
        except BaseException:
            # A terminal or Jupyter signals the whole process group, and so has told it already.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT, signal.SIGKILL):
                with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    supervisor.communicate(timeout=_CLEAN_UP_SECONDS / 4)
                supervisor.send_signal(number)
            raise


def _relay(supervisor: subprocess.Popen[bytes]) -> None:
    """Pass its output to `sys.stdout` and `sys.stderr`, which in a notebook are the cell's."""
    with selectors.DefaultSelector() as selector:
        for source, stream in ((supervisor.stdout, sys.stdout), (supervisor.stderr, sys.stderr)):
            assert source is not None
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(source, selectors.EVENT_READ, (decoder, stream))
        while selector.get_map():
            for key, _ in selector.select():
                decoder, stream = key.data
                data = os.read(key.fd, 65536)
                print(decoder.decode(data, final=not data), end="", file=stream, flush=True)
                if not data:
                    selector.unregister(key.fileobj)
