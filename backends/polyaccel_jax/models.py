"""Models as JAX's libraries make them: NNX's mutable objects, and pytrees that hold functions."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyaccel.plugin import errors
from polyaccel.plugin.gradients import Differentiated
from polyaccel_jax.meshes import is_key


def is_nnx(value: object) -> bool:
    """Whether `value` is an NNX module, optimizer or `Rngs`."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree)


def is_standard(cls: type) -> bool:
    """Whether `cls` is one of Python's own types, or a named tuple."""
    return cls.__module__ in ("builtins", "collections") or hasattr(cls, "_fields")


def is_function(value: object) -> bool:
    if not callable(value) or jax.tree_util.is_tree_node(type(value)):
        return False
    is_wrapper = type(value).__module__.partition(".")[0] in ("jax", "jaxlib", "numpy")
    return is_wrapper or inspect.isroutine(value) or isinstance(value, functools.partial)


def hide_functions(children: list[Any]) -> tuple[list[Any], Callable[[list[Any]], list[Any]]]:
    """A model's fields with None for each function, and the call that puts the functions back."""
    structure: Any
    leaves, structure = jax.tree.flatten(children, lambda x: not is_standard(type(x)))
    if not any(map(is_function, leaves)):
        return children, list

    def restore(new: list[Any]) -> list[Any]:
        pairs = zip(leaves, structure.flatten_up_to(list(new)), strict=True)
        return list(structure.unflatten([old if is_function(old) else x for old, x in pairs]))

    return structure.unflatten([None if is_function(x) else x for x in leaves]), restore


def with_states(model: Any) -> Any:
    """The tree with each NNX object replaced by its state."""
    nnx: Any = sys.modules.get("flax.nnx")
    return jax.tree.map(lambda x: nnx.state(x) if is_nnx(x) else x, model, is_leaf=is_nnx)


def named_leaves(model: Any) -> list[tuple[str, Any]]:
    """The leaves of `with_states`, by dotted name, to which a Flax variable adds nothing."""
    box = jax.tree_util.GetAttrKey("value")
    return [
        (
            jax.tree_util.keystr(
                path[:-1] if path[-1:] == (box,) else path, simple=True, separator="."
            ),
            leaf,
        )
        for path, leaf in jax.tree.leaves_with_path(with_states(model))
    ]


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _parts(argument: Any) -> list[Any]:
    """What Python's own containers hold in `argument`: arrays, and whole models."""
    parts: list[Any] = jax.tree.leaves(argument, lambda x: not is_standard(type(x)))
    return parts


def has_constants(argument: Any) -> bool:
    """Whether a tree holds NNX objects, keys, or models with leaves that have no gradient."""
    found = False
    for part in _parts(argument):
        if is_nnx(part) or (isinstance(part, jax.Array) and is_key(part)):
            found = True
        elif jax.tree_util.is_tree_node(type(part)):
            found = found or not all(map(_is_inexact, jax.tree.leaves(part)))
        elif not _is_inexact(part):
            return False  # An integer in a plain container is likely a mistake.
    return found


def differentiate(fn: Callable[[Any], tuple[Any, Any]], argument: Any) -> Differentiated:
    """Differentiate by the floating arrays and NNX's `Param`s. Other leaves' gradients are None.

    What `fn` changes in an NNX object, such as its random counters, is changed in the original.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    structure: Any
    leaves, structure = jax.tree.flatten(argument, is_nnx)
    objects = [leaf for leaf in leaves if is_nnx(leaf)]
    graph, params, rest = nnx.split(objects, nnx.Param, ...) if objects else (None, None, None)

    def assemble(arrays: Sequence[Any], models: Sequence[Any], others: Sequence[Any]) -> Any:
        array, model = iter(arrays), iter(models)
        return structure.unflatten(
            next(model) if is_nnx(leaf) else next(array) if _is_inexact(leaf) else other
            for leaf, other in zip(leaves, others, strict=True)
        )

    def of_floats(floats: tuple[list[Any], Any]) -> tuple[Any, Any]:
        arrays, trained = floats
        constants = jax.tree.map(lambda x, new: x if new is None else new, params, trained)
        models = nnx.merge(graph, constants, rest, copy=True) if objects else []
        value, aux = fn(assemble(arrays, models, leaves))
        return value, (aux, nnx.state(models, nnx.Not(nnx.Param)) if objects else None)

    floats = (
        [leaf for leaf in leaves if _is_inexact(leaf)],
        jax.tree.map(lambda x: x if _is_inexact(x) else None, params),
    )
    if not jax.tree.leaves(floats):
        raise errors.InvalidValueError("The argument to differentiate by holds no floating array.")
    (value, (aux, changed)), (arrays, trained) = jax.value_and_grad(of_floats, has_aux=True)(floats)
    models = []
    if objects:
        models = nnx.merge(graph, trained, jax.tree.map(lambda _: None, rest))
        nnx.update(objects, changed)
    return Differentiated(value, aux, assemble(arrays, models, [None] * len(leaves)))
