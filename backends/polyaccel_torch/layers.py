"""torch's common layers, for pairing a model with its twin in another framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from polyaccel.plugin.files import Adam, Layer, LayerKind, Layers
from polyaccel_keras import keras_layers

_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)
_KINDS: dict[LayerKind, tuple[type, ...]] = {
    "dense": (nn.Linear,),
    "convolution": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "transposed convolution": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "embedding": (nn.Embedding,),
    "norm": _NORMS,
}
_STATISTICS = {"running_mean": "mean", "running_var": "variance"}


def _describe(name: str, module: nn.Module) -> Layer:
    kind: LayerKind = next((k for k, types in _KINDS.items() if isinstance(module, types)), "other")
    tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
    if not tensors.keys() <= {"weight", "bias"}:  # As under weight normalisation.
        kind = "other"
    if kind == "norm":
        buffers = module.named_buffers(recurse=False)
        tensors |= {_STATISTICS[key]: buffer for key, buffer in buffers if key in _STATISTICS}
    return Layer(name, kind, tensors, epsilon=getattr(module, "eps", None))


class TorchLayers(Layers):
    def layers(self, model: Any) -> Sequence[Layer] | None:
        if part := keras_layers(model):
            return part.layers(model)
        if not isinstance(model, nn.Module):
            return None
        layers = (_describe(name, module) for name, module in model.named_modules())
        return [layer for layer in layers if layer.tensors]

    def adam(self, optimizer: Any, target: Any = None) -> Adam | None:
        if part := keras_layers(target):
            return part.adam(optimizer, target)
        if target is not None or not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return Adam([param for group in optimizer.param_groups for param in group["params"]])


LAYERS = TorchLayers()
