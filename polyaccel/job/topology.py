"""This process's rank, and which part of the data it reads."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class World:
    """This process's rank in a job.

    Attributes:
        rank: This process, from 0.
        size: The number of ranks.
        local_rank: This process among those on its host.
        launcher: "torchrun", "polyaccel", "mpi", "slurm", "ascend", "tf_config" or "msrun";
            None without one.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launcher: str | None = None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0


@dataclass(frozen=True)
class Topology:
    """How the ranks divide the data. Batches, metrics, loss weights and seeds go by it.

    Attributes:
        data_rank: Which part of each batch this process reads.
        data_size: The number of parts.
    """

    data_rank: int
    data_size: int

    @classmethod
    def of(cls, world: World) -> Topology:
        return cls(world.rank, world.size)
