"""Batches of data that has an index. Each rank reads only its own samples."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from polyaccel.errors import CheckpointMismatchError, InvalidValueError
from polyaccel.job.batch_check import Batch
from polyaccel.plugin.parallel import Job, LoaderSettings, Parallel
from polyaccel.training.data import fingerprint
from polyaccel.training.data.generators import GlobalGenerators, mix
from polyaccel.training.data.rows import part_of
from polyaccel.training.data.schedule import MAX_QUICK_TABLE, MAX_TABLE, Schedule
from polyaccel.training.data.sources.base import (
    Loop,
    Step,
    Steps,
    details,
    enter_worker,
    has_state,
    parallel_of,
)
from polyaccel.training.data.sources.dataset_state import DatasetState
from polyaccel.training.data.sources.datasets import Arrays, Read, SampleReader, Samples
from polyaccel.training.data.sources.samplers import SamplerOrder
from polyaccel.training.data.workers import Workers

logger = logging.getLogger("polyaccel")

_COMPUTED = "computed"


class IndexedSource:
    """Arrays or a dataset, in a `Schedule`'s order or a sampler's.

    Its position is a number of samples, which holds at any world size and batch size.

    Args:
        is_plain: The data was given with no sampler, and not in a framework's loader.
        warns: Say so, once, if a rank is going to get an empty part.
    """

    def __init__(
        self,
        data: Arrays | Samples,
        settings: LoaderSettings,
        seed: int,
        is_plain: bool,
        warns: bool,
    ) -> None:
        self._data, self._settings, self._warns = data, settings, warns
        has_sampler = settings.sampler is not None or settings.batch_sampler is not None
        self._sampler = SamplerOrder(settings) if has_sampler else None
        self._holds_batches = settings.batch_size is None and settings.batch_sampler is None
        size, shuffle = data.size, settings.shuffle
        computed = shuffle and size > (MAX_TABLE if is_plain else MAX_QUICK_TABLE)
        batch_size = settings.batch_size or 1
        self._schedule = Schedule(size, batch_size, shuffle, seed, settings.drop_last, computed)
        self._workers = Workers(settings)
        self._position = 0
        self._own_state: DatasetState | None = None
        if isinstance(data, Samples) and has_state(data.dataset):
            self._own_state = DatasetState(data.dataset, settings.workers, not is_plain)

    def __len__(self) -> int:
        return len(self._schedule.starts() if self._sampler is None else self._sampler)

    def read(self, loop: Loop) -> Steps:
        data, backend = self._data, loop.backend
        if self._warns and not loop.share.fill:
            self._warn_of_empty_parts(loop)
        steps = self._plan(loop)
        if isinstance(data, Arrays):
            parallel = backend.impl.parallel
            if read := data.reader(lambda x: parallel.indexer(x, backend.row, backend.device)):
                return Steps(_read_each(steps, read), are_placed=True)
            if not backend.row.is_host and backend.supports("pinned_memory"):
                read = data.reader(parallel.pinned_indexer)
            return Steps(_read_each(steps, read or data.read), may_read_ahead=True)
        if self._own_state is not None:
            self._own_state.begin(loop, self._position)
        read = SampleReader(data.dataset, self._settings.collate_fn, self._holds_batches)
        steps = (
            self._in_workers(steps, read, loop)
            if self._settings.workers
            else _read_each(steps, read)
        )
        if self._holds_batches:
            steps = _split_each(steps, loop)
        # In this process a dataset draws from the same generators as the training step.
        return Steps(steps, may_read_ahead=self._settings.workers > 0)

    def _plan(self, loop: Loop) -> Iterator[Step]:
        """The steps, each with its keys in the place of its batch, and its start and end."""
        if self._sampler is None:
            batches = self._schedule.batches(loop.epoch, self._position)
        else:
            batches = self._sampler.batches(loop, self._schedule.seed, self._position)
        choose, batch_size, unchecked = loop.share.choose, self._settings.batch_size, 2
        as_array = isinstance(self._data, Arrays) and self._sampler is not None
        is_whole = self._holds_batches or (loop.share.ranks == 1 and not loop.share.pad)
        for keys, start, index, is_last in batches:
            total = count = len(keys)
            if not is_whole:
                keys, count = choose(keys, batch_size or total)
            if as_array:
                keys = self._as_rows(keys)
            step = Step(keys, count, len(keys), total, index, is_last, (start, start + total))
            if unchecked:
                step.check, unchecked = partial(self._check, loop, start), unchecked - 1
            yield step

    def _as_rows(self, keys: Any) -> Any:
        rows, size = np.array(keys, np.int64), self._data.size
        if len(rows) and not 0 <= rows.min() <= rows.max() < size:  # Some frameworks would clamp.
            raise InvalidValueError(
                f"Loader's sampler gave indices from {rows.min()} to {rows.max()}, but the data "
                f"has {size} rows."
            )
        return rows

    def _in_workers(self, steps: Iterator[Step], read: Read, loop: Loop) -> Iterator[Step]:
        settings, backend = self._settings, loop.backend

        def job(step: Step) -> Job:
            seed = mix(self._schedule.seed, loop.epoch, step.position[0], loop.data_rank)
            return Job(step.batch, seed)

        parallel = parallel_of(settings.data) or backend.impl.parallel
        if type(parallel).run_workers is not Parallel.run_workers:
            planned = list(steps)
            pin = not backend.row.is_host and backend.supports("pinned_memory")
            jobs = list(map(job, planned))
            batches = parallel.run_workers(read, jobs, workers=settings.workers, pin=pin)
            for step, batch in zip(planned, batches, strict=True):
                step.batch = batch
                yield step
            return
        self._workers.check_copies()
        with self._workers.pool(_Task(read, settings), finishes_reads=True) as pool:
            seed = mix(self._schedule.seed, loop.epoch, loop.data_rank + 1) >> 2
            own = self._own_state
            states = own.of_workers if own is not None else []
            for worker in range(len(pool)):
                pool.send(worker, "begin", worker, seed + worker, *states[worker : worker + 1])
            states = [pool.receive(worker) for worker in range(len(pool))]
            if own is not None:
                own.of_workers = states
            waiting: deque[Step] = deque()

            def request(steps: Iterator[Step]) -> None:
                for step in steps:
                    pool.send(step.index % len(pool), "read", *job(step))
                    waiting.append(step)

            request(islice(steps, len(pool) * pool.depth))
            while waiting:
                step = waiting.popleft()
                step.batch, state = pool.receive(step.index % len(pool))
                if own is not None:
                    step.position = (*step.position, state)
                request(islice(steps, 1))
                yield step

    def _check(self, loop: Loop, start: int) -> Batch:
        settings = asdict(self._schedule) | {
            "pad": loop.share.pad,
            "epoch": loop.epoch,
            "position": start,
            "the checksum of the first samples": getattr(self._sampler, "checksum", None),
        }
        return Batch(settings, self._fingerprint)

    @cached_property
    def _fingerprint(self) -> list[float]:
        """The magnitudes of samples that are spread over the data."""
        indices = np.linspace(0, max(self._data.size - 1, 0), fingerprint.LENGTH, dtype=np.int64)
        return [fingerprint.magnitude(self._data.peek(index)) for index in indices.tolist()]

    def _warn_of_empty_parts(self, loop: Loop) -> None:
        schedule, ranks = self._schedule, loop.share.ranks
        starts = schedule.starts(self._position)
        if starts and (least := min(schedule.size - starts[-1], schedule.batch_size)) < ranks:
            self._warns = False
            if loop.share.rank == 0:
                logger.warning(
                    "This epoch ends with a batch of %d on %d ranks, so some ranks will get an "
                    "empty part, which many models cannot take. Pass Loader(fill=True) for a "
                    "filler that weighs nothing, or fill=False if an empty part is fine.",
                    least,
                    ranks,
                )

    def advance(self, step: Step) -> None:
        self._position = step.position[1]
        if self._own_state is not None and len(step.position) > 2:
            self._own_state.of_workers[step.index % self._settings.workers] = step.position[2]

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
            "seed": schedule.seed,
        }
        if self._sampler is not None:
            state["source"] = {"kind": "a sampler", **self._sampler.state()}
        if self._own_state is not None and (own := self._own_state.save(self._position)):
            state["dataset"] = own
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        schedule, position, shuffle = self._schedule, state["position"], bool(state["shuffle"])
        saved = details(state, None if self._sampler is None else "a sampler")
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
        computed = state["shuffle"] == _COMPUTED if is_same else schedule.computed
        self._schedule = replace(schedule, seed=state["seed"], computed=computed)
        self._position = position
        if self._sampler is not None:
            self._sampler.load(saved)


def _read_each(steps: Iterator[Step], read: Read) -> Iterator[Step]:
    for step in steps:
        step.batch = read(step.batch)
        yield step


def _split_each(steps: Iterator[Step], loop: Loop) -> Iterator[Step]:
    for step in steps:
        step.batch, step.count, step.rows, step.total = part_of(step.batch, loop.share)
        yield step


class _Task:
    """What a worker does. Each batch has its own seed, so it is the same in whichever worker."""

    def __init__(self, read: Read, settings: LoaderSettings) -> None:
        self._read = read
        self._settings = replace(
            settings, sampler=None, batch_sampler=None, on_epoch=None, worker_context=None
        )
        self._is_new, self._has_state = True, has_state(settings.data)

    def begin(self, index: int, seed: int, state: Any = None) -> Any:
        """Go on from the dataset's own `state`, if one is given, and return its state."""
        enter_worker(self._settings, index, seed)
        self._generators = GlobalGenerators()
        if self._is_new and self._settings.worker_init:
            self._generators.seed(seed)
            self._settings.worker_init(index)
        self._is_new = False
        if state is not None:
            self._settings.data.load_state_dict(state)
        return self._state()

    def read(self, keys: Any, seed: int) -> tuple[Any, Any]:
        self._generators.seed(seed, is_wide=True)
        return self._read(keys), self._state()

    def _state(self) -> Any:
        return self._settings.data.state_dict() if self._has_state else None
