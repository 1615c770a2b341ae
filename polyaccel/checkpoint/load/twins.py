"""Finds, for each tensor of a torch model, its twin in the same model in another framework."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from polyaccel.checkpoint.format.source import join
from polyaccel.checkpoint.load.mapping import Target, parse_target
from polyaccel.checkpoint.state.kinds import StatefulKind, kind_of, split
from polyaccel.errors import InvalidTypeError, InvalidValueError
from polyaccel.plugin import Array
from polyaccel.plugin.files import Layer, Layers
from polyaccel.plugin.state import TensorRef
from polyaccel.registry import table

T = TypeVar("T")
Step = Callable[[Array], Array]

_WINDOWED = ("convolution", "transposed convolution")


class Link(NamedTuple):
    """A tensor of the source, its twin in the target, and what turns one into the other."""

    source: Any
    target: Any
    steps: Sequence[Step] = ()

    def convert(self, array: Array) -> Array:
        return reduce(lambda value, step: step(value), self.steps, array)


def ask_frameworks(question: Callable[[Layers], T | None]) -> T | None:
    """The first answer of an imported framework's `layers` part."""
    parts = (f.layers for f in table.imported_frameworks())
    return next((answer for answer in map(question, parts) if answer is not None), None)


def source_layers(model: Any) -> Sequence[Layer] | None:
    """The layers of a model whose checkpoints are in torch's layout; None for anything else."""
    layers = None if isinstance(model, Mapping) else ask_frameworks(lambda part: part.layers(model))
    return None if any(layer.convert for layer in layers or ()) else layers


def state_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of an object, under the names that a checkpoint gives them."""
    value = value.get() if type(value) is TensorRef else value
    kind = kind_of(value)
    if isinstance(kind, StatefulKind):
        yield from state_leaves(kind.adapt(value).state(), name)
    elif kind is None and (node := split(value)) is not None and node.children:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from state_leaves(child, join(name, key))
    else:
        yield name, value


def _label(layer: Layer) -> str:
    shapes = ", ".join(f"{role} {tuple(t.shape)}" for role, t in layer.tensors.items())
    return f"{layer.name or 'the model'} ({layer.kind}: {shapes})"


def _pair_layers(sources: list[Layer], targets: list[Layer]) -> list[tuple[Layer, Layer]]:
    """By name, from the whole name down to its last part, and then the rest in order."""
    if len(sources) > len(targets):  # An output layer that is tied to the embedding.
        owners = {id(t): layer for layer in reversed(sources) for t in layer.tensors.values()}
        sources = [s for s in sources if any(owners[id(t)] is s for t in s.tensors.values())]
    if len(sources) != len(targets):
        raise InvalidValueError(
            f"The source has {len(sources)} layers to pair, and the target has {len(targets)}."
            f"\n  source: {'; '.join(map(_label, sources[:12]))}"
            f"\n  target: {'; '.join(map(_label, targets[:12]))}"
            "\nPair the others' parameters with rules=."
        )
    free = [dict(enumerate(sources)), dict(enumerate(targets))]
    twins: dict[int, Layer] = {}
    longest = max((layer.name.count(".") + 1 for layer in sources), default=0)
    for length in range(longest, 0, -1):
        ours, theirs = (_by_ending(side, length) for side in free)
        for stem in ours.keys() & theirs.keys():
            for source, target in _pair_group(ours[stem], theirs[stem]):
                del free[0][source]
                twins[source] = free[1].pop(target)
    twins |= zip(free[0], free[1].values(), strict=True)
    return [(layer, twins[position]) for position, layer in enumerate(sources)]


def _by_ending(layers: Mapping[int, Layer], length: int) -> dict[str, list[tuple[str, int]]]:
    """The last `length` parts of each layer's name, and its position, grouped without numbers.

    Frameworks number the layers of one stack differently: 0, 2, 4 in torch may be 0, 1, 2.
    """
    groups: dict[str, list[tuple[str, int]]] = {}
    for position, layer in layers.items():
        ending = ".".join(layer.name.split(".")[-length:])
        if (stem := re.sub(r"_?\d+", "", ending)).strip("."):
            groups.setdefault(stem, []).append((ending, position))
    return groups


def _pair_group(
    ours: Sequence[tuple[str, int]], theirs: Sequence[tuple[str, int]]
) -> Iterator[tuple[int, int]]:
    """Pair layers whose names differ at most in their numbers, where that is unambiguous."""
    counts = [Counter(name for name, _ in side) for side in (ours, theirs)]
    common = {name for name, count in counts[0].items() if counts[1][name] == count}
    if any(side.keys() == common for side in counts):  # The numbers agree too.
        ours, theirs = (sorted(x for x in side if x[0] in common) for side in (ours, theirs))
    if len(ours) == len(theirs):
        yield from ((one[1], other[1]) for one, other in zip(ours, theirs, strict=True))


def _channels_last(channels: int, array: Array) -> Array:
    """Reorder the last axis, which holds flattened (channel, position), to (position, channel)."""
    split_up = array.reshape(*array.shape[:-1], channels, -1)
    return split_up.swapaxes(-1, -2).reshape(array.shape)


def _link_layers(
    pairs: Sequence[tuple[Layer, Layer]], flattened: Collection[str] | None
) -> Iterator[Link]:
    channels = 0  # Those of the latest convolution, until a dense layer has consumed them.
    unused = set(flattened or ())
    for source, target in pairs:
        if source.kind != target.kind or source.tensors.keys() != target.tensors.keys():
            raise InvalidValueError(
                f"Cannot pair {_label(source)} with {_label(target)}. Define the layers in the "
                "same order or under the same names, or pair their parameters with rules=."
            )
        if source.epsilon and target.epsilon and not math.isclose(source.epsilon, target.epsilon):
            raise InvalidValueError(
                f"{source.name} has epsilon {source.epsilon:g}, and its twin {target.name} has "
                f"{target.epsilon:g}, so their outputs would differ. Build the twin with "
                f"epsilon={source.epsilon:g}."
            )
        shape = tuple(next(iter(source.tensors.values())).shape)
        reorder: list[Step] = []
        if source.kind in _WINDOWED:
            outputs = shape[0] if source.kind == "convolution" else shape[1]
            channels = outputs if target.channels_last else 0
        elif channels and shape and shape[-1] % channels == 0 and shape[-1] > channels:
            is_vector_norm = source.kind == "norm" and len(shape) == 1
            wanted = flattened is None or source.name in flattened
            if wanted and (source.kind == "dense" or is_vector_norm):
                reorder = [partial(_channels_last, channels)]
                unused.discard(source.name)
        channels = 0 if source.kind == "dense" else channels
        for role, tensor in source.tensors.items():
            steps = [] if source.kind == "dense" and role == "bias" else reorder
            if role == "weight" and target.convert:
                steps = [*steps, target.convert]
            yield Link(tensor, target.tensors[role], steps)
    if unused:
        raise InvalidValueError(
            f"flattened names {', '.join(sorted(unused))}, which is no dense layer or norm of the "
            "source that takes a multiple of the channels of the convolution before it."
        )


def _by_dotted_name(layers: Sequence[Layer], model: Any) -> dict[str, Any]:
    """A model's tensors under their names in a checkpoint, and as `layer.role`."""
    named = {join(layer.name, role): t for layer in layers for role, t in layer.tensors.items()}
    return named | dict(state_leaves(model))


def _link_rules(
    rules: Mapping[str, Target], sources: Mapping[str, Any], targets: Mapping[str, Any]
) -> Iterator[Link]:
    for key, rule in rules.items():
        move = parse_target(key, rule)
        for name, known, side in ((key, sources, "source"), (move.name, targets, "target")):
            if name is not None and name not in known:
                raise InvalidValueError(
                    f"rules names {name!r}, which the {side} lacks. It has: "
                    f"{', '.join(list(known)[:12])}{', ...' * (len(known) > 12)}."
                )
        steps: list[Step] = [move.function] if move.function else []
        if move.axes:
            steps = [partial(np.transpose, axes=move.axes)]
        yield Link(sources[key], None if move.name is None else targets[move.name], steps)


def link_models(
    source: Any, target: Any, rules: Mapping[str, Target], flattened: Collection[str] | None
) -> list[Link]:
    sources = source_layers(source) or ()
    targets = ask_frameworks(lambda part: part.layers(target))
    if not targets:
        raise InvalidTypeError(
            f"pair_models cannot load into this {type(target).__name__}. It takes an NNX module, "
            "a Linen module's variables, or a built Keras model."
        )
    named = _by_dotted_name(sources, source)
    links = list(_link_rules(rules, named, _by_dotted_name(targets, target)))
    ruled = {id(tensor) for link in links for tensor in link[:2]}

    def remaining(layers: Sequence[Layer]) -> Iterator[Layer]:
        for layer in layers:
            if tensors := {k: t for k, t in layer.tensors.items() if id(t) not in ruled}:
                yield layer._replace(tensors=tensors)

    links += _link_layers(
        _pair_layers(list(remaining(sources)), list(remaining(targets))), flattened
    )
    links = [link for link in links if link.target is not None]
    names = {id(tensor): name for name, tensor in named.items()}
    for link in links:
        wanted, given = tuple(link.target.shape), tuple(link.source.shape)
        try:
            shape = link.convert(np.zeros(given, np.float32)).shape
        except ValueError:
            shape = None
        if shape != wanted:
            raise InvalidValueError(
                f"{names[id(link.source)]} has shape {given}, which does not make its twin's "
                f"{wanted}. Define the layers in the same order or under the same names, or pair "
                "it with rules=."
            )
    return links
