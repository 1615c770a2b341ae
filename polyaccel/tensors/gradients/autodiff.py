"""Each framework's own differentiation, in JAX's calling convention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from polyaccel import tree
from polyaccel.base.tracing import untraced
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.gradients import Gradients, Tensor
from polyaccel.tensors.gradients.inputs import TreeGrads, describe, part_of


def _inputs(arguments: Any, flat: tree.Flat) -> tuple[Gradients, TreeGrads]:
    positions = [position for position, leaf in enumerate(flat.leaves) if leaf is not None]
    if not positions:
        raise InvalidValueError("The argument to differentiate by holds no tensor.")
    owner = part_of(flat.leaves[positions[0]])
    for position in positions:
        leaf = flat.leaves[position]
        if (
            owner is None
            or type(part_of(leaf)) is not type(owner)
            or owner.kind(leaf) not in ("real", "complex")
        ):
            raise InvalidTypeError(
                f"Cannot differentiate by {describe(flat, position)}. The argument must be a tree "
                "of one framework's floating tensors: pass anything else in another argument."
            )
    assert owner is not None
    return owner, TreeGrads(owner, arguments, flat, positions)


def _first_part(leaves: Sequence[Any]) -> Gradients | None:
    for leaf in leaves:
        if (part := part_of(leaf)) is not None:
            return part
    return None


def _split_result(part: Gradients, result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise InvalidTypeError(
            f"With has_aux=True the function must return (loss, aux), not {type(result).__name__}."
        )
    value, aux = result if has_aux else (result, None)
    if type(part_of(value)) is not type(part) or part.kind(value) != "real":
        raise InvalidTypeError(
            f"The function must return a real floating tensor, not this {type(value).__name__}. "
            "To return more than the loss, pass has_aux=True."
        )
    if value.shape and len(value.shape) > 0:
        raise InvalidTypeError(
            f"The function must return a scalar, but returned shape {tuple(value.shape)}. "
            "Take its mean or its sum."
        )
    return value, aux


@untraced
def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that returns `fn`'s value and its gradient.

    The framework is the one whose tensors it is called with. No `.grad` is written.

    Args:
        fn: Returns a real scalar; with `has_aux`, that and anything else.
        argnums: The position of the tree to differentiate by, or several positions.
        has_aux: `fn` returns `(loss, aux)`, and so the new function `((loss, aux), grads)`.

    Returns:
        A function of `fn`'s arguments. Its gradient is a tree like the argument, or a tuple of
        them for several positions, with zeros for what `fn` did not use.
    """
    single = isinstance(argnums, int)
    chosen = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        valid = {index % len(args) for index in chosen if -len(args) <= index < len(args)}
        if len(valid) < len(chosen):
            raise InvalidValueError(
                f"argnums={argnums!r} must name different positional arguments, and the call "
                f"has {len(args)}."
            )
        chosen_trees = args[chosen[0]] if single else tuple(args[i] for i in chosen)
        flat = tree.flatten(chosen_trees)

        def call(part: Gradients, trees: Any) -> tuple[Tensor, Any]:
            arguments = list(args)
            for index, argument in zip(chosen, (trees,) if single else trees, strict=True):
                arguments[index] = argument
            return _split_result(part, part.prepare(fn)(*arguments, **kwargs), has_aux)

        first = _first_part(flat.leaves)
        if first and (done := first.differentiate_model(partial(call, first), chosen_trees)):
            return (done.value, done.aux) if has_aux else done.value, done.grads
        part, inputs = _inputs(chosen_trees, flat)
        value, aux, grads = part.differentiate(
            lambda leaves: call(part, inputs.rebuild(leaves)), inputs.grads
        )
        return (value, aux) if has_aux else value, inputs.rebuild(grads)

    return untraced(differentiated)
