"""What a `Loader` reads from: arrays with a row for each sample, or a dataset of samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polyaccel.devices.selection import Backend
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.framework import Framework
from polyaccel.plugin.parallel import Collate, Parallel
from polyaccel.plugin.tensors import Array
from polyaccel.registry.dispatch import framework_of
from polyaccel.registry.table import frameworks
from polyaccel.tensors.placement import to_numpy
from polyaccel.tree import flatten, format_path, map_leaves, split

Read = Callable[[Array], Any]


def open_data(data: Any, collate_fn: Collate | None) -> Arrays | Samples:
    """Tell which of the two `data` is. A list holds samples, as it does for a `DataLoader`."""
    if (
        framework_of(data) is None
        and not isinstance(data, tuple | Mapping | str | bytes)
        and hasattr(data, "__getitem__")
        and hasattr(data, "__len__")
    ):
        return Samples(data, collate_fn)
    return Arrays(data)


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
                    "Loader takes an array, a tuple or dict of arrays, or a dataset with __len__ "
                    f"and __getitem__, but {name} is a {type(leaf).__name__}. Convert lists with "
                    "numpy.asarray. Shard a pipeline that has no index yourself, and place its "
                    "batches with to_device."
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

    def placed_reader(self, backend: Backend) -> Read | None:
        """A `read` whose batches need no `to_device`, if the framework has one for these arrays."""
        index = backend.impl.parallel.indexer(self._flat.leaves, backend.row, backend.device)
        if index is None:
            return None
        rebuild = self._rebuild
        return lambda indices: rebuild(index(indices))


class Samples:
    """A dataset that gives one sample for each index."""

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        if collate_fn is None and isinstance(dataset, list):
            _refuse_columns(dataset)
        self._dataset = dataset
        self._collate_fn = collate_fn
        self.size = len(dataset)

    def peek(self, index: int) -> Any:
        """A sample or its index, or None: a dataset's own code may be slow or random."""
        if type(self._dataset) is list:
            return self._dataset[index]
        # The subset that a random split makes lists the samples that it drew.
        drawn = getattr(self._dataset, "indices", None)
        return drawn[index] if isinstance(drawn, list) and len(drawn) == self.size else None

    def engine(self, backend: Backend) -> Parallel:
        """The `parallel` part of the dataset's framework, which collates and runs workers."""
        return (_framework_of_class(type(self._dataset)) or backend.impl).parallel

    def reader(self, backend: Backend) -> Read:
        """A function from indices to a batch on the host. It can be sent to a worker."""
        return _SampleReader(
            self._dataset, self._collate_fn or self.engine(backend).collate or _stack
        )


class _SampleReader:
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate

    def __call__(self, indices: Array) -> Any:
        if not len(indices):
            # Only a sample can tell the shapes and dtypes of an empty batch.
            return map_leaves(_emptied, self(np.zeros(1, np.int64)), is_leaf=_is_plain_sequence)
        read_many = getattr(self._dataset, "__getitems__", None)
        if read_many is not None:
            return self._collate(read_many(indices.tolist()))
        return self._collate([self._dataset[index] for index in indices.tolist()])


def _framework_of_class(cls: type) -> Framework | None:
    roots = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return next((framework for framework in frameworks() if framework.name in roots), None)


def _refuse_columns(items: list[Any]) -> None:
    shapes = [tuple(item.shape) for item in items[:2] if framework_of(item)]
    if len(shapes) == 2 and shapes[0] != shapes[1] and shapes[0][:1] == shapes[1][:1]:
        raise InvalidValueError(
            f"Loader reads a list as samples, and samples of shapes {shapes[0]} and {shapes[1]} "
            "cannot be stacked. If these are whole arrays, pass a tuple: Loader((x, y), ...). "
            "If they are samples, pass a collate_fn that pads them."
        )


def _stack(samples: list[Any]) -> Any:
    """Collate for frameworks with no way of their own: numbers stack, and the rest is listed."""
    first = samples[0]
    node = None if framework_of(first) else split(first)
    if node is None:
        if not (framework_of(first) or isinstance(first, int | float | complex)):
            return samples
        arrays = to_numpy(samples)
        shapes = {np.shape(array) for array in arrays}
        if len(shapes) > 1:
            raise InvalidValueError(
                f"Samples of shapes {min(shapes)} and {max(shapes)} cannot be stacked. Pass a "
                "collate_fn that pads them."
            )
        return np.stack(arrays)
    fields = []
    for sample in samples:
        other = split(sample)
        fields.append(dict(zip(other.keys, other.children, strict=True)) if other else {})
        if fields[-1].keys() != fields[0].keys():
            raise InvalidValueError(
                f"Samples with the keys {list(fields[0])} and {list(fields[-1])} cannot be "
                "stacked. Pass a collate_fn that joins them."
            )
    return node.rebuild([_stack([field[key] for field in fields]) for key in node.keys])


def _is_plain_sequence(value: Any) -> bool:
    """Whether `value` lists one string, or another item that does not stack."""
    return (
        type(value) in (list, tuple)
        and len(value) == 1
        and framework_of(value[0]) is None
        and split(value[0]) is None
    )


def _emptied(leaf: Any) -> Any:
    """A leaf of a batch of one, without its sample."""
    is_tensor = framework_of(leaf) is not None
    if _is_plain_sequence(leaf) or (is_tensor and tuple(leaf.shape)[:1] == (1,)):
        return leaf[:0]
    if leaf is None or isinstance(leaf, str | int | float):
        return leaf
    what = f"an array of shape {tuple(leaf.shape)}" if is_tensor else f"a {type(leaf).__name__}"
    raise InvalidValueError(
        "This batch has fewer samples than there are ranks, and Loader cannot make an empty part "
        f"of it: collating one sample gave {what}, not one row. Pass pad=True or drop_last=True."
    )
