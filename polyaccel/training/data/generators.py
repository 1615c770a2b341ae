"""The random generators that samplers, streams and workers draw from."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from polyaccel.devices import seed_replay
from polyaccel.devices.seeding import checksum, owns_generators
from polyaccel.plugin.seeding import Seeding
from polyaccel.registry.table import imported_frameworks
from polyaccel.tree import map_leaves

_np_random: Any = np.random  # Its stubs lack the functions that swap the bit generator.


def mix(seed: int, *stream: int) -> int:
    """A 64-bit seed for one purpose, unrelated to that of any other."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1, np.uint64)[0])


class _Python(Seeding):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def get_state(self) -> Any:
        return self._generator.getstate()

    def set_state(self, state: Any) -> None:
        self._generator.setstate(state)

    def set_aside(self) -> Callable[[], object]:
        return partial(self._generator.setstate, self._generator.getstate())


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


class _GlobalNumPy(_NumPy):
    """Copying its state takes over 100 us, so it is set aside by swapping its bit generator."""

    def __init__(self) -> None:
        super().__init__(np.random)
        self._spare, self._stateless = (
            np.random.MT19937(0),
            SimpleNamespace(state={"bit_generator": "none"}),
        )

    def seed(self, seed: int) -> None:
        np.random.seed(seed % 2**32)  # It is much slower to take all 64 bits.

    def set_aside(self) -> Callable[[], object]:
        bits = _np_random.get_bit_generator()
        whole = np.random.get_state(legacy=False) if self._holds_normal(bits) else None
        _np_random.set_bit_generator(self._spare)

        def bring_back() -> None:
            _np_random.set_bit_generator(bits)
            if whole is not None:  # The swap has dropped the normal variate.
                np.random.set_state(whole)

        return bring_back

    def _holds_normal(self, bits: Any) -> bool:
        """Whether it has a normal variate in store. Only `get_state` tells, which copies `bits`."""
        owner = _np_random.get_state.__self__
        owner._bit_generator = self._stateless
        try:
            return bool(owner.get_state(legacy=False)["has_gauss"])
        finally:
            owner._bit_generator = bits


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

    def undo_peek(self) -> None:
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
        self._generators: dict[str, Seeding] = {"numpy": _GlobalNumPy(), "python": _Python(random)}
        for framework in imported_frameworks():
            if generator := framework.parallel.host_generator():
                self._generators[framework.name] = generator

    def offsets(self) -> dict[str, int]:
        """Offsets that are equal on two ranks for the generators that the script keeps in step."""
        now = {name: checksum(one.get_state()) for name, one in self._generators.items()}
        return now | seed_replay.current().before_split

    def states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators.values()]

    def set_states(self, states: list[Any]) -> None:
        # A framework that was imported since has none.
        for generator, state in zip(self._generators.values(), states, strict=False):
            generator.set_state(state)

    def seed(self, seed: int) -> None:
        if self._in_worker or owns_generators():
            for name, generator in self._generators.items():
                generator.seed((seed + self._offsets.get(name, 0)) % 2**64)

    def borrowed(self) -> AbstractContextManager[None]:
        """A region whose draws and seeds leave the script's random numbers as they were."""
        if self._in_worker or not owns_generators():  # A worker seeds them before each use.
            return _Loan([])
        return _Loan([generator.set_aside() for generator in self._generators.values()])


class _Loan:
    """Makes the calls as its block ends. An `ExitStack` would cost a stream a few percent."""

    def __init__(self, calls: list[Callable[[], object]]) -> None:
        self._calls = calls

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for call in self._calls:
            call()
