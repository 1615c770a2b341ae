"""torch's `DataLoader`, samplers and worker conventions, as `Loader` needs them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from polyaccel.plugin import errors
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.plugin.seeding import Seeding
from polyaccel_torch import private
from polyaccel_torch.collation import collate as collate
from polyaccel_torch.collation import read_batch
from polyaccel_torch.tensors import TENSORS, as_tensor, numpy_dtype


class TorchGenerator(Seeding):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def get_state(self) -> bytes:
        return self._generator.get_state().numpy().tobytes()

    def set_state(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def set_aside(self) -> Callable[[], object]:
        return partial(self._generator.set_state, self._generator.get_state())


class _Undistributed:
    """The order that a `DistributedSampler` deals out, without the samples that it repeats."""

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self.sampler = sampler  # By this name, `Loader` finds its `set_epoch`.

    def __len__(self) -> int:
        dataset: Any = self.sampler.dataset
        return min(len(dataset), self.sampler.total_size)

    def __iter__(self) -> Iterator[Any]:
        whole = copy.copy(self.sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(self)
        return DistributedSampler.__iter__(whole)


def _iterates_like(value: Any, cls: type[Any]) -> bool:
    """Whether `value` has the `__iter__` of `cls`, or torchdata's, which only adds a position."""
    if not isinstance(value, cls):
        return False
    method = type(value).__iter__
    return method is cls.__iter__ or method.__module__.startswith("torchdata.")


def _draw_base_seed(generator: torch.Generator) -> None:
    """Draw as a `DataLoader` does, so that a sampler on the same generator gives the same order."""
    torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)


def open_loader(settings: LoaderSettings) -> LoaderSettings:
    if _iterates_like(settings.data, DataLoader):
        settings = _unpacked(settings.data, settings)
    if settings.shard:
        settings = _undistributed(settings)
    is_default = settings.collate_fn is collate or (
        settings.collate_fn is None and isinstance(settings.data, Dataset)
    )
    if is_default and _reads_one_by_one(settings.data):
        settings = replace(settings, read_batch=read_batch)
    return replace(settings, is_stream=isinstance(settings.data, IterableDataset))


def _reads_one_by_one(data: Any) -> bool:
    """Whether it has no quicker way to a batch's samples than to take each key in turn."""
    while type(data) is Subset:
        data = data.dataset
    return not hasattr(data, "__getitems__")


def _undistributed(settings: LoaderSettings) -> LoaderSettings:
    """With one sampler over all ranks' samples, in the place of a `DistributedSampler`."""
    batches: Any = settings.batch_sampler
    sampler: Any = batches.sampler if _iterates_like(batches, BatchSampler) else settings.sampler
    if not _iterates_like(sampler, DistributedSampler):
        return settings
    if batches is not None and settings.batch_size is None:
        size, drop_last = batches.batch_size, batches.drop_last
        settings = replace(settings, batch_sampler=None, batch_size=size, drop_last=drop_last)
    if settings.batch_size is None:
        return settings
    size = settings.batch_size * sampler.num_replicas
    return replace(settings, sampler=_Undistributed(sampler), batch_size=size, interleaved=True)


def _unpacked(loader: Any, given: LoaderSettings) -> LoaderSettings:
    if getattr(loader, "next_iter_state", None):
        raise errors.InvalidValueError(
            "This StatefulDataLoader has loaded a position, which Loader cannot go on from. Save "
            "and load the Loader instead: its state includes the dataset's own."
        )
    data, sampler, batch_sampler = loader.dataset, loader.sampler, loader.batch_sampler
    batch_size, drop_last, shuffle = None, False, False
    if _iterates_like(batch_sampler, BatchSampler):
        batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        sampler, batch_sampler = batch_sampler.sampler, None
    if batch_sampler is not None or isinstance(data, IterableDataset):
        sampler = None
    elif _is_plain(sampler, data):
        shuffle = type(sampler) is RandomSampler
        sampler = None
    generator = loader.generator
    return LoaderSettings(
        data=data,
        batch_size=batch_size,
        shuffle=shuffle,
        drop_last=drop_last,
        sampler=sampler,
        batch_sampler=batch_sampler,
        collate_fn=collate if loader.collate_fn is default_collate else loader.collate_fn,
        workers=given.workers or loader.num_workers,
        persistent_workers=given.persistent_workers or loader.persistent_workers,
        shard=given.shard,
        on_epoch=None if generator is None else partial(_draw_base_seed, generator),
        worker_init=loader.worker_init_fn,
        worker_context=loader.multiprocessing_context,
        worker_depth=loader.prefetch_factor or 2,
        worker_timeout=loader.timeout or None,
    )


def _is_plain(sampler: Any, data: Any) -> bool:
    """Whether `sampler` visits each sample once, in turn or in an order of no particular seed."""
    if type(sampler) is RandomSampler:
        is_seeded = sampler.generator is not None
        size = len(sampler.data_source)
        return not (is_seeded or sampler.replacement) and len(sampler) == size == len(data)
    return type(sampler) is SequentialSampler and len(sampler) == len(data)


def enter_worker(index: int, count: int, seed: int, data: Any) -> Callable[[], bool]:
    asked = False

    class Info(private.WorkerInfo):
        def __getattribute__(self, name: str) -> Any:
            nonlocal asked
            asked = asked or name in ("id", "seed", "dataset")
            return super().__getattribute__(name)

    torch.set_num_threads(1)  # The threads of the parent's pool do not exist after a fork.
    private.set_worker_info(Info(id=index, num_workers=count, seed=seed, dataset=data))
    return lambda: asked


def reduce_tensor(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_nested:
        return None
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not vars(tensor)
    if not is_plain or numpy_dtype(tensor.dtype) is None:
        return None
    return as_tensor, (TENSORS.to_host(tensor),)
