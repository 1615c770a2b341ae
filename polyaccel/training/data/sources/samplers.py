"""The batches of a user's sampler, drawn alike on every rank and again after a resume."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from itertools import chain, count, islice
from typing import Any

from polyaccel.distributed.collectives import broadcast_object
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.plugin.seeding import Seeding
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.fingerprint import attributes, summarize
from polyaccel.training.data.generators import GlobalGenerators, as_generator, mix
from polyaccel.training.data.sources.base import EpochSetter, Loop, other_order

# Drawing in blocks makes it cheap to give the sampler generators of its own.
_KEYS_AT_ONCE, _BATCHES_AT_ONCE = 1024, 16
_KEYS_COMPARED = 32


def nested(sampler: Any, depth: int = 0) -> Iterator[Any]:
    """A sampler and its attributes, and those of the samplers in it."""
    yield sampler
    if depth < 3 and (depth == 0 or hasattr(sampler, "__iter__")) and not framework_of(sampler):
        for name, value in getattr(sampler, "__dict__", {}).items():
            if name not in ("dataset", "data_source"):
                yield from nested(value, depth + 1)


def _as_keys(batch: Any) -> list[Any]:
    keys: list[Any] = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    return keys


class SamplerOrder:
    """Draws each epoch from a sampler or a batch sampler.

    The global generators are seeded for it, and its own ones start as rank 0's. A sampler that
    changes itself as it runs, by counting epochs or shuffling a list in place, is brought back to
    a saved state by running its earlier epochs again.

    Attributes:
        checksum: Of the first keys of the epoch under way.
    """

    def __init__(self, settings: LoaderSettings) -> None:
        self._settings = settings
        self._gives_batches = settings.batch_sampler is not None
        self._sampler: Any = settings.batch_sampler if self._gives_batches else settings.sampler
        if isinstance(self._sampler, Iterator):
            raise InvalidTypeError(
                f"Loader's sampler is a {type(self._sampler).__name__}, which would be empty in "
                "the second epoch. Pass a list, or an object whose __iter__ starts anew."
            )
        self._epochs = EpochSetter(self._sampler)
        found = map(as_generator, nested(self._sampler))
        self._generators: list[Seeding] = list(filter(None, found))
        self._changes = 0  # The epochs in which the sampler changed itself.
        self._first: list[Any] = []  # Its generators' states before the first of those.
        self._start: dict[str, Any] | None = None  # How the epoch under way began.
        self._loaded: dict[str, Any] | None = None
        self.checksum: int | None = None

    def __len__(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise InvalidTypeError("This Loader has no length, since its sampler has none.")
        size, batch_size = len(self._sampler), self._settings.batch_size or 1
        return size // batch_size if self._settings.drop_last else -(-size // batch_size)

    def rewind(self) -> None:
        self._start = None
        if self._loaded is not None:
            self._loaded = self._loaded | {"checksum": None}

    def state(self) -> dict[str, Any]:
        return self._start or self._loaded or self._now()

    def load(self, state: dict[str, Any] | None) -> None:
        self._start, self._loaded = None, state

    def _now(self) -> dict[str, Any]:
        states = [generator.get_state() for generator in self._generators]
        first = self._first if self._changes else []
        return {"generators": states, "changes": self._changes, "first": first, "checksum": None}

    def _set_generators(self, states: list[Any]) -> None:
        if len(states) != len(self._generators):
            raise other_order("sampler")
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def batches(self, loop: Loop, seed: int, position: int) -> Iterator[tuple[Any, int, int, bool]]:
        """As `Schedule.batches`."""
        epoch, loaded = self._epochs.choose(loop.epoch), self._loaded
        if loaded is not None:
            self._restore(loaded, loop, seed)
        elif self._generators and loop.is_common:
            self._set_generators(broadcast_object(self._now()["generators"]))
        self._epochs.set(epoch)
        start, before = self._now(), attributes(self._sampler)
        try:
            items = self._draw(loop, seed, loop.epoch)
            head = list(islice(items, 1 if self._gives_batches else _KEYS_COMPARED))
            self.checksum = start["checksum"] = summarize(head)[0]
            if position and loaded is not None and loaded["checksum"] != self.checksum:
                raise other_order("sampler")
            self._start, self._loaded = start, None
            batches = self._group(chain(head, items), position)
            ahead = next(batches, None)
            while ahead is not None:
                batch, ahead = ahead, next(batches, None)
                yield *batch, ahead is None
        finally:
            self._epochs.note()
            if attributes(self._sampler) != before:
                self._first = self._first if self._changes else start["generators"]
                self._changes += 1

    def _restore(self, state: dict[str, Any], loop: Loop, seed: int) -> None:
        if state["changes"] > self._changes:
            if not self._changes:
                self._set_generators(state["first"])
            for back in range(state["changes"] - self._changes, 0, -1):
                epoch = max(loop.epoch - back, 0)
                self._epochs.set(epoch)
                items = self._draw(loop, seed, epoch)
                for _ in items if isinstance(self._sampler, Sized) else islice(items, 1):
                    pass
            self._changes, self._first = state["changes"], state["first"]
        self._set_generators(state["generators"])

    def _draw(self, loop: Loop, seed: int, epoch: int) -> Iterator[Any]:
        """The sampler's items: keys, or lists of keys."""
        generators, base = GlobalGenerators(loop.offsets), mix(seed, epoch, 0)
        wanted = _BATCHES_AT_ONCE if self._gives_batches else _KEYS_AT_ONCE
        for number in count():
            with generators.borrowed():
                generators.seed(base + number)
                if number == 0:
                    items = iter(self._sampler)
                    if self._settings.on_epoch:
                        self._settings.on_epoch()
                # Each list is copied at once, since a batch sampler may fill the same one again.
                block: list[Any] = list(
                    islice(map(_as_keys, items) if self._gives_batches else items, wanted)
                )
            if block and framework_of(block[0]):
                block = [key.tolist() for key in block]
            yield from block
            if len(block) < wanted:
                return

    def _group(self, items: Iterator[Any], position: int) -> Iterator[tuple[Any, int, int]]:
        """The batches after `position` samples, each with its position and its number."""
        if self._gives_batches:
            start = 0
            for index, keys in enumerate(items):
                if not keys:
                    raise InvalidValueError(f"Batch {index} of Loader's batch_sampler is empty.")
                if start + len(keys) > position:
                    yield keys[max(position - start, 0) :], max(start, position), index
                start += len(keys)
            return
        size, items = self._settings.batch_size or 1, islice(items, position, None)
        for index, start in enumerate(count(position, size), -(-position // size)):
            keys = list(islice(items, size))
            if len(keys) < (size if self._settings.drop_last else 1):
                return
            yield keys, start, index
