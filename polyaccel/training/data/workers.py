"""Processes that read batches ahead, and end with their loop, or at the latest with their rank.

A request goes to a worker over a pipe. The answer comes back through a file in memory, so a worker
never waits for its rank to read, and arrays are copied without being pickled.
"""

from __future__ import annotations

import io
import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction, util
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.registry.dispatch import framework_of

logger = logging.getLogger("polyaccel")

# Launchers send these to a rank's whole process group. The rank may want to save before it stops.
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_POLL_SECONDS = 0.25
_SLOW_SECONDS = 120


class Workers:
    """A loader's workers. Each calls the methods of its own copy of a task."""

    def __init__(self, settings: LoaderSettings) -> None:
        self._settings = settings
        self._idle: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._settings,)  # A copy of a loader starts workers of its own.

    def stop(self) -> None:
        """Make the next loop start new workers."""
        if self._idle is not None:
            self._idle.close()
            self._idle = None

    @contextmanager
    def pool(self, task: Any, *, finishes_reads: bool) -> Iterator[Pool]:
        """The workers, for one loop: new ones, unless they are persistent.

        Args:
            finishes_reads: If the loop is left early, the next one may wait for the reads that
                were under way. Otherwise it gets new workers.
        """
        pool, self._idle = self._idle, None
        if pool is None or not pool.drain():
            pool = Pool(task, self._settings)
        is_kept = False
        try:
            yield pool
            is_kept = True
        except GeneratorExit:
            is_kept = finishes_reads or not pool.is_busy()
            raise
        finally:
            if is_kept and self._settings.persistent_workers:
                self._idle = pool
            else:
                pool.close()


class Pool:
    """Running workers. Each answers its requests in order, at most `depth` of them ahead."""

    def __init__(self, task: Any, settings: LoaderSettings) -> None:
        self.depth = settings.worker_depth
        self._timeout = settings.worker_timeout
        self._pid = os.getpid()
        self._workers: list[_Worker] = []
        # Also at exit, before multiprocessing would send its children SIGTERM and wait for ever.
        self.close = util.Finalize(self, _stop, (self._workers,), exitpriority=10)
        context = settings.worker_context or multiprocessing.get_context()
        for _ in range(settings.workers):
            self._workers.append(_Worker(context, task, self.depth))

    def __len__(self) -> int:
        return len(self._workers)

    def send(self, index: int, method: str, *arguments: Any) -> None:
        """Ask a worker to call a method of the task."""
        self._workers[index].send(method, arguments)

    def receive(self, index: int) -> Any:
        """The result of a worker's oldest request. Its error is raised here."""
        error, result = self._workers[index].receive(self._timeout)
        if error is not None:
            result.add_note(f"It was raised in Loader's worker {index}:\n{error}")
            raise result
        return result

    def call(self, index: int, method: str, *arguments: Any) -> Any:
        """Ask an idle worker, and wait for its answer."""
        self.send(index, method, *arguments)
        return self.receive(index)

    def is_busy(self) -> bool:
        return any(worker.sent > worker.received for worker in self._workers)

    def drain(self) -> bool:
        """Discard the answers to an earlier loop. False if these workers cannot be used again."""
        if self._pid != os.getpid():
            return False
        try:
            for worker in self._workers:
                while worker.sent > worker.received:
                    worker.receive(self._timeout)
        except (RuntimeError, TimeoutError):
            return False
        return all(worker.process.is_alive() for worker in self._workers)


class _Worker:
    def __init__(self, context: Any, task: Any, depth: int) -> None:
        self.sent = self.received = 0
        self.pipe, theirs = context.Pipe()
        parent = None if context.get_start_method() == "forkserver" else os.getpid()
        self.process = context.Process(
            target=_serve, args=(task, theirs, depth, parent), name="polyaccel-worker", daemon=True
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # Until it has its handlers.
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.files = [_memory_file() for _ in range(depth)]
        with suppress(OSError):  # `receive` says why.
            for file in self.files:
                reduction.send_handle(self.pipe, file, self.process.pid)

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        request = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        self.sent += 1
        with suppress(OSError):
            self.pipe.send_bytes(request)

    def receive(self, timeout: float | None) -> Any:
        try:
            self._wait(timeout)
            sizes = np.frombuffer(self.pipe.recv_bytes(), np.int64).tolist()
        except (EOFError, ConnectionError):
            self.process.join(1)
            code = self.process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise RuntimeError(
                f"Loader's worker (pid {self.process.pid}) {how}. It may have run out of memory, "
                "or crashed in a library. With workers=0 the dataset runs in the rank itself."
            ) from None
        file = self.files[self.received % len(self.files)]
        self.received += 1
        buffers: list[Any] = [np.empty(size, np.uint8) for size in sizes]
        _transfer(os.preadv, file, buffers)
        return pickle.loads(buffers[0], buffers=buffers[1:])

    def _wait(self, timeout: float | None) -> None:
        # Counted in polls, so that the time in which the job was suspended is left out.
        waited = 0.0
        while not self.pipe.poll(_POLL_SECONDS):
            waited += _POLL_SECONDS
            if not self.process.is_alive():  # A child of its own may still hold the pipe.
                raise EOFError
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"Loader's worker gave no batch within {timeout} seconds.")
            if waited == _SLOW_SECONDS:
                logger.warning(
                    "Loader has waited %d s for its worker (pid %d). A forked worker hangs if the "
                    "dataset uses JAX, TensorFlow or a device: use NumPy there, or workers=0.",
                    waited,
                    self.process.pid,
                )


def _memory_file() -> int:
    """Not in /dev/shm, which is small in a container."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("polyaccel-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _transfer(call: Any, file: int, buffers: list[Any]) -> None:
    """Read or write buffers back to back. One call may do only a part of one."""
    offset = 0
    for buffer in buffers:
        view = memoryview(buffer)
        while view.nbytes:
            done = call(file, [view], offset)
            view, offset = view[done:], offset + done


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        if worker.sent > worker.received:
            worker.process.kill()
        else:
            worker.send("", ())
    for worker in workers:
        worker.process.join(1)
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()
        for file in worker.files:
            os.close(file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        framework = framework_of(value)
        return (framework and framework.parallel.reduce_tensor(value)) or NotImplemented


def _encode(answer: Any) -> list[Any]:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(answer)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def _encode_error(error: Exception) -> list[Any]:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    return _encode((text, copy))


def _exit_with(parent: int) -> None:
    """The pipe cannot tell of a killed rank: the task may be stuck, and forks hold copies of it."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(0)


def _serve(task: Any, pipe: Connection, depth: int, parent: int | None) -> None:
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        # Not SIG_IGN, which a program that the dataset starts would inherit.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=_exit_with, args=(parent or os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        files = [reduction.recv_handle(pipe) for _ in range(depth)]
        while (request := pickle.loads(pipe.recv_bytes()))[0]:
            try:
                buffers = _encode((None, getattr(task, request[0])(*request[1])))
            except Exception as error:
                buffers = _encode_error(error)
            _transfer(os.pwritev, files[0], buffers)
            files.append(files.pop(0))
            pipe.send_bytes(np.array([buffer.nbytes for buffer in buffers], np.int64).tobytes())
