"""Renames, drops and transposes the entries of a checkpoint before they are matched."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from polyaccel.checkpoint.format.source import (
    ByRank,
    LazyTensor,
    Request,
    entries,
    join,
    named_leaves,
)
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, InvalidValueError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array

Target: TypeAlias = str | tuple[str, Sequence[int]] | None
KeyMapping: TypeAlias = Mapping[str, Target] | Callable[[str], Target]

_DROP = object()


class _Edited(dict[Any, Any]):
    """A container whose entries changed. It is dropped if it ends up empty."""


class _Move(NamedTuple):
    name: str | None
    axes: tuple[int, ...] | None = None


def _parse(key: str, target: object) -> _Move:
    match target:
        case None | str():
            return _Move(target)
        case [str(name), [*axes]]:
            order = tuple(axis for axis in axes if isinstance(axis, int))
            if len(order) == len(axes):
                return _Move(name, order)
    raise InvalidTypeError(
        f"mapping gives {target!r} for {key!r}. Give a new name, (a new name, the order of the "
        "axes), or None to drop it."
    )


class _Transposed(LazyTensor):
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

    def __init__(self, rules: Mapping[str, Target]) -> None:
        self._moves: dict[str, _Move] = {}
        self._patterns: dict[int, list[tuple[re.Pattern[str], str]]] = {}
        for key, target in rules.items():
            if not isinstance(key, str):
                raise InvalidTypeError(f"mapping's keys are dotted names, and {key!r} is not.")
            move = self._moves[key] = _parse(key, target)
            if move.name and move.name.count("*") > key.count("*"):
                raise InvalidValueError(f"mapping: {move.name!r} has more * than {key!r}.")
            if "*" in key:
                pattern = re.compile("([^.]*)".join(map(re.escape, key.split("*"))))
                self._patterns.setdefault(key.count(".") + 1, []).append((pattern, key))
        self.unused = dict.fromkeys(self._moves)

    def __call__(self, name: str) -> _Move:
        parts = name.split(".") if name else []
        best = None
        for length in range(len(parts), -1, -1):
            prefix = ".".join(parts[:length])
            fits: list[tuple[str, Sequence[str]]] = [(prefix, ())] if prefix in self._moves else []
            for pattern, key in self._patterns.get(length, ()):
                if found := pattern.fullmatch(prefix):
                    fits.append((key, found.groups()))
            for key, stars in fits:
                self.unused.pop(key, None)
                best = best or self._apply(self._moves[key], stars, parts[length:])
        return best or _Move(name)

    @staticmethod
    def _apply(move: _Move, stars: Sequence[str], rest: list[str]) -> _Move:
        if move.name is None:
            return move
        head, *tails = move.name.split("*")
        head += "".join(star + tail for star, tail in zip(stars, tails, strict=False))
        return _Move(".".join([head, *rest] if head else rest), move.axes)


class _Rewrite:
    def __init__(self, rule: Callable[[str], _Move], leaves_only: bool) -> None:
        self._rule = rule
        self._leaves_only = leaves_only
        self._transposed: dict[tuple[int, tuple[int, ...]], LazyTensor] = {}
        self.moved: list[tuple[str, Any]] = []

    def visit(self, node: Any, name: str, default: str | None) -> Any:
        """Return the node if its name stays `default`, or else `_DROP`."""
        children = None if isinstance(node, ByRank) or not _nonempty(node) else entries(node)
        move = _Move(default) if children and self._leaves_only else self._rule(name)
        if children is None:
            node = self._transpose(node, name, move.axes)
        else:
            kept = {}
            for key, child in children:
                below = None if move.name is None else join(move.name, key)
                if (child := self.visit(child, join(name, key), below)) is not _DROP:
                    kept[key] = child
            edited = len(kept) < len(node) or any(type(c) is _Edited for c in kept.values())
            node = _Edited(kept) if edited else _rebuild(node, kept)
        if move.name is not None and move.name == default:
            return node
        if move.name is not None and _prune(node) is not _DROP:
            self.moved.append((move.name, node))
        return _DROP

    def _transpose(self, node: Any, name: str, axes: tuple[int, ...] | None) -> Any:
        if axes is None:
            return node
        if not isinstance(node, LazyTensor) or sorted(axes) != list(range(len(node.shape))):
            what = f"has shape {node.shape}" if isinstance(node, LazyTensor) else "is no tensor"
            raise CheckpointMismatchError(
                f"mapping orders the axes of {name} as {axes}, but it {what}."
            )
        return self._transposed.setdefault((id(node), axes), _Transposed(node, axes))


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
        return _Edited({name: node}) if name else node
    children = entries(tree)
    if children is None or isinstance(tree, ByRank) or not (name or _nonempty(node)):
        raise _clash(full)
    tree = tree if type(tree) is _Edited else _Edited(children)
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
    if type(node) is not _Edited:
        return node
    kept = {key: pruned for key, child in node.items() if (pruned := _prune(child)) is not _DROP}
    return kept or _DROP


def apply_mapping(tree: Any, mapping: KeyMapping | None) -> Any:
    """Rewrite a saved tree. An unused rule is an error, as it is likely a typo."""
    if mapping is None:
        return tree
    rules = None
    if isinstance(mapping, Mapping):
        rules = _Rules(mapping)
        rewrite = _Rewrite(rules, leaves_only=False)
    elif callable(mapping):
        rewrite = _Rewrite(lambda name: _parse(name, mapping(name)), leaves_only=True)
    else:
        raise InvalidTypeError(f"mapping is a dict or a function, not a {type(mapping).__name__}.")
    result = rewrite.visit(tree, "", "")
    if rules and rules.unused:
        top = ", ".join(str(key) for key, _ in list(entries(tree) or ())[:8])
        raise CheckpointMismatchError(
            f"mapping names {', '.join(map(repr, rules.unused))}, which the checkpoint does not "
            f"have. Its names start with: {top}. `polyaccel checkpoint show` lists them all."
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
    return {} if result is _DROP else result
