"""`init_distributed`, and joining on the first collective of a script that never calls it."""

from __future__ import annotations

import os
from datetime import timedelta

from polyaccel.devices import selection
from polyaccel.devices.request import choose_device, choose_framework
from polyaccel.errors import DistributedError, InvalidValueError
from polyaccel.job import joining
from polyaccel.job.calls import current_call, named, public_call
from polyaccel.job.children import find_running, is_child_of_rank, read_launch
from polyaccel.job.group import get_world, live_group
from polyaccel.job.layout import CHOICE, VARIABLE, find_layout, parse_argument
from polyaccel.job.state import JOB, Group
from polyaccel.job.timeout import read_timeout
from polyaccel.job.topology import laid_out
from polyaccel.job.world import World
from polyaccel.launchers.detect import ALONE
from polyaccel.registry import table


@public_call
def init_distributed(
    *, timeout: float | str | timedelta | None = None, parallel: str | None = None
) -> World:
    """Join the other ranks, on the selected framework's own engine.

    With no launcher the world has size 1. A group that the script started itself is adopted.
    A second call returns the same world.

    Args:
        timeout: How long to wait for the other ranks, now and in each collective: seconds, or a
            time such as "30m". The default is POLYACCEL_TIMEOUT, or else 1800.
        parallel: The layout for `parallelize`, such as "shard" or "shard=4,tensor=2".
            `POLYACCEL_PARALLEL` overrides it. Without either, every device has the whole model.

    Raises:
        DistributedTimeoutError: A rank did not join in time.
        InvalidValueError: The layout does not fit the devices.
    """
    seconds = read_timeout(timeout)
    argument = None if parallel is None else parse_argument(parallel)
    was_asked = CHOICE.request().source is not None
    JOB.was_shut_down = False
    if live_group() is None:
        launch = read_launch()
        if find_running() or (launch.name and not is_child_of_rank()):
            if selection.current() is None:  # Selecting would join too, without this timeout.
                framework = choose_framework()[0]
                framework.load()
                table.load_before_start(framework, choose_device(framework, None).kind)
                joining.join_before_start(framework, seconds)
            backend = selection.get_backend()
            if JOB.group is None:
                joining.join(launch, backend.impl, backend.row, backend.index, seconds)
    if JOB.group and timeout is not None:
        JOB.group.watchdog.timeout = seconds
        JOB.group.engine.timeout = seconds + joining.ENGINE_SLACK
    if argument is None:
        return _world_in_layout()
    earlier, CHOICE.argument = CHOICE.argument, argument
    try:
        world = _world_in_layout()
        if not was_asked and CHOICE.data_size_used not in (None, world.data_size):
            raise InvalidValueError(
                f"parallel={parallel!r} changes which data each rank reads, but a Loader or a "
                "per-rank seed has been made already. Call init_distributed before them, or set "
                f"{VARIABLE}."
            )
    except BaseException:
        CHOICE.argument = earlier
        raise
    return world


def _world_in_layout() -> World:
    world, backend = get_world(), selection.current()
    if backend and CHOICE.request().source:  # Refuse now a layout that cannot work.
        find_layout(backend.impl, backend.row, backend.index, world.size)
    return laid_out(world)


def join_alone() -> None:
    """Give a single process a group of one, if its framework needs that to make a mesh."""
    if get_world().size == 1 and live_group() is None:
        backend = selection.get_backend()
        timeout = read_timeout(None)
        launch = ALONE if is_child_of_rank() else read_launch()
        joining.join(launch, backend.impl, backend.row, backend.index, timeout)


def active_group() -> Group | None:
    """The group for a collective, joined now if need be; None in a world of size 1."""
    group = live_group()
    if group is None:
        if get_world().size == 1:
            return None
        if JOB.was_shut_down:
            raise DistributedError(
                "A collective was called after shutdown(). Call shutdown() later, or not at all."
            )
        if is_child_of_rank():
            raise _child_error()
        with named(current_call().name or "the first collective"):
            init_distributed()
        group = JOB.group
    if group and group.pid != os.getpid():
        raise _child_error()
    return group if group and group.world.size > 1 else None


def _child_error() -> DistributedError:
    return DistributedError(
        "A child process of a rank, such as a data-loading worker, cannot call a collective. "
        "Call it in the rank's own process."
    )
