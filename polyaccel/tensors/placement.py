"""Moving trees to a device, and back to the host."""

from __future__ import annotations

import copy as copying
import functools
from collections.abc import Callable
from types import GeneratorType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from polyaccel import tree as trees
from polyaccel.base.tracing import untraced
from polyaccel.devices import selection
from polyaccel.errors import InvalidTypeError
from polyaccel.plugin import Framework, Placement
from polyaccel.registry import dispatch, table
from polyaccel.tensors import conversion
from polyaccel.tree import map_once

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = (type(None), bool, int, float, str)
_LAZY = frozenset({GeneratorType, map, zip, filter})


def _lazy_error(tree: Any) -> InvalidTypeError:
    return InvalidTypeError(
        f"A {type(tree).__name__} is not a tree, and its tensors would stay as they are. Pass a "
        "list of its items, or each item in turn. To move parameters in place, pass their model."
    )


class _Mover:
    """Places leaves in one way."""

    def __init__(self, backend: selection.Backend, to: Placement) -> None:
        self.backend = backend
        self.to = to
        self.modules_moved = 0
        self.keep: dict[type, Callable[[Any], bool]] = dict.fromkeys(_PLAIN, lambda value: True)
        self._is_placed = backend.impl.tensors.is_placed(to)
        self._only_moves = to.dtype is None and not to.copy

    def __call__(self, leaf: Any) -> Any:
        framework, to = self.backend.impl, self.to
        source = dispatch.framework_of(leaf)
        if source is framework:
            if self._only_moves:
                self.keep[type(leaf)] = self._is_placed
            return framework.tensors.move(leaf, to)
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
            twin = copying.copy(leaf)  # Many `to` methods work in place.
            moved = framework.tensors.move_other(twin, to)
            return twin if moved is None else moved
        return leaf


_default_mover: _Mover | None = None
_hosts: dict[Framework, selection.Backend] = {}


@untraced
def to_device(
    tree: Any,
    device: object = None,
    *,
    dtype: object = None,
    copy: bool | None = None,
    non_blocking: bool = False,
) -> Any:
    """Put every array of a tree on a device, as the selected framework's tensors.

    Containers are rebuilt with their types and attributes. Models and optimizers move in place.
    Strings, Python scalars and non-numeric arrays pass through.

    Args:
        tree: A tensor, a model, an optimizer, or any nesting of containers of them.
        device: A name or a native device; by default the selected one.
        dtype: What floating leaves are cast to. Without it, another framework's float64
            becomes the default float.
        copy: None copies other frameworks' arrays, and returns a tensor that is already in
            place as it is. True copies every tensor that is not inside a model or an optimizer.
            False shares memory or raises.
        non_blocking: A copy to an accelerator may return before it is complete, and goes
            through pinned memory, small tensors together. A copy to the host never does.
    """
    global _default_mover
    if type(tree) in _LAZY:
        raise _lazy_error(tree)
    backend = selection.get_backend()
    if device is not None:
        backend = selection.locate(backend.impl, device)
    if non_blocking and backend.row.is_host:  # An unfinished copy would be read as garbage.
        non_blocking = False
    if dtype is None and copy is None and not non_blocking:
        mover = _default_mover
        if mover is None or mover.backend is not backend:
            mover = _default_mover = _Mover(backend, Placement(backend.row, backend.device))
    else:
        cast = None if dtype is None else conversion.parse_float_dtype(dtype, backend)
        mover = _Mover(backend, Placement(backend.row, backend.device, cast, copy, non_blocking))
        if non_blocking and copy is None and backend.supports("pinned_memory"):
            tree = _upload(tree, backend, mover.to)

    modules_moved = mover.modules_moved
    result = map_once(mover, tree, mover.keep)
    if mover.modules_moved != modules_moved and result is not tree:
        # A parameter met before its model was copied. Now it is in place, and stays tied.
        result = map_once(mover, tree, mover.keep)
    return result


def _upload(tree: Any, backend: selection.Backend, to: Placement) -> Any:
    """The tree with its host tensors sent together, as far as the framework can."""
    framework = backend.impl
    host = _host_of(framework)
    on_host = Placement(host.row, host.device, to.dtype)
    found: dict[int, Any] = {}
    leaves = trees.flatten(tree).leaves  # Held, so that no id is reused.
    for leaf in leaves:
        source = dispatch.framework_of(leaf)
        if source is framework:
            found[id(leaf)] = leaf
        elif source is not None and source.tensors.dtype_of(leaf) is not None:
            found[id(leaf)] = conversion.convert(leaf, source, framework, on_host)
    sent = dict(zip(found, framework.tensors.upload(list(found.values()), to), strict=True))
    return map_once(lambda leaf: sent.get(id(leaf), leaf), tree)


def _host_of(framework: Framework) -> selection.Backend:
    if framework not in _hosts:
        kind = next(row.kind for row in table.rows(framework) if row.is_host)
        _hosts[framework] = selection.locate(framework, f"{kind}:0")
    return _hosts[framework]


def _leaf_to_numpy(leaf: Any) -> Any:
    source = dispatch.framework_of(leaf)
    if source is None:
        if dispatch.owner_of(leaf) is not None:
            raise InvalidTypeError(
                f"A {type(leaf).__name__} cannot become an array. Pass its state or its variables."
            )
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.copy()
    array = conversion.to_host(leaf, source)
    is_private = array.flags.writeable and not dispatch.row_of(leaf).is_host
    return array if is_private else np.array(array, order="C")


@untraced
def to_numpy(tree: Any) -> Any:
    """The tree with each tensor as a NumPy array that shares no memory with it."""
    if type(tree) in _LAZY:
        raise _lazy_error(tree)
    return map_once(_leaf_to_numpy, tree)


def _transfer(tree: Any, backend: selection.Backend) -> Any:
    to = Placement(backend.row, backend.device, keep_graph=True)

    def move(leaf: Any) -> Any:
        is_native = dispatch.framework_of(leaf) is backend.impl
        return backend.impl.tensors.move(leaf, to) if is_native else leaf

    return map_once(move, tree)


def _first_tensor(tree: Any, framework: Framework) -> Any:
    leaves = trees.flatten(tree).leaves
    return next((leaf for leaf in leaves if dispatch.framework_of(leaf) is framework), None)


def run_on_host(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function whose ops the device lacks, so that it runs on the CPU.

    Its tensor arguments are copied to the host, and the tensors that it returns go to the device
    of the first of them (with none, to the selected device). Gradients flow through both copies.
    Models among the arguments stay where they are.
    """

    @functools.wraps(function)
    def on_host(*args: P.args, **kwargs: P.kwargs) -> R:
        home = selection.get_backend()
        framework = home.impl
        arguments = [*args, *kwargs.values()]
        first = _first_tensor(arguments, framework)
        if first is not None and not framework.tensors.is_traced(first):
            kind, index = framework.tensors.device_of(first)
            home = selection.locate(framework, f"{kind}:{index}")
        host = _host_of(framework)
        # An argument with no tensor in it stays the caller's own, which the function may change.
        pairs = zip(arguments, _transfer(arguments, host), strict=True)
        moved = [old if _first_tensor(old, framework) is None else new for old, new in pairs]
        host_args: Any = moved[: len(args)]
        host_kwargs: Any = dict(zip(kwargs, moved[len(args) :], strict=True))
        with framework.tensors.default_device(host.device):
            result = function(*host_args, **host_kwargs)
        placed: R = _transfer(result, home)
        return placed

    return on_host
