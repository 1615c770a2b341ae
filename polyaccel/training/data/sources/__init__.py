"""Tells what kind of data a `Loader` was given, and opens the source of batches for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from polyaccel.devices.selection import get_backend
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.parallel import Collate, LoaderSettings, Parallel
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.collation import collate_columns, stack
from polyaccel.training.data.sources.base import BatchSource, parallel_of
from polyaccel.training.data.sources.datasets import Arrays, Samples
from polyaccel.training.data.sources.indexed import IndexedSource
from polyaccel.training.data.sources.samplers import nested
from polyaccel.training.data.sources.streams import StreamSource

_BATCHING = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "collate_fn")


class Opened(NamedTuple):
    """A source, and what its kind implies.

    Attributes:
        is_split: Its sampler gives each rank samples of its own.
        is_random: Its order or its samples depend on a seed.
        may_drop: Its `collate_fn` may leave out samples.
    """

    source: BatchSource
    interleaved: bool
    is_split: bool
    is_random: bool
    may_drop: bool


def open_source(given: LoaderSettings, presharded: bool) -> Opened:
    """The source for `Loader`'s arguments."""
    settings = _take_apart(given)
    data = settings.data
    parallel = parallel_of(data)
    sampler = settings.sampler if settings.batch_sampler is None else settings.batch_sampler
    if settings.batch_sampler is not None:
        _refuse(settings, _BATCHING[:4], "a batch_sampler, which makes the batches")
    elif settings.batch_size is None:
        _refuse(settings, ["drop_last"], "data whose items are batches. Pass batch_size")
    if sampler is not None:
        _refuse(settings, ["shuffle"], "a sampler, which decides the order")
    has_batches = settings.batch_size is None and settings.batch_sampler is None
    is_table = hasattr(data, "column_names") and hasattr(data, "with_format")  # Hugging Face's.
    is_stacked = settings.collate_fn is None and not has_batches
    collating = settings
    if is_stacked:
        collate = _DefaultCollate(parallel)
        collating = replace(
            settings, collate_fn=partial(collate_columns, collate) if is_table else collate
        )
    own_collate = (parallel_of(given.data) or Parallel()).collate
    may_drop = not has_batches and settings.collate_fn not in (None, own_collate)
    is_tree = framework_of(data) is not None or isinstance(
        data, tuple | Mapping | str | bytes | Set
    )
    has_index = hasattr(data, "__getitem__") and (hasattr(data, "__len__") or sampler is not None)
    if settings.is_stream or (is_table and not hasattr(data, "__len__")):
        has_index = False
    if data is not given.data and not settings.is_stream:
        is_tree, has_index = False, True  # A DataLoader indexes whatever it is given.
    if not (is_tree or has_index) and (isinstance(data, Iterable) or callable(data)):
        _check_stream(settings, parallel)
        return Opened(StreamSource(collating, presharded, may_drop), False, False, True, may_drop)
    rows = Samples(data, is_stacked) if has_index and not is_tree else _arrays(settings)
    if sampler is None and not presharded:
        _check_size(rows.size, settings)
    split = None if settings.interleaved else next(filter(_splits_by_rank, nested(sampler)), None)
    if split is not None and given.shard and not presharded:
        _refuse_repeats(split, data)
    is_random = settings.shuffle or sampler is not None or settings.workers > 0
    source = IndexedSource(rows, collating, may_drop)
    return Opened(source, settings.interleaved, split is not None, is_random, may_drop)


class _DefaultCollate:
    """That of the dataset's framework, or else of the one that is selected when it is called."""

    def __init__(self, parallel: Parallel | None) -> None:
        self._collate = None if parallel is None else parallel.collate or stack

    def __call__(self, samples: list[Any]) -> Any:
        return self._chosen()(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._chosen(),)  # A spawned worker must not select a device.

    def _chosen(self) -> Collate:
        return self._collate or get_backend().impl.parallel.collate or stack


def _take_apart(given: LoaderSettings) -> LoaderSettings:
    """The settings, once the frameworks of the data and of the sampler have looked at them."""
    settings = given
    for parallel in dict.fromkeys(
        map(parallel_of, (given.data, given.sampler, given.batch_sampler))
    ):
        if parallel is not None:
            settings = parallel.open_loader(settings)
    if settings.data is not given.data:
        _refuse(given, _BATCHING, f"a {type(given.data).__name__}, which has its own")
    return settings


def _refuse_repeats(sampler: Any, data: Any) -> None:
    total = getattr(sampler, "total_size", None)
    if isinstance(total, int) and isinstance(data, Sized) and total > len(data):
        raise InvalidValueError(
            f"This {type(sampler).__name__} deals out {total} samples of {len(data)}, so some "
            "would count twice, and Loader cannot tell which. Give Loader a sampler over all of "
            "the data, which it splits with no repeats. If they are meant, pass presharded=True."
        )


def _refuse(settings: LoaderSettings, names: Iterable[str], what: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and value is not False:
            raise InvalidValueError(f"Loader takes no {name} with {what}.")


def _splits_by_rank(sampler: Any) -> bool:
    replicas = getattr(sampler, "num_replicas", None)
    return isinstance(replicas, int) and replicas > 1


def _arrays(settings: LoaderSettings) -> Arrays:
    arrays = Arrays(settings.data)
    if settings.workers or settings.collate_fn is not None:
        raise InvalidValueError(
            "workers and collate_fn are for a dataset of samples. Arrays are read a whole "
            "batch at a time, and need neither."
        )
    if settings.batch_size is None and settings.batch_sampler is None:
        raise InvalidTypeError("Loader needs a batch_size for arrays: Loader(arrays, 32).")
    return arrays


def _check_size(size: int, settings: LoaderSettings) -> None:
    if size == 0:
        raise InvalidValueError("Loader was given no samples.")
    if settings.drop_last and size < (settings.batch_size or 1):
        raise InvalidValueError(
            f"With drop_last=True, {size} samples make no batch of {settings.batch_size}."
        )


def _check_stream(settings: LoaderSettings, parallel: Parallel | None) -> None:
    data = settings.data
    name = type(data).__name__
    what = f"a {name}, which has no index. Shuffle the stream itself, with a fixed seed"
    _refuse(settings, ["shuffle", "sampler", "batch_sampler"], what)
    if not settings.workers or settings.is_stream:
        return
    if parallel is not None:  # A framework's own pipeline, whose threads do not survive a fork.
        raise InvalidValueError(
            f"A {name} reads ahead by its own means, and cannot run in Loader's workers. Leave "
            "out workers."
        )
    if isinstance(data, Iterator):
        raise InvalidValueError(
            f"Workers cannot share a {name}. Pass the function that makes it, without calling "
            "it, or leave out workers."
        )
