"""Hashing and copying on several cores. Both release the GIL."""

from __future__ import annotations

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from polyaccel.plugin.tensors import Array

T = TypeVar("T")

_NAME = "polyaccel-io"
_MAX_THREADS = 8  # Enough to saturate a socket's memory.
_CHUNK = 16 << 20
_WORTH_A_THREAD = 1 << 18


def for_each(work: Callable[[T], object], items: Sequence[T]) -> None:
    """Do the work for every item, and raise the first error. Repeating it must be harmless."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ExitStack() as stack:
        results: Iterator[object] = map(work, items)
        is_nested = threading.current_thread().name.startswith(_NAME)
        if (count := min(_MAX_THREADS, cores or 1, len(items))) > 1 and not is_nested:
            # A pool that outlived the call would be dead after a fork. At exit, none takes work.
            with suppress(RuntimeError):
                pool = concurrent.futures.ThreadPoolExecutor(count, _NAME)
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(work, items)
        list(results)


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
        elif source.flags.c_contiguous:
            source, target = source.reshape(-1), target.reshape(-1)
            step = max(1, _CHUNK // source.itemsize)
            chunks += [
                (target[i : i + step], source[i : i + step]) for i in range(0, source.size, step)
            ]
        else:
            chunks.append((target, source))
    for_each(lambda chunk: np.copyto(*chunk), chunks)
