"""The random generators that samplers, streams and workers draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from polyaccel.devices import seed_replay
from polyaccel.devices.seeding import checksum, owns_generators
from polyaccel.distributed.collectives import broadcast_object
from polyaccel.job.batch_check import LOOP_ADVICE
from polyaccel.job.calls import named
from polyaccel.plugin.seeding import Seeding
from polyaccel.registry.table import imported_frameworks
from polyaccel.tree import map_leaves

_np_random: Any = np.random  # Its stubs lack the functions that swap the bit generator.


def mix(seed: int, *stream: int) -> int:
    """A 64-bit seed for one purpose, unrelated to that of any other."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1, np.uint64)[0])


class LoaderSeed:
    """A `Loader`'s seed: the one that it was given, or else a new one that follows `set_seed`.

    Without either it is 0, and so is that of the first `Loader` after `set_seed(0)`.

    Args:
        is_shared: All ranks make this `Loader`. One that a rank makes alone is counted apart.
    """

    def __init__(self, given: int | None, is_shared: bool) -> None:
        self._value, self._is_shared = given, is_shared
        record = seed_replay.current()
        self._calls, self._number = record.calls, record.loaders[is_shared]
        record.loaders[is_shared] += given is None
        self._taken_at: int | None = None  # The call of `set_seed` that gave the value.

    def set(self, value: int) -> None:
        self._value, self._taken_at = value, None

    def follow_set_seed(self) -> None:
        """A run starts, so forget a seed that came from an earlier call of `set_seed`."""
        if self._taken_at not in (None, seed_replay.current().calls):
            self._value = self._taken_at = None

    def provisional(self) -> int:
        """The seed, as far as this rank can tell alone."""
        if self._value is not None:
            return self._value
        record = seed_replay.current()
        if record.value is None:
            return 0
        # The numbers start again at each set_seed, so those of older Loaders are kept apart.
        stream = (self._number, not self._is_shared, record.calls != self._calls)
        return mix(record.given, *stream) >> 1 if record.given or any(stream) else 0

    def settle(self) -> int:
        """The seed from now on. If the `Loader` is shared, all ranks call."""
        if self._value is None:
            value = self.provisional()
            if self._is_shared and seed_replay.last() is not None:
                with named("Loader", LOOP_ADVICE):  # A script may call set_seed(seed + rank).
                    value = broadcast_object(value)
            self._value, self._taken_at = value, seed_replay.current().calls
        return self._value


class _Python(Seeding):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def get_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        self._generator.setstate(state)


class _NumPy(Seeding):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def seed(self, seed: int) -> None:
        self._generator.seed(divmod(seed, 2**32))

    def get_state(self) -> Any:
        if isinstance(self._generator, np.random.Generator):
            state = self._generator.bit_generator.state
        else:
            state = self._generator.get_state(legacy=False)
        return map_leaves(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, state)

    def set_state(self, state: Any) -> None:
        if isinstance(self._generator, np.random.Generator):
            self._generator.bit_generator.state = state
        else:
            self._generator.set_state(state)


def as_generator(value: Any) -> Seeding | None:
    """`value`, if it is a random generator with a state."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Python(value)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return _NumPy(value)
    if value is None:
        return None
    return next(
        filter(None, (f.parallel.host_generator(value) for f in imported_frameworks())), None
    )


class FirstDraws:
    """Lets the loop after a peek read its first batch with the peek's random numbers.

    A peek then costs no draws, so a resumed script that peeks stays the unbroken one.
    """

    def __init__(self) -> None:
        self._states: list[Any] = []
        self._noted_at: tuple[int, bool] | None = None
        self._is_undone = False

    def undo(self) -> None:
        self._is_undone = True

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The region in which a loop's first batch is read."""
        record = seed_replay.current()
        is_undone, self._is_undone = self._is_undone, False
        if record.value is None or not owns_generators():
            yield
            return
        generators, now = GlobalGenerators(), (record.calls, record.is_split)
        if is_undone and now == self._noted_at:
            with generators.borrowed():
                generators.set_states(self._states)
                yield
        else:
            self._states, self._noted_at = generators.states(), now
            yield


class GlobalGenerators:
    """The default generators of Python, NumPy and the imported frameworks.

    They belong to the script's thread. In any other, `seed` and `borrowed` do nothing, since they
    would change what the script draws meanwhile.

    Args:
        offsets: What is added to each generator's seeds, by its name.
        in_worker: This is a worker process, which has them to itself.
    """

    def __init__(self, offsets: Mapping[str, int] | None = None, in_worker: bool = False) -> None:
        self._offsets, self._in_worker = offsets or {}, in_worker
        self._numpy = _NumPy(np.random)
        self._others: dict[str, Seeding] = {"python": _Python(random)}
        for framework in imported_frameworks():
            if generator := framework.parallel.host_generator():
                self._others[framework.name] = generator
        self._spare, self._small = np.random.MT19937(0), np.random.PCG64(0)

    def offsets(self) -> dict[str, int]:
        """Offsets that are equal on two ranks for the generators that the script keeps in step."""
        generators = {"numpy": self._numpy, **self._others}
        now = {name: checksum(generator.get_state()) for name, generator in generators.items()}
        return now | seed_replay.current().before_split

    def states(self) -> list[Any]:
        return [generator.get_state() for generator in (self._numpy, *self._others.values())]

    def set_states(self, states: list[Any]) -> None:
        # A framework that was imported since has none.
        for generator, state in zip((self._numpy, *self._others.values()), states, strict=False):
            generator.set_state(state)

    def seed(self, seed: int, *, is_wide: bool = False) -> None:
        """Seed them all. NumPy is much slower to take all 64 bits, as it does if `is_wide`."""
        if not (self._in_worker or owns_generators()):
            return
        own = (seed + self._offsets.get("numpy", 0)) % 2**64
        if is_wide:
            self._numpy.seed(own)
        else:
            np.random.seed(own % 2**32)
        for name, generator in self._others.items():
            generator.seed((seed + self._offsets.get(name, 0)) % 2**64)

    def _holds_normal(self, bits: Any) -> bool:
        """Whether NumPy has a normal variate in store, which it keeps outside of `bits`."""
        # Only get_state tells, and it takes over 100 us to copy an MT19937's state as well.
        owner = _np_random.get_state.__self__
        owner._bit_generator = self._small
        try:
            return bool(owner.get_state(legacy=False)["has_gauss"])
        finally:
            owner._bit_generator = bits

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """A region whose draws and seeds leave the script's random numbers as they were."""
        if not (self._in_worker or owns_generators()):
            yield
            return
        states = [generator.get_state() for generator in self._others.values()]
        bits = _np_random.get_bit_generator()
        whole = np.random.get_state(legacy=False) if self._holds_normal(bits) else None
        _np_random.set_bit_generator(self._spare)  # Much faster than restoring its state.
        try:
            yield
        finally:
            _np_random.set_bit_generator(bits)
            if whole is not None:  # The swap has dropped a normal variate that was in store.
                np.random.set_state(whole)
            for generator, state in zip(self._others.values(), states, strict=True):
                generator.set_state(state)
