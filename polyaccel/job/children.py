"""Processes that a rank starts. They inherit the launcher's variables, but are not the rank.

A worker, which is forked or started by `multiprocessing`, shares its rank's number. Any other
process is a separate script, and a world of its own.
"""

from __future__ import annotations

import logging
import os
import sys
from functools import cache

from polyaccel.base.arguments import read_variable
from polyaccel.job.state import JOB
from polyaccel.launchers.detect import detect
from polyaccel.plugin.launchers import Launch

MARK_VARIABLE = "POLYACCEL_JOINED"


def mark_as_rank(has_joined: bool = False) -> None:
    """Record in the environment that this process is the rank, for its children to see."""
    launch = detect(os.environ)
    if (
        launch.name is None
        or is_child_of_rank()
        or (JOB.rank_pid == os.getpid() and not has_joined)
    ):
        return
    JOB.rank_pid = os.getpid()
    state = "joined" if has_joined else "started"
    os.environ[MARK_VARIABLE] = f"{JOB.rank_pid} {state} {_identity(launch)}"


def is_child_of_rank() -> bool:
    """Whether this process must not join. A worker may, in the place of a rank that has not."""
    parent = _parent_rank()
    return parent is not None and (parent[1] or not _is_worker(parent[0]))


def is_separate_script() -> bool:
    parent = _parent_rank()
    if parent is None or _is_worker(parent[0]):
        return False
    if not parent[1] and detect(os.environ).size > 1:
        _warn_of_running_alone()
    return True


@cache
def _warn_of_running_alone() -> None:
    logging.getLogger("polyaccel").warning(
        "This script runs alone, as a world of size 1, because a rank started it. If it is to "
        "join the job in that rank's place, start it without %s in its environment.",
        MARK_VARIABLE,
    )


def _parent_rank() -> tuple[int, bool] | None:
    """The id of the rank's own process, and whether it had joined, unless this is that process."""
    match (read_variable(MARK_VARIABLE) or "").split(" ", 2):
        case [pid, state, identity] if pid.isdecimal() and int(pid) != os.getpid():
            if identity == _identity(detect(os.environ)):
                return int(pid), state == "joined"
    return None


def _is_worker(rank_pid: int) -> bool:
    if JOB.rank_pid == rank_pid:  # Inherited through a fork.
        return True
    if (multiprocessing := sys.modules.get("multiprocessing")) is None:
        return False
    if parent := multiprocessing.parent_process():
        return bool(parent.pid == rank_pid)
    # While a spawned worker imports the main module, it does not know its parent yet.
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def _identity(launch: Launch) -> str:
    """Tells a rank's child from a rank of another job, which that child may launch."""
    return f"{launch.name}:{launch.rank}/{launch.size}:{launch.port}:{launch.job}"
