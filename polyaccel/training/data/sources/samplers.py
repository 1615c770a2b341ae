"""The batches of a user's sampler, drawn alike on every rank and again after a resume."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from itertools import chain, count, islice, tee
from types import ModuleType
from typing import Any

from polyaccel.distributed.collectives import broadcast_object
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.job.batch_check import LOOP_ADVICE
from polyaccel.job.calls import named
from polyaccel.plugin.parallel import LoaderSettings
from polyaccel.plugin.seeding import Seeding
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.fingerprint import summarize
from polyaccel.training.data.generators import GlobalGenerators, as_generator, mix
from polyaccel.training.data.sources.base import (
    EpochSetter,
    LoopSettings,
    batches_in,
    order_changed,
)

# Drawing in blocks makes it cheap to give the sampler generators of its own.
_KEYS_AT_ONCE, _BATCHES_AT_ONCE = 1024, 16
_KEYS_COMPARED = 32
_DATA_ATTRIBUTES = ("dataset", "data_source")
_MAX_DEPTH, _MAX_ITEMS = 4, 100_000

# A batch's keys, its position and its number, and whether it is the last.
Batches = Iterator[tuple[Any, int, int, bool]]


def attributes_of(sampler: Any, depth: int = 0) -> Iterator[Any]:
    """A sampler and its attributes, and those of the samplers in it."""
    yield sampler
    if depth < 3 and (depth == 0 or hasattr(sampler, "__iter__")) and not framework_of(sampler):
        for name, value in getattr(sampler, "__dict__", {}).items():
            if name not in _DATA_ATTRIBUTES:
                yield from attributes_of(value, depth + 1)


def _summary(value: Any, depth: int = 0) -> Any:
    """A value that changes when a sampler does. Of a large container, only some items count."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if framework := framework_of(value):
        is_numeric = framework.tensors.dtype_of(value) is not None
        return summarize([value]) if is_numeric and depth < _MAX_DEPTH else id(value)
    if depth == _MAX_DEPTH or isinstance(value, type | ModuleType):
        return id(value)
    if isinstance(value, list | tuple):
        order = hash(tuple(map(id, value[:: len(value) // _MAX_ITEMS + 1])))
        return order, [_summary(item, depth + 1) for item in value[:: len(value) // 8 + 1]]
    named_values = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    own = (item for name, item in named_values.items() if name not in _DATA_ATTRIBUTES)
    return len(named_values), [_summary(item, depth + 1) for item in islice(own, 64)]


def _as_keys(batch: Any) -> list[Any]:
    keys: list[Any] = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    return keys


class SamplerOrder:
    """Draws each epoch from a sampler or a batch sampler.

    The global generators are seeded for it, and its own ones start as rank 0's. A sampler that
    changes itself as it runs, by counting epochs or shuffling a list in place, is brought back to
    a saved state by running its earlier epochs again.

    Attributes:
        first_keys: Those with which the epoch under way began.
        start: The state in which it began. None between epochs.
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
        found = map(as_generator, attributes_of(self._sampler))
        self._generators: list[Seeding] = list(filter(None, found))
        self._changes = 0  # The epochs in which the sampler changed itself.
        self._first_states: list[Any] = []  # Its generators' states before the first of those.
        self.start: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None
        self.first_keys: list[Any] = []
        # While a loop may still prove to be a peek: the sampler's epoch, and that loop's batches.
        self._peeked: tuple[int, Batches] | None = None
        self._is_undone = False
        self._summary_at_start: Any = None

    def __len__(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise InvalidTypeError("This Loader has no length, since its sampler has none.")
        return batches_in(len(self._sampler), self._settings)

    def forget_peek(self) -> None:
        """The loop under way is no peek."""
        self._peeked = None

    def undo_peek(self) -> None:
        """Make the next loop repeat the last one."""
        self._is_undone = True

    def rewind(self) -> None:
        self.start, self._peeked, self._is_undone = None, None, False
        if self._loaded is not None:
            self._loaded = self._loaded | {"checksum": None}

    def state(self) -> dict[str, Any]:
        return self.start or self._loaded or self._present_state()

    def load(self, state: dict[str, Any] | None) -> None:
        self.rewind()
        self._loaded = state

    def _present_state(self) -> dict[str, Any]:
        states = [generator.get_state() for generator in self._generators]
        first = self._first_states if self._changes else []
        return {"generators": states, "changes": self._changes, "first": first, "checksum": None}

    def _set_generators(self, states: list[Any]) -> None:
        if len(states) != len(self._generators):
            raise order_changed("sampler")
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def batches(self, loop: LoopSettings, position: int) -> Batches:
        """As `Schedule.batches`."""
        epoch = self._epochs.choose(loop.epoch)
        peeked, is_undone = self._peeked, self._is_undone
        self._peeked, self._is_undone = None, False
        if is_undone and peeked and peeked[0] == epoch:
            batches = peeked[1]
        else:
            if is_undone and (position or _summary(self._sampler) == self._summary_at_start):
                self._loaded = self.start
            batches = self._new_batches(loop, epoch, position)
        # A sampler that changes itself could not draw them again. In a new run that is no loss,
        # and a peek there must count as a pass, since a resumed run repeats it before it loads.
        if loop.epoch or position:
            batches, again = tee(batches)
            self._peeked = epoch, again
            del again  # As long as it lives, it keeps every batch.
        del peeked
        try:
            yield from batches
        finally:
            self._epochs.note()

    def _new_batches(self, loop: LoopSettings, epoch: int, position: int) -> Batches:
        loaded = self._loaded
        if loaded is not None:
            self._restore(loaded, loop)
        elif self._generators and loop.is_common:
            with named("Loader", LOOP_ADVICE):
                self._set_generators(broadcast_object(self._present_state()["generators"]))
        self._epochs.set(epoch)
        start = self._present_state()
        before = self._summary_at_start = _summary(self._sampler)
        try:
            items = self._draw(loop, loop.epoch)
            head = list(islice(items, 1 if self._gives_batches else _KEYS_COMPARED))
            self.first_keys = head[0] if head and self._gives_batches else head
            start["checksum"] = summarize(head)[0]
            if position and loaded is not None and loaded["checksum"] != start["checksum"]:
                raise order_changed("sampler")
            self.start, self._loaded = start, None
            batches = self._group(chain(head, items), position)
            ahead = next(batches, None)
            while ahead is not None:
                batch, ahead = ahead, next(batches, None)
                yield *batch, ahead is None
        finally:
            if _summary(self._sampler) != before:
                self._first_states = self._first_states if self._changes else start["generators"]
                self._changes += 1

    def _restore(self, state: dict[str, Any], loop: LoopSettings) -> None:
        if state["changes"] > self._changes:
            if not self._changes:
                self._set_generators(state["first"])
            for back in range(state["changes"] - self._changes, 0, -1):
                epoch = max(loop.epoch - back, 0)
                self._epochs.set(epoch)
                items = self._draw(loop, epoch)
                for _ in items if isinstance(self._sampler, Sized) else islice(items, 1):
                    pass
            self._changes, self._first_states = state["changes"], state["first"]
        self._set_generators(state["generators"])

    def _draw(self, loop: LoopSettings, epoch: int) -> Iterator[Any]:
        """The sampler's items: keys, or lists of keys."""
        generators, base = GlobalGenerators(loop.offsets), mix(loop.seed, epoch, 0)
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
