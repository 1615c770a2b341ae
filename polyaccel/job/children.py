"""Processes that a rank starts. They inherit the launcher's variables, but are not the rank.

A worker, which is forked or started by `multiprocessing`, shares its rank's number. Any other
process is a separate script, and a world of its own.
"""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from polyaccel.base.arguments import read_variable
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.job.state import JOB
from polyaccel.launchers import device_use
from polyaccel.launchers.detect import ALONE, detect
from polyaccel.plugin import Framework
from polyaccel.plugin.launchers import Launch
from polyaccel.registry import table

MARK_VARIABLE = "POLYACCEL_JOINED"


class _Rank(NamedTuple):
    """The rank's own process, as its mark describes it."""

    pid: int
    has_joined: bool
    family: str


def find_running(among: Iterable[Framework] | None = None) -> Framework | None:
    """An imported framework in which the script has started a group itself."""
    for framework in table.imported_frameworks() if among is None else among:
        with suppress(UnsupportedError):  # It has no collectives.
            if framework.collectives.running():
                return framework
    return None


def read_launch() -> Launch:
    """What the launcher's variables say. They may be partial where a group is running already."""
    try:
        return detect(os.environ)
    except (InvalidValueError, UnsupportedError):
        framework = find_running()
        group = framework and framework.collectives.running()
        if not group:
            raise
    for name in ("LOCAL_RANK", "PJRT_LOCAL_PROCESS_RANK"):
        if (local_rank := read_variable(name) or "").isdecimal():
            return Launch(None, group.rank, group.size, int(local_rank))
    return ALONE


def mark_as_rank(has_joined: bool = False) -> None:
    """Record in the environment that this process is the rank, for its children to see."""
    device_use.record()
    launch = read_launch()
    if (
        launch.name is None
        or is_child_of_rank()
        or (JOB.rank_pid == os.getpid() and not has_joined)
    ):
        return
    JOB.rank_pid = os.getpid()
    state = "joined" if has_joined else "started"
    os.environ[MARK_VARIABLE] = f"{JOB.rank_pid} {state} {_family()} {_identity(launch)}"


def is_child_of_rank() -> bool:
    """Whether this process must not join. A worker may, in the place of a rank that has not."""
    parent = _parent_rank()
    return parent is not None and (parent.has_joined or not _is_worker(parent))


def is_separate_script() -> bool:
    parent = _parent_rank()
    if parent is None or _is_worker(parent):
        return False
    if not parent.has_joined and read_launch().size > 1:
        _warn_of_running_alone()
    return True


def own_launch() -> Launch:
    """What the launcher says, and what the roll call has added to it."""
    launch, place = ALONE if is_separate_script() else read_launch(), JOB.place
    if place is None or launch.size == 1:
        return launch
    if not launch.knows_local_rank:
        launch = launch._replace(local_rank=place.local_rank)
    return launch._replace(local_size=launch.local_size or place.local_size)


@cache
def _warn_of_running_alone() -> None:
    logging.getLogger("polyaccel").warning(
        "This script runs alone, as a world of size 1, because a rank started it. If it is to "
        "join the job in that rank's place, start it without %s in its environment.",
        MARK_VARIABLE,
    )


def _parent_rank() -> _Rank | None:
    """The rank's own process, unless this is that process."""
    match (read_variable(MARK_VARIABLE) or "").split(" ", 3):
        case [pid, state, family, identity] if pid.isdecimal() and int(pid) != os.getpid():
            if identity == _identity(read_launch()):
                return _Rank(int(pid), state == "joined", family)
    return None


def _is_worker(rank: _Rank) -> bool:
    if JOB.rank_pid == rank.pid:  # Inherited through a fork.
        return True
    if (multiprocessing := sys.modules.get("multiprocessing")) is None:
        return False
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True  # A fork server that imports the main module has no key or parent yet.
    parent = multiprocessing.parent_process()  # It serves if the script has changed the key.
    return _family() == rank.family or bool(parent and parent.pid == rank.pid)


def _family() -> str:
    """Equal in a process and its workers, at any depth: `multiprocessing` hands its key down."""
    import multiprocessing

    return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]


def _identity(launch: Launch) -> str:
    """Tells a rank's child from a rank of another job, which that child may launch."""
    return f"{launch.name}:{launch.rank}/{launch.size}:{launch.port}:{launch.job}"
