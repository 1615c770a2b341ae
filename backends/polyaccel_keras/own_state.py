"""What Keras layers keep beside their variables: vocabularies, bins, and whatever they save."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import keras
import numpy as np

from polyaccel.plugin import errors
from polyaccel_keras import private

_METHODS = ("save_own_variables", "load_own_variables", "save_assets", "finalize_state")


def _is_own(layer: Any, method: str) -> bool:
    """Keras's other layers override these only to lay out their variables differently."""
    module = getattr(getattr(type(layer), method, None), "__module__", None) or "keras."
    return not module.startswith("keras.") or ".preprocessing." in module


def layers_with_own_state(model: Any) -> list[Any]:
    layers = dict.fromkeys(private.all_layers(model))
    return [layer for layer in layers if any(_is_own(layer, method) for method in _METHODS)]


def _array(value: Any) -> Any:
    array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
    return array.tolist() if array.dtype.hasobject else array


def _is_empty_lookup(layer: Any) -> bool:
    layers = keras.layers
    is_lookup = isinstance(
        layer, layers.StringLookup | layers.IntegerLookup | layers.TextVectorization
    )
    return is_lookup and not layer.get_vocabulary(include_special_tokens=False)


def take(layer: Any) -> dict[str, Any]:
    """What the layer would put in a `.keras` file, less its variables. Empty if that is nothing."""
    if _is_empty_lookup(layer):  # Keras can neither save nor load one.
        return {}
    store: dict[str, Any] = {}
    if _is_own(layer, "save_own_variables"):
        layer.save_own_variables(store)
    places = {id(variable): index for index, variable in enumerate(layer.variables)}
    state: dict[str, Any] = {
        "variables": {key: places[id(v)] for key, v in store.items() if id(v) in places},
        "values": {key: _array(v) for key, v in store.items() if id(v) not in places},
    }
    if _is_own(layer, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
            state["assets"] = {
                f.relative_to(folder).as_posix(): np.fromfile(f, "u1") for f in files
            }
    if isinstance(layer, keras.layers.Discretization) and layer.num_bins is not None:
        # Keras keeps these in the model's config.
        state["attributes"] = {"summary": layer.summary, "bin_boundaries": layer.bin_boundaries}
    return {key: value for key, value in state.items() if value}


def has_any(layer: Any) -> bool:
    try:
        return _is_empty_lookup(layer) or bool(take(layer).keys() - {"variables"})
    except Exception:  # A layer that was never adapted may have nothing to give yet.
        return True


def check_asset_names(names: Iterable[str]) -> None:
    for name in names:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or "\\" in name:
            raise errors.CheckpointMismatchError(f"its asset {name!r} would leave its folder")


@contextmanager
def unpacked(assets: Mapping[str, Any]) -> Iterator[str]:
    """Yield a temporary folder that holds these files' bytes."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in assets.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(bytes(data))
        yield folder


def restore(layer: Any, saved: dict[str, Any] | None) -> None:
    """Call it once the variables are loaded. `saved` is None if the checkpoint has nothing."""
    store: dict[str, Any] = {}
    own_store = _is_own(layer, "save_own_variables")
    if not own_store:
        layer.save_own_variables(store)
    elif saved is not None:
        store = {key: layer.variables[at] for key, at in saved.get("variables", {}).items()}
        store |= saved.get("values", {})
    if _is_own(layer, "load_own_variables") and (saved is not None or not own_store):
        layer.load_own_variables({key: np.asarray(_array(v)) for key, v in store.items()})
    if saved and "assets" in saved:
        with unpacked(saved["assets"]) as folder:
            layer.load_assets(folder)
    if saved and isinstance(layer, keras.layers.Discretization) and "attributes" in saved:
        layer.summary = saved["attributes"]["summary"]
        layer.bin_boundaries = saved["attributes"]["bin_boundaries"]
    # Keras's own layers have finalised themselves by now, as they do for Keras's files.
    finalize = getattr(layer, "finalize_state", None)
    if finalize is not None and not finalize.__module__.startswith("keras."):
        finalize()
