"""What `to_device` and `to_numpy` do with each leaf of a tree."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from polyaccel.base.log import warn_once
from polyaccel.devices.selection import Backend, locate
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin import Framework, Placement, is_floating
from polyaccel.registry import dispatch, table
from polyaccel.tensors import conversion
from polyaccel.tree import map_once, records
from polyaccel.tree.records import Role

FAILED_LEAF = "failed_leaf"  # The attribute of an error that holds the leaf at fault.
_PLAIN = (type(None), bool, int, float, str)
_MAX_NESTED_RECORDS = 30
_nesting = threading.local()


@cache
def host_of(framework: Framework) -> Backend:
    """The framework on its first CPU device."""
    kind = next(row.kind for row in table.rows(framework) if row.is_host)
    return locate(framework, f"{kind}:0")


class Mover:
    """A function of a leaf that also reaches the arrays in an object's attributes."""

    def __init__(self) -> None:
        # By a leaf's type, a quick test that the leaf needs nothing done.
        self.keep: dict[type, Callable[[Any], bool]] = dict.fromkeys(_PLAIN, lambda value: True)

    def __call__(self, leaf: Any) -> Any:
        raise NotImplementedError

    def needs_moving(self, value: Any, numpy_too: bool) -> bool:
        """Whether `value` is a tensor that is not yet what and where it should be."""
        raise NotImplementedError

    def move_record(self, leaf: Any) -> Any:
        """A copy of an object with its arrays moved; itself, if it has none that needs it."""
        role = records.role_of(type(leaf))
        if role is Role.VALUE:
            return leaf
        found = self._to_move(records.attributes(leaf), role is Role.RECORD)
        if found and role is Role.TOOL:
            warn_once(
                f"A {type(leaf).__name__} is no record, so the tensors in its attribute "
                f"{next(iter(found))!r} stay where they are. If it is a batch, make it a "
                "dataclass, or give it a `to` method."
            )
            return leaf
        return records.replaced(leaf, self._moved(leaf, found)) if found else leaf

    def finish(self, container: Any, keys: Sequence[Any]) -> None:
        """Move the tensors that a rebuilt container has beside its items, as attributes."""
        if extra := getattr(container, "__dict__", None):
            others = {
                name: value
                for name, value in extra.items()
                if not name.startswith("_") and name != "data" and name not in keys
            }
            if found := self._to_move(others, False):
                records.assign(container, self._moved(container, found))

    def _to_move(self, attributes: dict[str, Any], numpy_too: bool) -> dict[str, Any]:
        """The attributes that hold something for which `needs_moving` is true."""
        return {
            name: value
            for name, value in attributes.items()
            if type(value) not in _PLAIN
            and records.holds(value, lambda item: self.needs_moving(item, numpy_too))
        }

    def _moved(self, owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        depth = getattr(_nesting, "depth", 0)
        if depth == _MAX_NESTED_RECORDS:
            raise InvalidValueError(
                f"A {type(owner).__name__} that holds tensors refers back to itself, or is nested "
                f"over {_MAX_NESTED_RECORDS} deep. Pass its tensors, or give it a `to` method."
            )
        _nesting.depth = depth + 1
        try:
            moved: dict[str, Any] = map_once(self, attributes, self.keep)
        finally:
            _nesting.depth = depth
        return moved


class ToDevice(Mover):
    """Places leaves in one way."""

    def __init__(self, backend: Backend, to: Placement) -> None:
        super().__init__()
        self.backend = backend
        self.to = to
        self.modules_moved = 0
        self.native_types: set[type] = set()  # The selected framework's, as they are met.
        self._is_placed, upload = backend.impl.tensors.shortcuts(to)
        self.upload = upload if to.copy is None else None
        self._only_moves = to.dtype is None and not to.copy

    def __call__(self, leaf: Any) -> Any:
        framework, to = self.backend.impl, self.to
        try:
            if type(leaf) in self.native_types:
                return framework.tensors.move(leaf, to)
            return self._move_any(leaf)
        except Exception as error:
            vars(error)[FAILED_LEAF] = leaf
            raise

    def _move_any(self, leaf: Any) -> Any:
        framework, to = self.backend.impl, self.to
        source = dispatch.framework_of(leaf)
        if source is framework:
            self.add_native_type(type(leaf))
            return framework.tensors.move(leaf, to)
        if source is not None and to.sharding is not None:  # It may not fit on one accelerator.
            converted = self.convert_on_host(leaf, source)
            return leaf if converted is leaf else framework.tensors.move(converted, to)
        if source is not None:
            return conversion.convert(leaf, source, framework, to)
        owner = dispatch.owner_of(leaf)
        if owner is framework:
            framework.tensors.move_module(leaf, to)
            self.modules_moved += 1
        elif owner is not None:
            raise InvalidTypeError(
                f"A {type(leaf).__name__} belongs to {owner.name} and cannot become a "
                f"{framework.name} object. Call set_backend({owner.name!r}), or pass its tensors."
            )
        elif callable(getattr(type(leaf), "to", None)):
            twin = copy.copy(leaf)  # Many `to` methods work in place.
            moved = framework.tensors.move_other(twin, to)
            return twin if moved is None else moved
        else:
            return self.move_record(leaf)
        return leaf

    def add_native_type(self, cls: type) -> None:
        self.native_types.add(cls)
        if self._only_moves:
            self.keep[cls] = self._is_placed

    def convert_on_host(self, leaf: Any, source: Framework) -> Any:
        """Another framework's array as one of the selected framework's, on the CPU."""
        host = host_of(self.backend.impl)
        on_host = Placement(host.row, host.device, self.to.dtype, named=True)
        return conversion.convert(leaf, source, host.impl, on_host)

    def needs_moving(self, value: Any, numpy_too: bool) -> bool:
        source, target = dispatch.framework_of(value), self.backend.impl
        if source is None or (dtype := source.tensors.dtype_of(value)) is None:
            return False
        if source is not target:
            return numpy_too or not isinstance(value, np.ndarray | np.generic)
        if (
            self.to.copy
            or self.to.sharding
            or (self.to.dtype is not None and self.to.dtype != dtype and is_floating(dtype))
        ):
            return True
        kind, index = target.tensors.device_of(value)
        return (kind, index) != (self.backend.kind, self.backend.index)


class ToNumpy(Mover):
    """Copies leaves into NumPy arrays."""

    def __call__(self, leaf: Any) -> Any:
        source = dispatch.framework_of(leaf)
        if source is None:
            if dispatch.owner_of(leaf) is not None:
                raise InvalidTypeError(
                    f"A {type(leaf).__name__} cannot become an array. "
                    "Pass its state or its variables."
                )
            return self.move_record(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.copy()
        array = conversion.to_host(leaf, source)
        is_private = array.flags.writeable and not dispatch.row_of(leaf).is_host
        return array if is_private else np.array(array, order="C")

    def needs_moving(self, value: Any, numpy_too: bool) -> bool:
        return bool(dispatch.framework_of(value)) and not isinstance(value, np.ndarray | np.generic)
