"""This process's place in the process group, and leaving it."""

from __future__ import annotations

from polyaccel.errors import DistributedError
from polyaccel.job.batch_check import Batch
from polyaccel.job.children import find_running, mark_as_rank, own_launch
from polyaccel.job.state import JOB, Group
from polyaccel.job.topology import Topology, find_topology
from polyaccel.job.world import World
from polyaccel.plugin.launchers import Launch
from polyaccel.registry import table


def get_world() -> World:
    """This process's place. Before the ranks have joined, it is what the launcher says."""
    if group := live_group():
        return group.world
    launch = own_launch()
    framework = find_running()
    place = (framework and framework.collectives.running()) or launch
    return world_of(launch, place.rank, place.size)


def get_topology() -> Topology:
    """How the ranks divide the data. It neither joins nor waits."""
    return find_topology(get_world())


def get_rank() -> int:
    """This process's rank, from 0."""
    return get_world().rank


def get_world_size() -> int:
    """The number of ranks."""
    return get_world().size


class WorldSize:
    """`get_world_size` for each step of a loop in one framework. It reads the launcher once.

    Reading it at each step would cost a small model 5%.
    """

    def __init__(self, framework: str) -> None:
        self._framework = table.get_framework(framework)
        self._launched: int | None = None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WorldSize, (self._framework.name,)

    def __call__(self) -> int:
        if JOB.group or self._framework.collectives.running():
            return get_world_size()
        self._launched = self._launched or get_world_size()
        return self._launched


def get_local_rank() -> int:
    """This process's rank among those on its host."""
    return get_world().local_rank


def is_main_process() -> bool:
    """Whether this is rank 0."""
    return get_world().is_main


def shutdown() -> None:
    """Leave the group. Every rank calls it, or none: it also happens at exit.

    A group that the script started itself is left running.
    """
    group = JOB.own_group()
    if group is None:
        return
    if group.hosts is not None:
        if group.watchdog.failure:
            return  # Called from a `finally`: the engine would wait for ranks that are gone.
        group.watchdog.leave(group.leaves_together)
        JOB.peers = {}
    for framework in reversed(group.joined):
        framework.collectives.leave()
    group.watchdog.close()
    JOB.group, JOB.was_shut_down = None, bool(group.joined)


def announce(batch: Batch) -> None:
    """Have a `Loader`'s batch compared with the other ranks'. It neither joins nor waits."""
    if JOB.group is None:
        if JOB.was_shut_down:
            raise DistributedError(
                "After shutdown(), a Loader would still give this rank only its part of the data. "
                "Pass shard=False to read all of it, or call shutdown() later."
            )
        JOB.early_batches.append(batch)
        mark_as_rank()
    elif group := JOB.own_group():
        group.watchdog.announce(batch)


def world_of(launch: Launch, rank: int, size: int) -> World:
    """The world of a group, which need not be the one that the launcher started."""
    if (rank, size) == (launch.rank, launch.size):
        return World(rank, size, launch.local_rank, launch.name)
    return World(rank, size, rank)  # Started by the script, as torch.multiprocessing does.


def live_group() -> Group | None:
    """The group, if the ranks have joined and it still runs."""
    group = JOB.group
    if group and group.hosts is None and group.engine.running() != group.adopted:
        shutdown()  # Its owner has destroyed it, and may have started another.
    return JOB.group


def is_guest() -> bool:
    """Whether something else has started the group, and so owns the process."""
    group = live_group()
    return group.hosts is None if group else find_running() is not None
