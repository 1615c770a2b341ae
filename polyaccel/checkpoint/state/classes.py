"""The classes of saved values, for a load that has no template in their place.

A save records each class by name. A load finds it among the modules that the program has already
imported, and makes the value without running any of the class's code.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

from polyaccel.checkpoint.format.values import saved_form
from polyaccel.checkpoint.state.kinds import TextKind, kind_of_type
from polyaccel.errors import InvalidTypeError

KEYS = "<keys>"
"""Under this name within a dict or a set stands the class of its keys or members."""
OBJECT = "object "
"""Starts the label of a stateful object or a config, which only a template can bring back."""
MIXED = "value of several classes"


def label_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def record_label(record: Any, fields: Iterable[Any]) -> str:
    """A record's label. One that holds more than its fields cannot be made from those alone."""
    cls: type = type(record)
    others = getattr(record, "__dict__", {}).keys() - set(fields)
    return label_of(cls) + (" with attributes that are not saved" if others else "")


def keys_label(keys: Iterable[Any]) -> str | None:
    """The label for the keys of a dict or the members of a set; None if they have no enum."""
    keys = list(keys)
    if not any(map(_has_enum, keys)):
        return None
    first: type = type(keys[0])
    alike = issubclass(first, enum.Enum) and all(type(key) is first for key in keys)
    return label_of(first) if alike else MIXED


def _has_enum(key: object) -> bool:
    return isinstance(key, enum.Enum) or (isinstance(key, tuple) and any(map(_has_enum, key)))


def find_class(label: str) -> type | None:
    """The class of that label, if its module is imported. Nothing is imported for it."""
    module, _, path = label.partition(":")
    found: Any = sys.modules.get(module)
    # A class that was defined in a function is found once it has been moved out of it.
    for part in path.rpartition("<locals>.")[2].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _cannot_make(label: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"was a {label.removeprefix(OBJECT).replace(':', '.')}, which cannot be made again without "
        "a template. Put one of its class in that place, or define an enum or a record at the top "
        "of a module that is imported"
    )


def make_value(label: str, saved: Any) -> Any:
    """The enum's member, or the dtype or device, that was saved as this plain value."""
    cls: Any = find_class(label)
    if cls is not None and issubclass(cls, enum.Enum):
        if members := [member for member in cls if saved_form(member) == saved]:
            return members[0]
        if issubclass(cls, enum.Flag) and isinstance(saved, int):
            return cls(saved)
    elif cls is not None and isinstance(kind := kind_of_type(cast(Hashable, cls)), TextKind):
        with suppress(ValueError, TypeError, RuntimeError):
            return kind.parse(saved)
    raise _cannot_make(label)


def record_maker(label: str, fields: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """A function from the values of these fields to a record of the labelled class."""
    cls: Any = find_class(label)
    if cls is None or hasattr(cls, "__del__"):
        raise _cannot_make(label)
    if issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(fields):
        return lambda values: tuple.__new__(cls, values)
    if dataclasses.is_dataclass(cls):
        own = {field.name for field in dataclasses.fields(cls)}
    elif cls in (argparse.Namespace, SimpleNamespace):
        own = set(fields)
    else:
        own = {attribute.name for attribute in getattr(cls, "__attrs_attrs__", ())} or {""}
    if own != set(fields):
        raise _cannot_make(label)
    base: Any = SimpleNamespace if cls is SimpleNamespace else object

    def make(values: list[Any]) -> Any:
        record = base.__new__(cls)
        for field, value in zip(fields, values, strict=True):
            base.__setattr__(record, field, value)  # The class may be frozen.
        return record

    return make
