"""`save_checkpoint`, and the one save that may be running in the background."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, SupportsIndex

from polyaccel.base.arguments import check_integer
from polyaccel.checkpoint.save.protocols import CommitByReceipts, commit_by_collectives
from polyaccel.checkpoint.save.writing import Save
from polyaccel.checkpoint.storage.locations import Location, open_storage
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointError, InvalidValueError
from polyaccel.job import exit_policy
from polyaccel.job.calls import named, public_call

_NEEDS_ALL = (
    "An object in the state, such as a Mean, asks every rank for its part. Leave it out, or save "
    "on all ranks."
)

_lock = threading.RLock()
_busy = False
_pending: list[CommitByReceipts] = []  # At most one of all the ranks, and one of this rank alone.


class SaveHandle:
    """A save that has finished, or is running in the background.

    Attributes:
        path: The checkpoint's own folder; with a step, the one inside the run folder.
    """

    def __init__(self, path: str, background: CommitByReceipts | None = None) -> None:
        self.path = path
        self._background = background

    def wait(self) -> None:
        """Return once the checkpoint is committed, or raise why it was not. All ranks call."""
        if self._background is not None:
            with _lock:
                _wait_and_raise(self._background)

    def __repr__(self) -> str:
        return f"SaveHandle({self.path!r})"


def _wait_and_raise(background: CommitByReceipts) -> None:
    background.settle()
    if background in _pending:
        _pending.remove(background)
    if background.error is not None:
        raise background.error


def await_background(*, collective: bool) -> None:
    """Let a background save end. Its error stays for `wait`, the next save, or the exit."""
    for background in list(_pending):
        with _lock:
            background.settle() if collective else background.thread.join()


@contextmanager
def _one_save_at_a_time() -> Iterator[None]:
    global _busy
    with _lock:
        if _busy:  # It would wait for ever for the folder's lock.
            raise CheckpointError(
                "save_checkpoint was called during another save, perhaps by a signal handler. "
                "Save from the training loop instead, when stop_requested() says so."
            )
        _busy = True
        try:
            yield
        finally:
            _busy = False


@public_call
def save_checkpoint(
    path: Location,
    state: Any,
    *,
    step: SupportsIndex | None = None,
    keep: int | None = None,
    blocking: bool = True,
    alone: bool = False,
) -> SaveHandle:
    """Save a state atomically, with checksums and each rank's random state. All ranks call.

    Args:
        path: A folder or a URL. With `step`, a run folder that holds one checkpoint per step.
        state: A tree of tensors, plain values and stateful objects. What the ranks hold alike is
            stored once, and what differs is stored for each. `PerRank` says that this is meant.
        step: The step within the run folder.
        keep: After the commit, remove all but the `keep` steps that were committed last. The
            save is refused if the folder holds steps of a run that this process has not resumed.
        blocking: If False, return once the state is copied, and write in the background. An
            error then surfaces at `wait`, at the next save, or at exit.
        alone: Save from this rank only, as a single process would. The others do not call.

    Raises:
        InvalidTypeError: The state holds something that cannot be stored.
        CheckpointError: This save failed, or the one before it did in the background.
    """
    root = open_storage(path)
    step = None if step is None else check_integer("step", step, bits=63)
    keep = None if keep is None else check_integer("keep", keep, 1, bits=63)
    if keep is not None and step is None:
        raise InvalidValueError("keep= counts the steps of a run folder, so it needs step= too.")
    with _one_save_at_a_time():
        await_background(collective=not alone)
        for earlier in list(_pending):
            if not (alone and earlier.is_shared):
                _wait_and_raise(earlier)
        save = Save(root, step, keep, Team.current(alone))
        try:
            with named("save_checkpoint(alone=True)", _NEEDS_ALL) if alone else nullcontext():
                save.agree(state, blocking)
            if blocking:
                commit_by_collectives(save)
                return SaveHandle(save.folder.location)
        except BaseException:
            save.abort()
            raise
        exit_policy.watch_saves(_wait_at_exit)
        background = CommitByReceipts(save)
        background.thread.start()
        _pending.append(background)
        return SaveHandle(save.folder.location, background)


def _wait_at_exit() -> BaseException | None:
    for background in _pending:
        background.thread.join()
    return next((background.error for background in _pending if background.error), None)


def _forget_in_child() -> None:
    global _lock, _busy, _pending
    _lock, _busy, _pending = threading.RLock(), False, []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
