"""Data that has an index: arrays with a row for each sample, or a dataset of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.parallel import Indexer, LoaderSettings
from polyaccel.plugin.tensors import Array
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.collation import Collation
from polyaccel.tree import flatten, format_path

Read = Callable[[Any], Any]


class Arrays:
    """An array, or a tree of arrays that are as long as each other."""

    def __init__(self, data: Any) -> None:
        self._flat = flatten(data)
        self._takes: list[Callable[[Any, Array], Any]] = []
        lengths: dict[int, str] = {}
        for path, leaf in zip(self._flat.paths(), self._flat.leaves, strict=True):
            name = f"the data at {format_path(path)}" if path else "the data"
            framework = framework_of(leaf)
            if framework is None:
                raise InvalidTypeError(
                    "Loader takes an array, a tuple or dict of arrays, a dataset or an iterable, "
                    f"but {name} is a {type(leaf).__name__}. Convert lists with numpy.asarray."
                )
            if not len(leaf.shape):
                raise InvalidValueError(f"Loader needs a row for each sample; {name} is a scalar.")
            lengths.setdefault(int(leaf.shape[0]), name)
            self._takes.append(framework.parallel.take)
        if len(lengths) > 1:
            found = " and ".join(f"{name} has {length}" for length, name in lengths.items())
            raise InvalidValueError(f"Loader needs as many rows in each array, but {found}.")
        self.size = next(iter(lengths), 0)
        self._rebuild: Callable[[list[Any]], Any] = self._flat.rebuild
        if type(data) is tuple and all(framework_of(item) for item in data):
            self._rebuild = tuple

    def read(self, indices: Array) -> Any:
        """The batch, wherever its arrays are."""
        pairs = zip(self._takes, self._flat.leaves, strict=True)
        return self._rebuild([take(leaf, indices) for take, leaf in pairs])

    def peek(self, index: int) -> Any:
        """One sample."""
        return self.read(np.array([index], np.int64))

    def reader(self, make: Callable[[list[Any]], Indexer | None]) -> Read | None:
        """A `read` through one of a framework's indexers, if `make` has one for these arrays."""
        index, rebuild = make(self._flat.leaves), self._rebuild
        return None if index is None else lambda indices: rebuild(index(indices))


class Samples:
    """A dataset that gives one sample for each key. It can be sent to a worker.

    Args:
        collation: None if each item of the dataset is a batch, so that there is one key at a time.
    """

    def __init__(self, settings: LoaderSettings, collation: Collation | None) -> None:
        self._dataset, self._collation = settings.data, collation
        self._convert, self._read_batch = settings.collate_fn, settings.read_batch
        self.size = len(settings.data) if hasattr(settings.data, "__len__") else 0
        if collation is not None and self._convert is None and isinstance(self._dataset, list):
            _refuse_columns(self._dataset)

    def peek(self, index: int) -> Any:
        """A sample or its index, or None: a dataset's own code may be slow or random."""
        if type(self._dataset) is list:
            return self._dataset[index]
        # The subset that a random split makes lists the samples that it drew.
        drawn = getattr(self._dataset, "indices", None)
        return drawn[index] if isinstance(drawn, list) and len(drawn) == self.size else None

    def read(self, keys: Any, count: int, must_fill: bool) -> tuple[Any, int, int]:
        """The batch, its real samples and its rows. The first `count` of `keys` are real."""
        keys = keys if isinstance(keys, list) else keys.tolist()
        if self._collation is None:
            batch = self._dataset[keys[0]]
            return batch if self._convert is None else self._convert(batch), 1, 1
        if not keys:
            return self._collation.empty_batch(lambda n: self._samples([0] * n)), 0, 0
        if self._read_batch is not None:
            return self._read_batch(self._dataset, keys), count, len(keys)
        samples = self._samples(keys)
        if type(samples) is not list or len(samples) != len(keys):  # __getitems__ has joined them.
            return self._collation.collate(samples), count, len(keys)
        return self._collation(samples, count, self._spares() if must_fill else ())

    def _samples(self, keys: list[Any]) -> Any:
        dataset = self._dataset
        if read_many := getattr(dataset, "__getitems__", None):
            return read_many(keys)
        return [dataset[key] for key in keys]

    def _spares(self) -> Iterator[Any]:
        for key in range(len(self._dataset)):
            yield self._dataset[key]


def _refuse_columns(items: list[Any]) -> None:
    shapes = [tuple(item.shape) for item in items[:2] if framework_of(item)]
    if len(shapes) == 2 and shapes[0] != shapes[1] and shapes[0][:1] == shapes[1][:1]:
        raise InvalidValueError(
            f"Loader reads a list as samples, and samples of shapes {shapes[0]} and {shapes[1]} "
            "cannot be stacked. If these are whole arrays, pass a tuple: Loader((x, y), ...). "
            "If they are samples, pass a collate_fn that pads them."
        )
