"""Gives each rank's step random numbers of its own, so that their dropout masks differ."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

import polyaccel as pa
from polyaccel_keras import private

_SEEDS = 2**30  # Keras adds a counter to a seed, and the sum must fit in an int32.
_SPACING = 663_608_943  # Far apart, since on torch a seed plus one is the next draw's seed.


def seeds_of(model: Any) -> list[Any]:
    """The states of the layers' seed generators: each is a seed and a counter."""
    weights = set(map(id, model.weights))
    return list({id(v): v for v in model.variables if id(v) not in weights}.values())


def _set_seed(state: Any, seed: int) -> None:
    value = keras.ops.convert_to_numpy(state.value).copy()
    value[0] = seed
    state.assign(value)


@contextmanager
def _own_torch_stream(rank: int) -> Iterator[None]:
    """Keras's dropout without a seed draws from torch's generator, and not from its own."""
    import torch

    seed = int(torch.randint(2**62, (), device="cpu"))
    torch.manual_seed(seed + rank + 1)
    try:
        yield
    finally:
        torch.manual_seed(seed)


@contextmanager
def own_noise(seeds: list[Any]) -> Iterator[None]:
    """A region in which each rank draws apart. Generators that were in step stay in step."""
    rank, shared = pa.get_rank(), private.get_global("global_seed_generator")
    states = seeds if shared is None else [*seeds, shared.state]
    before = [(state, int(keras.ops.convert_to_numpy(state.value)[0])) for state in states]
    for state, seed in before:
        _set_seed(state, (seed + rank * _SPACING) % _SEEDS)
    try:
        with _own_torch_stream(rank) if keras.backend.backend() == "torch" else nullcontext():
            yield
    finally:
        for state, seed in before:
            _set_seed(state, seed)
