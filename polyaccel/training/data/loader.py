"""The loader: global batches, split over the ranks, placed, and resumable."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from polyaccel.base.arguments import check_integer
from polyaccel.devices.seeding import owns_generators, start_noise
from polyaccel.devices.selection import get_backend
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, InvalidValueError
from polyaccel.job.calls import is_made_by_every_rank, public_call
from polyaccel.job.current_batch import BatchLoop, CurrentBatch
from polyaccel.job.group import announce, get_topology, get_world
from polyaccel.plugin.parallel import Collate, LoaderSettings
from polyaccel.registry.dispatch import framework_of
from polyaccel.tensors.placement import to_device
from polyaccel.training.data import gathering, lockstep
from polyaccel.training.data.generators import GlobalGenerators
from polyaccel.training.data.prefetch import PartsOnDevice, to_selected_device
from polyaccel.training.data.progress import Progress
from polyaccel.training.data.schedule import Share
from polyaccel.training.data.seed import LoaderSeed
from polyaccel.training.data.sources import open_source
from polyaccel.training.data.sources.base import BatchPart, LoopSettings
from polyaccel.training.precision.regions import warn_if_precision_unused
from polyaccel.tree import flatten

_STATE_KEYS = frozenset({"epoch", "position", "step", "size", "shuffle", "seed"})
_NOTHING_LEFT = (
    "This epoch has no batch left, as when the Loader was saved at its last. Look at a batch "
    "before you resume."
)


class LoaderState(TypedDict):
    """A `Loader`'s position. It is the same on every rank.

    Attributes:
        position: The samples consumed in this epoch; for a stream or presharded data, the batches.
        size: The samples of data that has an index.
        shuffle: False, True, or "computed" for the order that needs no table.
        source: What a sampler, a stream or presharded data needs besides.
        dataset: The own states of a dataset that has an index, by rank and worker.
        left_early: The loops that were left early and not counted as epochs, and whether the last
            loop was left early.
    """

    epoch: int
    position: int
    step: int
    size: int
    shuffle: bool | str
    seed: int
    source: NotRequired[dict[str, Any]]
    dataset: NotRequired[list[list[Any]]]
    left_early: NotRequired[tuple[int, bool]]


class Loader:
    """Iterates over one epoch of batches, each split over the ranks and placed on the device.

    The global batches are the same at any world size, and every rank takes the same number of
    steps. No sample counts twice: where a batch does not divide evenly, some ranks get one sample
    fewer, and a rank with none gets a filler. The step, batch norm and `Mean` weigh the batch last
    yielded accordingly. Every rank must run each loop, with the same data and arguments: the job
    ends if they are found to differ.

    Args:
        data: An array of any framework, or a tuple or dict of arrays; a list or dataset of
            samples; a torch `DataLoader`, whose sampler, collation and workers are kept; or a
            stream: any iterable, or a function that returns one for each epoch.
        batch_size: The samples in a step, over all ranks together. Without it, the items of
            `data` are batches already.
        shuffle: Take a new order in each epoch.
        seed: Decides the order, and what samplers, streams and workers draw from the global
            generators. The same on every rank. By default each `Loader` takes a new one from
            `set_seed`.
        drop_last: Leave out a last batch that is short.
        pad: Give every batch on every rank the same number of rows, by repeating its samples,
            and yield `(batch, mask)`, where `mask` is true for the real rows.
        shard: Split each batch over the ranks. False gives this rank whole batches, for a loop
            that it runs alone.
        collate_fn: Makes a batch of a list of samples. The default stacks them.
        workers: The processes in each rank that read ahead. Each loop starts new ones.
        persistent_workers: Keep them for the next loop, which saves time. They then miss any
            change that the script makes to the dataset.
        prefetch: How many batches are copied to the device ahead. By default copies overlap with
            the step wherever that changes no result; 0 waits for each copy.
        sampler: An iterable of indices, which gives each epoch's order.
        batch_sampler: An iterable of lists of indices, which gives each epoch's global batches.
        fill: A rank with no sample gets a real one as a filler, with `count` and `weight` 0.
            False gives it an empty part.
        presharded: Each rank has data of its own, and `batch_size` is that rank's. A rank whose
            data ends early gets fillers. Each step, and `state_dict`, is then a collective.

    Attributes:
        index: The number in its epoch of the batch last yielded, from 0, also after a resume.
        is_last: Whether that batch is the last of its epoch.
        count: The real samples in this rank's part of that batch.
        fill: Whether the next loop gives fillers.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        pad: bool = False,
        shard: bool = True,
        collate_fn: Collate | None = None,
        workers: int = 0,
        persistent_workers: bool = False,
        prefetch: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        fill: bool | None = True,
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
            persistent_workers=bool(persistent_workers),
            shard=bool(shard),
        )
        self._prefetch = None if prefetch is None else check_integer("Loader's prefetch", prefetch)
        self._pad, self._shard = bool(pad), bool(shard)
        self.fill = fill is None or bool(fill)
        opened = open_source(settings, presharded)
        self._source, self._interleaved = opened.source, opened.interleaved
        self._is_split, self._may_drop = opened.is_split, opened.may_drop
        if seed is not None or not opened.is_random:
            seed = check_integer("Loader's seed", 0 if seed is None else seed)
        self._seed = LoaderSeed(seed, self._shard)
        self._presharded = self._shard and not self._interleaved and (presharded or self._is_split)
        # Ranks that shuffle alike and then take a slice each must go on shuffling alike.
        is_many = self._presharded and get_topology().data_size > 1
        self._offsets = GlobalGenerators().offsets() if is_many else {}
        self._progress = Progress(self._source)
        self.index = 0
        self.is_last = False
        self.count = 0
        self._batch: CurrentBatch | None = None
        self._last_loop: BatchLoop | None = None

    @property
    def epoch(self) -> int:
        """The epoch under way, or about to start, from 0."""
        return self._progress.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def step(self) -> int:
        """The batches yielded so far, in all epochs."""
        return self._progress.step

    @step.setter
    def step(self, step: int) -> None:
        self._progress.step = step

    @property
    def pad(self) -> bool:
        """Whether the items are `(batch, mask)`."""
        return self._pad

    @property
    def weight(self) -> float:
        """This rank's part of the last batch over the average part.

        A rank's mean loss times `weight`, averaged over the ranks, is the mean loss of the global
        batch. A script that reads it must apply it, since polyaccel then does not.
        """
        if self._batch is None:
            return 1.0
        self._batch.weight_was_read = True
        self._batch.settle()
        return self._batch.weight

    def __len__(self) -> int:
        """The steps in a whole epoch, on every rank. `TypeError` if the data does not tell."""
        if self._presharded and not self._is_split and get_topology().data_size > 1:
            raise InvalidTypeError(
                "A presharded Loader has no length, since it runs until the longest rank's data "
                'ends. That is all_reduce(own_steps, "max").'
            )
        return len(self._source)

    def __str__(self) -> str:
        # Keras quotes this in its error for data that it does not know.
        return "<polyaccel.Loader: for Keras's fit, call polyaccel.parallelize(model) first>"

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        batches = self._run(BatchLoop())
        next(batches)  # Only a generator that has started learns that it is dropped.
        return batches

    def _run(self, loop: BatchLoop) -> Generator[Any, None, str | None]:
        """Yield once to `__iter__`, and then each batch."""
        progress, ran_out, outer, guard = self._progress, False, None, ExitStack()
        try:
            yield None
            if self._last_loop is not None and self._last_loop.is_running:
                # This loop is inside another, whose batch is current again after it.
                outer = self._last_loop, self._batch, self.count, self.index, self.is_last
            elif self._last_loop is not None:
                loop.follow(self._last_loop)
            start = progress.begin(loop)
            if not (start.order or start.index):
                self._seed.follow_set_seed()
            parts, ranks = self._open(start.order)
            parallel, masks = get_backend().impl.parallel, dict[tuple[int, int], Any]()
            if ranks > 1:
                guard.enter_context(parallel.guard_split_loop(ranks))
            for part, batch in parts:
                if part.check or part.compare:
                    self._compare_ranks(part)
                progress.advance(start, part)
                self._make_current(part, loop, ranks)
                if loop.taken <= 2 or loop.may_be_ahead:
                    loop.watch(filter(framework_of, flatten(batch).leaves))
                if self._pad:
                    if (shape := (part.count, part.rows)) not in masks:
                        masks[shape] = to_device(np.arange(part.rows) < part.count)
                    # A copy, since the step may change or donate what it is given.
                    yield batch, parallel.snapshot(masks[shape])
                else:
                    yield batch
            ran_out = True
        finally:
            guard.close()
            progress.end(loop, ran_out=ran_out)
            loop.end(ran_out=ran_out)
            if outer is not None and outer[0].is_running and outer[0].taken > 1:
                self._last_loop, self._batch, self.count, self.index, self.is_last = outer
        warn_if_precision_unused()
        return None if loop.taken else _NOTHING_LEFT  # The message of `next`'s StopIteration.

    def _open(self, order: int) -> tuple[PartsOnDevice, int]:
        """This rank's part of each of a loop's batches, and the number of parts of a batch."""
        get_backend()  # A first selection may join the ranks, and so change the topology.
        topology = get_topology()
        has_peers = self._shard and (topology.data_size > 1 or get_world().size > 1)
        ranks = topology.data_size if self._shard else 1
        is_common = has_peers and not self._presharded
        place = (topology.data_rank, ranks) if is_common else (0, 1)
        share = Share(*place, self.fill, self._pad, topology.pieces, self._interleaved)
        seed = self._seed.settle()
        if ranks > 1 and owns_generators():
            start_noise()
        loop = LoopSettings(order, seed, share, topology.data_rank, is_common, self._offsets)
        parts = to_selected_device(self._source.read(loop), self._prefetch)
        if self._presharded and has_peers:
            parts = lockstep.in_step(parts, loop, self._progress.index)
        return parts, ranks

    def _make_current(self, part: BatchPart, loop: BatchLoop, ranks: int) -> None:
        """Tell the script, the step and the metrics of the batch that is about to be yielded."""
        total = part.total if ranks > 1 else part.count
        may_be_filled = self._pad or self._presharded or total < ranks
        self._batch = CurrentBatch(part.count, part.rows, total, ranks, may_be_filled)
        if self._may_drop and ranks > 1 and not self._presharded:
            self._batch.find_total = gathering.total_count
        self.count, self.index, self.is_last = part.count, part.index, part.is_last
        self._last_loop = loop
        loop.publish(self._batch)

    def _compare_ranks(self, part: BatchPart) -> None:
        if part.check and self._progress.is_new_to_ranks(part):
            announce(part.check)
        # From another thread, a collective would cross those of the training step.
        if part.compare and owns_generators():
            part.compare()

    @public_call
    def gather(self, tree: Any, *, pad_value: float | None = None) -> Any:
        """Join the ranks' results for the batch last yielded, without fillers or padding.

        All ranks call, and each gets all of the real rows, in the order of the global batch.
        Gradients flow back to the rank that each row came from.

        Args:
            tree: Arrays, and lists of strings or other objects, with a row for each sample.
            pad_value: Lets the arrays' other axes differ between the ranks, by padding their ends.
        """
        if self._batch is None or self._last_loop is None:
            raise InvalidValueError(
                "Loader.gather joins the results of a batch: call it in a loop."
            )
        self._last_loop.note_reader()
        own = gathering.OwnRows(self.count, self._batch.rows, self._shard, self._interleaved)
        return gathering.gather(tree, own, pad_value)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. A position just loaded for that epoch is kept.

        Loops count epochs by themselves, so this is only needed to repeat or skip one.
        """
        self._progress.set_epoch(check_integer("Loader's epoch", epoch))

    @public_call
    def state_dict(self) -> LoaderState:
        """The position after the batch last yielded, whatever was read ahead.

        All ranks call, if the data is presharded or the dataset has a `state_dict`.
        """
        if self._batch is not None and self._batch.awaits_step:
            raise InvalidValueError(
                "The Loader's last batch is a micro-batch whose gradient waits for a step, and no "
                "checkpoint holds gradients. Save when scaler.step returns stepped=True; at an "
                "epoch's end, pass last=loader.is_last to accumulate."
            )
        seed = self._seed.settle() if is_made_by_every_rank() else self._seed.provisional()
        state = self._source.state() | {"seed": seed}
        if self._presharded:
            state = lockstep.save(state | {"offsets": dict(self._offsets)}, self._progress.index)
        return cast(LoaderState, self._progress.state() | state)

    def _convert_saved_state(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called by `load_checkpoint`, before it compares the keys."""
        return {"dataset": None, "left_early": (0, False), **saved}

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
            self._seed.set(own["seed"])
            self._offsets = dict(own.get("offsets", {}))
        index = numbers["position"] if self._presharded else 0
        self._progress.load(numbers["epoch"], numbers["step"], index, state.get("left_early"))
        self._batch = None
