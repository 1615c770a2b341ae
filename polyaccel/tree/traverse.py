"""Flattening trees, and mapping over them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from polyaccel.base.tracing import constant
from polyaccel.errors import InvalidValueError
from polyaccel.plugin import Node
from polyaccel.registry import dispatch, table
from polyaccel.tree import containers
from polyaccel.tree.containers import Splitter

MAX_DEPTH = 100

Path = tuple[Any, ...]
IsLeaf = Callable[[Any], bool]
KeepTests = Mapping[type, Callable[[Any], bool]]

_splitters: dict[type, Splitter | None] = dict.fromkeys((type(None), bool, int, float, str))


def _find_splitter(cls: type) -> Splitter | None:
    found = None
    if not issubclass(cls, containers.ATOMS) and dispatch.owner_of_type(cls) is None:
        registered = (f.tensors.splitter(cls) for f in table.imported_frameworks())
        found = next(filter(None, registered), None) or containers.splitter(cls)
        if found is None:  # Not cached: the class may yet be registered with a framework.
            return None
    if len(_splitters) < dispatch.CACHE_LIMIT:
        _splitters[cls] = found
    return found


@constant
def _shape_of(cls: type) -> str:
    """How `split` opens a class, as data that `torch.compile` can keep."""
    splitter = _splitters[cls] if cls in _splitters else _find_splitter(cls)
    if splitter is None:
        return "leaf"
    # Without attributes to copy, and unless a framework has its own way to rebuild it.
    plain = hasattr(cls, "_make") and not cls.__dictoffset__
    return "namedtuple" if plain and splitter is containers.splitter(cls) else "other"


def split(value: Any) -> Node | None:
    """One level of a container; None for a leaf."""
    cls = type(value)
    if cls is dict or (cls is OrderedDict and not value.__dict__):
        keys = list(value)
        return Node(keys, list(value.values()), lambda new: cls(zip(keys, new, strict=True)))
    if cls is list or cls is tuple:
        return Node(range(len(value)), value, cls)
    shape = _shape_of(cls)
    if shape == "leaf":
        return None
    if shape == "namedtuple":
        return Node(cls._fields, value, cls._make)
    splitter = _splitters[cls] if cls in _splitters else _find_splitter(cls)
    return None if splitter is None else splitter(value)


def split_to_move(value: Any) -> Node | None:
    """As `split`, but a config is a leaf: reading its values would resolve them, or raise."""
    return None if type(value).__module__.startswith("omegaconf.") else split(value)


def too_deep(value: Any) -> InvalidValueError:
    """The error for a walk that reached `value` at `MAX_DEPTH`."""
    inside: set[int] = set()
    finished: set[int] = set()
    kept: list[Any] = []  # An id is unique only while its object lives.
    stack = [(value, False)]
    while stack and len(kept) < 100_000:
        item, leaving = stack.pop()
        if leaving:
            inside.remove(id(item))
            finished.add(id(item))
        elif id(item) in inside:
            return InvalidValueError(
                f"The tree has a cycle: a {type(item).__name__} contains itself. "
                "Remove the reference back to it."
            )
        elif id(item) not in finished and (node := split(item)) is not None:
            inside.add(id(item))
            kept.append(item)
            stack += [(item, True), *((child, False) for child in node.children)]
    return InvalidValueError(f"The tree is nested deeper than {MAX_DEPTH} levels. Flatten it.")


class _Branch(NamedTuple):
    """A container of a flattened tree. A child that is None is a leaf."""

    node: Node
    children: list[_Branch | None]


class Flat:
    """A tree's leaves in order, and the way back. A leaf met twice is listed twice."""

    def __init__(self, leaves: list[Any], root: _Branch | None) -> None:
        self.leaves = leaves
        self._root = root

    def paths(self) -> list[Path]:
        """Each leaf's keys, from the root down."""
        return list(_paths(self._root, ()))

    def rebuild(self, leaves: Sequence[Any]) -> Any:
        """A tree of the same shape and types, with other leaves."""
        remaining = iter(leaves)
        return next(remaining) if self._root is None else _rebuild(self._root, remaining)


def _paths(branch: _Branch | None, prefix: Path) -> Iterator[Path]:
    if branch is None:
        yield prefix
    else:
        for key, child in zip(branch.node.keys, branch.children, strict=True):
            yield from _paths(child, (*prefix, key))


def _rebuild(branch: _Branch, leaves: Iterator[Any]) -> Any:
    return branch.node.rebuild(
        [next(leaves) if child is None else _rebuild(child, leaves) for child in branch.children]
    )


def _flatten(value: Any, leaves: list[Any], is_leaf: IsLeaf | None, depth: int) -> _Branch | None:
    node = None if is_leaf is not None and is_leaf(value) else split(value)
    if node is None:
        leaves.append(value)
        return None
    if depth == MAX_DEPTH:
        raise too_deep(value)
    return _Branch(node, [_flatten(child, leaves, is_leaf, depth + 1) for child in node.children])


def flatten(tree: Any, is_leaf: IsLeaf | None = None) -> Flat:
    """Take a tree apart. `is_leaf` keeps the containers that it accepts whole."""
    leaves: list[Any] = []
    root = _flatten(tree, leaves, is_leaf, 0)
    return Flat(leaves, root)


def leaves_by_id(tree: Any) -> dict[int, Any]:
    """The distinct leaves that a move meets, in order. It is quicker than `flatten`."""
    leaves: dict[int, Any] = {}
    _collect([tree], leaves, set(), 0)
    return leaves


def _collect(
    children: Iterable[Any], leaves: dict[int, Any], leaf_types: set[type], depth: int
) -> None:
    for child in children:
        cls = type(child)
        if cls in leaf_types:
            leaves[id(child)] = child
        elif depth > MAX_DEPTH:
            raise too_deep(child)
        elif cls is dict:
            _collect(child.values(), leaves, leaf_types, depth + 1)
        elif (node := split_to_move(child)) is not None:
            _collect(node.children, leaves, leaf_types, depth + 1)
        else:
            leaf_types.add(cls)
            leaves[id(child)] = child


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A new tree with `function` applied to each leaf."""
    flat = flatten(tree)
    return flat.rebuild([function(leaf) for leaf in flat.leaves])


def map_once(
    function: Callable[[Any], Any],
    tree: Any,
    keep: KeepTests | None = None,
    seen: dict[int, tuple[Any, Any]] | None = None,
) -> Any:
    """A new tree with `function` applied to each leaf; an object met twice gives one result.

    `keep` holds, by a leaf's type, a quick test that `function` would return it as it is.
    `seen` holds objects and their results by id, and may be shared between calls. If `function` has
    a method `finish`, it is called with each rebuilt container that may have attributes.
    """
    return _visit(tree, function, {} if keep is None else keep, {} if seen is None else seen, 0)


def _visit(
    value: Any,
    function: Callable[[Any], Any],
    keep: KeepTests,
    seen: dict[int, tuple[Any, Any]],
    depth: int,
) -> Any:
    identity = id(value)
    if identity in seen:
        return seen[identity][1]
    cls = type(value)
    result: Any
    # The plain containers are written out: a call per child would cost more than all the rest.
    if cls is dict and depth < MAX_DEPTH:
        result = value.copy()
        for key, child in value.items():
            test = keep.get(type(child))
            if test is None or not test(child):
                result[key] = _visit(child, function, keep, seen, depth + 1)
    elif (cls is list or cls is tuple) and depth < MAX_DEPTH:
        result = []
        for child in value:
            test = keep.get(type(child))
            if test is None or not test(child):
                child = _visit(child, function, keep, seen, depth + 1)
            result.append(child)
        if cls is tuple:
            result = tuple(result)
    elif cls in keep or (node := split_to_move(value)) is None:
        result = function(value)
    elif depth == MAX_DEPTH:
        raise too_deep(value)
    else:
        children = []
        for child in node.children:
            children.append(_visit(child, function, keep, seen, depth + 1))
        result = node.rebuild(children)
        if result is not value and (finish := getattr(function, "finish", None)):
            finish(result, node.keys)
    seen[identity] = value, result  # Holding the value keeps its id from being reused.
    return result


def format_path(path: Path) -> str:
    """A path as text, such as `model.layers[0].weight`."""
    text = "".join(f".{key}" if isinstance(key, str) and key else f"[{key!r}]" for key in path)
    return text.removeprefix(".") or "<root>"
