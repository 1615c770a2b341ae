"""The loader: global batches, split over the ranks, placed, and resumable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from polyaccel.base.arguments import check_integer
from polyaccel.devices.selection import get_backend
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, InvalidValueError
from polyaccel.job import current_batch
from polyaccel.job.group import announce, get_topology, get_world
from polyaccel.plugin.parallel import Collate, LoaderSettings
from polyaccel.tensors.placement import to_device
from polyaccel.training.data import gathering
from polyaccel.training.data import presharded as lockstep
from polyaccel.training.data.generators import GlobalGenerators
from polyaccel.training.data.prefetch import placed
from polyaccel.training.data.schedule import Share
from polyaccel.training.data.sources import open_source
from polyaccel.training.data.sources.base import Loop
from polyaccel.training.precision.regions import warn_if_precision_unused

_STATE_KEYS = frozenset({"epoch", "position", "step", "size", "shuffle", "seed"})


class LoaderState(TypedDict):
    """A `Loader`'s position. It is the same on every rank.

    Attributes:
        position: The samples consumed in this epoch; for a stream or presharded data, the batches.
        size: The samples of data that has an index.
        shuffle: False, True, or "computed" for the order that needs no table.
        source: What a sampler, a stream or presharded data needs besides.
        dataset: The own states of a dataset that has an index, by rank and worker.
    """

    epoch: int
    position: int
    step: int
    size: int
    shuffle: bool | str
    seed: int
    source: NotRequired[dict[str, Any]]
    dataset: NotRequired[list[list[Any]]]


class Loader:
    """Iterates over one epoch of batches, each split over the ranks and placed on the device.

    The global batches are the same at any world size, and every rank takes the same number of
    steps. No sample counts twice: where a batch does not divide evenly, some ranks get one sample
    fewer, which in a short last batch may be none. Each loop runs one epoch; a loop that is left
    early forfeits the rest of its epoch. Every rank must run each loop, with the same data and
    arguments: the job ends if they are found to differ.

    Args:
        data: An array of any framework, or a tuple or dict of arrays; a list or dataset of
            samples; a torch `DataLoader`, whose sampler, collation and workers are kept; or a
            stream: any iterable, or a function that returns one for each epoch.
        batch_size: The samples in a step, over all ranks together. Without it, the items of
            `data` are batches already.
        shuffle: Take a new order in each epoch.
        seed: Decides the order, and what samplers, streams and workers draw from the global
            generators. The same on every rank.
        drop_last: Leave out a last batch that is short.
        pad: Give every batch on every rank the same number of rows, by repeating a sample, and
            yield `(batch, mask)`, where `mask` is true for the real rows.
        shard: Split each batch over the ranks. False gives this rank whole batches, for a loop
            that it runs alone.
        collate_fn: Makes a batch of a list of samples. The default stacks them.
        workers: The processes in each rank that read ahead. They live across epochs.
        prefetch: How many batches are copied to the device ahead. By default copies overlap with
            the step wherever that changes no result; 0 waits for each copy.
        sampler: An iterable of indices, which gives each epoch's order.
        batch_sampler: An iterable of lists of indices, which gives each epoch's global batches.
        fill: A rank with no sample gets a real one as a filler, with `count` and `weight` 0.
            False gives it an empty part. The default is True, but for arrays and datasets that
            are read in `Loader`'s own order.
        presharded: Each rank has data of its own, and `batch_size` is that rank's. A rank whose
            data ends early gets fillers. Each step, and `state_dict`, is then a collective.

    Attributes:
        epoch: The epoch under way, or about to start, from 0.
        step: The batches yielded so far, in all epochs.
        index: The number in its epoch of the batch last yielded, from 0, also after a resume.
        is_last: Whether that batch is the last of its epoch.
        count: The real samples in this rank's part of that batch.
        weight: That part's size over the average part's. A rank's mean loss times `weight`,
            averaged over the ranks, is the mean loss of the global batch.
        fill: Whether the next loop gives fillers.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = False,
        shard: bool = True,
        collate_fn: Collate | None = None,
        workers: int = 0,
        prefetch: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        fill: bool | None = None,
        presharded: bool = False,
    ) -> None:
        if batch_size is not None:
            batch_size = check_integer("Loader's batch_size", batch_size, least=1)
        settings = LoaderSettings(
            data=data,
            batch_size=batch_size,
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            workers=check_integer("Loader's workers", workers),
        )
        self._prefetch = None if prefetch is None else check_integer("Loader's prefetch", prefetch)
        self._pad, self._shard = bool(pad), bool(shard)
        fill = True if fill is None else fill
        seed = check_integer("Loader's seed", seed)
        opened = open_source(settings, seed, self._shard, fill, presharded)
        self._source, self.fill, self._interleaved, self._is_split = opened
        self._presharded = (
            self._shard and not opened.interleaved and (presharded or opened.is_split)
        )
        # Ranks that shuffle alike and then take a slice each must go on shuffling alike.
        is_many = self._presharded and get_topology().data_size > 1
        self._offsets = GlobalGenerators().offsets() if is_many else {}
        self.epoch = 0
        self.step = 0
        self.index = 0
        self.is_last = False
        self.count = 0
        self._batch: current_batch.CurrentBatch | None = None
        self._rows = 0
        self._steps_taken = 0
        # Identifies the loop that may move the position; None when no loop has begun this epoch.
        self._loop: object | None = None

    @property
    def pad(self) -> bool:
        """Whether the items are `(batch, mask)`."""
        return self._pad

    @property
    def weight(self) -> float:
        """This rank's share of the batch. A script that reads it must apply it to the loss."""
        if self._batch is None:
            return 1.0
        self._batch.weight_was_read = True
        return self._batch.weight

    def __len__(self) -> int:
        """The steps in a whole epoch, on every rank. `TypeError` if the data does not tell."""
        if self._presharded and not self._is_split and get_topology().data_size > 1:
            raise InvalidTypeError(
                "A presharded Loader has no length, since it runs until the longest rank's data "
                'ends. That is all_reduce(own_steps, "max").'
            )
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        outer = current_batch.get()
        try:
            yield from self._batches()
        finally:
            current_batch.publish(outer)

    def _batches(self) -> Iterator[Any]:
        backend, topology, source, pad = get_backend(), get_topology(), self._source, self._pad
        if self._loop is not None:
            self._begin(self.epoch + 1)
        self._loop = token = object()
        has_peers = self._shard and (topology.data_size > 1 or get_world().size > 1)
        ranks = topology.data_size if self._shard else 1
        is_common = has_peers and not self._presharded
        part = (topology.data_rank, ranks) if is_common else (0, 1)
        share = Share(*part, self.fill, pad, topology.pieces, self._interleaved)
        loop = Loop(self.epoch, share, backend, topology.data_rank, is_common, self._offsets)
        steps = placed(source.read(loop), backend, self._prefetch)
        if self._presharded and has_peers:
            steps = lockstep.in_step(steps, loop, self._steps_taken)
        masks: dict[tuple[int, int], Any] = {}
        unchecked = 2 if is_common else 0  # Two, because `next(iter(loader))` reads one.
        for step, batch in steps:
            if unchecked and step.check:
                announce(step.check())
                unchecked -= 1
            self.count, self._rows = count, rows = step.count, step.rows
            self._batch = current_batch.CurrentBatch(count, rows, step.total, ranks)
            current_batch.publish(self._batch)
            self.index, self.is_last = step.index, step.is_last
            if self._loop is token:
                if step.position is not None:  # A presharded rank's filler has none.
                    source.advance(step)
                self._steps_taken = step.index + 1
                self.step += 1
            if pad:
                if (count, rows) not in masks:
                    masks[count, rows] = to_device(np.arange(rows) < count)
                # A copy, since the step may change or donate what it is given.
                yield batch, backend.impl.parallel.snapshot(masks[count, rows])
            else:
                yield batch
        if self._loop is token:
            self._begin(self.epoch + 1)
            warn_if_precision_unused()

    def gather(self, tree: Any, *, pad_value: float | None = None) -> Any:
        """Join the ranks' results for the batch last yielded, without fillers or padding.

        All ranks call, and each gets all of the real rows, in the order of the global batch.

        Args:
            tree: Arrays, and lists of strings or other objects, with a row for each sample.
            pad_value: Lets the arrays' other axes differ between the ranks, by padding their ends.
        """
        if not (self._rows or self.step):
            raise InvalidValueError(
                "Loader.gather joins the results of a batch: call it in a loop."
            )
        part = gathering.Part(self.count, self._rows, self._shard, self._interleaved)
        return gathering.gather(tree, part, pad_value)

    def _begin(self, epoch: int) -> None:
        self._source.rewind()
        self.epoch, self._steps_taken, self._loop = epoch, 0, None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just loaded for that epoch is kept.

        Loops count epochs by themselves, so this is only needed to repeat or skip one.
        """
        epoch = check_integer("Loader's epoch", epoch)
        if epoch != self.epoch or self._loop is not None:
            self._begin(epoch)

    def state_dict(self) -> LoaderState:
        """The position after the batch last yielded, whatever was read ahead.

        All ranks call, if the data is presharded or a sampler's dataset has a `state_dict`.
        """
        if self._presharded:
            state = lockstep.save(self._source, self._steps_taken, self._offsets)
        else:
            state = self._source.state()
        return cast(LoaderState, {"epoch": self.epoch, "step": self.step, **state})

    def _convert_saved_state(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called by `load_checkpoint`, before it compares the keys."""
        return {"dataset": None, **saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, in the saved seed's order.

        The world size may differ from that of the run that saved it, unless the data is
        presharded. So may the batch size, if the data has an index.
        """
        if missing := sorted(_STATE_KEYS - state.keys()):
            raise CheckpointMismatchError(f"This is no Loader's state: it lacks {missing}.")
        numbers = {
            key: check_integer(f"Loader's {key}", state[key])
            for key in ("epoch", "position", "step", "seed")
        }
        own: Mapping[str, Any] | None = {**state, **numbers}
        if self._presharded:
            own = lockstep.own_state(state)
        if own is None:
            self._source.rewind()
        else:
            self._source.load(own)
            self._offsets = dict(own.get("offsets", {}))
        self.epoch, self.step, self._loop = numbers["epoch"], numbers["step"], None
        self._steps_taken = numbers["position"] if self._presharded else 0
