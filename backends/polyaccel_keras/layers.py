"""Keras's common layers and its Adam, for pairing a model with its twin in torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from polyaccel.plugin import errors
from polyaccel.plugin.files import Adam, Layer, LayerKind, Layers, dense_kernel, window_first
from polyaccel_keras import private
from polyaccel_keras.state import build_optimizer

_L = keras.layers
_DEPTHWISE = (_L.DepthwiseConv1D, _L.DepthwiseConv2D)
_KINDS: dict[LayerKind, tuple[type, ...]] = {
    "dense": (_L.Dense,),
    "convolution": (_L.Conv1D, _L.Conv2D, _L.Conv3D, *_DEPTHWISE),
    "transposed convolution": (_L.Conv1DTranspose, _L.Conv2DTranspose, _L.Conv3DTranspose),
    "embedding": (_L.Embedding,),
    "norm": (
        _L.BatchNormalization,
        _L.LayerNormalization,
        _L.GroupNormalization,
        _L.RMSNormalization,
    ),
}
_ROLES = {
    **dict.fromkeys(("kernel", "embeddings", "gamma", "scale"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    "moving_mean": "mean",
    "moving_variance": "variance",
}


def _describe(name: str, layer: Any, weights: Sequence[Any], flattens_last: bool) -> Layer:
    kind: LayerKind = next((k for k, types in _KINDS.items() if isinstance(layer, types)), "other")
    if kind == "other" or any(weight.name not in _ROLES for weight in weights):
        return Layer(name, "other", {weight.name: weight.value for weight in weights})
    tensors = {_ROLES[weight.name]: weight.value for weight in weights}
    if kind in ("embedding", "norm"):
        return Layer(name, kind, tensors, epsilon=getattr(layer, "epsilon", None))
    if kind == "dense":
        return Layer(name, kind, tensors, dense_kernel)
    shape, last = tuple(layer.kernel.shape), flattens_last or layer.data_format == "channels_last"
    if isinstance(layer, _DEPTHWISE):  # Its last two axes are the input and the multiplier.
        return Layer(name, kind, tensors, lambda w: window_first(w).reshape(shape), last)
    return Layer(name, kind, tensors, window_first, last)


class KerasLayers(Layers):
    def layers(self, model: Any) -> Sequence[Layer] | None:
        if not isinstance(model, keras.Layer):
            return None
        if not model.weights:
            raise errors.InvalidValueError(
                f"{model.name} has no weights yet. Call its build, or run a batch through it."
            )
        # Such a Flatten moves the channels last before it flattens.
        flattens_last = any(
            isinstance(layer, _L.Flatten) and layer.data_format == "channels_first"
            for layer in private.all_layers(model)
        )
        found: dict[int, Layer] = {}

        def visit(layer: Any, name: str) -> None:
            children = private.all_layers(layer, include_self=False, recursive=False)
            below = {id(weight) for child in children for weight in child.weights}
            if own := [weight for weight in layer.weights if id(weight) not in below]:
                found.setdefault(id(layer), _describe(name, layer, own, flattens_last))
            for child in children:
                visit(child, f"{name}.{child.name}".lstrip("."))

        visit(model, "")
        return list(found.values())

    def adam(self, optimizer: Any, target: Any = None) -> Adam | None:
        adam = getattr(optimizer, "inner_optimizer", optimizer)
        if target is None or not isinstance(adam, keras.optimizers.Adam) or adam.amsgrad:
            return None
        if not optimizer.built:
            build_optimizer(optimizer, target.trainable_variables)
        moments = zip(*private.adam_moments(adam), strict=True)
        return Adam(
            [weight.value for weight in private.optimized_variables(adam)],
            [(first.value, second.value) for first, second in moments],
            [private.step_counter(adam).value],
        )


LAYERS = KerasLayers()
