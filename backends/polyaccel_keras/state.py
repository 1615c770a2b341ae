"""The state of Keras's objects.

A variable's path carries counters that depend on what else the process has built. So its key is
its position and its own name, such as `0.kernel`.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import keras

from polyaccel.plugin import errors
from polyaccel.plugin.state import AnyValue, LoadContext, SavedState, Stateful, TensorRef
from polyaccel_keras import own_state, private

_COUNTER = re.compile(r"_\d+$")


def _reference(variable: Any) -> TensorRef:
    return TensorRef(lambda: variable.value, variable.assign)


def _by_position(variables: Iterable[Any]) -> dict[str, TensorRef]:
    return {f"{i}.{_COUNTER.sub('', v.name)}": _reference(v) for i, v in enumerate(variables)}


def _shapes(variables: Iterable[Any]) -> str:
    return " ".join(str(list(v.shape)).replace(" ", "") for v in variables)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Make the optimizer's slots, within the scope of the tf.distribute strategy that it has."""
    strategy = getattr(optimizer.variables[0].value, "distribute_strategy", None)
    with nullcontext() if strategy is None else strategy.scope():
        optimizer.build(variables)


class VariableState(Stateful):
    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def state(self) -> TensorRef:
        return _reference(self._variable)


class VariablesState(Stateful):
    """A metric or a seed generator."""

    def __init__(self, owner: Any) -> None:
        self._variables = owner.variables if hasattr(owner, "variables") else [owner.state]

    def state(self) -> dict[str, TensorRef]:
        return _by_position(self._variables)


class LayerState(Stateful):
    """A model's weights, the seed state of its dropout, and what its layers keep beside those."""

    is_model = True

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._lacking: list[str] = []

    def _with_own_state(self) -> dict[str, Any]:
        layers = own_state.layers_with_own_state(self._layer)
        return {f"own_state_{index}": layer for index, layer in enumerate(layers)}

    def for_save(self, *, alone: bool) -> SavedState:
        taken = {key: own_state.take(layer) for key, layer in self._with_own_state().items()}
        tree = self.state() | {key: state for key, state in taken.items() if state}
        return SavedState(tree, {"own_state": True} if taken else None)

    def state(self) -> dict[str, Any]:
        weights = self._layer.weights
        known = set(map(id, weights))
        seeds = [variable for variable in self._layer.variables if id(variable) not in known]
        return _by_position(weights) | {f"seeds.{i}": _reference(v) for i, v in enumerate(seeds)}

    def frozen(self) -> list[str]:
        trained = set(map(id, self._layer.trainable_weights))
        for layer in private.all_layers(self._layer):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                trained |= set(map(id, layer.weights))
        weights = zip(_by_position(self._layer.weights), self._layer.weights, strict=True)
        return [key for key, weight in weights if id(weight) not in trained]

    def template(self, context: LoadContext) -> dict[str, Any]:
        saved = _first_keys(context)
        if not self._layer.built and not self._layer.weights and "0" in saved:
            raise errors.CheckpointMismatchError(
                "it has no weights yet. Call its build, or run one batch through it, first"
            )
        template = self.state()
        for key, layer in self._with_own_state().items():
            if key in saved:
                own_state.check_asset_names(context.tree.get(key, {}).get("assets", ()))
                template[key] = AnyValue(None)
            elif context.notes is None and own_state.has_any(layer):
                self._lacking.append(layer.name)
        return template

    def load(self, state: dict[str, Any]) -> None:
        for key, layer in self._with_own_state().items():
            own_state.restore(layer, state.get(key))
        if self._lacking:
            logging.getLogger("polyaccel").warning(
                "The checkpoint lacks what these layers keep beside their variables, such as a "
                "vocabulary, so they keep what they had: %s.",
                ", ".join(self._lacking),
            )


def _first_keys(context: LoadContext) -> set[str]:
    return {name.partition(".")[0] for name in context.saved()}


class OptimizerState(Stateful):
    """An optimizer's variables. A fresh one is built on the model that is loaded beside it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state(self) -> dict[str, Any]:
        optimizer = self._optimizer
        # The names of slots are made from their variables' paths.
        variables = {str(i): _reference(v) for i, v in enumerate(optimizer.variables)}
        built_for = _shapes(private.optimized_variables(optimizer)) if optimizer.built else None
        return {"variables": variables, "built_for": built_for}

    def template(self, context: LoadContext) -> dict[str, Any]:
        wanted = context.saved().get("built_for")
        if wanted is not None and not self._optimizer.built:
            build_optimizer(self._optimizer, self._find_variables(wanted, context.peers()))
        return self.state()

    def rename(self, key: str) -> str:
        """`fc.kernel.momentum` is the slot of that name, if exactly one slot's name ends so."""
        tail = "_" + key.replace(".", "_")
        fits = [i for i, v in enumerate(self._optimizer.variables) if f"_{v.name}".endswith(tail)]
        return f"variables.{fits[0]}" if len(fits) == 1 else key

    def _find_variables(self, wanted: str, peers: Sequence[Any]) -> list[Any]:
        layers = [peer for peer in peers if isinstance(peer, keras.Layer)]
        compiled = [m for m in layers if getattr(m, "optimizer", None) is self._optimizer]
        choices = [layer.trainable_variables for layer in compiled or layers]
        bare = [peer for peer in peers if getattr(peer, "trainable", 0) and hasattr(peer, "assign")]
        choices += [[v for choice in choices for v in choice] + bare, bare]
        fits = {tuple(map(id, c)): c for c in choices if _shapes(c) == wanted}
        if len(fits) != 1:
            raise errors.CheckpointMismatchError(
                f"it is not built, and {len(fits) or 'none'} of the models beside it have the "
                "shapes that it was saved for. Call its build(model.trainable_variables) first"
            )
        return list(fits.popitem()[1])


def adapter(cls: type) -> Callable[[Any], Stateful] | None:
    if issubclass(cls, keras.Layer):
        return LayerState
    if issubclass(cls, keras.Optimizer):
        return OptimizerState
    if issubclass(cls, keras.Variable):
        return VariableState
    return VariablesState if issubclass(cls, keras.Metric | keras.random.SeedGenerator) else None
