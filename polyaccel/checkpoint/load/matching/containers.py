"""Matches the containers of a template, which may have to grow or shrink, to the saved ones."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial
from typing import Any

from polyaccel import tree
from polyaccel.checkpoint.format.source import NOT_STORED, LazyTensor, entries, join
from polyaccel.checkpoint.format.values import MAX_DEPTH, are_scalars
from polyaccel.checkpoint.load.matching.fills import Build, build_all
from polyaccel.checkpoint.load.matching.plan import Misfit
from polyaccel.checkpoint.load.matching.report import Report
from polyaccel.checkpoint.load.pairing import ABSENT, pair
from polyaccel.checkpoint.state.kinds import holds_state, split
from polyaccel.errors import InvalidTypeError
from polyaccel.plugin import Node

_ANY_VALUE = 0  # As a template, a plain value takes whatever was saved.


class Mode(enum.Enum):
    """Whose tree is being matched."""

    USER = enum.auto()  # `into` itself.
    ADAPTER = enum.auto()  # A backend's template: exact, and overwritten in place.
    STATE_DICT = enum.auto()  # The top of a `state_dict`, which may gain keys.
    IN_STATE_DICT = enum.auto()  # Below that, where lists and dicts may have any length.
    HINT = enum.auto()  # A hint, which gives way to whatever was saved.


def constant(value: Any) -> Build:
    return lambda: value


def assemble(rebuild: Callable[[list[Any]], Any], makes: Sequence[Build]) -> Any:
    return rebuild(build_all(makes))


class ContainerMatcher(ABC):
    """The part of the `Matcher` that walks through containers."""

    def __init__(self, into: Any, report: Report) -> None:
        self.report = report
        self._into = into
        self._depth = 0

    @abstractmethod
    def match(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        """Check a part of the template now, and return a function that fills it later."""

    @abstractmethod
    def as_saved(self, saved: Any, name: str, mode: Mode | None) -> Build:
        """Load a value that has no template. `mode` is None if there is no `into` at all."""

    @abstractmethod
    def saved_keys(self, keys: Iterable[Any], name: str) -> list[Any]:
        """The saved keys of the dict at `name`, as members of their enum if they were that."""

    @abstractmethod
    def take_unasked(self, extra: dict[Any, Any], *, can_grow: bool) -> dict[Any, Any]:
        """Of the top-level entries that the template lacks, those to load. Reports the rest."""

    def container(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        node = split(template)
        if node is None:
            if mode is Mode.HINT:
                return self.as_saved(saved, name, mode)
            raise InvalidTypeError(
                f"it is a {type(template).__qualname__}. Use None to take whatever was saved"
            )
        is_root = template is self._into
        is_dict = isinstance(template, MutableMapping)
        is_list = isinstance(template, list | deque) or type(template) is tuple
        grows = (is_dict or is_list) and (
            mode in (Mode.STATE_DICT, Mode.IN_STATE_DICT, Mode.HINT)
            or (mode is Mode.USER and not (is_root and is_dict) and not holds_state(template))
        )
        free = mode in (Mode.IN_STATE_DICT, Mode.HINT)
        if entries(saved) is None:
            if saved is None and not node.children and not (is_dict or is_list):
                return constant(template)  # Orbax saves a record without fields as None.
            if free or (saved is None and not holds_state(template)):
                return self.as_saved(saved, name, mode)
            what = "tensor" if isinstance(saved, LazyTensor) else type(saved).__name__
            raise Misfit(f"is a {type(template).__name__} here, and was saved as a {what}")
        if mode is Mode.HINT and isinstance(saved, dict) == is_list:
            return self.as_saved(saved, name, mode)
        if self._depth == MAX_DEPTH:
            raise tree.too_deep(template)
        self._depth += 1
        try:
            below = Mode.IN_STATE_DICT if mode is Mode.STATE_DICT else mode
            if grows and is_list and not isinstance(saved, dict):
                return self._sequence(template, saved, name, below)
            found, extra = pair(node.keys, saved)
            if extra and is_root and mode is Mode.USER:
                extra = self.take_unasked(extra, can_grow=is_dict)
                grows = grows or bool(extra)
            if grows and is_dict:
                return self._mapping(template, node, found, extra, name, mode)
            if extra:
                names = self.report.left_over
                names += [
                    join(name, key) for key, value in extra.items() if value is not NOT_STORED
                ]
            makes = [
                self.match(child, value, join(name, key), below)
                for key, child, value in zip(node.keys, node.children, found, strict=True)
            ]
            return partial(assemble, node.rebuild, makes)
        finally:
            self._depth -= 1

    def _sequence(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        """A list that takes the saved length, such as a history of losses."""
        rebuild: Callable[[list[Any]], Any] = tuple if isinstance(template, tuple) else list
        if isinstance(template, deque):
            rebuild = partial(deque, maxlen=template.maxlen)
        if are_scalars(template) and type(saved) is list and are_scalars(saved):
            make = self.as_saved(saved, name, mode)
            return lambda: rebuild(make())
        items = list(template) if len(template) == len(saved) else [_ANY_VALUE] * len(saved)
        makes = [
            self.match(item, value, join(name, index), mode)
            for index, (item, value) in enumerate(zip(items, saved, strict=True))
        ]
        return partial(assemble, rebuild, makes)

    def _mapping(
        self,
        template: MutableMapping[Any, Any],
        node: Node,
        found: list[Any],
        extra: dict[Any, Any],
        name: str,
        mode: Mode,
    ) -> Build:
        """A dict that takes the saved keys too."""
        below = Mode.IN_STATE_DICT if mode is Mode.STATE_DICT else mode
        shrinks = mode in (Mode.IN_STATE_DICT, Mode.HINT) or isinstance(
            template, Counter | defaultdict
        )
        makes = {
            key: self.match(child, value, join(name, key), below)
            for key, child, value in zip(node.keys, node.children, found, strict=True)
            if value is not ABSENT or not shrinks or (mode is not Mode.HINT and holds_state(child))
        }
        added = self.saved_keys(extra, name)
        for key, value in zip(added, extra.values(), strict=True):
            makes[key] = self.as_saved(value, join(name, key), below)

        def make() -> Any:
            values = dict(zip(makes, build_all(makes.values()), strict=True))
            result = node.rebuild([values.get(key) for key in node.keys])
            for key in node.keys:
                if key not in values:
                    del result[key]
            for key in added:
                result[key] = values[key]
            return result

        return make
