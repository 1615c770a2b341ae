"""The one record of what this process knows about its job."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from polyaccel.job.batch_check import Batch
    from polyaccel.job.monitor.peers import Peer
    from polyaccel.job.monitor.rollcall import Place
    from polyaccel.job.monitor.watchdog import Watchdog
    from polyaccel.job.world import World
    from polyaccel.plugin import DeviceSpec, Framework
    from polyaccel.plugin.collectives import Collectives, RunningGroup


@dataclass(repr=False, eq=False)
class Group:
    """The ranks, once joined. `framework` is the one whose engine carries the collectives."""

    world: World
    watchdog: Watchdog
    framework: Framework
    hosts: list[str] | None  # Rank 0's address and this rank's. None for a guest.
    own_port: int | None = None
    joined: list[Framework] = field(default_factory=list)  # The engines that are ours to stop.
    # The device that each engine was joined for.
    devices: dict[Framework, tuple[DeviceSpec | None, int]] = field(default_factory=dict)
    adopted: RunningGroup | None = None  # A guest's.
    pid: int = field(default_factory=os.getpid)

    @property
    def engine(self) -> Collectives:
        return self.framework.collectives

    @property
    def leaves_together(self) -> bool:
        return any(one.collectives.leaves_together for one in self.joined)


@dataclass(repr=False, eq=False)
class Job:
    """This process's part in a job, from before the ranks join until after they leave."""

    device: tuple[Framework, DeviceSpec] | None = None  # The selected framework and row.
    group: Group | None = None
    was_shut_down: bool = False
    rank_pid: int | None = None  # The process that is the rank, which a forked child is not.
    peers: dict[int, Peer] = field(default_factory=dict)  # From the roll call, as is `place`.
    place: Place | None = None
    # Frameworks that were started without their accelerators, and why.
    kept_on_host: dict[Framework, str] = field(default_factory=dict)
    early_batches: list[Batch] = field(default_factory=list)  # Read before the ranks joined.

    def own_group(self) -> Group | None:
        """The group, unless this process only inherited it through a fork."""
        return self.group if self.group and self.group.pid == os.getpid() else None


JOB = Job()


def _close_inherited_connections() -> None:
    # Left open in a forked child, they would hide its parent's death.
    for peer in JOB.peers.values():
        peer.socket.close()
    JOB.peers = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_connections)
