"""Hashing and copying on several cores. Both release the GIL."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from polyaccel.base.host import usable_cores
from polyaccel.plugin.tensors import Array

T = TypeVar("T")

_NAME = "polyaccel-io"
_MAX_THREADS = 8  # Enough to saturate a socket's memory.
_CHUNK = 16 << 20
_WORTH_A_THREAD = 1 << 18

_is_shared = ContextVar("polyaccel_work_is_shared", default=False)


def for_each(work: Callable[[T], object], items: Sequence[T]) -> None:
    """Do the work for every item, and raise the error of the first that fails."""
    helpers = 0 if _is_shared.get() else min(_MAX_THREADS, usable_cores(), len(items)) - 1
    if helpers < 1:
        for item in items:
            work(item)
        return
    pending, errors = enumerate(items), dict[int, BaseException]()

    # A future for each item, or a caller that only waits, makes a 50 MB load or snapshot slower.
    def take_items() -> None:
        token, taken = _is_shared.set(True), None
        try:
            while not errors and (taken := next(pending, None)):
                work(taken[1])
        except BaseException as error:
            errors[taken[0] if taken and isinstance(error, Exception) else -1] = error
        finally:
            _is_shared.reset(token)

    # A pool that outlived the call would be dead after a fork. At exit, none takes work.
    with ExitStack() as stack:
        with suppress(RuntimeError):
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(helpers, _NAME))
            for _ in range(helpers):
                pool.submit(take_items)
        take_items()
    if errors:
        raise errors[min(errors)]


@contextmanager
def side_thread() -> Iterator[Callable[..., concurrent.futures.Future[object]]]:
    """Yield a `submit` whose calls run in order on one thread, which ends with the block."""

    def submit(work: Callable[..., object], *arguments: Any) -> concurrent.futures.Future[object]:
        if pool is not None:
            return pool.submit(work, *arguments)
        done: concurrent.futures.Future[object] = concurrent.futures.Future()
        done.set_result(work(*arguments))
        return done

    with ExitStack() as stack:
        try:
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1, _NAME))
            pool.submit(int)
        except RuntimeError:  # At exit no pool takes work.
            pool = None
        yield submit


def copy_all(copies: Iterable[tuple[Array, Array]]) -> None:
    """Copy each source into its contiguous target."""
    chunks = []
    for source, target in copies:
        if source.nbytes < _WORTH_A_THREAD:
            np.copyto(target, source)
        elif source.nbytes > _CHUNK and source.flags.c_contiguous:
            source, target = source.reshape(-1), target.reshape(-1)
            step = max(1, _CHUNK // source.itemsize)
            chunks += [
                (target[i : i + step], source[i : i + step]) for i in range(0, source.size, step)
            ]
        else:
            chunks.append((target, source))
    for_each(lambda chunk: np.copyto(*chunk), chunks)
