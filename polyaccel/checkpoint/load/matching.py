"""Checks a checkpoint against a template, and plans the load without changing anything."""

from __future__ import annotations

import copy
import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from polyaccel import tree
from polyaccel.checkpoint.format.source import ByRank, LazyTensor, entries, join, named_leaves
from polyaccel.checkpoint.format.values import MAX_DEPTH
from polyaccel.checkpoint.load.filling import Build, Misfit, Reads
from polyaccel.checkpoint.load.pairing import ABSENT, pair
from polyaccel.checkpoint.state.kinds import (
    Adapted,
    AsText,
    Kind,
    Opaque,
    PerRank,
    Tensor,
    kind_of,
    split,
)
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from polyaccel.plugin import Node
from polyaccel.plugin.state import Context, Held, Like, Read, State, Stateful


class Mode(enum.Enum):
    """Whose tree is being matched."""

    USER = enum.auto()  # `into` itself.
    ADAPTER = enum.auto()  # A backend's template: exact, and overwritten in place.
    OPAQUE = enum.auto()  # The top of a `state_dict`, which may gain keys.
    WITHIN_OPAQUE = enum.auto()  # Below that, where lists and dicts may have any length.


class Undoable(NamedTuple):
    """The load of an object that has no tensors, and how to take it back."""

    do: Callable[[], object]
    undo: Callable[[], object]


@dataclass
class Report:
    """How a checkpoint and a template differ, by dotted name."""

    missing: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def _constant(value: Any) -> Build:
    return lambda: value


def _assemble(rebuild: Callable[[list[Any]], Any], makes: Sequence[Build]) -> Any:
    return rebuild([make() for make in makes])


def _swap(held: Held, state: State, read: Read) -> None:
    held.set(state.restore(held.get(), read))


def _objects(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors and stateful objects in a template."""
    kind = kind_of(value)
    if isinstance(kind, Tensor | Adapted) or type(value) in (Held, Like, PerRank):
        yield value
    elif kind is None and (node := split(value)) is not None:
        if depth == MAX_DEPTH:
            raise tree.too_deep(value)
        for child in node.children:
            yield from _objects(child, depth + 1)


def _holds_state(value: Any) -> bool:
    return next(_objects(value), ABSENT) is not ABSENT


class Matcher:
    """Checks each part of a template now, and returns a function that fills it later."""

    def __init__(self, into: Any, team: Team, reads: Reads) -> None:
        self.report = Report()
        self.undoable: list[Undoable] = []
        self._into = into
        self._team = team
        self._reads = reads
        self._peers = cache(lambda: list(_objects(into)))
        self._maybe_tied: list[tuple[Tensor, Any, str]] = []
        self._depth = 0

    def run(self, saved: Any) -> Build:
        if self._into is None:
            return self._as_saved(saved, "", None)
        make = self._match(self._into, saved, "", Mode.USER)
        self._reads.find_ties()
        filled = self._reads.filled() if self._maybe_tied else set()
        for kind, tensor, name in self._maybe_tied:
            if kind.state.identity(tensor) not in filled:
                self.report.missing.append(name)
        return make

    def _match(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        if type(template) is PerRank:
            inner = self._match(template.value, saved, name, mode)
            return lambda: PerRank(inner())
        if type(saved) is ByRank:
            if len(saved.values) != self._team.size:
                return self._wrong_size(template, saved, name)
            saved = saved.values[self._team.rank]
        kind = kind_of(template)
        if saved is ABSENT:
            if isinstance(kind, Tensor) and mode is Mode.ADAPTER:
                self._maybe_tied.append((kind, template, name))
            else:
                self.report.missing.append(name)
            return _constant(template)
        try:
            if isinstance(kind, Tensor) or type(template) in (Held, Like):
                return self._tensor(template, saved, name, mode)
            if isinstance(kind, Adapted):
                return self._stateful(template, kind.adapt(template), saved, name)
            if kind is not None:
                return self._value(template, kind, saved, name, mode)
            return self._container(template, saved, name, mode)
        except Misfit as misfit:
            self.report.misfits.append(f"{name or 'the state'} {misfit}")
        except InvalidTypeError as error:
            self.report.misfits.append(f"{name or 'the state'} cannot be loaded into: {error}")
        return _constant(template)

    def _wrong_size(self, template: Any, saved: ByRank, name: str) -> Build:
        count = f"{len(saved.values)} rank(s), and there are {self._team.size}"
        self.report.missing.append(f"{name} (it is PerRank, saved by {count})")
        return _constant(template)

    def _tensor(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        like = template.get() if type(template) is Held else template
        like, dtype = (like.tensor, like.dtype) if type(like) is Like else (like, None)
        kind = kind_of(like)
        if not isinstance(kind, Tensor):  # A `Held` may hold a plain value.
            make = self._match(like, saved, name, Mode.USER)
            return lambda: template.set(make())
        if type(template) is Held:
            # It is fetched again, so that the plan does not keep the old tensor alive.
            reader = self._reads.fit(kind, like, None, saved, name)
            return partial(_swap, template, kind.state, reader.read)
        if type(template) is Like:
            return self._reads.slot(kind, like, dtype, saved, name)
        if mode is Mode.ADAPTER or (mode is Mode.USER and kind.state.is_variable(like)):
            return self._reads.in_place(kind, like, saved, name)
        if mode is not Mode.USER and 0 in kind.state.describe(like)[1]:
            return self._as_saved(saved, name, mode)  # A buffer that has yet to grow.
        return self._reads.new(kind, like, saved, name)

    def _value(self, template: Any, kind: Kind, saved: Any, name: str, mode: Mode) -> Build:
        convert: Callable[[Any], Any]
        if isinstance(kind, AsText) and isinstance(saved, str):
            convert = kind.parse
        elif (isinstance(template, enum.Enum) and saved is not None) or (
            isinstance(template, PurePath) and isinstance(saved, PurePath)
        ):
            convert = type(template)
        else:
            return self._as_saved(saved, name, mode)
        try:
            return _constant(convert(saved))
        except (ValueError, TypeError, RuntimeError) as error:
            what = type(template).__name__
            raise Misfit(f"is a {what} here, and was saved as {saved!r} ({error})") from None

    def _stateful(self, owner: Any, adapter: Stateful, saved: Any, name: str) -> Build:
        if isinstance(adapter, Opaque):
            template, mode = adapter.state(), Mode.OPAQUE
        else:
            if isinstance(saved, dict):
                saved = _renamed(saved, adapter)
            context = Context(cache(lambda: dict(named_leaves(saved))), self._peers)
            try:
                template, mode = adapter.template(context), Mode.ADAPTER
            except CheckpointMismatchError as error:
                raise Misfit(f"does not fit: {error}") from None
        make = self._match(template, saved, name, mode)

        def load() -> Any:
            adapter.load(make())
            return owner

        if mode is Mode.OPAQUE and not _holds_state(template):
            before = copy.deepcopy(template)
            self.undoable.append(Undoable(load, partial(adapter.load, before)))
            return _constant(owner)
        return load

    def _container(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        node = split(template)
        if node is None:
            raise InvalidTypeError(
                f"it is a {type(template).__qualname__}. Use None to take whatever was saved"
            )
        is_root = template is self._into
        is_dict = isinstance(template, MutableMapping)
        is_list = isinstance(template, list | deque) or type(template) is tuple
        grows = (is_dict or is_list) and (
            mode in (Mode.OPAQUE, Mode.WITHIN_OPAQUE)
            or (mode is Mode.USER and not (is_root and is_dict) and not _holds_state(template))
        )
        if entries(saved) is None:
            if mode is Mode.WITHIN_OPAQUE or (saved is None and not _holds_state(template)):
                return self._as_saved(saved, name, mode)
            what = "tensor" if isinstance(saved, LazyTensor) else type(saved).__name__
            raise Misfit(f"is a {type(template).__name__} here, and was saved as a {what}")
        if self._depth == MAX_DEPTH:
            raise tree.too_deep(template)
        self._depth += 1
        try:
            below = Mode.WITHIN_OPAQUE if mode is Mode.OPAQUE else mode
            if grows and is_list and not isinstance(saved, dict):
                return self._sequence(template, saved, name, below)
            found, extra = pair(node.keys, saved)
            if grows and is_dict:
                return self._mapping(template, node, found, extra, name, mode)
            if extra:
                skips = is_root and mode is Mode.USER
                names = self.report.skipped if skips else self.report.left_over
                names += [join(name, key) for key in extra]
            makes = [
                self._match(child, value, join(name, key), below)
                for key, child, value in zip(node.keys, node.children, found, strict=True)
            ]
            return partial(_assemble, node.rebuild, makes)
        finally:
            self._depth -= 1

    def _sequence(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        """A list that takes the saved length, such as a history of losses."""
        items = list(template) if len(template) == len(saved) else [None] * len(saved)
        makes = [
            self._match(item, value, join(name, index), mode)
            for index, (item, value) in enumerate(zip(items, saved, strict=True))
        ]
        if isinstance(template, deque):
            return partial(_assemble, partial(deque, maxlen=template.maxlen), makes)
        return partial(_assemble, tuple if isinstance(template, tuple) else list, makes)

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
        below = Mode.WITHIN_OPAQUE if mode is Mode.OPAQUE else mode
        shrinks = mode is Mode.WITHIN_OPAQUE or isinstance(template, Counter | defaultdict)
        makes = {
            key: self._match(child, value, join(name, key), below)
            for key, child, value in zip(node.keys, node.children, found, strict=True)
            if value is not ABSENT or not shrinks or _holds_state(child)
        }
        for key, value in extra.items():
            makes[key] = self._as_saved(value, join(name, key), below)

        def make() -> Any:
            values = {key: make_value() for key, make_value in makes.items()}
            result = node.rebuild([values.get(key) for key in node.keys])
            for key in node.keys:
                if key not in values:
                    del result[key]
            for key in extra:
                result[key] = values[key]
            return result

        return make

    def _as_saved(self, saved: Any, name: str, mode: Mode | None) -> Build:
        """Load a value that has no template. `mode` is None if there is no `into` at all."""
        if isinstance(saved, LazyTensor):
            if mode is None:
                return self._reads.as_array(saved)
            return self._reads.as_saved(saved, owned=mode is not Mode.USER)
        if isinstance(saved, ByRank) and mode is not None:
            return self._match(PerRank(None), saved, name, mode)
        children = entries(saved)
        if children is None:
            return _constant(saved)
        makes = [self._as_saved(child, join(name, key), mode) for key, child in children]
        node = None if isinstance(saved, ByRank) else split(saved)
        return partial(_assemble, list if node is None else node.rebuild, makes)


def _renamed(saved: dict[Any, Any], adapter: Stateful) -> dict[Any, Any]:
    if all(adapter.rename(key) == key for key in saved if isinstance(key, str)):
        return saved
    renamed = {adapter.rename(k) if isinstance(k, str) else k: v for k, v in saved.items()}
    return renamed if len(renamed) == len(saved) else saved
