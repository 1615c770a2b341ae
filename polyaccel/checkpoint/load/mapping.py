"""Renames, drops and converts the entries of a checkpoint before they are matched."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyaccel.checkpoint.format.source import (
    ByRank,
    LazyTensor,
    Request,
    entries,
    join,
    named_leaves,
)
from polyaccel.checkpoint.load.renames import Renames
from polyaccel.checkpoint.load.slot_names import slot_aliases
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, InvalidValueError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array


class ReadyMapping(ABC):
    """A mapping that `pair_models` made."""

    @abstractmethod
    def rewrite(self, tree: Any, renames: Renames) -> Any:
        """The saved tree, in the shape of the target."""


Function: TypeAlias = Callable[[Any], Any]
Target: TypeAlias = str | Function | tuple[str, Sequence[int] | Function] | None
KeyMapping: TypeAlias = Mapping[str, Target] | Callable[[str], Target] | ReadyMapping

_DROP = object()


class _OpenContainer(dict[Any, Any]):
    """The entries of a container that is being changed. It is dropped if it ends up empty."""

    def __init__(self, children: Any, original: Any = None) -> None:
        super().__init__(children)
        self.original = original


class _Move(NamedTuple):
    name: str | None
    axes: tuple[int, ...] | None = None
    function: Function | None = None


def parse_target(key: str, target: object) -> _Move:
    """What a rule does to the entry `key`."""
    match target:
        case None | str():
            return _Move(target)
        case [str(name), [*axes]]:
            order = tuple(axis for axis in axes if isinstance(axis, int))
            if len(order) == len(axes):
                return _Move(name, order)
        case [str(name), function] if callable(function):
            return _Move(name, function=function)
        case function if callable(function):
            return _Move(key, function=function)
    raise InvalidTypeError(
        f"mapping gives {target!r} for {key!r}. Give a new name, a function of the array, a pair "
        "of a new name and such a function or an order of the axes, or None to drop it."
    )


class _ComputedTensor(LazyTensor):
    """A function of a saved tensor. Its dtype and shape are learnt by calling it on zeros."""

    __slots__ = ("_base", "_function", "_name")

    def __init__(self, base: LazyTensor, name: str, function: Function) -> None:
        self._base, self._name, self._function = base, name, function
        with np.errstate(all="ignore"):
            sample = np.asarray(_call(function, np.zeros(base.shape, base.dtype), name))
        if sample.dtype.hasobject:
            raise InvalidTypeError(f"mapping's function for {name} must return an array.")
        super().__init__(sample.dtype, sample.shape, base.origin)

    def request(self, region: Region | None = None) -> Request:
        return self._base.request()

    def read(self, region: Region | None = None) -> Array:
        # A copy, since the function may change its argument.
        array = np.asarray(_call(self._function, np.array(self._base.read()), self._name))
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise CheckpointMismatchError(
                f"mapping's function for {self._name} gave {self.dtype}{list(self.shape)} for "
                f"zeros and {array.dtype}{list(array.shape)} for the saved values. Its result's "
                "dtype and shape must not depend on the values."
            )
        return array[region] if region else array


def _call(function: Function, value: Any, name: str) -> Any:
    try:
        return function(value)
    except Exception as error:
        what = f"of shape {value.shape}" if isinstance(value, np.ndarray) else repr(value)
        raise CheckpointMismatchError(
            f"mapping's function failed on {name}, {what}: {type(error).__name__}: {error}"
        ) from error


def transform(leaf: Any, name: str, function: Function) -> Any:
    """`function` of a saved leaf. A tensor's is computed when it is read."""
    if isinstance(leaf, ByRank):
        return ByRank([transform(value, name, function) for value in leaf.values])
    if isinstance(leaf, LazyTensor):
        return _ComputedTensor(leaf, name, function)
    return _call(function, leaf, name)


class _TransposedTensor(LazyTensor):
    __slots__ = ("_axes", "_base")

    def __init__(self, base: LazyTensor, axes: tuple[int, ...]) -> None:
        super().__init__(base.dtype, tuple(base.shape[axis] for axis in axes), base.origin)
        self._base = base
        self._axes = axes

    def _stored(self, region: Region | None) -> Region | None:
        return region and tuple(region[self._axes.index(i)] for i in range(len(region)))

    def request(self, region: Region | None = None) -> Request:
        return self._base.request(self._stored(region))

    def read(self, region: Region | None = None) -> Array:
        return self._base.read(self._stored(region)).transpose(self._axes)


class _Rules:
    """Rules for dotted prefixes. The longest match wins, then an exact one."""

    def __init__(self, rules: Mapping[str, Target], aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._moves: dict[str, _Move] = {}
        self._patterns: dict[int, list[tuple[re.Pattern[str], str]]] = {}
        for key, target in rules.items():
            if not isinstance(key, str):
                raise InvalidTypeError(f"mapping's keys are dotted names, and {key!r} is not.")
            move = self._moves[key] = parse_target(key, target)
            if move.name and move.name.count("*") > key.count("*"):
                raise InvalidValueError(f"mapping: {move.name!r} has more * than {key!r}.")
            if "*" in key:
                pattern = re.compile("([^.]*)".join(map(re.escape, key.split("*"))))
                self._patterns.setdefault(key.count(".") + 1, []).append((pattern, key))
        self.unused = dict.fromkeys(self._moves)

    def __call__(self, name: str) -> _Move:
        matches = self._matches(name)
        if alias := self._alias(name):  # Only a rule that needs the alias goes by it.
            matches = {k: m for k, m in self._matches(alias).items() if k not in matches} | matches
        for key in matches:
            self.unused.pop(key, None)
        return next(iter(matches.values()), _Move(name))

    def _alias(self, name: str) -> str | None:
        prefix = name
        while self._aliases and prefix:
            if prefix in self._aliases:
                return self._aliases[prefix] + name[len(prefix) :]
            prefix = prefix.rpartition(".")[0]
        return None

    def _matches(self, name: str) -> dict[str, _Move]:
        """What each rule that matches would do to the name, the best rule first."""
        parts = name.split(".") if name else []
        matches: dict[str, _Move] = {}
        for length in range(len(parts), -1, -1):
            prefix = ".".join(parts[:length])
            fits: list[tuple[str, Sequence[str]]] = [(prefix, ())] if prefix in self._moves else []
            for pattern, key in self._patterns.get(length, ()):
                if found := pattern.fullmatch(prefix):
                    fits.append((key, found.groups()))
            for key, stars in fits:
                matches.setdefault(key, self._apply(self._moves[key], stars, parts[length:]))
        return matches

    @staticmethod
    def _apply(move: _Move, stars: Sequence[str], rest: list[str]) -> _Move:
        if move.name is None:
            return move
        head, *tails = move.name.split("*")
        head += "".join(star + tail for star, tail in zip(stars, tails, strict=False))
        return move._replace(name=".".join([head, *rest] if head else rest))


class _Rewrite:
    """A walk that takes the renamed entries out of a tree, and lists them in `moved`."""

    def __init__(self, rule: Callable[[str], _Move], leaves_only: bool) -> None:
        self._rule = rule
        self._leaves_only = leaves_only
        # Tied tensors are one object, and stay so under the same change.
        self._changed: dict[tuple[int, object], Any] = {}
        self.moved: list[tuple[str, Any]] = []
        self.new_names: dict[str, str | None] = {}

    def visit(self, node: Any, name: str, default: str | None) -> Any:
        """Return the node if its name stays `default`, or else `_DROP`."""
        children = None if isinstance(node, ByRank) or not _nonempty(node) else entries(node)
        move = _Move(default) if children and self._leaves_only else self._rule(name)
        if children is None:
            self.new_names[name] = move.name
            node = self._compute(self._transpose(node, name, move.axes), name, move.function)
        else:
            kept = {}
            for key, child in children:
                below = None if move.name is None else join(move.name, key)
                if (child := self.visit(child, join(name, key), below)) is not _DROP:
                    kept[key] = child
            edited = len(kept) < len(node) or any(type(c) is _OpenContainer for c in kept.values())
            node = _OpenContainer(kept, node) if edited else _rebuild(node, kept)
        if move.name is not None and move.name == default:
            return node
        if move.name is not None and _prune(node) is not _DROP:
            self.moved.append((move.name, node))
        return _DROP

    def _compute(self, node: Any, name: str, function: Function | None) -> Any:
        if function is None:
            return node
        if not isinstance(node, LazyTensor):
            return transform(node, name, function)
        return self._changed.setdefault(
            (id(node), id(function)), _ComputedTensor(node, name, function)
        )

    def _transpose(self, node: Any, name: str, axes: tuple[int, ...] | None) -> Any:
        if axes is None:
            return node
        if not isinstance(node, LazyTensor) or sorted(axes) != list(range(len(node.shape))):
            what = f"has shape {node.shape}" if isinstance(node, LazyTensor) else "is no tensor"
            raise CheckpointMismatchError(
                f"mapping orders the axes of {name} as {axes}, but it {what}."
            )
        return self._changed.setdefault((id(node), axes), _TransposedTensor(node, axes))


def _nonempty(node: object) -> bool:
    return entries(node) is not None and bool(node)


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, dict):
        return type(node)(children)
    if isinstance(node, deque):
        return deque(children.values(), node.maxlen)
    return tuple(children.values()) if isinstance(node, tuple) else list(children.values())


def _clash(name: str) -> CheckpointMismatchError:
    return CheckpointMismatchError(f"mapping gives two entries the name {name!r}.")


def _insert(tree: Any, name: str, node: Any, full: str) -> Any:
    """Put the node in the deepest container that exists, under the rest of its name."""
    if tree is _DROP or (not name and _prune(tree) is _DROP):
        return _OpenContainer({name: node}) if name else node
    children = entries(tree)
    if children is None or isinstance(tree, ByRank) or not (name or _nonempty(node)):
        raise _clash(full)
    tree = tree if type(tree) is _OpenContainer else _OpenContainer(children, tree)
    if not name:
        for key, child in entries(node) or ():
            tree[key] = _insert(tree.get(key, _DROP), "", child, join(full, key))
        return tree
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        text = ".".join(parts[:length])
        key = int(text) if text.isdecimal() and int(text) in tree else text
        if key in tree:
            tree[key] = _insert(tree[key], ".".join(parts[length:]), node, full)
            return tree
    tree[name] = node
    return tree


def _prune(node: Any) -> Any:
    if type(node) is not _OpenContainer:
        return node
    kept = {key: pruned for key, child in node.items() if (pruned := _prune(child)) is not _DROP}
    is_sequence = isinstance(node.original, list | tuple | deque)
    if is_sequence and kept.keys() == set(range(len(kept))):
        kept = dict(sorted(kept.items()))
    elif not isinstance(node.original, dict):
        return kept or _DROP
    return _rebuild(node.original, kept) if kept else _DROP


def _slot_advice(keys: Iterable[str]) -> str:
    if not any(re.search(r"(^|\.)state\.[^\d*]", key) for key in keys):
        return ""
    return (
        " An optimizer's slots go by their parameter's name if it was made from "
        "named_parameters(), or from all of the one model saved beside it, in one group. "
        "Otherwise give the parameter's index."
    )


def apply_mapping(tree: Any, mapping: KeyMapping | None, renames: Renames | None = None) -> Any:
    """Rewrite a saved tree, and tell `renames`. An unused rule is an error: it is likely a typo."""
    if mapping is None:
        return tree
    renames = renames or Renames()
    if isinstance(mapping, ReadyMapping):
        return mapping.rewrite(tree, renames)
    rules = None
    if isinstance(mapping, Mapping):
        rules = _Rules(mapping, slot_aliases(tree))
        rewrite = _Rewrite(rules, leaves_only=False)
    elif callable(mapping):
        rewrite = _Rewrite(lambda name: parse_target(name, mapping(name)), leaves_only=True)
    else:
        raise InvalidTypeError(f"mapping is a dict or a function, not a {type(mapping).__name__}.")
    result = rewrite.visit(tree, "", "")
    if rules and rules.unused:
        top = ", ".join(str(key) for key, _ in list(entries(tree) or ())[:8])
        raise CheckpointMismatchError(
            f"mapping names {', '.join(map(repr, rules.unused))}, which the checkpoint does not "
            f"have. Its names start with: {top}. `polyaccel checkpoint show` lists them all."
            + _slot_advice(rules.unused)
        )
    for name, node in sorted(rewrite.moved, key=lambda move: move[0].count(".") + bool(move[0])):
        result = _insert(result, name, node, name)
    result = _prune(result)
    if rewrite.moved:  # Different keys can spell one name: 0 and "0", or "a.b" and "a" over "b".
        counts = Counter(name for name, _ in named_leaves(result))
        for place, node in rewrite.moved:
            for name, _ in named_leaves(node, place):
                if counts[name] > 1:
                    raise _clash(name)
    renames.leaves = rewrite.new_names
    return {} if result is _DROP else result
