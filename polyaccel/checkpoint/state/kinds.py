"""Classifies each object in a state: plain value, tensor, stateful object or container."""

from __future__ import annotations

import argparse
import copy
import inspect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from polyaccel import tree
from polyaccel.checkpoint.format.values import MAX_DEPTH, PLAIN_TYPES
from polyaccel.checkpoint.state.configs import Config, config_for
from polyaccel.errors import InvalidTypeError
from polyaccel.plugin import Framework, Node
from polyaccel.plugin.state import AnyValue, NewTensor, State, Stateful, TensorRef
from polyaccel.registry import table

T = TypeVar("T")

UNSAVED = "python.unsaved"
"""The `KIND` of a function or a secret, of which only the name is saved."""


@dataclass(frozen=True)
class PerRank(Generic[T]):
    """Marks a part of a state that differs between ranks, so that each saves and loads its own."""

    value: T


@dataclass(frozen=True)
class Trainable(Generic[T]):
    """Marks a model of which only what training changes is saved. A load may lack the rest."""

    model: T


class StateDictAdapter(Stateful):
    """An object with a getter and a setter for its state, which may gain keys and items."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        self._get = get
        self._set = set

    def state(self) -> Any:
        return self._get()

    def load(self, state: Any) -> None:
        self._set(state)


@dataclass(frozen=True)
class PlainKind:
    """Saved as JSON."""


@dataclass(frozen=True)
class TensorKind:
    """Saved in a data file, through its framework's `state` part."""

    framework: Framework
    state: State


@dataclass(frozen=True)
class StatefulKind:
    """Saved and restored through the `Stateful` that `adapt` wraps it in."""

    adapt: Callable[[Any], Stateful]


@dataclass(frozen=True)
class TextKind:
    """Saved as its `str`."""

    parse: Callable[[str], Any]


Kind = PlainKind | TensorKind | StatefulKind | TextKind | Config

_GENERATORS: dict[type, Callable[[Any], Stateful]] = {
    random.Random: lambda rng: StateDictAdapter(rng.getstate, rng.setstate),
    np.random.RandomState: lambda rng: StateDictAdapter(
        lambda: rng.get_state(legacy=False), rng.set_state
    ),
    np.random.Generator: lambda rng: StateDictAdapter(
        lambda: rng.bit_generator.state, lambda state: setattr(rng.bit_generator, "state", state)
    ),
}


def state_parts() -> list[tuple[Framework, State]]:
    return [(framework, framework.state) for framework in table.imported_frameworks()]


def kind_of(value: object) -> Kind | None:
    """None for a container, and for what cannot be stored."""
    cls: type = type(value)
    return kind_of_type(cls)


@lru_cache(4096)
def kind_of_type(cls: type) -> Kind | None:
    if issubclass(cls, PLAIN_TYPES):
        return PlainKind()
    if cls in (dict, list, tuple):
        return None
    if issubclass(cls, Stateful):
        return StatefulKind(lambda adapter: adapter)
    if config := config_for(cls):
        return config
    parts = state_parts()
    for _, state in parts:
        if adapt := state.adapter(cls):
            return StatefulKind(adapt)
    for framework, state in parts:
        if state.is_tensor(cls):
            return TensorKind(framework, state)
        if parse := state.parser(cls):
            return TextKind(parse)
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return StatefulKind(lambda value: StateDictAdapter(value.state_dict, value.load_state_dict))
    return next((StatefulKind(f) for base, f in _GENERATORS.items() if issubclass(cls, base)), None)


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


def objects(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors and stateful objects in a template."""
    kind = kind_of(value)
    if isinstance(kind, TensorKind | StatefulKind) or type(value) in (
        TensorRef,
        NewTensor,
        AnyValue,
        PerRank,
    ):
        yield value
    elif kind is None and (node := split(value)) is not None:
        if depth == MAX_DEPTH:
            raise tree.too_deep(value)
        for child in node.children:
            yield from objects(child, depth + 1)


def holds_state(value: Any) -> bool:
    """Whether a template has any tensor or stateful object."""
    return any(True for _ in objects(value))


def holds_tensors(value: Any) -> bool:
    """Whether a template, or a stateful object in it, has any tensor."""
    return any(
        holds_tensors(kind.adapt(item).state())
        if isinstance(kind := kind_of(item), StatefulKind)
        else isinstance(kind, TensorKind) or type(item) is TensorRef
        for item in objects(value)
    )


def frozen_keys(trainable: Trainable[Any]) -> set[str]:
    """The keys of the model's state that `Trainable` leaves out."""
    kind = kind_of(trainable.model)
    keys = kind.adapt(trainable.model).frozen() if isinstance(kind, StatefulKind) else None
    if keys is None:
        raise InvalidTypeError(
            f"Trainable takes a model, and cannot tell what a {type(trainable.model).__name__} "
            "trains. Put only those tensors in the state instead"
        )
    return set(keys)


def unsaved_name(value: Any) -> str | None:
    """The name that is saved in place of a function, a class or a secret; otherwise None."""
    while isinstance(value, partial):
        value = value.func
    if inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__"):
        return str(getattr(value, "__name__", type(value).__name__))
    return type(value).__name__ if hasattr(type(value), "get_secret_value") else None
