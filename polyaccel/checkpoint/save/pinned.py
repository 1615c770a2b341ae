"""Writes a tensor from a device through two small pinned buffers.

While one piece is written on another thread, it is checksummed, and the next one is copied down.
Only the caller's thread touches the device, so the copies follow the work queued on its stream.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from itertools import cycle

from xxhash import xxh3_64_hexdigest as checksum

from polyaccel.base.variables import read_switch
from polyaccel.checkpoint.format.datafile import BLOCK, Entry, write_through_host
from polyaccel.checkpoint.save import staging
from polyaccel.checkpoint.storage.base import Write
from polyaccel.checkpoint.threads import side_thread

_VARIABLE = "POLYACCEL_PINNED_CHECKPOINTS"
_PIECE = 4 * BLOCK
_BUFFERS = 2


def is_enabled() -> bool:
    """It is opt-in until it has run on a GPU."""
    return read_switch(_VARIABLE)


def write_through_pinned(entry: Entry, write: Write) -> str:
    """Like `write_through_host`, which it leaves small tensors and other devices to."""
    if entry.state is None or entry.nbytes < BLOCK or not staging.can_pin(entry):
        return write_through_host(entry, write)
    state, itemsize = entry.state, entry.dtype.itemsize
    row, index = staging.device_of(state, entry.tensor)
    buffers = [state.staging(_PIECE, entry.tensor) for _ in range(_BUFFERS)]
    flat = entry.tensor.reshape(-1)
    writes: deque[Future[object]] = deque()
    sums = []
    with side_thread() as submit:
        for start, buffer in zip(range(0, entry.nbytes, _PIECE), cycle(buffers)):
            if len(writes) == _BUFFERS:
                writes.popleft().result()  # This buffer is free once its last piece is written.
            piece = buffer[: entry.nbytes - start]
            values = flat[start // itemsize : (start + len(piece)) // itemsize]
            state.snapshot([(values, piece.view(entry.dtype))])
            row.synchronize(index)
            writes.append(submit(write, piece.data))
            sums += [checksum(piece.data[at : at + BLOCK]) for at in range(0, len(piece), BLOCK)]
        for pending in writes:
            pending.result()
    return "".join(sums)
