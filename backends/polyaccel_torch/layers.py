"""torch's common layers, for pairing a model with its twin in another framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from polyaccel.plugin.layers import Adam, Kind, Layer, Layers
from polyaccel_keras import keras_layers

_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)
_KINDS: dict[Kind, tuple[type, ...]] = {
    "dense": (nn.Linear,),
    "convolution": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "transposed convolution": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "embedding": (nn.Embedding,),
    "norm": _NORMS,
}
_STATISTICS = {"running_mean": "mean", "running_var": "variance"}


def _describe(name: str, module: nn.Module) -> Layer:
    kind: Kind = next((k for k, types in _KINDS.items() if isinstance(module, types)), "other")
    tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
    if not tensors.keys() <= {"weight", "bias"}:  # As under weight normalisation.
        kind = "other"
    if kind == "norm":
        buffers = module.named_buffers(recurse=False)
        tensors |= {_STATISTICS[key]: buffer for key, buffer in buffers if key in _STATISTICS}
    return Layer(name, kind, tensors, epsilon=getattr(module, "eps", None))


class TorchLayers(Layers):
    def source_layers(self, model: Any) -> Sequence[Layer] | None:
        if not isinstance(model, nn.Module) or keras_layers(model):
            return None
        layers = (_describe(name, module) for name, module in model.named_modules())
        return [layer for layer in layers if layer.tensors]

    def source_parameters(self, optimizer: Any) -> Sequence[Any] | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def target_layers(self, model: Any) -> Sequence[Layer] | None:
        part = keras_layers(model)
        return part.target_layers(model) if part else None

    def target_adam(self, optimizer: Any, model: Any) -> Adam | None:
        part = keras_layers(model)
        return part.target_adam(optimizer, model) if part else None


LAYERS = TorchLayers()
