"""The snapshot of a background save. Its buffers are kept: fresh pages cost more than the copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyaccel.checkpoint.format.datafile import Entry
from polyaccel.checkpoint.threads import copy_all
from polyaccel.plugin import DeviceSpec
from polyaccel.plugin.state import State
from polyaccel.plugin.tensors import Array
from polyaccel.registry import dispatch

_ALIGNMENT = 64
_SLAB = 1 << 30
_BATCH = 512 << 20

# One save runs at a time, so one set of slabs for each kind of memory is enough.
_slabs: dict[State | None, list[Array]] = {}


def _padded(entry: Entry) -> int:
    return -(-entry.nbytes // _ALIGNMENT) * _ALIGNMENT


def _pack(sizes: Sequence[int], *, pinned: bool) -> Iterator[tuple[int, dict[int, int]]]:
    """Each slab's size, and the offset within it of each item that it holds.

    Allocators of pinned memory round up to a power of two, so each slab nearly fills one.
    """
    pending = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    while pending:
        largest, total = max(1, sizes[pending[0]]), sum(sizes[item] for item in pending)
        least = 1 << (largest - 1).bit_length() if pinned or largest <= _SLAB else largest
        capacity = max(least, min(_SLAB, (1 << total.bit_length()) // 2))
        offsets, end = {}, 0
        for item in pending:
            if end + sizes[item] <= capacity:
                offsets[item], end = end, end + sizes[item]
        pending = [item for item in pending if item not in offsets]
        yield max(end, 1), offsets


def _allocate_arrays(
    entries: Sequence[Entry], memory: State | None, allocate: Callable[[int], Array]
) -> list[Array]:
    """An array for each entry, within slabs that the last snapshot used where they fit."""
    spare = _slabs.pop(memory, [])
    used = _slabs[memory] = []
    arrays: dict[int, Array] = {}
    for size, offsets in _pack([_padded(entry) for entry in entries], pinned=memory is not None):
        while spare and spare[0].size < size:
            del spare[0]
        used.append(spare.pop(0) if spare else allocate(size))
        for item, offset in offsets.items():
            entry = entries[item]
            arrays[item] = np.ndarray(entry.shape, entry.dtype, used[-1].data, offset)
    return [arrays[item] for item in range(len(entries))]


def device_of(state: State, tensor: Any) -> tuple[DeviceSpec, int]:
    return dispatch.row_of(tensor), state.tensors.device_of(tensor)[1]


def can_pin(entry: Entry) -> bool:
    if entry.state is None or entry.origin.endswith(":host"):
        return False
    row, index = device_of(entry.state, entry.tensor)
    return row.supports("pinned_memory", index)


def snapshot(entries: Sequence[Entry]) -> None:
    """Point each entry at a copy of its tensor, which is valid until the next snapshot."""
    groups: dict[State | None, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.state if can_pin(entry) else None, []).append(entry)
    for state, group in groups.items():
        if state is None:
            arrays = _allocate_arrays(group, None, partial(np.empty, dtype=np.uint8))
            _copy_through_host(group, arrays)
        else:
            arrays = _allocate_arrays(group, state, partial(state.staging, tensor=group[0].tensor))
            state.snapshot([(e.tensor, array) for e, array in zip(group, arrays, strict=True)])
            for row, index in {device_of(state, entry.tensor) for entry in group}:
                row.synchronize(index)
        for entry, array in zip(group, arrays, strict=True):
            entry.tensor, entry.state = array, None


def _copy_through_host(entries: Sequence[Entry], arrays: Sequence[Array]) -> None:
    # In batches: `to_host` may itself copy, and those copies must not pile up.
    batch: list[tuple[Any, Array]] = []
    size = 0
    for entry, array in zip(entries, arrays, strict=True):
        batch.append((entry.to_host(), array))
        size += array.nbytes
        if size >= _BATCH:
            copy_all(batch)
            batch, size = [], 0
    copy_all(batch)
