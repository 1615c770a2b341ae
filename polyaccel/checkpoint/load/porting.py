"""`pair_models`: the mapping that loads a torch checkpoint into the same model in Flax or Keras."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyaccel.checkpoint.format.source import NOT_STORED, named_leaves
from polyaccel.checkpoint.load.mapping import ReadyMapping, Target, transform
from polyaccel.checkpoint.load.pairing import ABSENT, pair
from polyaccel.checkpoint.load.renames import Renames
from polyaccel.checkpoint.load.twins import (
    Link,
    Step,
    ask_frameworks,
    link_models,
    source_layers,
    state_leaves,
)
from polyaccel.checkpoint.state.kinds import StatefulKind, TensorKind, kind_of
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError, InvalidValueError


def _names_by_id(value: Any) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name, leaf in state_leaves(value):
        names.setdefault(id(leaf), []).append(name)
    return names


def _source_parameters(optimizer: Any) -> Sequence[Any] | None:
    adam = ask_frameworks(lambda part: part.adam(optimizer))
    return None if adam is None else adam.parameters


class _Entry(NamedTuple):
    """Where one of the target's tensors comes from: the first of `names` that was saved."""

    names: Sequence[str]
    convert: Step


class _Part(NamedTuple):
    """How one saved object fills one of the target's."""

    source: Any
    target: Any
    entries: Mapping[str, _Entry]
    is_optimizer: bool

    def rewrite(self, saved: Any) -> dict[str, Any]:
        leaves = dict(named_leaves(saved))
        if isinstance(kind := kind_of(self.source), StatefulKind):
            rename = kind.adapt(self.source).rename
            leaves = {rename(name): leaf for name, leaf in leaves.items()}
        if self.is_optimizer and any(n.startswith("state.") for n in leaves):
            slots = {name.rpartition(".")[2] for name in leaves if name.startswith("state.")}
            if slots != {"step", "exp_avg", "exp_avg_sq"}:
                raise CheckpointMismatchError(
                    f"The saved optimizer keeps {', '.join(sorted(slots))}, which is not the state "
                    "of Adam or AdamW without amsgrad. Pair the models alone."
                )
        result = {}
        for name, leaf in state_leaves(self.target):
            names, convert = self.entries.get(name, ((), None))
            found = next((one for one in names if one in leaves), None)
            if found is not None and convert is not None:
                result[name] = transform(leaves[found], found, convert)
            elif names and not self.is_optimizer:  # Adam has no state before the first gradient.
                raise CheckpointMismatchError(
                    f"The checkpoint has no {names[0]}, so it is not of the source model. Its "
                    f"names start with: {', '.join(list(leaves)[:4])}. Give pair_models the "
                    "source under the same keys as the checkpoint has."
                )
            else:
                result[name] = NOT_STORED if isinstance(kind_of(leaf), TensorKind) else leaf
        if self.is_optimizer:
            return result
        known = {name for name, _ in state_leaves(self.source)}
        return {name: leaf for name, leaf in leaves.items() if name not in known} | result


def _model_part(source: Any, target: Any, links: Sequence[Link]) -> _Part:
    saved, wanted = _names_by_id(source), _names_by_id(target)
    entries = {
        name: _Entry(saved[id(link.source)], link.convert)
        for link in links
        for name in wanted[id(link.target)]
    }
    return _Part(source, target, entries, is_optimizer=False)


def _optimizer_part(
    source: Any, target: Any, models: Sequence[tuple[Any, Sequence[Link]]]
) -> _Part:
    parameters = _source_parameters(source) or ()
    index = {id(parameter): position for position, parameter in enumerate(parameters)}
    owners = [pair for pair in models if any(id(link.source) in index for link in pair[1])]
    if len(owners) != 1:
        raise InvalidValueError(
            f"The source's {type(source).__name__} must train one of the models that are given "
            f"beside it, and trains {len(owners)}."
        )
    [(model, links)] = owners
    adam = ask_frameworks(lambda part: part.adam(target, model))
    if adam is None:
        raise InvalidTypeError(
            f"This {type(target).__name__} holds no state of Adam or AdamW, the only optimizers "
            "that pair_models carries over. Pair the models alone."
        )
    by_target = {id(link.target): link for link in links if id(link.source) in index}
    wanted = _names_by_id(target)
    steps = _Entry([f"state.{position}.step" for position in index.values()], np.asarray)
    entries = {name: steps for count in adam.counts for name in wanted[id(count)]}
    for parameter, moments in zip(adam.parameters, adam.moments, strict=True):
        if link := by_target.get(id(parameter)):
            for slot, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True):
                entry = _Entry([f"state.{index[id(link.source)]}.{slot}"], link.convert)
                entries |= dict.fromkeys(wanted[id(moment)], entry)
    return _Part(source, target, entries, is_optimizer=True)


class _PairedMapping(ReadyMapping):
    def __init__(self, parts: dict[Any, _Part]) -> None:
        self._parts = parts

    def rewrite(self, tree: Any, renames: Renames) -> Any:
        renames.converted = ["" if key is None else str(key) for key in self._parts]
        if None in self._parts:
            return self._parts[None].rewrite(tree)
        found, rest = pair(list(self._parts), tree)
        for (key, part), saved in zip(self._parts.items(), found, strict=True):
            if saved is not ABSENT:
                rest[key] = part.rewrite(saved)
        return rest


def pair_models(
    source: Any,
    target: Any,
    *,
    rules: Mapping[str, Target] | None = None,
    flattened: Collection[str] | None = None,
) -> ReadyMapping:
    """The `mapping` with which `load_checkpoint` fills `target` from a checkpoint of `source`.

    Dense layers, convolutions, embeddings and norms are paired by name where both models have
    that name, and the rest in the order of their definition. The source's values are not read.

    Args:
        source: A torch module; or a dict of modules and optimizers, with the checkpoint's keys.
        target: Its twin: an NNX module, Linen variables or a Keras model; or a dict of those and
            their optimizers, with the same keys.
        rules: For the parameters of other layers, by name: the name in the target, alone or with
            an order of axes or a function of the array; or None to drop it.
        flattened: The source's layers that read a convolution's flattened output, whose inputs
            are reordered. By default, those up to the first dense layer after a convolution that
            take a multiple of its channels.
    """
    if isinstance(flattened, str):
        raise InvalidTypeError(f"flattened is a list of names. Write [{flattened!r}].")
    if not isinstance(source, Mapping):
        source, target = {None: source}, {None: target}
    elif not isinstance(target, Mapping) or source.keys() - target.keys():
        raise InvalidValueError(
            f"The target must be a dict with the source's keys, {list(source)}."
        )
    parts, models = {}, []
    optimizers = [k for k, v in source.items() if _source_parameters(v) is not None]
    keys = [key for key in source if key not in optimizers]
    if len(keys) > 1 and (rules or flattened):
        raise InvalidValueError("rules and flattened name one model's layers. Pair each in turn.")
    for key in keys:
        if not source_layers(source[key]):
            raise InvalidTypeError(
                f"pair_models starts from torch modules that have parameters, and their "
                f"optimizers, not from this {type(source[key]).__name__}."
            )
        links = link_models(source[key], target[key], rules or {}, flattened)
        parts[key] = _model_part(source[key], target[key], links)
        models.append((target[key], links))
    for key in optimizers:
        parts[key] = _optimizer_part(source[key], target[key], models)
    return _PairedMapping(parts)
