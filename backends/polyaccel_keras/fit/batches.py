"""The data of `fit`, `evaluate` and `predict`, read through a `Loader`."""

from __future__ import annotations

import hashlib
import logging
import random
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

import keras
import numpy as np

import polyaccel as pa
from polyaccel.plugin import errors

_log = logging.getLogger("polyaccel")
_DEFAULT_BATCH_SIZE = 32  # Keras's.


class Batch(NamedTuple):
    """This rank's part of a batch.

    Attributes:
        data: Inputs, targets and sample weights, of which the last two may be None.
        rows: The real samples. With none, `data` is empty or holds a filler.
    """

    data: tuple[Any, Any, Any]
    rows: int


def map_arrays(function: Any, tree: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), tree)


def count_rows(tree: Any) -> int:
    return int(next(x for x in keras.tree.flatten(tree) if x is not None).shape[0])


class _PyDatasetBatches:
    """The epochs of a `keras.utils.PyDataset`. `Loader` seeds the generators that this uses."""

    def __init__(self, dataset: Any, shuffle: bool) -> None:
        self._dataset, self._shuffle = dataset, shuffle
        self._closing_seed: int | None = None

    def __len__(self) -> int:
        if self._dataset.num_batches is None:
            raise TypeError("The dataset is infinite.")
        return int(self._dataset.num_batches)

    def _end_epoch(self) -> None:
        """`on_epoch_end` often shuffles. It must do so alike for an epoch that a resume skips."""
        seed, self._closing_seed = self._closing_seed, None
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            self._dataset.on_epoch_end()

    def __iter__(self) -> Iterator[Any]:
        return self._epoch(random.getrandbits(31))

    def _epoch(self, seed: int) -> Iterator[Any]:
        dataset = self._dataset
        self._end_epoch()
        self._closing_seed = seed
        random.seed(seed + 1)
        np.random.seed(seed + 1)
        dataset.on_epoch_begin()
        size = dataset.num_batches
        order = count() if size is None else range(size)
        for index in random.sample(range(size), size) if size and self._shuffle else order:
            yield dataset[index]
        self._end_epoch()


def _is_arrays(x: Any) -> bool:
    return all(hasattr(leaf, "__array__") for leaf in keras.tree.flatten(x))


def _indexable(array: Any) -> Any:
    if hasattr(array, "to_frame"):  # To Keras, a pandas Series is a column.
        array = array.to_frame()
    return array if keras.ops.is_tensor(array) else np.asarray(array)


def _require_same_on_ranks(arrays: Any) -> None:
    """Raise if the ranks were given different arrays, going by a sample of their rows."""
    rows = count_rows(arrays)
    sample = keras.tree.flatten(map_arrays(lambda a: a[:: max(1, rows // 16)], arrays))
    leaves = [np.asarray(leaf) for leaf in pa.to_numpy(sample)]
    parts = (repr(a.tolist()).encode() if a.dtype.hasobject else a.tobytes() for a in leaves)
    if len(set(pa.all_gather_object((rows, hashlib.sha256(b"".join(parts)).digest())))) > 1:
        raise errors.InvalidValueError(
            "The ranks gave Keras different arrays. For one data set that they share, call "
            "polyaccel.set_seed first, and make, shuffle and split it before any training. For "
            "data that is each rank's own, pass polyaccel.Loader((x, y), size, presharded=True)."
        )


def _new_seed() -> int:
    """With a fixed seed, each call of `fit` would repeat the last one's order and random draws."""
    seed: int = pa.broadcast_object(random.getrandbits(31))
    return seed


def open_loader(
    x: Any, y: Any, sample_weight: Any, batch_size: int | None, shuffle: bool = False
) -> pa.Loader:
    """A `Loader` over anything that Keras's methods take as `x`, `y` and `sample_weight`."""
    if not isinstance(x, pa.Loader) and _is_arrays(x):
        if y is None and sample_weight is not None:
            raise errors.InvalidValueError(
                "sample_weight needs y. A step that has no targets can be given x again as y."
            )
        given = (x,) if y is None else (x, y) if sample_weight is None else (x, y, sample_weight)
        arrays = map_arrays(_indexable, given)
        if pa.get_world_size() > 1:
            _require_same_on_ranks(arrays)
        size, seed = batch_size or _DEFAULT_BATCH_SIZE, _new_seed() if shuffle else 0
        return pa.Loader(arrays, size, shuffle=bool(shuffle), seed=seed)
    if y is not None or sample_weight is not None:
        raise errors.InvalidValueError(
            f"A {type(x).__name__} gives the targets and weights too, so y and sample_weight "
            "must be left out. Let it yield (inputs, targets) or (inputs, targets, weights)."
        )
    if isinstance(x, pa.Loader):
        return x
    stream: Any = _PyDatasetBatches(x, shuffle) if isinstance(x, keras.utils.PyDataset) else x
    return pa.Loader(stream, seed=_new_seed())


def split_validation(arrays: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    """The training and the validation arrays. As in Keras, the last rows validate."""
    if isinstance(arrays[0], pa.Loader) or not _is_arrays(arrays[0]):
        raise errors.InvalidValueError(
            f"validation_split needs arrays, not a {type(arrays[0]).__name__}. Pass "
            "validation_data instead."
        )
    arrays = map_arrays(_indexable, arrays)
    rows = count_rows(arrays)
    cut = int(rows * (1 - fraction))
    if not 0 < cut < rows:
        raise errors.InvalidValueError(
            f"validation_split={fraction} leaves {cut} of {rows} samples to train on."
        )
    return map_arrays(lambda a: a[:cut], arrays), map_arrays(lambda a: a[cut:], arrays)


def weigh_classes(batch: Batch, class_weight: Mapping[Any, float] | None) -> Batch:
    """The batch with each sample weighted by its class."""
    if class_weight is None:
        return batch
    x, y, sample_weight = batch.data
    if sample_weight is not None or not hasattr(y, "shape"):
        raise errors.InvalidValueError(
            "class_weight needs one array of targets, and no sample weights beside it."
        )
    labels = pa.to_numpy(y)
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    weights = np.ones(labels.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return Batch((x, y, pa.to_device(weights)), batch.rows)


class Batches:
    """Reads a `Loader` on demand, so that its position is always that of the last step."""

    def __init__(self, loader: pa.Loader) -> None:
        self.loader = loader
        self._loop: Any = None
        self._peeked: deque[Batch | None] = deque()
        self._before_peek: Any = None

    def steps(self) -> int | None:
        """The steps in an epoch, if that is known."""
        try:
            return len(self.loader)
        except TypeError:
            return None

    def _read(self) -> Batch | None:
        if self._loop is None:
            self._loop = iter(self.loader)
        # A real sample is a better filler than zeros. A loop reads `fill` at its first batch.
        fill, self.loader.fill = self.loader.fill, True
        try:
            item = next(self._loop, None)
        finally:
            self.loader.fill = fill
        if item is None:
            self._loop = None
            return None
        rows = self.loader.count
        _ = self.loader.weight  # The step applies the share, so nothing else must.
        data = keras.utils.unpack_x_y_sample_weight(item[0] if self.loader.pad else item)
        if count_rows(data) > max(rows, 1):
            data = map_arrays(lambda array: array[: max(rows, 1)], data)
        return Batch(data, rows)

    def peek(self) -> Batch | None:
        """The next batch, which stays unread. At an epoch's end it is the next epoch's first."""
        while len(self._peeked) < 2 and not any(self._peeked):
            self._before_peek = self.loader.state_dict()
            self._peeked.append(self._read())
        return self._peeked[-1]

    def _next(self) -> Batch | None:
        return self._peeked.popleft() if self._peeked else self._read()

    def epoch(self) -> Iterator[Batch]:
        """What is left of the loader's epoch."""
        return iter(self._next, None)

    def first(self, steps: int | None) -> Iterator[Batch]:
        """An epoch, or its first `steps` batches. The next loop starts at the beginning again."""
        try:
            yield from islice(self.epoch(), steps)
        finally:
            self.close()

    def take(self, steps: int, taken: int) -> Iterator[Batch]:
        """The rest of an epoch of `steps` batches, which goes on where the last one ended.

        As in Keras, it ends early if the data does, and the next one starts the data again.
        """
        for index in range(taken, steps):
            batch = self._next() or (None if index else self._next())
            if batch is None:
                if index and pa.is_main_process():
                    _log.warning("The data ended after %d of the epoch's %d steps.", index, steps)
                return
            yield batch

    def close(self) -> None:
        """Leave the loader's loop, so that its batch is no longer the current one."""
        if self._loop is not None:
            self._loop.close()
        self._loop = None

    def to_save(self) -> Any:
        """The loader itself where it can be, since a save then gathers its dataset's own state."""
        return self._before_peek if self._peeked else self.loader
