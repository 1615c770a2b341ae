"""The batches of torch's `default_collate`, made more quickly."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from polyaccel_torch import private

# From this size on, a call for each tensor costs less than a second trip through memory.
_LARGE_BYTES = 2**18
# By a field's path in a sample.
_Columns = dict[tuple[Any, ...], "_Column"]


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
    if type(first) is tuple and len(set(map(len, samples))) == 1:
        return [*map(collate, zip(*samples, strict=True))]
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
    columns: _Columns = {}
    samples = [_store(dataset[keys[0]], columns, 0, len(keys))]
    if not columns:
        return collate(samples + [dataset[key] for key in keys[1:]])
    for row, key in enumerate(keys[1:], 1):
        samples.append(_store(dataset[key], columns, row, len(keys)))
    return collate(samples)


def _store(value: Any, columns: _Columns, row: int, rows: int, path: tuple[Any, ...] = ()) -> Any:
    """`value`, with its large tensors moved to their columns. The first row makes the columns."""
    if type(value) is tuple:
        return tuple([_store(x, columns, row, rows, (*path, i)) for i, x in enumerate(value)])
    if type(value) is dict:
        return {key: _store(x, columns, row, rows, (*path, key)) for key, x in value.items()}
    if not _is_large(value):
        return value
    if row == 0:
        columns[path] = _Column(value, rows)
    return columns[path].put(value, row) if path in columns else value


def _is_large(value: Any) -> bool:
    """Whether it is a large tensor, of the plain kind for which stacking is only copying."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    if value.nbytes < _LARGE_BYTES or value.requires_grad or value.is_quantized:
        return False
    return value.is_cpu and value.is_contiguous()


class _Column:
    """One tensor of a batch. In a sample, it stands for the tensor that was copied into it."""

    def __init__(self, first: torch.Tensor, rows: int) -> None:
        self._batch = first.new_empty((rows, *first.shape))

    def put(self, tensor: torch.Tensor, row: int) -> _Column | torch.Tensor:
        """Copy a sample's tensor into its row. One that does not fit is handed back."""
        target = self._batch[row]
        if tensor.shape != target.shape or tensor.dtype != target.dtype:
            return tensor
        target.copy_(tensor)
        return self

    def complete(self, fields: Any) -> Any:
        """The batch's tensor, given this field of each sample."""
        if all(field is self for field in fields):
            return self._batch
        rows = zip(self._batch, fields, strict=True)
        return torch.stack([row if field is self else field for row, field in rows])
