"""Which samples make up each global batch, and which of them each rank gets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from polyaccel.plugin.tensors import Array

# A larger shuffle computes its order, since drawing a table would delay the first batch.
MAX_TABLE = 2**20
_BLOCK = 2**16
_ROUNDS = 6


@dataclass(frozen=True)
class Share:
    """How one rank takes its part of a batch.

    Attributes:
        pieces: A padded part's rows are a multiple of this, so that its devices get as many each.
        interleaved: The rank gets every `ranks`-th row, rather than a run of rows.
    """

    rank: int = 0
    ranks: int = 1
    fill: bool = False
    pad: bool = False
    pieces: int = 1
    interleaved: bool = False

    @property
    def must_fill(self) -> bool:
        """Whether a part needs a row even if none of its samples can be read."""
        return self.fill and self.ranks > 1

    def choose(self, items: Any, batch_size: int) -> tuple[Any, int]:
        """The rank's part of a list or an array, and how many of its items are real."""
        rank, ranks = self.rank, self.ranks
        count, extra = divmod(len(items), ranks)
        first = rank * count + min(rank, extra)
        count += rank < extra
        own = items[rank::ranks] if self.interleaved else items[first : first + count]
        rows = -(-batch_size // (ranks * self.pieces)) * self.pieces if self.pad else int(self.fill)
        if count >= rows:
            return own, count
        # Real samples, because zeros are not valid input for every model.
        real = own if count else items
        if isinstance(items, list):
            return list(islice(cycle(real), rows)), count
        return np.resize(real, rows), count


@dataclass(frozen=True)
class Schedule:
    """The global batches of every epoch, as pure functions of these settings.

    Attributes:
        size: The number of samples.
        computed: Shuffle by a permutation that needs no table. Its order is not the table's.
    """

    size: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    computed: bool = False

    def starts(self, position: int = 0) -> range:
        """Where each global batch starts, in an epoch of which `position` samples are consumed."""
        stop = self.size - self.batch_size + 1 if self.drop_last else self.size
        return range(position, stop, self.batch_size)

    def order(self, epoch: int) -> Array:
        """The table of an epoch's shuffled samples."""
        order = np.arange(self.size, dtype=np.int64)
        # Generator's streams may change between NumPy releases, and a resumed run would then
        # repeat some samples and skip others. RandomState's and PCG64's are frozen.
        bits = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
        np.random.RandomState(bits).shuffle(order)
        return order

    def batches(self, epoch: int, position: int) -> Iterator[tuple[Array, int, int, bool]]:
        """Each remaining batch's indices, position and number, and whether it is the last."""
        batch_size, starts = self.batch_size, self.starts(position)
        block, first = np.empty(0, np.int64), 0
        if starts and self.shuffle and not self.computed:
            block = self.order(epoch)
        for index, start in enumerate(starts, -(-position // batch_size)):
            if start >= first + len(block):
                span = max(_BLOCK // batch_size, 1) * batch_size
                block, first = np.arange(start, min(start + span, self.size), dtype=np.int64), start
                if self.shuffle:
                    block = self._permuted(block, epoch)
            indices = block[start - first : start - first + batch_size]
            yield indices, start, index, start + batch_size >= starts.stop

    def _permuted(self, positions: Array, epoch: int) -> Array:
        """A Feistel network, which is applied again to each result that is past the last sample."""
        keys = np.random.SeedSequence(self.seed, spawn_key=(epoch,)).generate_state(_ROUNDS, "u8")
        bits = max(((self.size - 1).bit_length() + 1) // 2, 1)
        half, mask, top = np.uint64(bits), np.uint64(2**bits - 1), np.uint64(64 - bits)
        values, todo = positions.astype(np.uint64), np.arange(len(positions))
        while len(todo):
            left, right = values[todo] >> half, values[todo] & mask
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
                left, right = right, left ^ (mixed >> top)
            values[todo] = (left << half) | right
            todo = todo[values[todo] >= np.uint64(self.size)]
        return values.astype(np.int64)
