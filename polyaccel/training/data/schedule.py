"""Which samples each rank gets at each step. Pure functions of the settings and the epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from polyaccel.plugin.tensors import Array

# One rank's part of one global batch: the indices to read, how many of them are real (the rest
# is padding), and the global batch's start and end in the epoch. A record would take longer to
# build than the rest of a step's bookkeeping.
Part = tuple[Array, int, int, int]


@dataclass(frozen=True)
class Schedule:
    """The global batches of every epoch. `size` is the number of samples."""

    size: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    pad: bool

    def starts(self, position: int = 0) -> range:
        """Where each global batch starts, in an epoch of which `position` samples are consumed."""
        stop = self.size - self.batch_size + 1 if self.drop_last else self.size
        return range(position, stop, self.batch_size)

    def order(self, epoch: int) -> Array:
        """The epoch's samples, in the order in which they are used."""
        order = np.arange(self.size, dtype=np.int64)
        if self.shuffle:
            # Generator's streams may change between NumPy releases, and a resumed run would then
            # repeat some samples and skip others. RandomState's and PCG64's are frozen.
            bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
            np.random.RandomState(bits).shuffle(order)
        return order

    def parts(self, epoch: int, position: int, rank: int, ranks: int) -> Iterator[Part]:
        """The rank's part of each remaining batch: runs that, joined by rank, give the batch."""
        order = self.order(epoch)
        size, batch_size = self.size, self.batch_size
        rows = -(-batch_size // ranks) if self.pad else 0
        for start in self.starts(position):
            end = min(start + batch_size, size)
            count, extra = divmod(end - start, ranks)
            first = start + rank * count + min(rank, extra)
            count += rank < extra
            indices = order[first : first + count]
            if count < rows:
                # A real sample, because zeros are not valid input for every model.
                indices = np.append(indices, np.full(rows - count, order[start]))
            yield indices, count, start, end

    def worker_seed(self, epoch: int, start: int, rank: int) -> int:
        """The seed for reading one part, the same for whichever worker reads it."""
        mixed = np.random.SeedSequence(self.seed, spawn_key=(epoch, start, rank))
        return int(mixed.generate_state(1, np.uint64)[0])
