"""Batches of data that can only be iterated. Every rank reads all of it, and keeps its part."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.batch_check import Batch
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.training.data.fingerprint import agree
from polyaccel.training.data.rows import Rows
from polyaccel.training.data.sources.base import EpochSetter, Loop, Step, Steps, details, mismatch
from polyaccel.training.data.sources.stream_reader import Pass, Piece, Place, Plan, StreamReader
from polyaccel.training.data.workers import Pool, Workers


class _Position(NamedTuple):
    """Where each worker's copy of the stream stands, and whose turn it is.

    Attributes:
        ends: For each copy that has run out, its place at the start of the next epoch.
    """

    batches: int = 0
    turn: int = 0
    places: list[Place] | None = None
    ends: list[Place | None] | None = None


@dataclass
class _Opening:
    """The start of a resumed loop, which may prove to be a peek.

    Attributes:
        pieces: Those that were read so far.
        is_free: The loop has ended, so that another can go on with its `reading`.
    """

    plan: Plan
    reading: Pass
    pieces: list[Piece] = field(default_factory=list)
    is_free: bool = False


class StreamSource:
    """An iterable, a generator, or a function that returns one.

    Args:
        may_be_empty: As one rank's share of the data may be.
        may_drop: The `collate_fn` may leave out samples.
    """

    def __init__(self, settings: LoaderSettings, may_be_empty: bool, may_drop: bool) -> None:
        self._settings, self._may_be_empty = settings, may_be_empty
        self._reader = StreamReader(settings, may_drop)
        self._workers = Workers(settings)
        self._epochs = EpochSetter(settings.data if hasattr(settings.data, "set_epoch") else None)
        self._position = self._first_position = _Position()
        self._is_loaded = self._has_had_items = False
        # An iterator cannot start again, so each loop goes on from where the last was left.
        self._is_iterator = isinstance(settings.data, Iterator) and not self._restarts()
        self._only_pass: Pass | None = None
        self._unused: deque[Piece] = deque()
        self._opening: _Opening | None = None
        self._is_undone = False

    def _restarts(self) -> bool:
        """Whether it is its own iterator, with an `__iter__` that may rewind it."""
        cls = type(self._settings.data)
        return hasattr(cls.__iter__, "__code__") and cls.__iter__ is not Iterator.__iter__

    def __len__(self) -> int:
        try:
            size = len(self._settings.data)
        except (TypeError, NotImplementedError):
            raise InvalidTypeError(
                "This Loader has no length, since its stream has none."
            ) from None
        batch_size = self._settings.batch_size or 1
        return size // batch_size if self._settings.drop_last else -(-size // batch_size)

    def read(self, loop: Loop) -> Steps:
        own_epoch = self._epochs.choose(loop.epoch)
        self._epochs.set(own_epoch)
        epoch = 0 if self._is_iterator else loop.epoch
        plan = Plan(
            epoch, own_epoch, loop.seed, loop.offsets, loop.share, None, False, loop.is_common
        )
        if self._settings.workers:
            return Steps(self._in_workers(plan, loop), may_read_ahead=True)
        return Steps(self._in_process(plan, loop))

    def _check_has_items(self, has_items: bool) -> None:
        if has_items:
            self._has_had_items = True
        elif self._has_had_items:
            raise InvalidValueError(
                f"Loader's data is a {type(self._settings.data).__name__}, and an earlier loop has "
                "used it up. For several epochs, pass the function that makes it, without calling "
                "it, or an object whose __iter__ starts anew."
            )
        elif not self._may_be_empty:
            raise InvalidValueError("Loader's stream gave no samples, or too few for one batch.")

    def _saved(self, worker: int) -> Place | None:
        places = self._position.places
        return places[worker] if self._is_loaded and places else None

    def _in_process(self, plan: Plan, loop: Loop) -> Iterator[Step]:
        index, opening = self._position.batches, self._opening
        is_resumed = opening is not None if self._is_undone else self._is_loaded
        if self._is_undone and opening is not None and opening.is_free and opening.plan == plan:
            reading, again = opening.reading, deque(opening.pieces)
        else:
            reading = self._only_pass or Pass(self._reader, plan, self._saved(0))
            again = deque(self._unused)
            self._position = _Position(index, 0, self._places_before(reading), [reading.end])
        self._first_position, self._is_loaded, self._is_undone = self._position, False, False
        self._check_has_items(bool(index or again or not reading.end))
        self._opening = opening = None
        if self._is_iterator:
            self._only_pass = reading
        elif is_resumed:
            # Opened again, a stream that counts its passes would leave the saved order.
            self._opening = opening = _Opening(plan, reading, list(again))
        try:
            while piece := again.popleft() if again else self._next_piece(reading):
                if opening is not None and opening is self._opening:
                    if not any(piece is kept for kept in opening.pieces):
                        opening.pieces.append(piece)
                    piece = piece._replace(batch=Rows(piece.batch).copy())  # It may be changed.
                position = _Position(index + 1, 0, [piece.place], [piece.end])
                yield self._step(piece, position, loop)
                index += 1
        finally:
            self._epochs.note()
            if opening is not None:
                opening.is_free = True

    def _places_before(self, reading: Pass) -> list[Place] | None:
        return self._position.places if self._unused else [reading.place]

    def _next_piece(self, reading: Pass) -> Piece | None:
        piece = reading.read()
        if piece is not None and self._is_iterator:
            self._unused.append(piece)
        return piece

    def _in_workers(self, plan: Plan, loop: Loop) -> Iterator[Step]:
        index, turn = self._position.batches, self._position.turn
        with self._workers.pool(self._reader, finishes_reads=False) as pool:
            places, ends = self._begin(pool, plan)
            self._position = self._first_position = _Position(index, turn, places, ends)
            self._is_loaded = False
            self._check_has_items(bool(index) or not all(ends))
            for worker in range(len(pool)):
                for _ in range(0 if ends[worker] else pool.depth):
                    pool.send(worker, "read")
            while not all(ends):
                worker, turn = turn, (turn + 1) % len(pool)
                if ends[worker]:
                    continue
                piece: Piece = pool.receive(worker)
                if piece.end is None:
                    pool.send(worker, "read")
                else:
                    for _ in range(pool.depth - 1):
                        pool.receive(worker)
                places, ends, index = list(places), list(ends), index + 1
                places[worker], ends[worker] = piece.place, piece.end
                yield self._step(piece, _Position(index, turn, places, ends), loop)

    def _begin(self, pool: Pool, plan: Plan) -> tuple[list[Place], list[Place | None]]:
        # Workers that take no turns so far, in an epoch under way, cannot start to.
        plan = plan._replace(may_take_turns=len(pool) > 1 and not self._position.batches)
        for worker in range(len(pool)):
            pool.send(worker, "begin", plan._replace(worker=worker), self._saved(worker))
        places, ends = zip(*map(pool.receive, range(len(pool))), strict=True)
        _check_same_stream(places)
        return list(places), list(ends)

    def _step(self, piece: Piece, position: _Position, loop: Loop) -> Step:
        index, is_last = position.batches - 1, all(position.ends or ())
        step = Step(piece.batch, piece.samples, piece.rows, piece.total, index, is_last, position)
        if piece.summary is not None:
            step.check = partial(self._check, loop, index, piece.summary)
        return step

    def _check(self, loop: Loop, index: int, summary: list[Any]) -> Batch:
        settings = {
            "batch_size": self._settings.batch_size,
            "seed": loop.seed,
            "drop_last": self._settings.drop_last,
            "pad": loop.share.pad,
            "epoch": loop.epoch,
            "position": index,
            "the checksum of the first samples": summary[0],
        }
        return Batch(settings, summary[1:])

    def advance(self, step: Step) -> None:
        self._position = step.position
        if self._unused:
            self._unused.popleft()
        if step.position.batches != self._first_position.batches + 1:
            self._opening = None

    def undo(self) -> bool:
        if self._is_iterator:
            return False
        self._position, self._is_loaded, self._is_undone = self._first_position, True, True
        self._workers.stop()
        places = self._position.places
        if self._opening is None and not self._settings.workers and places:
            self._position = _Position(places=[self._reader.start_of_epoch(places[0]["start"])])
        return True

    def rewind(self) -> None:
        _, _, places, ends = self._position
        self._opening, self._is_undone = None, False
        if self._settings.workers and not self._settings.persistent_workers:
            places = None  # New workers start from the rank's own copy.
        elif ends and all(ends):
            places = [end for end in ends if end]
        elif places and not self._is_iterator:
            places = [self._next_epoch(place) for place in places]
        self._position = _Position(places=places)

    def _next_epoch(self, place: Place) -> Place:
        """The start of the epoch after one that was left early."""
        if not place["chunks"]:
            return place
        return self._reader.start_of_epoch(None) | {"passes": place["passes"] + 1}

    def state(self) -> dict[str, Any]:
        batches, turn, places, _ = self._position
        source = {"kind": "a stream", **self._layout(), "turn": turn, "places": places}
        return {"position": batches, "size": 0, "shuffle": False, "source": source}

    def _layout(self) -> dict[str, Any]:
        return {"batch_size": self._settings.batch_size, "workers": max(self._settings.workers, 1)}

    def load(self, state: Mapping[str, Any]) -> None:
        saved = details(state, "a stream")
        for name, value in self._layout().items():
            if saved is not None and saved[name] != value:
                if state["position"]:
                    raise mismatch(f"its stream had {name}={saved[name]}, and now has {value}")
                saved = None
        if self._only_pass is not None and not hasattr(self._settings.data, "load_state_dict"):
            raise mismatch("its iterator has been read from since, and cannot go back")
        turn, places = (saved["turn"], saved["places"]) if saved else (0, None)
        self._position = _Position(state["position"], turn, places)
        self._is_loaded, self._is_undone, self._only_pass, self._opening = True, False, None, None
        self._unused.clear()


def _check_same_stream(places: Iterable[Place]) -> None:
    """Workers that take turns at different streams would repeat some samples and lose others."""
    firsts = [place["first"] for place in places if place["in_turns"] and place["first"]]
    if any(not agree(one, other) for one, other in pairwise(firsts)):
        raise InvalidValueError(
            "Loader's workers take turns at one stream, but their copies of it give different "
            "samples. Give its shuffle a fixed seed and open its files as it is iterated; or "
            "split it by get_worker_info(); or leave out workers."
        )
