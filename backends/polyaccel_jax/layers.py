"""Flax's common layers and optax's Adam, for pairing a model with its twin in torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyaccel.plugin import Array
from polyaccel.plugin.files import Adam, Layer, Layers, dense_kernel, window_first
from polyaccel_jax.models import is_nnx, named_leaves
from polyaccel_keras import keras_layers

_ROLES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "var": "variance"}
# Layers whose arrays have the usual names, but other axes.
_UNUSUAL = ("LinearGeneral", "Einsum")


def _flipped(weight: Array) -> Array:
    """Unless told to transpose its kernel, Flax's ConvTranspose slides it the other way."""
    return np.flip(window_first(weight).swapaxes(-1, -2), tuple(range(weight.ndim - 2)))


def _describe(name: str, arrays: Mapping[str, Any], module: Any, label: str) -> Layer:
    """A layer, known by the names of its arrays. `label` is its class's name or Linen's."""
    tensors = {_ROLES.get(key, key): array for key, array in arrays.items()}
    if arrays.keys() == {"embedding"}:
        return Layer(name, "embedding", tensors)
    if arrays.keys() <= {"scale", "bias", "mean", "var"} and arrays.keys() != {"bias"}:
        return Layer(name, "norm", tensors, epsilon=getattr(module, "epsilon", None))
    if "kernel" not in arrays or arrays.keys() - {"kernel", "bias"} or label.startswith(_UNUSUAL):
        return Layer(name, "other", arrays)
    if len(arrays["kernel"].shape) == 2:
        return Layer(name, "dense", tensors, dense_kernel)
    if label.startswith("ConvTranspose"):
        convert = window_first if getattr(module, "transpose_kernel", False) else _flipped
        return Layer(name, "transposed convolution", tensors, convert, channels_last=True)
    return Layer(name, "convolution", tensors, window_first, channels_last=True)


def _nnx_layers(node: Any, name: str, seen: set[int]) -> Iterator[Layer]:
    nnx = sys.modules["flax.nnx"]
    children: Mapping[Any, Any]
    if isinstance(node, Mapping):
        children = node
    elif isinstance(node, Sequence) and not isinstance(node, str | bytes):
        children = dict(enumerate(node))
    else:
        children = vars(node) if is_nnx(node) else {}
    if not children or id(node) in seen:
        return
    seen.add(id(node))
    arrays = {
        str(key): child.get_raw_value()
        for key, child in children.items()
        if isinstance(child, nnx.Param | nnx.BatchStat) and child.get_raw_value() is not None
    }
    if arrays:
        yield _describe(name, arrays, node, type(node).__name__)
    for key, child in children.items():
        yield from _nnx_layers(child, f"{name}.{key}".lstrip("."), seen)


def _linen_layers(variables: Mapping[str, Any]) -> Iterator[Layer]:
    modules: dict[str, dict[str, Any]] = {}

    def visit(node: Mapping[str, Any], name: str) -> None:
        for key, child in node.items():
            if isinstance(child, Mapping):
                visit(child, f"{name}.{key}".lstrip("."))
            else:
                modules.setdefault(name, {})[key] = child

    visit(variables.get("params", variables), "")
    visit(variables.get("batch_stats", {}), "")
    for name, arrays in modules.items():
        yield _describe(name, arrays, None, name.rpartition(".")[2])


def _is_adam(node: object) -> bool:
    return getattr(node, "_fields", None) == ("count", "mu", "nu")


class JaxLayers(Layers):
    def layers(self, model: Any) -> Sequence[Layer] | None:
        if part := keras_layers(model):
            return part.layers(model)
        if is_nnx(model):
            return list(_nnx_layers(model, "", set()))
        return list(_linen_layers(model)) if isinstance(model, Mapping) else None

    def adam(self, optimizer: Any, target: Any = None) -> Adam | None:
        if target is None:
            return None
        if part := keras_layers(target):
            return part.adam(optimizer, target)
        states = list(filter(_is_adam, jax.tree.leaves(optimizer, _is_adam)))
        if not states:
            return None
        known = dict(named_leaves(target))
        names, firsts = zip(*(leaf for s in states for leaf in named_leaves(s.mu)), strict=True)
        seconds = [leaf for state in states for leaf in jax.tree.leaves(state.nu)]
        parameters = [known.get(name, known.get(f"params.{name}")) for name in names]
        leaves = named_leaves(optimizer)
        counts = [leaf for name, leaf in leaves if name.rpartition(".")[2] in ("count", "step")]
        return Adam(parameters, list(zip(firsts, seconds, strict=True)), counts)


LAYERS = JaxLayers()
