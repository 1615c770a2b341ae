"""Tells what kind of data a `Loader` was given, and opens the source of batches for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from functools import partial
from typing import Any, Literal, NamedTuple

from polyaccel.devices.selection import get_backend
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.parallel import Collate, LoaderSettings, Parallel
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.collation import Collation, collate_columns, stack
from polyaccel.training.data.sources.base import BatchSource, parallel_of
from polyaccel.training.data.sources.datasets import Arrays, Samples
from polyaccel.training.data.sources.indexed import IndexedSource
from polyaccel.training.data.sources.samplers import attributes_of
from polyaccel.training.data.sources.streams import StreamSource

_BATCHING = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "collate_fn")


class OpenedSource(NamedTuple):
    """A source, and what its kind implies.

    Attributes:
        may_drop: Its `collate_fn` may leave out samples.
        is_random: Its order or its samples depend on a seed.
        interleaved: As in `LoaderSettings`.
        is_split: Its sampler gives each rank samples of its own.
    """

    source: BatchSource
    may_drop: bool
    is_random: bool
    interleaved: bool = False
    is_split: bool = False


def open_source(given: LoaderSettings, presharded: bool) -> OpenedSource:
    """The source for `Loader`'s arguments."""
    settings = _take_apart(given)
    _check_batching(settings)
    data, collation = settings.data, _collation_for(settings, given)
    may_drop = collation is not None and collation.is_scripts_own
    sampler = settings.sampler if settings.batch_sampler is None else settings.batch_sampler
    kind = _kind_of(settings, is_from_loader=data is not given.data, has_keys=sampler is not None)
    if kind == "stream":
        _check_stream(settings)
        return OpenedSource(StreamSource(settings, collation, presharded), may_drop, is_random=True)
    indexed = Samples(settings, collation) if kind == "samples" else _arrays(settings)
    if sampler is None and not presharded:
        _check_size(indexed.size, settings)
    split = next(filter(_splits_by_rank, attributes_of(sampler)), None)
    is_split = split is not None and not settings.interleaved
    if is_split and given.shard and not presharded:
        _refuse_repeats(split, data)
    is_random = settings.shuffle or sampler is not None or settings.workers > 0
    source = IndexedSource(indexed, settings)
    return OpenedSource(source, may_drop, is_random, settings.interleaved, is_split)


def _kind_of(
    settings: LoaderSettings, *, is_from_loader: bool, has_keys: bool
) -> Literal["stream", "samples", "arrays"]:
    """How the data is read. What is none of these counts as arrays, whose check refuses it."""
    data = settings.data
    if settings.is_stream:
        return "stream"
    if is_from_loader:  # A DataLoader indexes whatever it is given.
        return "samples"
    if framework_of(data) is not None or isinstance(data, tuple | Mapping | str | bytes | Set):
        return "arrays"
    # A streaming table has a `__getitem__` too, which gives a column.
    has_keys = hasattr(data, "__len__") or (has_keys and not _is_table(data))
    if has_keys and hasattr(data, "__getitem__"):
        return "samples"
    return "stream" if isinstance(data, Iterable) or callable(data) else "arrays"


def _is_table(data: Any) -> bool:
    """Whether it is one of Hugging Face's datasets."""
    return hasattr(data, "column_names") and hasattr(data, "with_format")


def _collation_for(settings: LoaderSettings, given: LoaderSettings) -> Collation | None:
    """None if the items of the data are batches already."""
    if settings.batch_size is None and settings.batch_sampler is None:
        return None
    if settings.collate_fn is not None:
        frameworks_own = (parallel_of(given.data) or Parallel()).collate
        return Collation(settings.collate_fn, settings.collate_fn != frameworks_own)
    collate: Collate = _DefaultCollate(parallel_of(settings.data))
    if _is_table(settings.data):
        collate = partial(collate_columns, collate)
    return Collation(collate, is_scripts_own=False)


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


def _check_batching(settings: LoaderSettings) -> None:
    if settings.batch_sampler is not None:
        _refuse(settings, _BATCHING[:4], "a batch_sampler, which makes the batches")
    elif settings.batch_size is None:
        _refuse(settings, ["drop_last"], "data whose items are batches. Pass batch_size")
    if settings.sampler is not None:
        _refuse(settings, ["shuffle"], "a sampler, which decides the order")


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


def _check_stream(settings: LoaderSettings) -> None:
    data = settings.data
    name = type(data).__name__
    what = f"a {name}, which has no index. Shuffle the stream itself, with a fixed seed"
    _refuse(settings, ["shuffle", "sampler", "batch_sampler"], what)
    if not settings.workers or settings.is_stream:
        return
    if parallel_of(data):  # A framework's own pipeline, whose threads do not survive a fork.
        raise InvalidValueError(
            f"A {name} reads ahead by its own means, and cannot run in Loader's workers. Leave "
            "out workers."
        )
    if isinstance(data, Iterator):
        raise InvalidValueError(
            f"Workers cannot share a {name}. Pass the function that makes it, without calling "
            "it, or leave out workers."
        )
