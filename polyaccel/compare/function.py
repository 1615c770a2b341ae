"""`pa.compare`: compare one function or one block."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, overload

from polyaccel.compare.part import comparing
from polyaccel.compare.recorder import Recorder
from polyaccel.compare.report import Report
from polyaccel.devices import selection
from polyaccel.errors import InvalidTypeError, UnsupportedError
from polyaccel.registry import dispatch
from polyaccel.tree import leaves_by_id


@overload
def compare() -> AbstractContextManager[Report]: ...
@overload
def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report: ...
def compare(
    fn: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any
) -> Report | AbstractContextManager[Report]:
    """Repeat each op of the device on the host, and report those that the device gets wrong.

        report = pa.compare(fn, *args)      # torch and JAX; report.result is what fn returned
        with pa.compare() as report: ...    # torch

    Nothing is raised for a difference: read `report.differences`, or print the report.
    Reproducers are saved in the system's temporary folder.
    """
    if fn is None and not (args or kwargs):
        return _block()
    if not callable(fn):
        raise InvalidTypeError(
            f"compare takes a function and its arguments, but got a {type(fn).__name__}. "
            "Write pa.compare(fn, x), not pa.compare(fn(x))."
        )
    owners = map(dispatch.owner_of, (fn, *leaves_by_id((args, kwargs)).values()))
    name = next((each.name for each in owners if each and each.has_part("compare")), None)
    with selection.use_backend(name) as backend:
        recorder = Recorder(backend.impl, Path(tempfile.gettempdir()))
    recorder.report.result = comparing(backend.impl).call(
        recorder, lambda: fn(*args, **kwargs), backend.device, backend.row.is_host
    )
    return recorder.report


@contextmanager
def _block() -> Iterator[Report]:
    backend = selection.get_backend()
    recorder = Recorder(backend.impl, Path(tempfile.gettempdir()))
    watching = comparing(backend.impl).watch(recorder, backend.row.is_host)
    if watching is None:
        raise UnsupportedError(
            f"A block of {backend.framework} cannot be compared. Use pa.compare(fn, *args)."
        )
    with watching:
        yield recorder.report
