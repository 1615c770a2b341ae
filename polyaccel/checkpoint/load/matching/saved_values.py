"""Loads what the template has no counterpart for: a key that the run added, a list's new items."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from polyaccel.checkpoint.format import migrations
from polyaccel.checkpoint.format.source import (
    NOT_STORED,
    ByRank,
    LazyTensor,
    Placeholder,
    Source,
    entries,
    join,
    named_leaves,
)
from polyaccel.checkpoint.format.values import are_scalars
from polyaccel.checkpoint.load.matching.containers import Mode, assemble, constant
from polyaccel.checkpoint.load.matching.fills import Build
from polyaccel.checkpoint.load.matching.plan import Misfit, ReadPlan
from polyaccel.checkpoint.load.matching.report import Report
from polyaccel.checkpoint.load.matching.tensors import TensorMatcher, kind_saved
from polyaccel.checkpoint.load.renames import Renames
from polyaccel.checkpoint.state import classes, helpers
from polyaccel.checkpoint.state.kinds import UNSAVED, PerRank, kind_of, split, state_parts
from polyaccel.errors import InvalidTypeError
from polyaccel.plugin.state import KIND

T = TypeVar("T")


class SavedValueMatcher(TensorMatcher):
    """The part of the `Matcher` that rebuilds a value from the checkpoint alone."""

    def __init__(
        self,
        into: Any,
        source: Source,
        renames: Renames,
        reads: ReadPlan,
        report: Report,
        *,
        in_place: bool,
    ) -> None:
        super().__init__(into, reads, report, in_place=in_place)
        self._source = source
        self._notes = {} if into is None else renames.moved_notes(source.notes)
        self._classes = {} if into is None else renames.renamed(source.classes)
        self._owners: list[Any] = []

    def as_saved(self, saved: Any, name: str, mode: Mode | None) -> Build:
        if isinstance(saved, LazyTensor):
            if mode is None:
                return self._reads.as_array(saved, kept=True)
            self.report.matched |= mode is Mode.USER
            return self._reads.as_saved(saved, owned=mode is not Mode.USER)
        if mode is not None:
            if isinstance(saved, ByRank):
                return self.match(PerRank(None), saved, name, mode)
            try:
                if make := self._not_plain_data(saved, name, mode):
                    return make
            except (Misfit, InvalidTypeError) as error:
                self.report.misfits.append(f"{name or 'the state'} {error}")
        children = entries(saved)
        label = self._classes.get(name)
        if label is not None and label.startswith(classes.OBJECT) and mode is not Mode.USER:
            label = None
        if children is None or (label and not isinstance(saved, dict | ByRank)):
            return constant(self._with_class(saved, name, label))
        if type(saved) is list and are_scalars(saved) and not self._has_classes(name, saved):
            return constant(saved.copy())
        if isinstance(saved, dict) and join(name, classes.KEYS) in self._classes:
            keys = self.saved_keys(saved, name)
            saved = type(saved)(dict(zip(keys, saved.values(), strict=True)))
            children = saved.items()
        makes = [self.as_saved(child, join(name, key), mode) for key, child in children]
        return partial(assemble, self._rebuilder(saved, name, label), makes)

    def _has_classes(self, name: str, items: list[Any]) -> bool:
        labels = self._classes
        return bool(labels) and any(join(name, index) in labels for index in range(len(items)))

    def _made(self, name: str, make: Callable[[], T], plain: T) -> T:
        """What `make` gives. If the class cannot be made, `plain`, unless the load is strict."""
        try:
            return make()
        except InvalidTypeError as error:
            self.report.loses_class(name, error)
            return plain

    def _with_class(self, saved: Any, name: str, label: str | None) -> Any:
        """A saved leaf, as a member of its enum or a set of those if it was that."""
        if isinstance(saved, set | frozenset):
            return type(saved)(self.saved_keys(saved, name))
        if label is None:
            return saved
        return self._made(name, partial(classes.make_value, label, saved), saved)

    def _rebuilder(self, saved: Any, name: str, label: str | None) -> Callable[[list[Any]], Any]:
        """What makes a container of the saved class from its loaded children."""
        node = None if isinstance(saved, ByRank) else split(saved)
        if node is None:
            return list
        if label is not None:
            return self._made(name, partial(classes.record_maker, label, node.keys), node.rebuild)
        return node.rebuild

    def saved_keys(self, keys: Iterable[Any], name: str) -> list[Any]:
        keys = list(keys)
        if (label := self._classes.get(join(name, classes.KEYS))) is None:
            return keys
        return list(self._made(name, lambda: [classes.make_value(label, k) for k in keys], keys))

    def take_unasked(self, extra: dict[Any, Any], *, can_grow: bool) -> dict[Any, Any]:
        """A resume takes the keys that the run added to its state. Any other load skips them."""
        taken = {}
        for key, value in extra.items():
            name = str(key)
            if value is NOT_STORED:
                continue
            if not self._in_place or key in self._source.optional_keys or _is_unreadable(value):
                self.report.skipped.append(name)
            elif not can_grow or self._was_object(value, name):
                self.report.left_over.append(name)
            else:
                taken[key] = value
        return taken

    def _was_object(self, saved: Any, name: str) -> bool:
        label = self._classes.get(name, "")
        return label.startswith(classes.OBJECT) or migrations.looks_like_an_object(
            saved, self._notes.get(name)
        )

    def _not_plain_data(self, saved: Any, name: str, mode: Mode) -> Build | None:
        """Handle a placeholder, a function's name, a helper or a tensor in parts; else None."""
        if type(saved) is Placeholder:
            raise Misfit(f"was saved as {saved.name}, {saved.reason}")
        kind = kind_saved(saved)
        if kind == UNSAVED and mode is not Mode.USER:
            raise Misfit(f"was {saved.get('name')}, which is not saved, and there is none here")
        if kind == helpers.HELPER and self._owners:
            return self._helper(None, saved, name)
        for framework, state in state_parts() if kind else ():
            if saved[KIND].startswith(f"{framework.name}."):
                return self.from_parts(state, None, saved, name, in_place=False)
        return None

    def _without_classes(self, saved: Any, name: str) -> Build:
        """`load_checkpoint` gives a None in its template the saved data, with no class of yours."""
        labels, self._classes = self._classes, {}
        try:
            return self.as_saved(saved, name, Mode.USER)
        finally:
            self._classes = labels

    def _helper(self, template: Any, saved: Any, name: str) -> Build:
        """A new helper. One of its class supplies what is not saved: functions, and classes."""
        cls = helpers.check(saved, {p for o in self._owners for p in helpers.packages_of(o)})
        own = dict(vars(template)) if type(template) is cls and kind_of(template) is None else None
        contents = self.match(own, saved["contents"], name, Mode.HINT)
        return lambda: helpers.put_together(cls, contents())


def _is_unreadable(saved: Any) -> bool:
    return any(type(leaf) is Placeholder for _, leaf in named_leaves(saved))
