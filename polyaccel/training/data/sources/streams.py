"""Batches of data that can only be iterated. Every rank reads all of it, and keeps its part."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.training.data.collation import Collation
from polyaccel.training.data.fingerprint import agree
from polyaccel.training.data.rows import Rows
from polyaccel.training.data.sources.base import (
    BatchPart,
    EpochSetter,
    LoopParts,
    LoopSettings,
    batches_in,
    cannot_resume,
    saved_source,
)
from polyaccel.training.data.sources.stream_reader import (
    Bookmark,
    StreamEpoch,
    StreamPosition,
    StreamReader,
)
from polyaccel.training.data.workers import Pool, Workers


@dataclass
class _OpenEpoch:
    """An epoch that the next loop may go on with, since the stream cannot be opened there again.

    An iterator never starts again. And a stream that counts its passes would leave the saved order,
    if it were opened once more because a resumed loop proves to be a peek.

    Attributes:
        parts: Those that were read, and that the next loop would begin with.
    """

    epoch: StreamEpoch
    parts: deque[BatchPart] = field(default_factory=deque)
    is_being_read: bool = False


class StreamSource:
    """An iterable, a generator, or a function that returns one.

    Args:
        collation: None if its items are batches.
        may_be_empty: As one rank's share of the data may be.
    """

    def __init__(
        self, settings: LoaderSettings, collation: Collation | None, may_be_empty: bool
    ) -> None:
        self._settings, self._may_be_empty = settings, may_be_empty
        self._reader = StreamReader(settings, collation)
        self._workers = Workers(settings)
        self._epochs = EpochSetter(settings.data if hasattr(settings.data, "set_epoch") else None)
        self._position = self._first_position = StreamPosition([], [])
        self._is_iterator = _cannot_restart(settings.data)
        self._open: _OpenEpoch | None = None
        # The stream is not at the position, which a load or the undoing of a peek has moved.
        self._is_loaded = self._is_undone = False
        self._has_had_items = False

    def __len__(self) -> int:
        try:
            return batches_in(len(self._settings.data), self._settings)
        except (TypeError, NotImplementedError):
            raise InvalidTypeError(
                "This Loader has no length, since its stream has none."
            ) from None

    def read(self, loop: LoopSettings) -> LoopParts:
        own_epoch = self._epochs.choose(loop.epoch)
        self._epochs.set(own_epoch)
        if self._is_iterator:
            loop = loop._replace(epoch=0)
        if self._settings.workers:
            return LoopParts(self._in_workers(loop, own_epoch), may_read_ahead=True)
        return LoopParts(self._in_process(loop, own_epoch))

    def _bookmark_to_load(self, worker: int) -> Bookmark | None:
        bookmarks = self._position.bookmarks
        return bookmarks[worker] if self._is_loaded and bookmarks else None

    def _note_start(self, has_items: bool) -> None:
        self._first_position, self._is_loaded, self._is_undone = self._position, False, False
        if has_items or self._position.batches:
            self._has_had_items = True
        elif self._has_had_items:
            raise InvalidValueError(
                f"Loader's data is a {type(self._settings.data).__name__}, and an earlier loop has "
                "used it up. For several epochs, pass the function that makes it, without calling "
                "it, or an object whose __iter__ starts anew."
            )
        elif not self._may_be_empty:
            raise InvalidValueError("Loader's stream gave no samples, or too few for one batch.")

    def _open_epoch(self, loop: LoopSettings, own_epoch: int) -> _OpenEpoch:
        """The epoch that was left open, if this loop may go on with it, or else a new one."""
        if (last := self._open) is not None:
            is_same = (last.epoch.loop, last.epoch.own_epoch) == (loop, own_epoch)
            if self._is_iterator or (self._is_undone and is_same and not last.is_being_read):
                return last
        new = _OpenEpoch(StreamEpoch(self._reader, loop, own_epoch, self._bookmark_to_load(0)))
        self._position = replace(new.epoch.position, batches=self._position.batches)
        is_resumed = last is not None if self._is_undone else self._is_loaded
        self._open = new if self._is_iterator or is_resumed else None
        return new

    def _in_process(self, loop: LoopSettings, own_epoch: int) -> Iterator[BatchPart]:
        opened = self._open_epoch(loop, own_epoch)
        again, index = deque(opened.parts), self._position.batches
        self._note_start(bool(again) or not all(opened.epoch.position.ends))
        opened.is_being_read = True
        try:
            while part := again[0] if again else opened.epoch.read():
                if again:
                    again.popleft()
                elif opened is self._open:
                    opened.parts.append(part)
                if opened is self._open and not self._is_iterator:
                    part = replace(part, batch=Rows(part.batch).copy())  # A peek may change it.
                part.index, part.position.batches = index, index + 1
                yield part
                index += 1
        finally:
            self._epochs.note()
            opened.is_being_read = False

    def _in_workers(self, loop: LoopSettings, own_epoch: int) -> Iterator[BatchPart]:
        with self._workers.pool(self._reader, finishes_reads=False) as pool:
            start = self._position = self._begin_workers(pool, loop, own_epoch)
            index, turn = start.batches, start.turn
            bookmarks, ends = list(start.bookmarks), list(start.ends)
            self._note_start(not all(ends))
            for worker in range(len(pool)):
                for _ in range(0 if ends[worker] else pool.depth):
                    pool.send(worker, "read")
            while not all(ends):
                worker, turn = turn, (turn + 1) % len(pool)
                if ends[worker]:
                    continue
                part: BatchPart = pool.receive(worker)
                (bookmarks[worker],), (ends[worker],) = part.position.bookmarks, part.position.ends
                if ends[worker]:
                    for _ in range(pool.depth - 1):  # The answers to the reads beyond its end.
                        pool.receive(worker)
                else:
                    pool.send(worker, "read")
                part.index, part.is_last, index = index, all(ends), index + 1
                part.position = StreamPosition(list(bookmarks), list(ends), index, turn)
                yield part

    def _begin_workers(self, pool: Pool, loop: LoopSettings, own_epoch: int) -> StreamPosition:
        # Workers that take no turns so far, in an epoch under way, cannot start to.
        may_take_turns = len(pool) > 1 and not self._position.batches
        for worker in range(len(pool)):
            saved = self._bookmark_to_load(worker)
            pool.send(worker, "begin", loop, own_epoch, saved, worker, may_take_turns)
        copies: list[StreamPosition] = [pool.receive(worker) for worker in range(len(pool))]
        bookmarks = [one.bookmarks[0] for one in copies]
        _check_same_stream(bookmarks)
        return replace(self._position, bookmarks=bookmarks, ends=[one.ends[0] for one in copies])

    def advance(self, part: BatchPart) -> None:
        self._position = part.position
        if self._open is None:
            return
        if self._is_iterator:
            if self._open.parts:
                self._open.parts.popleft()
        elif part.position.batches != self._first_position.batches + 1:  # The loop is no peek.
            self._open = None

    def undo_peek(self) -> bool:
        if self._is_iterator:
            return False
        self._position, self._is_loaded, self._is_undone = self._first_position, True, True
        self._workers.stop()
        bookmarks = self._position.bookmarks
        if self._open is None and not self._settings.workers and bookmarks:
            start = self._reader.start_of_epoch(bookmarks[0]["start"])
            self._position = StreamPosition([start], [])
        return True

    def rewind(self) -> None:
        bookmarks, ends = self._position.bookmarks, self._position.ends
        self._open, self._is_undone = self._open if self._is_iterator else None, False
        if self._settings.workers and not self._settings.persistent_workers:
            bookmarks = []  # New workers start from the rank's own copy.
        elif ends and all(ends):
            bookmarks = [end for end in ends if end]
        elif not self._is_iterator:
            bookmarks = list(map(self._next_epoch, bookmarks))
        self._position = StreamPosition(bookmarks, [])

    def _next_epoch(self, bookmark: Bookmark) -> Bookmark:
        """The start of the epoch after one that was left early."""
        if not bookmark["chunks"]:
            return bookmark
        return {**self._reader.start_of_epoch(None), "passes": bookmark["passes"] + 1}

    def state(self) -> dict[str, Any]:
        position = self._position
        source = {"kind": "a stream", **self._layout()}
        source |= {"turn": position.turn, "places": position.bookmarks or None}
        return {"position": position.batches, "size": 0, "shuffle": False, "source": source}

    def _layout(self) -> dict[str, Any]:
        """What a position inside an epoch holds only for."""
        return {"batch_size": self._settings.batch_size, "workers": max(self._settings.workers, 1)}

    def load(self, state: Mapping[str, Any]) -> None:
        saved = saved_source(state, "a stream")
        for name, value in self._layout().items():
            if saved is not None and saved[name] != value:
                if state["position"]:
                    raise cannot_resume(f"its stream had {name}={saved[name]}, and now has {value}")
                saved = None
        if self._is_iterator and self._open and not hasattr(self._settings.data, "load_state_dict"):
            raise cannot_resume("its iterator has been read from since, and cannot go back")
        turn, bookmarks = (saved["turn"], saved["places"]) if saved else (0, None)
        self._position = StreamPosition(bookmarks or [], [], state["position"], turn)
        self._is_loaded, self._is_undone, self._open = True, False, None


def _cannot_restart(stream: Any) -> bool:
    """Whether it is its own iterator, and has no `__iter__` of its own that may rewind it."""
    if not isinstance(stream, Iterator):
        return False
    method = type(stream).__iter__
    return not hasattr(method, "__code__") or method is Iterator.__iter__


def _check_same_stream(bookmarks: Iterable[Bookmark]) -> None:
    """Workers that take turns at different streams would repeat some samples and lose others."""
    firsts = [first for one in bookmarks if one["in_turns"] and (first := one["first"])]
    if any(not agree(one, other) for one, other in pairwise(firsts)):
        raise InvalidValueError(
            "Loader's workers take turns at one stream, but their copies of it give different "
            "samples. Give its shuffle a fixed seed and open its files as it is iterated; or "
            "split it by get_worker_info(); or leave out workers."
        )
