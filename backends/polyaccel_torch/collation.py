"""The batches of torch's `default_collate`, made more quickly."""

from __future__ import annotations

from array import array
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from polyaccel_torch import private

# From this size on, a call for each tensor costs less than a second trip through memory.
_LARGE_BYTES = 2**18
_ALIGNMENT = 64  # That of torch's own tensors.


def collate(samples: Any) -> Any:
    """`default_collate`, quicker for the usual types, and with no shared memory in a worker."""
    first = samples[0]
    if type(first) is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(samples)
    if type(first) is int:
        try:
            return torch.frombuffer(array("q", samples), dtype=torch.int64)
        except (TypeError, OverflowError):
            return default_collate(samples)
    if type(first) is tuple:
        try:
            fields = [*zip(*samples, strict=True)]
        except ValueError:
            return default_collate(samples)  # It says that their lengths differ.
        return [*map(collate, fields)]
    if type(first) is dict:
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if type(first) is _Column:
        return first.complete(samples)
    if get_worker_info() is None:
        return default_collate(samples)
    functions = {**private.COLLATE_FUNCTIONS, torch.Tensor: _stack}
    return private.collate(samples, collate_fn_map=functions)


def _stack(tensors: list[torch.Tensor], **_: Any) -> torch.Tensor:
    return torch.stack(tensors)


def read_batch(dataset: Any, keys: list[Any]) -> Any:
    """`collate` of the samples at `keys`, whose large tensors go into the batch as each is read.

    Such a tensor is then still in the cache, and its memory serves the next sample.
    """
    columns: list[_Column] = []
    first = _with_columns(dataset[keys[0]], len(keys), columns)
    if not columns:
        return collate([first] + [dataset[key] for key in keys[1:]])
    return collate([first] + [_store(dataset[key], first, i) for i, key in enumerate(keys[1:], 1)])


def _with_columns(value: Any, rows: int, columns: list[_Column]) -> Any:
    """The first sample, with a new column in the place of each large tensor. They are listed."""
    if type(value) is tuple:
        return tuple([_with_columns(item, rows, columns) for item in value])
    if type(value) is dict:
        return {key: _with_columns(item, rows, columns) for key, item in value.items()}
    if not _is_plain(value) or value.nbytes < _LARGE_BYTES or value.is_quantized:
        return value
    columns.append(_Column(value, rows))
    return columns[-1]


def _store(value: Any, first: Any, row: int) -> Any:
    """A later sample, with each tensor moved to the column that `first` has in its place."""
    kind = type(first)
    if kind is _Column:
        return first.put(value, row)
    if kind is tuple and type(value) is tuple and len(value) == len(first):
        return tuple(map(_store, value, first, repeat(row)))
    if kind is dict and type(value) is dict:
        return {key: _store(item, first.get(key), row) for key, item in value.items()}
    return value


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor for which stacking is only copying."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    return value.is_cpu and not value.requires_grad and value.is_contiguous()


class _Column:
    """One tensor of a batch. In a sample, it stands for the tensor that was copied into it."""

    def __init__(self, first: torch.Tensor, rows: int) -> None:
        # NumPy asks for huge pages. With torch's memory, page faults can outlast the copies.
        memory = np.empty(rows * first.nbytes + _ALIGNMENT, np.uint8)
        start, count = -memory.ctypes.data % _ALIGNMENT, rows * first.numel()
        flat = torch.frombuffer(memory, dtype=first.dtype, count=count, offset=start)
        self._batch = flat.view(rows, *first.shape).detach()
        self._rows, self._kind = self._batch.unbind(), (first.shape, first.dtype)
        self._rows[0].copy_(first)

    def put(self, value: Any, row: int) -> Any:
        """Copy a sample's tensor into its row. What does not fit is handed back."""
        if not _is_plain(value) or (value.shape, value.dtype) != self._kind:
            return value
        self._rows[row].copy_(value)
        return self

    def complete(self, fields: Any) -> torch.Tensor:
        """The batch's tensor, given this field of each sample."""
        if all(field is self for field in fields):
            return self._batch
        pairs = zip(self._rows, fields, strict=True)
        return torch.stack([row if field is self else field for row, field in pairs])
