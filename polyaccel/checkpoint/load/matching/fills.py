"""Reads one verified tensor, and overwrites a template's tensor with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyaccel.checkpoint.format.source import LazyTensor
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.storage.base import Blob, borrowing, call_borrowing
from polyaccel.plugin import Array, DType
from polyaccel.plugin.state import Region, State

Build = Callable[[], Any]
"""Loads one part of a template, and gives the result. It is called once all is verified."""

WORTH_A_READ = 1 << 16  # Smaller tensors are read together, and gain nothing by one pass.
# What one `borrowing` block covers. Whoever wants to write the file waits for its end.
_LOAN_BYTES, _LOAN_TENSORS = 16 << 20, 256


@dataclass
class Reading:
    """What the readers of one load share.

    Attributes:
        advance: Is told of the bytes that are read.
        repeats: The ids of the fills to skip, as their tensor has its values by then.
        replaced: The ids of the fills that make a new tensor, as theirs takes other values.
    """

    advance: Advance = ignore
    repeats: set[int] = field(default_factory=set)
    replaced: set[int] = field(default_factory=set)


def saved_alike(one: Fill, other: Fill) -> bool:
    regions = one.state.regions(one.tensor)
    for region in [None] if regions is None else regions:
        left, right = (np.ascontiguousarray(f.read(region)).reshape(-1) for f in (one, other))
        if left.view(np.uint8).data != right.view(np.uint8).data:
            return False
    return True


@dataclass(slots=True)
class Reader:
    """Reads one tensor for a template. Small, as a plan holds one for every tensor."""

    reads: Reading
    saved: LazyTensor
    dtype: DType

    def read(self, region: Region | None = None, /) -> Array:
        array = np.asarray(self.saved.read(region), self.dtype)
        self.reads.advance(array.nbytes)
        return array


@dataclass(slots=True)
class Fill(Reader):
    """Overwrites one tensor of the template in place."""

    state: State
    tensor: Any
    name: str
    may_replace: bool

    def identity(self) -> Hashable:
        return self.state.identity(self.tensor)

    def __call__(self) -> Any:
        return call_borrowing(self.run)

    def run(self) -> Any:
        if id(self) in self.reads.replaced:
            return self.state.restore(self.tensor, self.read)
        if id(self) in self.reads.repeats:
            return self.tensor
        place = self.saved.place() if self.saved.nbytes >= WORTH_A_READ else None
        if place is None or not self._read_directly(*place):
            self.state.fill(self.tensor, self.read)
        if place is not None:
            place[0].done_with(place[1], self.saved.nbytes)
        return self.tensor

    def _read_directly(self, blob: Blob, offset: int) -> bool:
        """Read from an unmapped file straight into a host tensor, if its bytes fit as they are."""
        if self.saved.dtype != self.dtype or not blob.always_copies:
            return False
        memory = self.state.bytes_to_fill(self.tensor)
        if memory is None or (start := self._own_bytes(memory.nbytes)) is None:
            return False
        blob.read_into(offset + start, memory.data)
        self.reads.advance(memory.nbytes)
        return True

    def _own_bytes(self, nbytes: int) -> int | None:
        """Where this rank's part starts in the saved bytes, if it is one run of that many."""
        saved, regions = self.saved, self.state.regions(self.tensor)
        if regions is None:
            return 0 if nbytes == saved.nbytes else None
        if len(regions) != 1:
            return None
        rows, row = regions[0][0], saved.nbytes // saved.shape[0]
        return rows.start * row if nbytes == (rows.stop - rows.start) * row else None


def build_all(makes: Iterable[Build]) -> list[Any]:
    """Call each in order. Neighbouring fills share a `borrowing`, which costs system calls."""
    results, pending = [], deque(makes)
    while pending:
        if type(pending[0]) is not Fill:
            results.append(pending.popleft()())
            continue
        size, most = 0, len(results) + _LOAN_TENSORS
        with borrowing():
            while pending and type(fill := pending[0]) is Fill:
                results.append(fill.run())
                pending.popleft()
                if (size := size + fill.saved.nbytes) >= _LOAN_BYTES or len(results) == most:
                    break
    return results
