"""Clipping by the global 2-norm in three launches, where the row says that Triton compiles."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyaccel.plugin import Array, read_switch
from polyaccel_torch.fused.device import DTYPES, Shards, clip_on_device, have_no_gaps, is_capturing

# The elements that one program serves, and those that it holds at a time.
_CHUNK, BLOCK = 2**15, 2**11
# Triton 3.9 warns unless fusion is chosen. It changes no result: the squares are exact in float64.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}

# Where the kernels have passed their check, and where they have failed it.
_passed: set[tuple[torch.device, torch.dtype]] = set()
_failed: set[torch.device] = set()


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("polyaccel_torch.fused.triton_kernels")


def _upload(array: Array, device: torch.device) -> Tensor:
    table = torch.from_numpy(array)
    # torch reuses pinned memory only once the copy from it has finished.
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


class _Launch(NamedTuple):
    """The chunks of one dtype, which are rows `start` to `stop` of all."""

    dtype: torch.dtype
    chunks: Tensor
    start: int
    stop: int


class _Plan:
    """The tables for given sizes and dtypes. One stream uploads, reads and frees them."""

    def __init__(
        self, sizes: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
    ) -> None:
        self._device = device
        self._launches: list[_Launch] = []
        self._count = 0
        lengths = np.array(sizes, np.int64)
        for dtype in dict.fromkeys(dtypes):
            counts = -(-lengths // _CHUNK) * np.array([each is dtype for each in dtypes])
            owners = np.repeat(np.arange(len(sizes)), counts)
            offsets = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * _CHUNK
            rows = np.stack([owners, offsets, np.minimum(lengths[owners] - offsets, _CHUNK)], 1)
            if len(rows):
                start, self._count = self._count, self._count + len(rows)
                self._launches.append(_Launch(dtype, _upload(rows, device), start, self._count))
        self._table: tuple[list[int], Tensor, bool] | None = None

    def locate(self, values: Sequence[Tensor]) -> tuple[Tensor, bool] | None:
        """The table of addresses, and whether all are aligned. None if one is elsewhere."""
        addresses, table = list(map(Tensor.data_ptr, values)), self._table
        if table is None or table[0] != addresses:
            if any(x.device != self._device for x in values):
                return None
            array = np.array(addresses, np.int64)
            # The zeros that autograd gives for `sgn` and the like have no memory.
            if any(values[index].numel() for index in np.flatnonzero(array == 0).tolist()):
                return None
            table = addresses, _upload(array, self._device), not (array % 16).any()
            self._table = table
        return table[1:]

    def run(self, addresses: Tensor, aligned: bool, limit: float, shards: Shards | None) -> Tensor:
        kernels = _kernels()
        sums = addresses.new_empty(self._count, dtype=torch.float64)
        for dtype, chunks, start, stop in self._launches:
            constants = kernels.DTYPES[dtype], aligned, BLOCK
            kernels.sum_squares[(stop - start,)](
                addresses, chunks, sums[start:] if start else sums, *constants, **OPTIONS
            )
        total = sums.sum(0, keepdim=True)
        if shards is not None:
            total = shards.reduce(total, "sum")
        norm = addresses.new_empty((), dtype=torch.float32)
        measures = limit == math.inf  # Then one program is enough, to write the norm.
        for dtype, chunks, start, stop in self._launches[: 1 if measures else None]:
            constants = kernels.DTYPES[dtype], aligned, BLOCK
            kernels.clip[(1 if measures else stop - start,)](
                addresses, chunks, total, norm, limit, *constants, **OPTIONS
            )
        return norm


@functools.lru_cache(maxsize=16)
def _plan(
    sizes: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device, stream: int
) -> _Plan:
    return _Plan(sizes, dtypes * len(sizes) if len(dtypes) == 1 else dtypes, device)


def _clip(
    values: Sequence[Tensor], dtypes: set[torch.dtype], limit: float, shards: Shards | None
) -> Tensor | None:
    device, sizes = values[0].device, tuple(map(Tensor.numel, values))
    if not any(sizes):
        return None
    each = tuple(dtypes) if len(dtypes) == 1 else tuple(x.dtype for x in values)
    stream = 0
    on_device: AbstractContextManager[object] = nullcontext()
    if device.type != "cpu":  # Triton launches on the current device.
        stream = torch.accelerator.current_stream(device.index).stream_id
        on_device = torch.accelerator.device_index(device.index)
    with on_device:
        plan = _plan(sizes, each, device, stream)
        table = plan.locate(values)
        return None if table is None else plan.run(*table, limit, shards)


@contextmanager
def _waiting_allowed(device: torch.device) -> Iterator[None]:
    module = torch.get_device_module(device.type)
    mode = getattr(module, "get_sync_debug_mode", lambda: 0)()
    if mode:
        module.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            module.set_sync_debug_mode(mode)


def _compare_with_torch(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernels agree with torch's, aligned or not, over the limit and under."""
    if device.type != "cpu" and _kernels().is_interpreted():
        raise RuntimeError("TRITON_INTERPRET runs them on the host, without the device's memory.")
    source = torch.arange(_CHUNK + BLOCK + 9, device=device).sin().to(dtype)
    for skip, limit in ((0, 8.0), (1, 8.0), (0, 1e3)):
        ours = [source.clone()[skip:], source[:5].clone()]
        plain = clip_on_device([x.clone() for x in ours], {dtype}, limit, 2.0, False, True, None)
        assert plain is not None
        norm = _clip(ours, {dtype}, limit, None)
        torch.testing.assert_close(norm, plain[1], rtol=1e-5, atol=0)
        info = torch.finfo(dtype)
        torch.testing.assert_close(ours, list(plain[0]), rtol=4 * info.eps, atol=info.tiny)


def _is_trusted(device: torch.device, dtype: torch.dtype) -> bool:
    if (device, dtype) not in _passed:
        try:
            with _waiting_allowed(device):
                _compare_with_torch(device, dtype)
            _passed.add((device, dtype))
        except Exception as error:  # Triton may fail in its import, its compilers or the driver.
            _failed.add(device)
            logging.getLogger("polyaccel").warning(
                "The Triton kernels for clipping failed their check on %s, so torch's slower ones "
                "are used. Set POLYACCEL_TRITON=0 to skip the check. %s: %s",
                *(device, type(error).__name__, error),
            )
    return device not in _failed


def clip_with_triton(
    values: Sequence[Tensor], dtypes: set[torch.dtype], limit: float, shards: Shards | None
) -> Tensor | None:
    """Clip dense tensors in place, and give their norm; or change nothing, and give None."""
    device = values[0].device
    if (
        device in _failed
        or not _is_installed()
        or not read_switch("POLYACCEL_TRITON", default=True)
    ):
        return None
    # The limits of `clip_on_device`, whose collective a rank without Triton pairs with this one's.
    if not (1e-3 <= limit < 1e38 or limit == math.inf) or (shards and not shards.alike):
        return None
    # A graph would replay the upload of a table that is long gone. Replays cost the host nothing.
    if not dtypes <= DTYPES or is_capturing(device):
        return None
    # A subclass, such as the result of a collective under way, may keep its numbers elsewhere.
    if set(map(type, values)) != {Tensor} or not have_no_gaps(values):
        return None
    if not all(_is_trusted(device, dtype) for dtype in dtypes):
        return None
    norm = _clip(values, dtypes, limit, shards)
    if norm is not None and limit < math.inf:
        torch.autograd.graph.increment_version(values)
    return norm
