"""Helper objects in an object's state, such as the projector in a GaLore optimizer's.

A file never makes code run. A helper is only attributes, and its class is one that the package of
the object being loaded has already defined.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Collection, Mapping
from typing import Any

from polyaccel.checkpoint.state.classes import find_class, label_of
from polyaccel.checkpoint.state.kinds import TextKind, kind_of, kind_of_type, state_parts
from polyaccel.errors import InvalidTypeError
from polyaccel.plugin.state import KIND

HELPER = "python.helper"
_PICKLING = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def packages_of(owner: object) -> frozenset[str]:
    """The packages that define the owner's class and its bases, but for Python and frameworks."""
    shared = sys.stdlib_module_names - {"__main__"} | {f.name for f, _ in state_parts()}
    return frozenset(map(_package, type(owner).__mro__)) - shared


def _find(name: str, packages: Collection[str]) -> Any:
    """The class of that name, if it may be a helper's."""
    cls = find_class(name)
    if cls is None:
        return None
    if isinstance(kind_of_type(cls), TextKind):
        return cls
    plain = cls.__dictoffset__ and not getattr(cls, "__slots__", ())
    plain = plain and all(getattr(cls, m, None) is getattr(object, m, None) for m in _PICKLING)
    return cls if _package(cls) in packages and (plain or issubclass(cls, enum.Enum)) else None


def take_apart(value: Any, packages: Collection[str]) -> dict[str, Any] | None:
    """A helper, an enum or a dtype as a dict that names its class; None for anything else."""
    name = label_of(type(value))
    if _find(name, packages) is not type(value):
        return None
    if isinstance(value, enum.Enum):
        contents = value.value
    elif isinstance(kind_of(value), TextKind):
        contents = str(value)
    else:  # A load has no template to tell it the classes of the attributes.
        contents = {
            key: (take_apart(child, packages) if kind_of(child) else None) or child
            for key, child in vars(value).items()
        }
    return {KIND: HELPER, "class": name, "contents": contents}


def check(saved: Mapping[str, Any], packages: Collection[str]) -> type:
    """The class of a saved helper, or `InvalidTypeError`."""
    cls: type | None = _find(str(saved.get("class")), packages)
    if cls is None or "contents" not in saved:
        raise InvalidTypeError(
            f"was a {saved.get('class')}, which the object that is loaded does not define"
        )
    return cls


def put_together(cls: type, contents: Any) -> Any:
    """The inverse of `take_apart`."""
    if isinstance(kind := kind_of_type(cls), TextKind):
        return kind.parse(contents)
    if issubclass(cls, enum.Enum):
        return cls(contents)
    helper: Any = object.__new__(cls)
    vars(helper).update(contents)
    return helper
