"""Walks a template beside a checkpoint: its values, configs and stateful objects.

`Matcher` is in four files: `containers` walks, `tensors` decides how each tensor is loaded,
`saved_values` loads what has no template, and this one does the rest. Matching changes nothing.
Each method checks a part of the template, records any difference in the `Report`, and returns a
function that fills that part later.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from polyaccel.checkpoint.format import migrations
from polyaccel.checkpoint.format.source import (
    NOT_STORED,
    ByRank,
    Placeholder,
    Source,
    join,
    named_leaves,
)
from polyaccel.checkpoint.load.matching.containers import Mode, assemble, constant
from polyaccel.checkpoint.load.matching.fills import Build
from polyaccel.checkpoint.load.matching.plan import Misfit, ReadPlan
from polyaccel.checkpoint.load.matching.report import Report
from polyaccel.checkpoint.load.matching.saved_values import SavedValueMatcher
from polyaccel.checkpoint.load.matching.tensors import kind_saved
from polyaccel.checkpoint.load.pairing import ABSENT
from polyaccel.checkpoint.load.renames import Renames
from polyaccel.checkpoint.state import helpers
from polyaccel.checkpoint.state.configs import Config
from polyaccel.checkpoint.state.kinds import (
    UNSAVED,
    Kind,
    PerRank,
    StateDictAdapter,
    StatefulKind,
    TensorKind,
    TextKind,
    Trainable,
    frozen_keys,
    holds_state,
    kind_of,
    objects,
    unsaved_name,
)
from polyaccel.checkpoint.team import Team
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from polyaccel.plugin.state import (
    AnyValue,
    FixedValue,
    LoadContext,
    NewTensor,
    Stateful,
    TensorRef,
    TrialLoad,
)


class UndoableLoad(NamedTuple):
    """The load of an object that may refuse it, and how to take it back."""

    do: Callable[[], object]
    undo: Callable[[], object]


class Matcher(SavedValueMatcher):
    """Checks each part of a template now, and returns a function that fills it later.

    Attributes:
        undoable: The loads to make first, as they may still be refused.
        before_filling: What the stateful objects need done before any tensor is filled.
    """

    def __init__(
        self,
        into: Any,
        source: Source,
        renames: Renames,
        team: Team,
        reads: ReadPlan,
        report: Report,
        *,
        in_place: bool,
    ) -> None:
        super().__init__(into, source, renames, reads, report, in_place=in_place)
        self._team = team
        self.undoable: list[UndoableLoad] = []
        self.before_filling: list[Callable[[], object]] = []
        self._peers = cache(lambda: list(objects(into)))
        self._maybe_tied: list[tuple[TensorKind, Any, str]] = []

    def run(self, saved: Any) -> Build:
        """Match the whole template, and return a function that fills it."""
        if self._into is None:
            return self.as_saved(saved, "", None)
        make = self.match(self._into, saved, "", Mode.USER)
        self._reads.find_ties()
        filled = self._reads.filled() if self._maybe_tied else set()
        for kind, tensor, name in self._maybe_tied:
            if kind.state.identity(tensor) not in filled:
                self.report.lacks(name, tensor)
        return make

    def match(self, template: Any, saved: Any, name: str, mode: Mode) -> Build:
        if type(template) is FixedValue:
            return constant(template.value)
        if type(template) is PerRank:
            inner = self.match(template.value, saved, name, mode)
            return lambda: PerRank(inner())
        if saved is NOT_STORED:
            return constant(template)
        if type(saved) is ByRank:
            if len(saved.values) != self._team.size:
                count = f"{len(saved.values)} rank(s), and there are {self._team.size}"
                self.report.lacks(name, None, f" (it is PerRank, saved by {count})")
                return constant(template)
            saved = saved.values[self._team.rank]
        kind = kind_of(template)
        if saved is ABSENT:
            if isinstance(kind, TensorKind) and mode is Mode.ADAPTER:
                self._maybe_tied.append((kind, template, name))
            else:
                self.report.lacks(name, template)
            return constant(template)
        try:
            return self._match_present(template, kind, saved, name, mode)
        except Misfit as misfit:
            self.report.misfits.append(f"{name or 'the state'} {misfit}")
        except InvalidTypeError as error:
            self.report.misfits.append(f"{name or 'the state'} cannot be loaded into: {error}")
        return constant(template)

    def _match_present(
        self, template: Any, kind: Kind | None, saved: Any, name: str, mode: Mode
    ) -> Build:
        if type(saved) is Placeholder:
            return self.as_saved(saved, name, mode)
        if type(template) is AnyValue:
            return self.match(template.hint, saved, name, Mode.HINT)
        if kind_saved(saved) == helpers.HELPER:
            if self._owners:
                return self._helper(template, saved, name)
            return self.as_saved(saved, name, mode)
        if isinstance(kind, TensorKind) or type(template) in (TensorRef, NewTensor):
            return self.tensor(template, saved, name, mode)
        if isinstance(kind, StatefulKind):
            self._owners.append(template)
            try:
                return self._stateful(template, kind.adapt(template), saved, name, mode)
            finally:
                self._owners.pop()
        if type(template) is Trainable:
            self.report.frozen |= {join(name, key) for key in frozen_keys(template)}
            make = self.match(template.model, saved, name, mode)
            return partial(assemble, lambda _: template, [make])
        if mode is Mode.USER and not holds_state(template):
            self.weights_only = False
        if kind_saved(saved) == UNSAVED and (own := unsaved_name(template)):
            if own != saved.get("name"):
                raise Misfit(f"is {own} here, and was {saved.get('name')}. Code is not saved")
            return constant(template)
        if isinstance(kind, Config):
            return self._config(template, kind, saved, name)
        if kind is not None:
            return self._value(template, kind, saved, name, mode)
        return self.container(template, saved, name, mode)

    def _value(self, template: Any, kind: Kind, saved: Any, name: str, mode: Mode) -> Build:
        convert: Callable[[Any], Any]
        if isinstance(kind, TextKind) and isinstance(saved, str):
            convert = kind.parse
        elif (isinstance(template, enum.Enum) and saved is not None) or (
            isinstance(template, PurePath) and isinstance(saved, PurePath)
        ):
            convert = type(template)
        elif template is None and mode is Mode.USER and not self._in_place:
            return self._without_classes(saved, name)
        else:
            return self.as_saved(saved, name, mode)
        try:
            return constant(convert(saved))
        except (ValueError, TypeError, RuntimeError) as error:
            what = type(template).__name__
            raise Misfit(f"is a {what} here, and was saved as {saved!r} ({error})") from None

    def _config(self, template: Any, kind: Config, saved: Any, name: str) -> Build:
        own = kind.values(template)
        # A config that has gained a key is as much a mismatch as a dict that has.
        make = self.match(own, saved, name, Mode.STATE_DICT)
        made = []

        def rebuild() -> None:
            try:
                values = migrations.unresolved(make(), self._notes.get(name))
                made.append(kind.rebuild(template, values))
            except Exception as error:
                self.report.misfits.append(f"{name or 'the state'} refuses its values: {error}")
                self.report.check()

        self.undoable.append(UndoableLoad(rebuild, made.clear))
        return made.pop

    def _stateful(self, owner: Any, adapter: Stateful, saved: Any, name: str, outer: Mode) -> Build:
        """Match a model, an optimizer or the like, by the template that its adapter gives."""
        self.weights_only &= adapter.is_model or outer is not Mode.USER
        if isinstance(adapter, StateDictAdapter):
            return self._state_dict_object(owner, adapter, saved, name)
        try:
            if adapter is not owner:
                adapter, saved = self._source.convert(owner, adapter, saved, self._peers)
            if isinstance(saved, dict):
                saved = _renamed(saved, adapter)
            template = adapter.template(self._context(saved, name))
        except CheckpointMismatchError as error:
            raise Misfit(f"does not fit: {error}") from None
        make = self.match(template, saved, name, Mode.ADAPTER)
        if isinstance(adapter, TrialLoad):
            self.report.undecided += 1
            self.undoable.append(
                UndoableLoad(partial(self._load_on_trial, adapter, make, name), adapter.undo)
            )
            return constant(owner)
        return partial(_load, owner, adapter, make)

    def _context(self, saved: Any, name: str) -> LoadContext:
        leaves = cache(
            lambda: {key: leaf for key, leaf in named_leaves(saved) if leaf is not NOT_STORED}
        )

        def may_lack(key: str) -> bool:
            kept = isinstance(saved, dict) and saved.get(key) is NOT_STORED
            return kept or not self.report.strict or self.report.allows(join(name, key))

        return LoadContext(
            saved=leaves,
            peers=self._peers,
            tree=saved,
            notes=self._notes.get(name),
            may_lack=may_lack,
            before_filling=self.before_filling.append,
            unseen=self._reads.mark_unseen,
        )

    def _load_on_trial(self, adapter: TrialLoad, make: Build, name: str) -> None:
        try:
            adapter.load(make())
        except CheckpointMismatchError as error:
            self.report.misfits.append(f"{name or 'the state'} does not fit: {error}")
        own = adapter.state()
        for key in adapter.missing:
            self.report.lacks(join(name, key), own.get(key))
        self.report.left_over += [join(name, key) for key in adapter.left_over]
        self.report.matched |= bool(own.keys() - adapter.missing)
        self.report.undecided -= 1

    def _state_dict_object(
        self, owner: Any, adapter: StateDictAdapter, saved: Any, name: str
    ) -> Build:
        if isinstance(saved, dict) and hasattr(type(owner), "_convert_saved_state"):
            saved = owner._convert_saved_state(saved)
        template, reshaped = adapter.state(), self._reshaped
        load = partial(_load, owner, adapter, self.match(template, saved, name, Mode.STATE_DICT))
        # Only the object knows whether its tensors may take other shapes, so it may refuse.
        if not holds_state(template) or (
            self._reshaped > reshaped
            and all(isinstance(kind_of(item), TensorKind) for item in objects(template))
        ):
            with suppress(RuntimeError):  # A tensor that is part of a graph cannot be copied.
                self.undoable.append(UndoableLoad(load, partial(adapter.load, _backup(template))))
                return constant(owner)
        return load


def _load(owner: Any, adapter: Stateful, make: Build) -> Any:
    adapter.load(make())
    return owner


def _backup(state: Any) -> Any:
    """A deep copy. A method in the state is shared, or its whole object would be copied."""
    shared = {id(leaf): leaf for _, leaf in named_leaves(state) if callable(leaf)}
    return copy.deepcopy(state, shared)


def _renamed(saved: dict[Any, Any], adapter: Stateful) -> dict[Any, Any]:
    if all(adapter.rename(key) == key for key in saved if isinstance(key, str)):
        return saved
    renamed = {adapter.rename(k) if isinstance(k, str) else k: v for k, v in saved.items()}
    return renamed if len(renamed) == len(saved) else saved
