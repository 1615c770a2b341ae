"""Loads a .keras or .weights.h5 file into a model or an optimizer, by Keras's own walk of it.

A dry save tells which entry belongs to which variable. Once they are filled, Keras's own load
runs on the values, since a layer may do more with them than assign them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from polyaccel.plugin import errors
from polyaccel.plugin.files import Conversion, FileContext
from polyaccel.plugin.state import Stateful, TensorRef
from polyaccel_keras import own_state, private
from polyaccel_keras.state import build_optimizer

COMPILED_PARTS = ("optimizer", "metrics", "_metrics", "_compile_metrics", "_loss_tracker")
"""The attributes that only a compiled model has."""


class _Store(private.WeightStore):  # type: ignore[misc]
    """Keras's store of weights, over a dict of each object's entries."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: object = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})

    get = make

    def has_path(self, path: str) -> bool:
        return True


class _Weights(Stateful):
    def __init__(self, owner: Any, skipped: Sequence[Any], assets: Mapping[str, bytes]) -> None:
        own_state.check_asset_names(assets)
        self._assets = assets
        self._owner = owner
        self._skipped = skipped
        self._store = _Store()
        private.save_state(owner, self._store, None, "", set(map(id, skipped)))

    def state(self) -> dict[str, TensorRef]:
        state = {}
        for path, group in self._store.groups.items():
            for key, value in group.items():
                name = ".".join([*filter(None, path.split("/")), "vars", key])
                if isinstance(value, keras.Variable):
                    state[name] = TensorRef(partial(getattr, value, "value"), value.assign)
                else:
                    group[key] = np.asarray(keras.ops.convert_to_numpy(value))
                    state[name] = TensorRef(
                        partial(group.get, key), partial(group.__setitem__, key)
                    )
        return state

    def load(self, state: Any) -> None:
        skipped = set(map(id, self._skipped))
        with own_state.unpacked(self._assets) as folder:
            assets = private.AssetStore(folder, mode="r") if self._assets else None
            private.load_state(self._owner, self._store, assets, "", visited_saveables=skipped)


def _flat(tree: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in tree.items():
        if isinstance(child, dict):
            yield from _flat(child, f"{above}{key}.")
        else:
            yield f"{above}{key}", child


def build_for_peer(optimizer: Any, peers: Sequence[Any]) -> None:
    """Build it for the model that it was compiled with, or else for the only one beside it."""
    layers = [peer for peer in peers if isinstance(peer, keras.Layer)]
    models = [m for m in layers if getattr(m, "optimizer", None) is optimizer] or layers
    if len(models) != 1:
        raise errors.CheckpointMismatchError(
            "it is not built, and is not loaded beside one model. Call its "
            "build(model.trainable_variables) first"
        )
    build_optimizer(optimizer, models[0].trainable_variables)


def convert(owner: Any, saved: dict[str, Any], context: FileContext) -> Conversion | None:
    if not isinstance(owner, keras.Layer | keras.Optimizer):
        return None
    entries = dict(_flat(saved))
    skipped = []
    if isinstance(owner, keras.Optimizer):
        if not owner.built and len(entries) > len(owner.variables):
            build_for_peer(owner, context.peers())
    elif not owner.built and not owner.weights:
        raise errors.CheckpointMismatchError(
            "it has no weights yet. Call its build, or run one batch through it, first"
        )
    elif (optimizer := getattr(owner, "optimizer", None)) is not None:
        count = sum(name.startswith("optimizer.") for name in entries)
        if count > len(optimizer.variables) and not optimizer.built:
            build_for_peer(optimizer, [owner])
        elif not count or (count < len(optimizer.variables) and count <= 2):
            skipped.append(optimizer)  # It was saved before its first step, or not at all.
    adapter = _Weights(owner, skipped, context.read_assets())
    own = adapter.state().keys()
    has_optimizer = any(name.startswith("optimizer.") for name in own)
    # Only one of the two models may have been compiled.
    loose = tuple(
        f"{part}." for part in COMPILED_PARTS if not (part == "optimizer" and has_optimizer)
    )
    kept = {
        name: leaf for name, leaf in entries.items() if name in own or not name.startswith(loose)
    }
    return Conversion(kept, [name for name in own if name.startswith(loose)], adapter)
