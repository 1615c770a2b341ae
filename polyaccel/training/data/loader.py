"""The loader: global batches, split over the ranks, placed, and resumable."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice, tee
from typing import Any, TypedDict

import numpy as np

from polyaccel.base.arguments import check_integer
from polyaccel.devices.selection import Backend, get_backend
from polyaccel.errors import CheckpointMismatchError, InvalidValueError
from polyaccel.job.batch_check import Batch
from polyaccel.job.group import announce, get_topology
from polyaccel.plugin.parallel import Collate, Job
from polyaccel.tensors.placement import to_device
from polyaccel.training.data.datasets import Arrays, open_data
from polyaccel.training.data.fingerprint import fingerprint
from polyaccel.training.data.prefetch import prefetched
from polyaccel.training.data.schedule import Part, Schedule


class LoaderState(TypedDict):
    """A `Loader`'s position. It is the same on every rank, and at any world size."""

    epoch: int
    position: int
    step: int
    size: int
    shuffle: bool
    seed: int


class Loader:
    """Iterates over one epoch of batches, each split over the ranks and placed on the device.

    The global batches are the same at any world size, and every rank takes the same number of
    steps. No sample is repeated: where a batch does not divide evenly, some ranks get one sample
    fewer, which in a short last batch may be none. Each loop runs one epoch; a loop that is left
    early forfeits the rest of its epoch. Every rank must run each loop, with the same data and
    arguments: the job ends if they are found to differ.

    Args:
        data: An array of any framework; a tuple, dict or other tree of arrays with a row for
            each sample; or a list or dataset of samples, with `__len__` and `__getitem__`.
        batch_size: The samples in a step, over all ranks together.
        shuffle: Take a new order in each epoch.
        seed: Decides the order, and the random numbers of workers. The same on every rank.
        drop_last: Leave out a last batch that is short.
        pad: Give every batch on every rank the same number of rows, by repeating a sample, and
            yield `(batch, mask)`, where `mask` is true for the real rows.
        shard: Split each batch over the ranks. False gives this rank whole batches, for a loop
            that it runs alone or over data of its own.
        collate_fn: Makes a batch of a list of a dataset's samples. The default stacks them.
        workers: The processes in each rank that read a dataset ahead.
        prefetch: How many batches are copied to the device ahead, on a side stream if it has one.

    Attributes:
        epoch: The epoch under way, or about to start, from 0.
        step: The batches yielded so far, in all epochs.
        count: The real samples in this rank's part of the batch last yielded.
        weight: That part's size over the average part's. A rank's mean loss times `weight`,
            averaged over the ranks, is the mean loss of the global batch.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = False,
        shard: bool = True,
        collate_fn: Collate | None = None,
        workers: int = 0,
        prefetch: int = 0,
    ) -> None:
        batch_size = check_integer("Loader's batch_size", batch_size, least=1)
        self._workers = check_integer("Loader's workers", workers)
        self._prefetch = check_integer("Loader's prefetch", prefetch)
        self._shard = shard
        self._data = open_data(data, collate_fn)
        if isinstance(self._data, Arrays) and (workers or collate_fn is not None):
            raise InvalidValueError(
                "workers and collate_fn are for a dataset of samples. Arrays are read a whole "
                "batch at a time, and need neither."
            )
        size = self._data.size
        if size == 0:
            raise InvalidValueError("Loader was given no samples.")
        if drop_last and size < batch_size:
            raise InvalidValueError(
                f"With drop_last=True, {size} samples make no batch of {batch_size}."
            )
        self._schedule = Schedule(
            size,
            batch_size,
            bool(shuffle),
            check_integer("Loader's seed", seed),
            bool(drop_last),
            bool(pad),
        )
        self.epoch = 0
        self.step = 0
        self.count = 0
        self.weight = 1.0
        self._position = 0
        # Identifies the loop that may move the position; None when no loop has begun this epoch.
        self._loop: object | None = None

    def __len__(self) -> int:
        """The steps in a whole epoch, on every rank."""
        return len(self._schedule.starts())

    def __iter__(self) -> Iterator[Any]:
        backend = get_backend()
        topology = get_topology()
        if self._loop is not None:
            self._begin(self.epoch + 1)
        self._loop = loop = object()
        rank, ranks = (topology.data_rank, topology.data_size) if self._shard else (0, 1)
        pad = self._schedule.pad
        parts: Iterator[Part]
        parts, ahead = tee(self._schedule.parts(self.epoch, self._position, rank, ranks))
        if ranks > 1:
            parts = self._compared(parts, self.epoch)
        masks: dict[int, Any] = {}
        for (indices, count, start, end), batch in zip(
            parts, self._batches(ahead, backend, topology.data_rank), strict=True
        ):
            self.count = count
            self.weight = count * ranks / (end - start)
            if self._loop is loop:
                self._position = end
                self.step += 1
            if pad:
                if count not in masks:
                    masks[count] = to_device(np.arange(len(indices)) < count)
                # A copy, since the step may change or donate what it is given.
                yield batch, backend.impl.parallel.snapshot(masks[count])
            else:
                yield batch
        if self._loop is loop:
            self._begin(self.epoch + 1)

    def _compared(self, parts: Iterator[Part], epoch: int) -> Iterator[Part]:
        """Yield `parts`, sending two to the other ranks to compare: `next(iter())` reads one."""
        for part in islice(parts, 2):
            settings = asdict(self._schedule) | {"epoch": epoch, "position": part[2]}
            announce(Batch(settings, self._fingerprint))
            yield part
        yield from parts

    @cached_property
    def _fingerprint(self) -> list[float]:
        return fingerprint(self._data)

    def _batches(self, parts: Iterator[Part], backend: Backend, rank: int) -> Iterator[Any]:
        """The placed batch for each part."""
        data = self._data
        indices = map(operator.itemgetter(0), parts)
        batches: Iterator[Any]
        if isinstance(data, Arrays):
            read = data.placed_reader(backend)
            if read is not None:
                return map(read, indices)
            batches = map(data.read, indices)
        elif self._workers:
            seed = self._schedule.worker_seed
            jobs = [Job(rows, seed(self.epoch, start, rank)) for rows, _, start, _ in parts]
            pin = not backend.row.is_host and backend.supports("pinned_memory")
            batches = data.engine(backend).run_workers(
                data.reader(backend), jobs, workers=self._workers, pin=pin
            )
        else:
            batches = map(data.reader(backend), indices)
        if self._prefetch:
            return prefetched(batches, backend, self._prefetch)
        return map(to_device, batches)

    def _begin(self, epoch: int, position: int = 0) -> None:
        self.epoch, self._position, self._loop = epoch, position, None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just loaded for that epoch is kept.

        Loops count epochs by themselves, so this is only needed to repeat or skip one.
        """
        epoch = check_integer("Loader's epoch", epoch)
        if epoch != self.epoch or self._loop is not None:
            self._begin(epoch)

    def state_dict(self) -> LoaderState:
        """The position after the batch last yielded, whatever was read ahead."""
        schedule = self._schedule
        return LoaderState(
            epoch=self.epoch,
            position=self._position,
            step=self.step,
            size=schedule.size,
            shuffle=schedule.shuffle,
            seed=schedule.seed,
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, in the saved seed's order.

        The world size and the batch size may differ from those of the run that saved it.
        """
        missing = sorted(LoaderState.__required_keys__ - state.keys())
        if missing:
            raise CheckpointMismatchError(f"This is no Loader's state: it lacks {missing}.")
        epoch, position, step, seed = (
            check_integer(f"Loader's {key}", state[key])
            for key in ("epoch", "position", "step", "seed")
        )
        schedule = self._schedule
        if position and (state["size"], state["shuffle"]) != (schedule.size, schedule.shuffle):
            raise CheckpointMismatchError(
                f"The Loader was saved {position} samples into an epoch of {state['size']} with "
                f"shuffle={state['shuffle']}, and this one has {schedule.size} with "
                f"shuffle={schedule.shuffle}. Resume on the same data, or leave the loader out "
                "of what is loaded."
            )
        self._schedule = replace(schedule, seed=seed)
        self.step = step
        self._begin(epoch, position)
