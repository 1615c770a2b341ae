"""Classifies each object in a state: plain value, tensor, stateful object or container."""

from __future__ import annotations

import argparse
import copy
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from polyaccel import tree
from polyaccel.checkpoint.format.values import PLAIN_TYPES
from polyaccel.errors import UnsupportedError
from polyaccel.plugin import Framework, Node
from polyaccel.plugin.state import State, Stateful
from polyaccel.registry import table

T = TypeVar("T")


@dataclass(frozen=True)
class PerRank(Generic[T]):
    """Marks a part of a state that differs between ranks, so that each saves and loads its own."""

    value: T


class Opaque(Stateful):
    """An object with a getter and a setter for its state, which may gain keys and items."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        self._get = get
        self._set = set

    def state(self) -> Any:
        return self._get()

    def load(self, state: Any) -> None:
        self._set(state)


@dataclass(frozen=True)
class Plain:
    """Saved as JSON."""


@dataclass(frozen=True)
class Tensor:
    framework: Framework
    state: State


@dataclass(frozen=True)
class Adapted:
    adapt: Callable[[Any], Stateful]


@dataclass(frozen=True)
class AsText:
    """Saved as its `str`."""

    parse: Callable[[str], Any]


Kind = Plain | Tensor | Adapted | AsText

_GENERATORS: dict[type, Callable[[Any], Stateful]] = {
    random.Random: lambda rng: Opaque(rng.getstate, rng.setstate),
    np.random.RandomState: lambda rng: Opaque(lambda: rng.get_state(legacy=False), rng.set_state),
    np.random.Generator: lambda rng: Opaque(
        lambda: rng.bit_generator.state, lambda state: setattr(rng.bit_generator, "state", state)
    ),
}


def _state_parts() -> Iterator[tuple[Framework, State]]:
    for framework in table.imported_frameworks():
        with suppress(UnsupportedError):
            yield framework, framework.state


def kind_of(value: object) -> Kind | None:
    """None for a container, and for what cannot be stored."""
    cls: type = type(value)
    return _kind_of_type(cls)


@lru_cache(4096)
def _kind_of_type(cls: type) -> Kind | None:
    if issubclass(cls, PLAIN_TYPES):
        return Plain()
    if cls in (dict, list, tuple):
        return None
    parts = list(_state_parts())
    for _, state in parts:
        if adapt := state.adapter(cls):
            return Adapted(adapt)
    for framework, state in parts:
        if state.is_tensor(cls):
            return Tensor(framework, state)
        if parse := state.parser(cls):
            return AsText(parse)
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return Adapted(lambda value: Opaque(value.state_dict, value.load_state_dict))
    return next((Adapted(f) for base, f in _GENERATORS.items() if issubclass(cls, base)), None)


def split(value: Any) -> Node | None:
    """`tree.split`, which here also opens an `argparse.Namespace`."""
    if not isinstance(value, argparse.Namespace):
        return tree.split(value)
    keys = list(vars(value))

    def rebuild(children: list[Any]) -> argparse.Namespace:
        new = copy.copy(value)
        vars(new).update(zip(keys, children, strict=True))
        return new

    return Node(keys, list(vars(value).values()), rebuild)
