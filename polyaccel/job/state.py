"""The one record of what this process knows about its job."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from polyaccel.job.batch_check import Batch
from polyaccel.job.topology import World
from polyaccel.job.watchdog import Watchdog
from polyaccel.plugin import Framework
from polyaccel.plugin.collectives import Collectives


@dataclass
class Group:
    """The ranks, once joined. `framework` is the one whose engine carries the collectives."""

    world: World
    watchdog: Watchdog
    framework: Framework
    hosts: list[str] | None  # None if the user started the group.
    own_port: int | None = None
    joined: list[Framework] = field(default_factory=list)  # The engines that are ours to stop.
    pid: int = field(default_factory=os.getpid)

    @property
    def engine(self) -> Collectives:
        return self.framework.collectives


@dataclass
class Job:
    """This process's part in a job, from before the ranks join until after they leave."""

    group: Group | None = None
    was_shut_down: bool = False
    early_batches: list[Batch] = field(default_factory=list)  # Read before the ranks joined.

    def own_group(self) -> Group | None:
        """The group, unless this process only inherited it through a fork."""
        return self.group if self.group and self.group.pid == os.getpid() else None


JOB = Job()


def _close_inherited_connections() -> None:
    if JOB.group:
        JOB.group.watchdog.disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_connections)
