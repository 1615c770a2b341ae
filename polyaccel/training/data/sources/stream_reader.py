"""Reading one copy of a stream, in the rank or in a worker, from its start or a saved place."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.training.data.collation import Collation, empty_batch
from polyaccel.training.data.fingerprint import agree, floats_agree, has_labels, summarize
from polyaccel.training.data.generators import GlobalGenerators, mix
from polyaccel.training.data.rows import part_of
from polyaccel.training.data.schedule import Share
from polyaccel.training.data.sources.base import enter_worker, has_state, other_order

logger = logging.getLogger("polyaccel")

_SAMPLES_COMPARED = 8

# Where a copy of the stream stands, in values that a checkpoint can hold:
#   passes    how often it was iterated before this epoch
#   start     its own state before this epoch
#   seeds     a framework pipeline's random state before this epoch
#   chunks    the chunks read in this epoch. A chunk is what makes up one global batch.
#   state     its own state, and its iterator's, after those chunks
#   first     a summary of the epoch's first chunk
#   next      a summary of the chunk that follows, if it has a state
#   widest    the rows of the largest batch so far
#   in_turns  the workers all read the whole stream, and take turns to make its batches
Place = dict[str, Any]


class Plan(NamedTuple):
    """What a reader needs to know of a loop.

    Attributes:
        own_epoch: What the stream's `set_epoch` is given.
        worker: Which of the workers this is; None in the rank itself.
        may_take_turns: Do so, if the stream does not split itself between the workers.
        is_compared: Other ranks read the same stream, and want summaries of its first batches.
    """

    epoch: int
    own_epoch: int
    seed: int
    offsets: Mapping[str, int]
    share: Share
    worker: int | None
    may_take_turns: bool
    is_compared: bool


class Piece(NamedTuple):
    """A rank's part of a batch, and the stream's place after it.

    Attributes:
        end: If no batch follows, the place from which the next epoch starts.
        summary: Of the whole batch's samples, for a loop's first two.
    """

    batch: Any
    samples: int
    rows: int
    total: int
    place: Place
    end: Place | None
    summary: list[Any] | None


class StreamReader:
    """Owns one copy of a stream. A worker calls `begin`, and then `read` for each batch."""

    def __init__(self, settings: LoaderSettings, may_drop: bool) -> None:
        self.settings = replace(settings, on_epoch=None, worker_context=None)
        self.collation = Collation(settings.collate_fn or list, may_drop)
        self.passes = 0
        self._is_new = True

    def start_of_epoch(self, state: Any) -> Place:
        """The place from which this copy would begin an epoch now, given its own `state`."""
        place: Place = {"passes": self.passes, "start": state, "chunks": 0}
        if self.settings.pipeline is not None:
            place["seeds"] = self.settings.pipeline.get_state()
        return place

    def begin(self, plan: Plan, saved: Place | None) -> tuple[Place, Place | None]:
        """Returns the place, and the next epoch's if this one is over."""
        assert plan.worker is not None
        seed = (mix(plan.seed, plan.epoch) >> 2) + plan.worker
        was_asked = enter_worker(self.settings, plan.worker, seed)
        if self._is_new and self.settings.worker_init:
            GlobalGenerators(plan.offsets, in_worker=True).seed(seed)
            self.settings.worker_init(plan.worker)
        self._is_new = False
        self._pass = Pass(self, plan, saved, was_asked)
        return self._pass.place, self._pass.end

    def read(self) -> Piece | None:
        return self._pass.read()


class Pass:
    """One epoch of one copy of a stream. It reads a chunk ahead, to know which is the last.

    The global generators are seeded before each chunk, so that a stream which draws from them
    gives the same samples on every rank and after a resume.

    Attributes:
        place: Where the stream stands, without the chunk that was read ahead.
        end: Once no chunk is left, the place from which the next epoch starts.
    """

    def __init__(
        self,
        reader: StreamReader,
        plan: Plan,
        saved: Place | None,
        was_asked: Callable[[], bool] = lambda: True,
    ) -> None:
        self._reader, self._plan = reader, plan
        self._settings = reader.settings
        self._stream = reader.settings.data
        self._generators = GlobalGenerators(plan.offsets, in_worker=plan.worker is not None)
        self._unchecked = 2 if plan.is_compared else 0
        self._ahead: list[Any] | None = None
        self._items: Any = None
        self._chunks: int = 0
        self._widest: int = 0
        is_first = saved is None or not saved["chunks"]
        with self._generators.borrowed():
            if saved is None:
                saved = reader.start_of_epoch(self._own_state())
                self._resume(saved, loads=False)
            else:
                self._resume(saved, loads=True)
            if is_first and plan.may_take_turns and not (was_asked() or self._in_turns):
                self._resume(saved | {"in_turns": True}, loads=True)

    def read(self) -> Piece | None:
        """The next batch; None if there is none."""
        chunk = self._ahead
        if chunk is None:
            return None
        summary = None
        if self._unchecked:
            summary, self._unchecked = summarize(chunk[:_SAMPLES_COMPARED]), self._unchecked - 1
        with self._generators.borrowed():
            batch, count, rows, total = self._make_batch(chunk)
            self._widest = max(self._widest, total)
            self._read_ahead()
        return Piece(batch, count, rows, total, self.place, self.end, summary)

    def _make_batch(self, chunk: list[Any]) -> tuple[Any, int, int, int]:
        settings, share = self._settings, self._plan.share
        collate = settings.collate_fn
        if settings.batch_size is None:
            return part_of(chunk[0] if collate is None else collate(chunk[0]), share, self._widest)
        assert collate is not None
        if share.ranks > 1:  # Or a collate_fn would draw the same numbers on every rank.
            self._generators.seed(self._seed + self._chunks + (share.rank + 1) * 0x9E3779B1)
        samples, count = share.choose(chunk, settings.batch_size)
        if len(samples) > count or not samples:  # A collate_fn may change what it is given.
            samples[count:] = map(copy.copy, samples[count:])
        if samples:
            spares = map(copy.copy, chunk) if share.fill and share.ranks > 1 else ()
            return *self._reader.collation(samples, count, spares), len(chunk)
        one, two = (collate([copy.copy(chunk[0]) for _ in range(n)]) for n in (1, 2))
        return empty_batch(one, two), 0, 0, len(chunk)

    def _resume(self, saved: Place, loads: bool) -> None:
        """Get to a place: through the stream's own state if that is exact, or else by skipping."""
        self._saved = saved
        self._in_turns = bool(saved.get("in_turns"))
        self._first, self._widest = saved.get("first"), saved.get("widest", 0)
        epoch = self._plan.epoch
        if not has_state(self._stream) and not isinstance(self._stream, Iterator):
            # It may count its epochs, as a shuffled tf.data pipeline does.
            for back in range(saved["passes"] - self._reader.passes, 0, -1):
                self._open(max(epoch - back, 0), None)
                next(self._items, None)
        if loads and self._settings.pipeline is not None and "seeds" in saved:
            self._items = None  # Its threads would go on drawing.
            self._settings.pipeline.set_state(saved["seeds"])
        self._reader.passes = saved["passes"] + 1
        if saved["chunks"] and saved["state"] is not None:
            self._open(epoch, *saved["state"])
            self._chunks = saved["chunks"]
            self._read_ahead()
            now, then = self.place["next"], saved["next"]
            if now == then or (now and then and agree(now, then)):
                return
            logger.info(
                "The stream's own state did not bring back the samples that were next, as happens "
                "with a shuffle buffer. Loader resumes by skipping %d batches instead.",
                saved["chunks"],
            )
        self._open(epoch, saved["start"] if loads else None)
        if not self._skip(saved["chunks"]) and loads and saved["start"] is not None:
            self._open(epoch, None)  # That state was the end of the epoch before.
            self._skip(saved["chunks"])
        if self.place["chunks"] < saved["chunks"]:
            raise other_order("stream")

    def _skip(self, chunks: int) -> bool:
        """Pass over `chunks`, and read the next. False if the stream has nothing at all."""
        while self._chunks < chunks and self._read_chunk() is not None:
            pass
        self._read_ahead()
        return self._chunks > 0

    def _open(self, epoch: int, state: Any, iterator_state: Any = None) -> None:
        plan, stream = self._plan, self._stream
        worker = 0 if self._in_turns else plan.worker or 0
        self._seed, self._chunks = mix(plan.seed, epoch, worker), 0
        self._generators.seed(self._seed - 1)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(plan.own_epoch + epoch - plan.epoch)
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state))
        self._items = iter(stream if hasattr(stream, "__iter__") else stream())
        if iterator_state is not None:
            self._items.load_state_dict(copy.deepcopy(iterator_state))
        self._iterator_has_state = self._items is not stream and has_state(self._items)
        self._is_stateful = self._iterator_has_state or has_state(stream)
        self._is_over = False

    def _own_state(self) -> Any:
        return copy.deepcopy(self._stream.state_dict()) if has_state(self._stream) else None

    def _read_chunk(self) -> list[Any] | None:
        if self._is_over:
            return None
        size = self._settings.batch_size or 1
        self._generators.seed(self._seed + self._chunks)
        chunk = list(islice(self._items, size))
        self._is_over = len(chunk) < size
        if not chunk or (self._is_over and self._settings.drop_last):
            return None
        if not self._chunks:
            self._check_first(chunk[:_SAMPLES_COMPARED])
        self._chunks += 1
        return chunk

    def _check_first(self, samples: list[Any]) -> None:
        saved, self._first = self._saved.get("first"), summarize(samples)
        if saved is None or not self._saved["chunks"]:
            return
        # Under the same labels, other floats are the same samples with another augmentation.
        if saved[0] != self._first[0] or not (
            floats_agree(saved, self._first) or has_labels(samples)
        ):
            raise other_order("stream")

    def _read_ahead(self) -> None:
        state, chunks = None, self._chunks
        # A stream that has run to its end may have reset its state.
        if self._is_stateful and not self._is_over:
            inner = copy.deepcopy(self._items.state_dict()) if self._iterator_has_state else None
            state = [self._own_state(), inner]
        chunk = self._read_chunk()
        while self._in_turns and chunk is not None and self._is_anothers():
            chunk = self._read_chunk()
        self._ahead = chunk
        self.place: Place = {
            "passes": self._saved["passes"],
            "start": self._saved["start"],
            "chunks": chunks,
            "state": state,
            "first": self._first,
            "next": summarize([chunk[0], chunk[-1]]) if chunk and state else None,
            "widest": self._widest,
            "in_turns": self._in_turns,
        }
        if "seeds" in self._saved:
            self.place["seeds"] = self._saved["seeds"]
        self.end: Place | None = None
        if chunk is None:
            self.end = self._reader.start_of_epoch(self._own_state())

    def _is_anothers(self) -> bool:
        return (self._chunks - 1) % self._settings.workers != self._plan.worker
