"""Opening each kind of Python container, and making a like one from new children.

A subclass's `__init__` may take any arguments or validate them, so it is not called: the copy is
allocated by its built-in base, and gets the original's attributes.
"""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
import enum
from collections import ChainMap, OrderedDict, UserDict, UserList, abc, defaultdict, deque
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from polyaccel.errors import InvalidTypeError
from polyaccel.plugin import Node

Splitter = abc.Callable[[Any], Node]

# Sequences or records to Python, but single values to a user.
ATOMS = (str, bytes, bytearray, memoryview, range, array.array, collections.UserString, enum.Enum)


def _copy_attributes(old: Any, new: Any) -> Any:
    for cls in type(old).__mro__:
        if "__slots__" in vars(cls):
            for slot in vars(cls).values():
                if isinstance(slot, MemberDescriptorType):
                    try:
                        slot.__set__(new, slot.__get__(old))
                    except AttributeError:  # Never set.
                        continue
    if type(old).__dictoffset__:
        if vars(old) is old:  # The `self.__dict__ = self` idiom.
            object.__setattr__(new, "__dict__", new)
        else:
            vars(new).update(vars(old))
    return new


def _split_dict(old: dict[Any, Any]) -> Node:
    base: Any = OrderedDict if isinstance(old, OrderedDict) else dict
    keys, children = list(base.keys(old)), list(base.values(old))

    def rebuild(values: list[Any]) -> Any:
        new = _copy_attributes(old, base.__new__(type(old)))
        if isinstance(old, defaultdict):
            object.__setattr__(new, "default_factory", old.default_factory)
        attributes = vars(new) if type(old).__dictoffset__ else {}
        for key, child, value in zip(keys, children, values, strict=True):
            base.__setitem__(new, key, value)
            if key in attributes and attributes[key] is child:  # Items mirrored as attributes.
                attributes[key] = value
        return new

    return Node(keys, children, rebuild)


def _split_tuple(old: tuple[Any, ...]) -> Node:
    def rebuild(values: list[Any]) -> Any:
        if hasattr(old, "n_sequence_fields"):  # A C struct sequence allocates itself.
            return type(old)(values)
        return _copy_attributes(old, tuple.__new__(type(old), values))

    return Node(getattr(old, "_fields", None) or range(len(old)), list(old), rebuild)


def _split_collection(old: Any) -> Node:
    base: Any = next(b for b in (list, deque, set, frozenset) if isinstance(old, b))

    def rebuild(values: list[Any]) -> Any:
        if base in (set, frozenset):
            _check_hashable(old, values)
        new = base.__new__(type(old), values)
        if base is not frozenset:
            base.__init__(new, values, *([old.maxlen] if base is deque else []))
        return _copy_attributes(old, new)

    return Node(range(len(old)), list(old), rebuild)


def _check_hashable(old: Any, values: abc.Iterable[Any]) -> None:
    for value in values:
        try:
            hash(value)
        except TypeError:
            raise InvalidTypeError(
                f"A {type(old).__name__} cannot hold the resulting {type(value).__name__}, "
                "which is not hashable. Use a list or a tuple."
            ) from None


def _split_record(old: Any, names: abc.Iterable[str]) -> Node:
    present = [name for name in names if hasattr(old, name)]  # `init=False` may be unset.

    def rebuild(values: list[Any]) -> Any:
        base: Any = SimpleNamespace if isinstance(old, SimpleNamespace) else object
        new = _copy_attributes(old, base.__new__(type(old)))
        for name, value in zip(present, values, strict=True):
            base.__setattr__(new, name, value)  # The class may be frozen.
        return new

    return Node(present, [getattr(old, name) for name in present], rebuild)


def _split_wrapper(old: Any) -> Node:
    """UserDict and UserList, which keep their items in `data`."""
    inner = (_split_dict if isinstance(old.data, dict) else _split_other)(old.data)

    def rebuild(values: list[Any]) -> Any:
        new = _copy_attributes(old, object.__new__(type(old)))
        vars(new)["data"] = inner.rebuild(values)
        return new

    return Node(inner.keys, inner.children, rebuild)


def _split_other(old: Any) -> Node:
    """A mapping, sequence or set whose storage is its own secret."""
    is_mapping = isinstance(old, abc.Mapping)
    keys = list(old) if is_mapping else range(len(old))
    children = [old[key] for key in keys] if is_mapping else list(old)

    def rebuild(values: list[Any]) -> Any:
        try:
            if isinstance(old, abc.MutableMapping | abc.MutableSequence):
                # A shallow copy would share the storage, and assigning would change the input.
                new = copy.deepcopy(old, {id(child): child for child in children})
                for key, value in zip(keys, values, strict=True):
                    new[key] = value
                return new
            return type(old)(dict(zip(keys, values, strict=True)) if is_mapping else values)
        except TypeError as error:
            if all(value is child for value, child in zip(values, children, strict=True)):
                return old
            raise InvalidTypeError(
                f"Cannot make a new {type(old).__name__} from its items ({error}). "
                f"Pass a {'dict' if is_mapping else 'list'} of them instead."
            ) from error

    return Node(keys, children, rebuild)


def splitter(cls: type) -> Splitter | None:
    """How to open an instance of `cls`; None if it is no container."""
    if issubclass(cls, dict):
        return _split_dict
    if issubclass(cls, tuple):
        return _split_tuple
    if issubclass(cls, list | deque | set | frozenset):
        return _split_collection
    if dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
        return lambda old: _split_record(old, fields)
    if (attributes := getattr(cls, "__attrs_attrs__", None)) is not None:
        return lambda old: _split_record(old, [attribute.name for attribute in attributes])
    if issubclass(cls, SimpleNamespace):
        return lambda old: _split_record(old, vars(old))
    if issubclass(cls, ChainMap):
        return lambda old: _split_record(old, ["maps"])
    if issubclass(cls, UserDict | UserList):
        return _split_wrapper
    if issubclass(cls, abc.ValuesView | abc.ItemsView):  # A view cannot exist without its mapping.
        return lambda old: Node(range(len(old)), list(old), list)
    if issubclass(cls, abc.Mapping | abc.Sequence | abc.Set):
        return _split_other
    return None
