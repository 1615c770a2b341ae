"""Objects that hold arrays in their attributes, and are no standard container.

A batch may be a pydantic model, a msgspec struct, a `Namespace` or a class of the user's own. Only
moves look inside these, and they leave alone any that holds nothing to move.
"""

from __future__ import annotations

import copy
import enum
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeVar

from polyaccel.registry import dispatch
from polyaccel.tree.containers import ATOMS
from polyaccel.tree.traverse import split_to_move

T = TypeVar("T")

_DECLARED_FIELDS = ("__pydantic_fields__", "__fields__", "__struct_fields__")
# A search runs for each batch, and an object may refer to the whole program.
_SEARCHED_VALUES, _SEARCHED_CHILDREN = 1000, 100


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(dispatch.CACHE_LIMIT)(function)


class Role(enum.Enum):
    """What a class is for, as far as its methods tell."""

    VALUE = "It has no attributes to look at, or is a tensor or a model."
    RECORD = "It declares fields or has no methods, so every array in it is data."
    OBJECT = "It has methods, which may need its NumPy arrays to stay NumPy's."
    TOOL = "A data set, a scheduler or a function: a copy would not stand in for it."


@_by_class
def role_of(cls: type) -> Role:
    if issubclass(cls, (*ATOMS, type, ModuleType)) or dispatch.owner_of_type(cls):
        return Role.VALUE
    if not cls.__dictoffset__ and not _slots(cls):
        return Role.VALUE
    names = {name for base in cls.__mro__[:-1] for name in vars(base)}
    if names.intersection(_DECLARED_FIELDS):
        return Role.RECORD
    is_sequence = names & {"__iter__", "__next__", "__getitem__"} and "keys" not in names
    if is_sequence or names & {"__call__", "state_dict"}:
        return Role.TOOL
    public = (name for name in names - {"pin_memory"} if not name.startswith("_"))
    has_methods = any(inspect.isfunction(inspect.getattr_static(cls, name)) for name in public)
    return Role.OBJECT if has_methods else Role.RECORD


@_by_class
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, MemberDescriptorType)}


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores, in its `__dict__` and its slots. No property is run."""
    found = dict(getattr(value, "__dict__", ())) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        try:
            if name != "__dict__":
                found[name] = slot.__get__(value)
        except AttributeError:  # Never set.
            continue
    return found


def assign(value: Any, changes: Mapping[str, Any]) -> None:
    """Set attributes without the class's own checks: it may be frozen, or validate types."""
    slots = _slots(type(value))
    for name, new in changes.items():
        if name in slots:
            slots[name].__set__(value, new)
        else:
            vars(value)[name] = new


def replaced(value: Any, changes: Mapping[str, Any]) -> Any:
    """A shallow copy with other attributes."""
    twin = copy.copy(value)
    assign(twin, changes)
    return twin


def holds(value: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether `wanted` accepts `value`, or something near the top of its containers and records."""
    queue = deque([value])
    seen: dict[int, Any] = {}
    while queue and len(seen) < _SEARCHED_VALUES:
        item = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if wanted(item):
            return True
        if (node := split_to_move(item)) is not None:
            queue.extend(islice(node.children, _SEARCHED_CHILDREN))
        elif role_of(type(item)) in (Role.RECORD, Role.OBJECT):
            queue.extend(attributes(item).values())
    return False
