"""Batches of data that has an index. Each rank reads only its own samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from polyaccel.devices.selection import get_backend
from polyaccel.errors import CheckpointMismatchError, InvalidValueError
from polyaccel.job.batch_check import Batch
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.training.data import fingerprint
from polyaccel.training.data.generators import FirstDraws, GlobalGenerators, mix
from polyaccel.training.data.rows import part_of
from polyaccel.training.data.schedule import MAX_TABLE, Schedule
from polyaccel.training.data.sources import sample_check
from polyaccel.training.data.sources.base import (
    BatchPart,
    LoopParts,
    LoopSettings,
    enter_worker,
    has_state,
    saved_source,
)
from polyaccel.training.data.sources.dataset_state import DatasetState
from polyaccel.training.data.sources.datasets import Arrays, Read, Samples
from polyaccel.training.data.sources.samplers import SamplerOrder
from polyaccel.training.data.workers import Workers

_COMPUTED = "computed"


@dataclass(slots=True)
class _Position:
    """Where a batch lies in its epoch.

    Attributes:
        start, end: The samples consumed before it, and after it.
        sampler: The sampler's state as the epoch began.
        worker: The dataset's own state after it, in the worker that read it.
    """

    start: int
    end: int
    sampler: dict[str, Any] | None
    worker: Any = None


class IndexedSource:
    """Arrays or a dataset, in a `Schedule`'s order or a sampler's.

    Its position is a number of samples, which holds at any world size and batch size.
    """

    def __init__(self, data: Arrays | Samples, settings: LoaderSettings) -> None:
        self._data, self._settings = data, settings
        has_sampler = settings.sampler is not None or settings.batch_sampler is not None
        self._sampler = SamplerOrder(settings) if has_sampler else None
        self._holds_batches = settings.batch_size is None and settings.batch_sampler is None
        size, shuffle = data.size, settings.shuffle
        batch_size, computed = settings.batch_size or 1, shuffle and size > MAX_TABLE
        self._schedule = Schedule(size, batch_size, shuffle, 0, settings.drop_last, computed)
        self._workers = Workers(settings)
        self._position = self._first_position = 0
        self._own_state: DatasetState | None = None
        self._is_compared, self._first_draws = False, FirstDraws()
        if isinstance(data, Samples) and has_state(settings.data):
            self._own_state = DatasetState(settings.data, settings.workers)

    def __len__(self) -> int:
        return len(self._schedule.starts() if self._sampler is None else self._sampler)

    def read(self, loop: LoopSettings) -> LoopParts:
        data, backend = self._data, get_backend()
        self._schedule = replace(self._schedule, seed=loop.seed)
        self._first_position = self._position
        parts = self._plan(loop)
        if isinstance(data, Arrays):
            indexer = partial(backend.impl.parallel.indexer, row=backend.row, device=backend.device)
            if read := data.reader(indexer):
                return LoopParts(_index_each(parts, read), are_on_device=True)
            if not backend.row.is_host and backend.supports("pinned_memory"):
                read = data.reader(partial(indexer, pinned=True))
            return LoopParts(_index_each(parts, read or data.read), may_read_ahead=True)
        if self._own_state is not None:
            self._own_state.begin(loop, self._position)
        read_each = self._in_workers if self._settings.workers else self._in_process
        parts = read_each(data, parts, loop)
        if self._holds_batches:
            parts = _split_each(parts, loop)
        # In this process a dataset draws from the same generators as the training step.
        return LoopParts(parts, may_read_ahead=self._settings.workers > 0)

    def _plan(self, loop: LoopSettings) -> Iterator[BatchPart]:
        """The parts, each with its keys in the place of its batch."""
        if (sampler := self._sampler) is None:
            batches = self._schedule.batches(loop.epoch, self._position)
        else:
            batches = sampler.batches(loop, self._position)
        choose, batch_size = loop.share.choose, self._settings.batch_size
        unchecked = loop.checked_batches
        as_array = isinstance(self._data, Arrays) and self._sampler is not None
        is_whole = self._holds_batches or (loop.share.ranks == 1 and not loop.share.pad)
        for keys, start, index, is_last in batches:
            total = count = len(keys)
            if not is_whole:
                keys, count = choose(keys, batch_size or total)
            if as_array:
                keys = self._as_rows(keys)
            position = _Position(start, start + total, None if sampler is None else sampler.start)
            part = BatchPart(keys, count, len(keys), total, index, is_last, position)
            if unchecked:
                part.check, unchecked = self._check(loop, start), unchecked - 1
            yield part

    def _as_rows(self, keys: Any) -> Any:
        rows, size = np.array(keys, np.int64), self._data.size
        if len(rows) and not 0 <= rows.min() <= rows.max() < size:  # Some frameworks would clamp.
            raise InvalidValueError(
                f"Loader's sampler gave indices from {rows.min()} to {rows.max()}, but the data "
                f"has {size} rows."
            )
        return rows

    def _in_process(
        self, samples: Samples, parts: Iterator[BatchPart], loop: LoopSettings
    ) -> Iterator[BatchPart]:
        read, must_fill = samples.read, loop.share.must_fill
        parts = self._compared(parts, loop, partial(sample_check.summarize, self._settings.data))
        for number, part in enumerate(parts):
            if number:
                part.batch, part.count, part.rows = read(part.batch, part.count, must_fill)
            else:
                with self._first_draws.reading():
                    part.batch, part.count, part.rows = read(part.batch, part.count, must_fill)
            yield part

    def _in_workers(
        self, samples: Samples, parts: Iterator[BatchPart], loop: LoopSettings
    ) -> Iterator[BatchPart]:
        own, must_fill = self._own_state, loop.share.must_fill
        # The sampler starts its epoch before the workers copy the dataset, which it may change.
        parts = chain(iter(list(islice(parts, 1))), parts)
        with self._workers.pool(_WorkerTask(samples, self._settings), finishes_reads=True) as pool:
            seed = mix(loop.seed, loop.epoch, loop.data_rank + 1) >> 2
            states = own.of_workers if own is not None else []
            for worker in range(len(pool)):
                pool.send(worker, "begin", worker, seed + worker, *states[worker : worker + 1])
            states = [pool.receive(worker) for worker in range(len(pool))]
            if own is not None:
                own.of_workers = states
            parts = self._compared(parts, loop, partial(pool.call, 0, "summarize"))
            waiting: deque[BatchPart] = deque()

            def request(count: int) -> None:
                for part in islice(parts, count):
                    seed = mix(loop.seed, loop.epoch, part.position.start, loop.data_rank)
                    worker = part.index % len(pool)
                    pool.send(worker, "read", part.batch, part.count, must_fill, seed)
                    waiting.append(part)

            request(len(pool) * pool.depth)
            while waiting:
                part = waiting.popleft()
                result, part.position.worker = pool.receive(part.index % len(pool))
                part.batch, part.count, part.rows = result
                request(1)
                yield part

    def _compared(
        self,
        parts: Iterator[BatchPart],
        loop: LoopSettings,
        summarize: Callable[[list[Any]], sample_check.Summary],
    ) -> Iterator[BatchPart]:
        """`parts`, with a `compare` on the second, since one rank alone may peek at the first."""
        if loop.is_common and not self._is_compared and (part := next(parts, None)):
            summary = summarize(self._keys_to_compare())
            if not part.is_last:
                yield part
                part = next(parts)
            part.compare = partial(self._compare, summary)
            yield part
            del part  # It would keep its batch for the whole loop.
        yield from parts

    def _keys_to_compare(self) -> list[Any]:
        if self._sampler is not None:
            return self._sampler.first_keys[: fingerprint.SAMPLES_COMPARED]
        return sorted(set(self._spread_indices()))

    def _spread_indices(self) -> list[int]:
        last, count = max(self._data.size - 1, 0), fingerprint.SAMPLES_COMPARED
        indices: list[int] = np.linspace(0, last, count, dtype=np.int64).tolist()
        return indices

    def _compare(self, summary: sample_check.Summary) -> None:
        sample_check.compare(summary)
        self._is_compared = True

    def _check(self, loop: LoopSettings, start: int) -> Batch:
        sampler = None if self._sampler is None else self._sampler.start
        settings = asdict(self._schedule) | {
            "pad": loop.share.pad,
            "epoch": loop.epoch,
            "position": start,
            "the checksum of the first samples": sampler and sampler["checksum"],
        }
        return Batch(settings, self._fingerprint)

    @cached_property
    def _fingerprint(self) -> list[float]:
        """The magnitudes of samples that are spread over the data."""
        return [fingerprint.magnitude(self._data.peek(index)) for index in self._spread_indices()]

    def advance(self, part: BatchPart) -> None:
        position = part.position
        self._position = position.end
        if self._sampler is not None:
            self._sampler.start = position.sampler
            if position.start != self._first_position:
                self._sampler.forget_peek()
        if self._own_state is not None and self._settings.workers:
            self._own_state.of_workers[part.index % self._settings.workers] = position.worker

    def undo_peek(self) -> bool:
        self._position = self._first_position
        self._first_draws.undo_peek()
        if self._sampler is not None:
            self._sampler.undo_peek()
        if self._own_state is not None:
            self._own_state.undo_peek()
        return True

    def rewind(self) -> None:
        self._position = 0
        if self._sampler is not None:
            self._sampler.rewind()

    def state(self) -> dict[str, Any]:
        schedule = self._schedule
        state: dict[str, Any] = {
            "position": self._position,
            "size": schedule.size,
            "shuffle": _COMPUTED if schedule.computed else schedule.shuffle,
        }
        if self._sampler is not None:
            state["source"] = {"kind": "a sampler", **self._sampler.state()}
        if self._own_state is not None and (own := self._own_state.save(self._position)):
            state["dataset"] = own
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        schedule, position, shuffle = self._schedule, state["position"], bool(state["shuffle"])
        saved = saved_source(state, None if self._sampler is None else "a sampler")
        is_same = (state["size"], shuffle) == (schedule.size, schedule.shuffle)
        if position and not is_same:
            raise CheckpointMismatchError(
                f"The Loader was saved {position} samples into an epoch of {state['size']} with "
                f"shuffle={shuffle}, and this one has {schedule.size} with "
                f"shuffle={schedule.shuffle}. Resume on the same data, or leave the loader out "
                "of what is loaded."
            )
        if self._own_state is not None and state.get("dataset"):
            self._own_state.load(state["dataset"])
            self._workers.stop()
        # A run keeps the kind of shuffle that it was saved with, whatever its size.
        computed = state["shuffle"] == _COMPUTED if is_same else schedule.computed
        self._schedule = replace(schedule, computed=computed)
        self._position = position
        if self._sampler is not None:
            self._sampler.load(saved)


def _index_each(parts: Iterator[BatchPart], read: Read) -> Iterator[BatchPart]:
    for part in parts:
        part.batch = read(part.batch)
        yield part


def _split_each(parts: Iterator[BatchPart], loop: LoopSettings) -> Iterator[BatchPart]:
    for part in parts:
        part.batch, part.count, part.rows, part.total = part_of(part.batch, loop.share)
        yield part


class _WorkerTask:
    """What a worker does. Each batch has its own seed, so it is the same in whichever worker."""

    def __init__(self, samples: Samples, settings: LoaderSettings) -> None:
        self._samples = samples
        self._settings = replace(
            settings, sampler=None, batch_sampler=None, on_epoch=None, worker_context=None
        )
        self._is_new, self._has_state = True, has_state(settings.data)

    def begin(self, index: int, seed: int, state: Any = None) -> Any:
        """Go on from the dataset's own `state`, if one is given, and return its state."""
        enter_worker(self._settings, index, seed)
        self._generators = GlobalGenerators(in_worker=True)
        if self._is_new and self._settings.worker_init:
            self._generators.seed(seed)
            self._settings.worker_init(index)
        self._is_new = False
        if state is not None:
            self._settings.data.load_state_dict(state)
        return self._state()

    def read(self, keys: Any, count: int, must_fill: bool, seed: int) -> tuple[Any, Any]:
        self._generators.seed(seed)
        np.random.seed(divmod(seed, 2**32))  # With 32 bits, a long run would repeat a batch's.
        return self._samples.read(keys, count, must_fill), self._state()

    def summarize(self, keys: list[Any]) -> sample_check.Summary:
        return sample_check.summarize(self._settings.data, keys, in_worker=True)

    def _state(self) -> Any:
        return self._settings.data.state_dict() if self._has_state else None
