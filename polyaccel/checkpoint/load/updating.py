"""Writes the result of a load back into the containers of its template, for `resume`."""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from typing import Any

from polyaccel.checkpoint.state.configs import Config
from polyaccel.checkpoint.state.kinds import (
    PerRank,
    StatefulKind,
    TensorKind,
    Trainable,
    kind_of,
    split,
)
from polyaccel.errors import InvalidTypeError


def _is_mutable(value: Any) -> bool:
    """Whether the children of a container can be replaced."""
    if isinstance(value, MutableMapping | MutableSequence | set | bytearray):
        return True
    node = split(value) if kind_of(value) is None else None
    if node is None or isinstance(value, Mapping | tuple):
        return False
    with suppress(AttributeError, TypeError, ValueError):  # Only trying shows a frozen record.
        for key, child in zip(node.keys, node.children, strict=True):
            if getattr(value, key) is not child:
                return False
            setattr(value, key, child)
        return True
    return False


def _loads_in_place(value: Any) -> bool:
    kind = kind_of(value)
    if isinstance(kind, TensorKind):
        return kind.state.parts(value) is None and kind.state.mutability(value) != "immutable"
    if isinstance(kind, StatefulKind) or type(value) is Trainable:
        return True
    if isinstance(kind, Config):
        return False
    if _is_mutable(value):
        return True
    node = split(value) if kind is None else None
    return node is not None and all(map(_loads_in_place, node.children))


def check_updatable(state: Any) -> None:
    """Refuse at the first start, and not only when there is a checkpoint."""
    if not _loads_in_place(state):
        raise InvalidTypeError(
            f"resume updates its state in place, and a {type(state).__name__} cannot be updated. "
            'Put it in a dict, as in state = {"train": ...}, and read it from there afterwards.'
        )


def update(old: Any, new: Any, seen: set[int] | None = None) -> Any:
    """`old` with the contents of `new` if it is mutable, and otherwise `new`."""
    seen = set() if seen is None else seen
    # A container that is in two places may have been two containers when it was saved.
    if old is new or id(old) in seen or isinstance(kind_of(old), TensorKind | Config):
        return new
    seen.add(id(old))
    if type(old) is PerRank and type(new) is PerRank:
        value = update(old.value, new.value, seen)
        return old if value is old.value else PerRank(value)
    if isinstance(old, set | bytearray) and type(new) is type(old):
        old.clear()
        old.update(new) if isinstance(old, set) else old.extend(new)
        return old
    before, after = split(old), split(new)
    both_lists = isinstance(old, MutableSequence) and isinstance(new, list | deque)
    if before is None or after is None or not (type(old) is type(new) or both_lists):
        return new
    olds = dict(zip(before.keys, before.children, strict=True))
    news = {
        key: update(olds[key], child, seen) if key in olds else child
        for key, child in zip(after.keys, after.children, strict=True)
    }
    if isinstance(old, MutableMapping) and not isinstance(old, ChainMap):  # A record of its maps.
        for key in olds.keys() - news.keys():
            del old[key]
        for key, value in news.items():
            old[key] = value
    elif isinstance(old, MutableSequence):
        old.clear()
        old.extend(news.values())
    elif _is_mutable(old):
        for key, value in news.items():
            setattr(old, key, value)
    else:
        return after.rebuild(list(news.values()))
    return old
