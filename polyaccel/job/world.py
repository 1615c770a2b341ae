"""This process's rank in a job."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class World:
    """This process's rank in a job.

    Attributes:
        rank: This process, from 0.
        size: The number of ranks.
        local_rank: This process among those on its host.
        launcher: "torchrun", "polyaccel", "mpi", "slurm", "ascend", "tf_config", "msrun", "jax",
            "tpu", "lightning" or a plugin's name; None without one.
        ranks_per_batch: How many ranks in a row get the same data, as those do that split
            layers under tensor parallelism.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launcher: str | None = None
    ranks_per_batch: int = field(default=1, repr=False)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which part of each batch this process reads. Ranks with one data rank read the same."""
        return self.rank // self.ranks_per_batch

    @property
    def data_size(self) -> int:
        """The number of parts that a batch is divided into."""
        return self.size // self.ranks_per_batch
