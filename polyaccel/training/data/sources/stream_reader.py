"""Reading one copy of a stream, in the rank or in a worker, from its start or from a bookmark.

A chunk is the stream's items for one global batch.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypedDict

from polyaccel.job.batch_check import Batch
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.training.data.collation import Collation
from polyaccel.training.data.fingerprint import (
    SAMPLES_COMPARED,
    agree,
    floats_agree,
    has_labels,
    summarize,
)
from polyaccel.training.data.generators import GlobalGenerators, mix
from polyaccel.training.data.rows import part_of
from polyaccel.training.data.sources.base import (
    BatchPart,
    LoopSettings,
    enter_worker,
    has_state,
    order_changed,
)

logger = logging.getLogger("polyaccel")

_RANK_STRIDE = 0x9E3779B1  # Keeps the seeds of each rank's collation apart from the chunks'.


class Bookmark(TypedDict, total=False):
    """Where one copy of a stream stands, as a checkpoint holds it.

    Attributes:
        passes: How often the stream was iterated before this epoch.
        start: Its own state before this epoch.
        seeds: A framework pipeline's random state before this epoch.
        chunks: Those read in this epoch. While there are none, the fields below may be missing.
        state: Its own state, and its iterator's, after those chunks.
        first: A summary of the epoch's first chunk.
        next: A summary of the chunk that follows, if there is a `state`.
        widest: The rows of the largest batch so far.
        in_turns: The workers all read the whole stream, and take turns to make its batches.
    """

    passes: int
    start: Any
    seeds: Any
    chunks: int
    state: list[Any] | None
    first: list[Any] | None
    next: list[Any] | None
    widest: int
    in_turns: bool


@dataclass(slots=True)
class StreamPosition:
    """Where each copy of a stream stands: the rank's, or else each worker's.

    Attributes:
        ends: For each copy that has run out, its bookmark at the start of the next epoch.
        batches: Those that all copies have given in this epoch.
        turn: The worker that gives the next.
    """

    bookmarks: list[Bookmark]
    ends: list[Bookmark | None]
    batches: int = 0
    turn: int = 0


class StreamReader:
    """Owns one copy of a stream. A worker calls `begin`, and then `read` for each batch.

    Attributes:
        collation: None if the stream's items are batches.
        passes: How often this copy has been iterated.
    """

    def __init__(self, settings: LoaderSettings, collation: Collation | None) -> None:
        self.settings = replace(settings, on_epoch=None, worker_context=None)
        self.collation = collation
        self.passes = 0
        self._is_new = True

    def start_of_epoch(self, state: Any) -> Bookmark:
        """The bookmark from which this copy would begin an epoch now, given its own `state`."""
        bookmark = Bookmark(passes=self.passes, start=state, chunks=0)
        if self.settings.pipeline is not None:
            bookmark["seeds"] = self.settings.pipeline.get_state()
        return bookmark

    def begin(
        self,
        loop: LoopSettings,
        own_epoch: int,
        saved: Bookmark | None,
        worker: int,
        may_take_turns: bool,
    ) -> StreamPosition:
        seed = (mix(loop.seed, loop.epoch) >> 2) + worker
        was_asked = enter_worker(self.settings, worker, seed)
        if self._is_new and self.settings.worker_init:
            GlobalGenerators(loop.offsets, in_worker=True).seed(seed)
            self.settings.worker_init(worker)
        self._is_new = False
        self._epoch = StreamEpoch(
            self, loop, own_epoch, saved, worker, lambda: may_take_turns and not was_asked()
        )
        return self._epoch.position

    def read(self) -> BatchPart | None:
        return self._epoch.read()


class StreamEpoch:
    """One epoch of one copy of a stream. It reads a chunk ahead, to know which is the last.

    The global generators are seeded before each chunk, so that a stream which draws from them
    gives the same samples on every rank and after a resume.

    Args:
        own_epoch: What the stream's `set_epoch` is given.
        saved: Where to go on from. None starts from the stream as it is.
        worker: Which of the workers this is; None in the rank itself.
        must_take_turns: Asked once the stream has given a chunk, and so has had the chance to
            split itself between the workers.

    Attributes:
        position: Where this copy stands, without the chunk that was read ahead.
    """

    def __init__(
        self,
        reader: StreamReader,
        loop: LoopSettings,
        own_epoch: int,
        saved: Bookmark | None,
        worker: int | None = None,
        must_take_turns: Callable[[], bool] = lambda: False,
    ) -> None:
        self.loop, self.own_epoch = loop, own_epoch
        self._reader, self._worker = reader, worker
        self._settings, self._stream = reader.settings, reader.settings.data
        self._generators = GlobalGenerators(loop.offsets, in_worker=worker is not None)
        self._checks_left = loop.checked_batches
        self._ahead: list[Any] | None = None
        self._due: BatchPart | None = None  # It is kept if reading ahead fails.
        self._items: Any = None
        self._chunks: int = 0
        self._widest: int = 0
        with self._generators.borrowed():
            start = saved or reader.start_of_epoch(self._own_state())
            self._go_to(start, loads=saved is not None)
            if not (start["chunks"] or self._in_turns) and must_take_turns():
                self._go_to({**start, "in_turns": True}, loads=True)

    def read(self) -> BatchPart | None:
        """The next batch, which the caller must number; None if there is none."""
        if self._ahead is None:
            return None
        with self._generators.borrowed():
            if (part := self._due) is None:
                check = self._check(self._ahead) if self._checks_left else None
                part = self._due = BatchPart(*self._make_batch(self._ahead), 0, False, None, check)
                self._widest = max(self._widest, part.total)
                self._ahead = []  # The samples' memory serves the next ones.
            self._read_ahead()
        self._due, part.is_last, part.position = None, self._ahead is None, self.position
        return part

    def _check(self, chunk: list[Any]) -> Batch:
        self._checks_left -= 1
        checksum, *sums = summarize(chunk[:SAMPLES_COMPARED])
        settings = {
            "batch_size": self._settings.batch_size,
            "seed": self.loop.seed,
            "drop_last": self._settings.drop_last,
            "pad": self.loop.share.pad,
            "epoch": self.loop.epoch,
            "position": self._chunks - 1,
            "the checksum of the first samples": checksum,
        }
        return Batch(settings, sums)

    def _make_batch(self, chunk: list[Any]) -> tuple[Any, int, int, int]:
        """The rank's part, its real samples, its rows, and the whole batch's samples."""
        collation, share = self._reader.collation, self.loop.share
        if collation is None:
            (batch,), convert = chunk, self._settings.collate_fn
            if convert is not None:
                self._seed_collation(0)  # Every rank makes the same whole batch.
                batch = convert(batch)
            return part_of(batch, share, self._widest)
        if collation.is_scripts_own:
            self._seed_collation(share.rank)
        if share.ranks == 1 and not share.pad:
            return *collation(chunk, len(chunk)), len(chunk)
        samples, count = share.choose(chunk, self._settings.batch_size or 1)
        if not samples:
            empty = collation.empty_batch(lambda n: [copy.copy(chunk[0]) for _ in range(n)])
            return empty, 0, 0, len(chunk)
        samples[count:] = map(copy.copy, samples[count:])  # A collate_fn may change its samples.
        spares = map(copy.copy, chunk) if share.must_fill else ()
        return *collation(samples, count, spares), len(chunk)

    def _seed_collation(self, rank: int) -> None:
        self._generators.seed(self._seed + self._chunks + (rank + 1) * _RANK_STRIDE)

    def _go_to(self, saved: Bookmark, loads: bool) -> None:
        """Get to a bookmark: through the stream's own state if that is exact, or else by skipping.

        Without `loads`, the states in the bookmark are those that the stream has anyway.
        """
        self._saved = saved
        self._in_turns = bool(saved.get("in_turns"))
        self._first, self._widest = saved.get("first"), saved.get("widest", 0)
        epoch, chunks = self.loop.epoch, saved["chunks"]
        if not has_state(self._stream) and not isinstance(self._stream, Iterator):
            # It may count its epochs, as a shuffled tf.data pipeline does.
            for back in range(saved["passes"] - self._reader.passes, 0, -1):
                self._open(max(epoch - back, 0), None)
                next(self._items, None)
        if loads and self._settings.pipeline is not None and "seeds" in saved:
            self._items = None  # Its threads would go on drawing.
            self._settings.pipeline.set_state(saved["seeds"])
        self._reader.passes = saved["passes"] + 1
        if chunks and self._jump(saved):
            return
        self._open(epoch, saved["start"] if loads else None)
        self._skip(chunks)
        if not self._chunks and loads and saved["start"] is not None:
            self._open(epoch, None)  # That state was the end of the epoch before.
            self._skip(chunks)
        if self.position.bookmarks[0]["chunks"] < chunks:
            raise order_changed("stream")

    def _jump(self, saved: Bookmark) -> bool:
        """Load the stream's own state. False if there is none, or if other samples then follow."""
        if saved["state"] is None:
            return False
        self._open(self.loop.epoch, *saved["state"])
        self._chunks = saved["chunks"]
        self._read_ahead()
        now, then = self.position.bookmarks[0]["next"], saved["next"]
        if now == then or (now and then and agree(now, then)):
            return True
        logger.info(
            "The stream's own state did not bring back the samples that were next, as happens "
            "with a shuffle buffer. Loader resumes by skipping %d batches instead.",
            saved["chunks"],
        )
        return False

    def _skip(self, chunks: int) -> None:
        while self._chunks < chunks and self._read_chunk() is not None:
            pass
        self._read_ahead()

    def _open(self, epoch: int, state: Any, iterator_state: Any = None) -> None:
        stream, worker = self._stream, 0 if self._in_turns else self._worker or 0
        self._seed, self._chunks = mix(self.loop.seed, epoch, worker), 0
        self._generators.seed(self._seed - 1)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(self.own_epoch + epoch - self.loop.epoch)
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
            self._note_first(chunk[:SAMPLES_COMPARED])
        self._chunks += 1
        return chunk

    def _note_first(self, samples: list[Any]) -> None:
        """Summarize the epoch's first samples, and raise if a resumed epoch began with others."""
        saved, self._first = self._saved.get("first"), summarize(samples)
        if saved is None or not self._saved["chunks"]:
            return
        # Under the same labels, other floats are the same samples with another augmentation.
        if saved[0] != self._first[0] or not (
            floats_agree(saved, self._first) or has_labels(samples)
        ):
            raise order_changed("stream")

    def _read_ahead(self) -> None:
        """Note the position, and read the next chunk that this copy makes a batch of."""
        state, chunks = None, self._chunks
        # A stream that has run to its end may have reset its state.
        if self._is_stateful and not self._is_over:
            inner = copy.deepcopy(self._items.state_dict()) if self._iterator_has_state else None
            state = [self._own_state(), inner]
        chunk = self._read_chunk()
        while self._in_turns and chunk is not None and self._is_anothers_turn():
            chunk = self._read_chunk()
        bookmark: Bookmark = {
            **self._saved,
            "chunks": chunks,
            "state": state,
            "first": self._first,
            "next": summarize([chunk[0], chunk[-1]]) if chunk and state else None,
            "widest": self._widest,
            "in_turns": self._in_turns,
        }
        end = self._reader.start_of_epoch(self._own_state()) if chunk is None else None
        self._ahead, self.position = chunk, StreamPosition([bookmark], [end])

    def _is_anothers_turn(self) -> bool:
        return (self._chunks - 1) % self._settings.workers != self._worker
