"""Running one function, or one layer, on the CPU in the midst of work on a device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any, TypeVar, cast

from polyaccel.devices import selection
from polyaccel.plugin import Framework, Node, Placement
from polyaccel.registry import dispatch
from polyaccel.tensors.movers import host_of
from polyaccel.tree import leaves_by_id, map_once, records
from polyaccel.tree.traverse import split_to_move

F = TypeVar("F", bound=Callable[..., Any])
# What `map_once` has met: each tensor and container, by its id, with what it became.
Seen = dict[int, tuple[Any, Any]]


def run_on_host(function: F) -> F:
    """Make a function or a layer run on the CPU, for ops or dtypes that the device lacks.

    Tensor arguments are copied to the host, and so are the weights of a torch layer, whether it
    is `function`, owns that method, or is an argument. Results go to the device of the first
    tensor argument (with none, to the selected device). Gradients flow through all the copies,
    and what the function writes to its arguments reaches the caller's.

    Returns:
        The new function. A torch layer is changed in place, and returned.
    """
    layer: Any = function
    if dispatch.owner_of(layer) is not None and hasattr(layer, "forward"):
        layer.forward = run_on_host(layer.forward)
        return function
    if hasattr(function, "__self__"):  # Unlike a closure, this is copied along with its layer.
        method = functools.partial(_call, function)
        return cast(F, functools.update_wrapper(method, function))

    @functools.wraps(function)
    def on_host(*args: Any, **kwargs: Any) -> Any:
        return _call(function, *args, **kwargs)

    return cast(F, on_host)


def _transfer(tree: Any, backend: selection.Backend, seen: Seen) -> Any:
    to = Placement(backend.row, backend.device, keep_graph=True, named=True, lacks=backend.lacks)

    def move(leaf: Any) -> Any:
        is_native = dispatch.framework_of(leaf) is backend.impl
        return backend.impl.tensors.move(leaf, to) if is_native else leaf

    return map_once(move, tree, None, seen)


def _tensors_in(tree: Any, framework: Framework) -> list[Any]:
    leaves = leaves_by_id(tree).values()
    return [leaf for leaf in leaves if dispatch.framework_of(leaf) is framework]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    home = selection.get_backend()
    framework = home.impl
    arguments = [*args, *kwargs.values()]
    tensors = _tensors_in(arguments, framework)
    if tensors and not framework.tensors.is_traced(tensors[0]):
        kind, index = framework.tensors.device_of(tensors[0])
        home = selection.locate(framework, f"{kind}:{index}")
    host = host_of(framework)
    # An argument with no tensor in it stays the caller's own.
    seen = {id(value): (value, value) for value in arguments if not _tensors_in(value, framework)}
    moved = [_transfer(value, host, seen) for value in arguments]

    containers = [(old, new, split_to_move(new)) for old, new in seen.values()]
    contents = [(old, new, _snapshot(node)) for old, new, node in containers if node is not None]
    copies = [(old, new) for old, new, node in containers if node is None and new is not old]
    candidates = [getattr(function, "__self__", None), *leaves_by_id(arguments).values()]
    layers = [one for one in candidates if _is_layer(one, framework)]
    with framework.tensors.host_scope(host.device, copies, layers):
        result = function(*moved[: len(args)], **dict(zip(kwargs, moved[len(args) :], strict=True)))

    way_back = {id(new): (new, old) for old, new in seen.values()}
    for old, new, before in contents:
        after = _snapshot(split_to_move(new))
        if before[0] != after[0] or any(map(operator.is_not, before[1], after[1])):
            _refill(old, after[0], _transfer(after[1], home, way_back))
    return _transfer(result, home, {id(new): (new, old) for old, new in copies})


def _is_layer(value: object, framework: Framework) -> bool:
    return dispatch.owner_of(value) is framework and dispatch.framework_of(value) is None


def _snapshot(node: Node | None) -> tuple[list[Any], list[Any]]:
    assert node is not None, "a container stays one"
    return list(node.keys), list(node.children)


def _refill(container: Any, keys: list[Any], values: list[Any]) -> None:
    """Give the caller's container the contents that the function left in its copy."""
    if isinstance(container, MutableMapping | MutableSequence | set):
        container.clear()
    if isinstance(container, MutableMapping):
        for key, value in zip(keys, values, strict=True):
            container[key] = value
    elif isinstance(container, MutableSequence):
        container.extend(values)
    elif isinstance(container, set):
        container.update(values)
    else:
        records.assign(container, dict(zip(keys, values, strict=True)))
