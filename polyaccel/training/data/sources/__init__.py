"""Tells what kind of data a `Loader` was given, and opens the source of batches for it."""

from __future__ import annotations

import logging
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

logger = logging.getLogger("polyaccel")

_BATCHING = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "collate_fn")


class Opened(NamedTuple):
    """A source, and what its kind implies.

    Attributes:
        fill: Whether a rank with no sample gets a filler.
        is_split: Its sampler gives each rank samples of its own.
    """

    source: BatchSource
    fill: bool
    interleaved: bool
    is_split: bool


def open_source(
    given: LoaderSettings, seed: int, shard: bool, fill: bool | None, presharded: bool
) -> Opened:
    """The source for `Loader`'s arguments."""
    settings = _unpack(given)
    is_direct = settings is given  # Not taken out of a framework's loader.
    if shard:
        settings = _undistributed(settings)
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
    is_plain = is_direct and sampler is None
    fills = not is_plain or has_batches or is_table
    is_tree = framework_of(data) is not None or isinstance(
        data, tuple | Mapping | str | bytes | Set
    )
    has_index = hasattr(data, "__getitem__") and (hasattr(data, "__len__") or sampler is not None)
    if (parallel and parallel.is_stream(data)) or (is_table and not hasattr(data, "__len__")):
        has_index = False
    source: BatchSource
    if not is_direct and not (parallel and parallel.is_stream(data)):
        is_tree, has_index = False, True  # A DataLoader indexes whatever it is given.
    if not (is_tree or has_index) and (isinstance(data, Iterable) or callable(data)):
        _check_stream(settings, parallel)
        source, fills = StreamSource(collating, seed, is_direct, presharded), True
    else:
        rows = Samples(data, is_stacked) if has_index and not is_tree else _arrays(settings)
        if sampler is None and not presharded:
            _check_size(rows.size, settings)
        source = IndexedSource(rows, collating, seed, is_plain, warns=not fills and fill is None)
    split = None if settings.interleaved else next(filter(_splits_by_rank, nested(sampler)), None)
    if split is not None and shard:
        _warn_of_repeats(split, data)
    return Opened(source, fills if fill is None else fill, settings.interleaved, split is not None)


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


def _unpack(given: LoaderSettings) -> LoaderSettings:
    """The settings of a framework's own loader, if that is what was given."""
    parallel = parallel_of(given.data)
    own = parallel and parallel.open_loader(given.data)
    if not own:
        return given
    _refuse(given, _BATCHING, f"a {type(given.data).__name__}, which has its own")
    return replace(own, workers=given.workers or own.workers)


def _undistributed(settings: LoaderSettings) -> LoaderSettings:
    """With one sampler over all ranks' samples, if the framework can make it of this rank's."""
    parallel = parallel_of(settings.sampler)
    whole = parallel and parallel.whole_sampler(settings.sampler)
    if not whole or settings.batch_size is None:
        return settings
    sampler, ranks = whole
    batch_size = settings.batch_size * ranks
    return replace(settings, sampler=sampler, batch_size=batch_size, interleaved=True)


def _warn_of_repeats(sampler: Any, data: Any) -> None:
    total = getattr(sampler, "total_size", None)
    if isinstance(total, int) and isinstance(data, Sized) and total > len(data):
        logger.warning(
            "This %s deals out %d samples of %d, so some count twice, and Loader cannot tell "
            "which. Give Loader a sampler over all of the data, which it splits with no repeats.",
            type(sampler).__name__,
            total,
            len(data),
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
    if not settings.workers or (parallel and parallel.is_stream(data)):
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
