"""Finding the gradients in what the user passed: parameters that hold them, or a tree of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polyaccel import tree
from polyaccel.base.tracing import constant, fetch, store
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin.gradients import Gradients, Tensor, is_optimizer, optimizer_parameters
from polyaccel.registry import dispatch

_parts: dict[type, str] = {}


@constant
def _part_key(cls: type) -> str:
    name = _parts.get(cls)
    if name is None:
        framework = dispatch.owner_of_type(cls)
        name = store(None if framework is None else framework.gradients)
        if len(_parts) < dispatch.CACHE_LIMIT:
            _parts[cls] = name
    return name


def part_of(leaf: object) -> Gradients | None:
    """The `gradients` part of the framework that owns a tensor, a model or an optimizer."""
    part: Gradients | None = fetch(_part_key(type(leaf)))
    return part


def _parameters_in(leaf: object) -> tuple[Gradients, Sequence[Tensor]] | None:
    """The parameters of a model, an optimizer or a wrapper of one, or a parameter alone."""
    part = part_of(leaf)
    parameters = None if part is None else part.parameters(leaf)
    if part is None and is_optimizer(leaf) and (parameters := optimizer_parameters(leaf)):
        part = part_of(parameters[0])
    return None if part is None or parameters is None else (part, parameters)


def _shares_no_norm(what: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"{what} shards its gradients and clips them itself, so it cannot share a norm with "
        "others. Pass it alone."
    )


class GradSet:
    """The gradients found in a user's argument.

    Attributes:
        part: Their framework's primitives; None if there is no tensor at all.
        given: What the user passed, with an iterator read into a list.
        items: The parameters, each once; or the tree's leaves.
        grads: The gradients that exist.
        params: The parameter of each of `grads`; None for a tree.
        own_clip: The model's or optimizer's own sharded clip.
    """

    def __init__(self, part: Gradients | None, given: Any, items: Sequence[Any]) -> None:
        self.part = part
        self.given = given
        self.items = items
        self.grads: Sequence[Tensor] = ()
        self.params: Sequence[Tensor] | None = None
        self.own_clip: Callable[[float, float], Tensor] | None = None

    def is_traced(self) -> bool:
        part = self.part
        return part is not None and any(part.is_traced(grad) for grad in self.grads)

    def refresh(self) -> None:
        """Read each `.grad` again."""

    def rebuild(self, grads: Sequence[Tensor]) -> Any:
        """The user's structure, with `grads` in place of `self.grads`."""
        raise NotImplementedError

    def paths(self) -> list[str]:
        """Where each of `grads` is."""
        raise NotImplementedError


class ParamGrads(GradSet):
    """The gradients of parameters."""

    def __init__(self, part: Gradients, given: Any, parameters: Sequence[Tensor]) -> None:
        if len(set(map(id, parameters))) < len(parameters):
            parameters = list({id(p): p for p in parameters}.values())
        super().__init__(part, given, parameters)
        self.refresh()

    def refresh(self) -> None:
        self._all = [parameter.grad for parameter in self.items]
        self.grads = [grad for grad in self._all if grad is not None]
        self.params = self.items
        if len(self.grads) < len(self.items):
            pairs = zip(self.items, self._all, strict=True)
            self.params = [parameter for parameter, grad in pairs if grad is not None]

    def rebuild(self, grads: Sequence[Tensor]) -> list[Tensor | None]:
        if len(grads) == len(self.items):
            return list(grads)
        remaining = iter(grads)
        return [None if grad is None else next(remaining) for grad in self._all]

    def paths(self) -> list[str]:
        assert self.part is not None and self.params is not None
        flat = tree.flatten(self.given, is_optimizer)
        names: dict[int, str] = {}
        for path, leaf in zip(flat.paths(), flat.leaves, strict=True):
            _, parameters = _parameters_in(leaf) or (None, ())
            inside = zip(parameters, self.part.parameter_names(leaf), strict=False)
            for parameter, name in inside:
                names.setdefault(id(parameter), tree.format_path((*path, *name)))
        return [names[id(param)] for param in self.params]


class TreeGrads(GradSet):
    """The leaves of a tree at `positions`."""

    def __init__(
        self, part: Gradients | None, given: Any, flat: tree.Flat, positions: Sequence[int]
    ) -> None:
        super().__init__(part, given, flat.leaves)
        self.flat = flat
        self.positions = positions
        self.grads = [flat.leaves[position] for position in positions]

    def rebuild(self, grads: Sequence[Tensor]) -> Any:
        leaves = list(self.items)
        for position, grad in zip(self.positions, grads, strict=True):
            leaves[position] = grad
        return self.flat.rebuild(leaves)

    def paths(self) -> list[str]:
        paths = self.flat.paths()
        return [tree.format_path(paths[position]) for position in self.positions]


def describe(flat: tree.Flat, position: int) -> str:
    """A leaf's path and type, for an error."""
    leaf = flat.leaves[position]
    dtype = f" of {leaf.dtype}" if hasattr(leaf, "dtype") else ""
    return f"{tree.format_path(flat.paths()[position])} ({type(leaf).__name__}{dtype})"


def _read(given: Any) -> Any:
    if not isinstance(given, Iterator):
        return given
    items = list(given)
    if not items:
        raise InvalidValueError(
            "The iterator of parameters or gradients is empty: it was probably used up earlier. "
            "Pass the model, the optimizer or a list, or call model.parameters() again."
        )
    return items


def open_parameters(given: Any) -> ParamGrads | tuple[Any, tree.Flat]:
    """The parameters that `given` names; or, if it names none, it and its leaves."""
    if inside := _parameters_in(given):
        found = ParamGrads(inside[0], given, inside[1])
        found.own_clip = inside[0].own_clip(given)
        return found
    if type(given) is not list and type(given) is not dict:
        given = _read(given)
    if type(given) is list and given:
        part = part_of(given[0])
        if part is not None and part.parameters(given) is not None:
            return ParamGrads(part, given, given)

    flat = tree.flatten(given, is_optimizer)
    params: list[Tensor] = []
    owner, owning, plain = None, None, None
    for position, leaf in enumerate(flat.leaves):
        if inside := _parameters_in(leaf):
            owner, owning = inside[0], position
            params.extend(inside[1])
            if owner.own_clip(leaf):
                if len(flat.leaves) == 1:
                    return open_parameters(leaf)
                raise _shares_no_norm(describe(flat, position))
        elif leaf is not None:
            plain = position
    if owner is None or owning is None:
        return given, flat
    if plain is not None:
        raise InvalidTypeError(
            f"{describe(flat, owning)} holds its gradients, but {describe(flat, plain)} does not. "
            "Pass only modules, optimizers and parameters, or only gradients."
        )
    return ParamGrads(owner, given, params)


def open_gradients(given: Any) -> GradSet:
    """The gradients in `given`, which must hold nothing else but None."""
    opened = open_parameters(given)
    if isinstance(opened, ParamGrads):
        return opened
    given, flat = opened
    owner: Gradients | None = None
    positions: list[int] = []
    for position, leaf in enumerate(flat.leaves):
        if leaf is None:
            continue
        part = part_of(leaf)
        kind = "other" if part is None else part.kind(leaf)
        if kind == "absent":
            continue
        if part is None or kind == "other":
            raise InvalidTypeError(
                f"{describe(flat, position)} is not a gradient. Pass a tree of floating or "
                "complex tensors and None; or, in torch, a module, an optimizer or parameters."
            )
        if owner is not None and type(part) is not type(owner):
            raise InvalidTypeError(
                f"{describe(flat, positions[0])} and {describe(flat, position)} belong to "
                "different frameworks. Convert the tree with to_device first."
            )
        if part.holds_grad(leaf):
            raise InvalidTypeError(
                f"{describe(flat, position)} has a .grad but is no Parameter, so it is unclear "
                "which of the two is the gradient. Pass its .grad, or its optimizer."
            )
        owner = part
        positions.append(position)
    return TreeGrads(owner, given, flat, positions)


def matching_params(found: GradSet, params: Any) -> list[Tensor]:
    """The leaf of `params` at the path of each gradient in a tree."""
    assert isinstance(found, TreeGrads)
    if params is None:
        raise InvalidValueError(
            "mode='agc' compares each gradient with its parameter. Pass params, a tree like grads."
        )
    flat = tree.flatten(_read(params))
    # By path, since JAX sorts a dict's keys and the user's own dict may not be sorted.
    by_path = dict(zip(flat.paths(), flat.leaves, strict=True))
    paths = found.flat.paths()
    matched = []
    for position, grad in zip(found.positions, found.grads, strict=True):
        param = by_path.get(paths[position])
        if type(part_of(param)) is not type(found.part) or not hasattr(param, "shape"):
            raise InvalidValueError(
                f"params has no tensor of the same framework for the gradient "
                f"{describe(found.flat, position)}. Pass a tree like grads."
            )
        assert param is not None
        if _known(grad.shape) and _known(param.shape) and tuple(grad.shape) != tuple(param.shape):
            raise InvalidValueError(
                f"The gradient {describe(found.flat, position)} has shape {tuple(grad.shape)}, "
                f"but its parameter has {tuple(param.shape)}. Pass a tree like grads."
            )
        matched.append(param)
    return matched


def _known(shape: Any) -> bool:
    """A graph may not know a shape, or some of its lengths, until it runs."""
    return bool(shape) and all(length is not None for length in shape)
