"""Doing things on one rank, and saying which rank did them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polyaccel.distributed.agreement import Signature, exchange, failing_together
from polyaccel.distributed.join import active_group
from polyaccel.job.group import get_world


def print_main(*values: object, **options: Any) -> None:
    """`print`, on rank 0 only."""
    if get_world().is_main:
        print(*values, **options)


@contextmanager
def main_process_first(*, local: bool = False) -> Iterator[None]:
    """Run the block on rank 0, then on the others: the first downloads, the rest find the cache.

    If the first run raises, the others raise `DistributedError` and skip the block. The timeout
    of `init_distributed` limits their wait.

    Args:
        local: The first rank of every host goes first, for hosts that share no disk.
    """
    group = active_group()
    if group is None:
        yield
        return

    call = "main_process_first"
    is_first = (group.world.local_rank if local else group.world.rank) == 0
    if is_first:
        with failing_together(group, call):
            yield
    with group.watchdog.step(call):
        exchange(group, Signature(call))
    if not is_first:
        yield


class RankFilter(logging.Filter):
    """Adds `rank`, `local_rank` and `world_size` to log records, for use in a format.

    Add it to a handler: a logger's filters do not see the records of its children.

    Args:
        others_level: Ranks other than 0 drop records below this level.
    """

    def __init__(self, others_level: int = logging.NOTSET) -> None:
        super().__init__()
        self.others_level = others_level

    def filter(self, record: logging.LogRecord) -> bool:
        world = get_world()
        record.rank, record.local_rank, record.world_size = world.rank, world.local_rank, world.size
        return world.is_main or record.levelno >= self.others_level
