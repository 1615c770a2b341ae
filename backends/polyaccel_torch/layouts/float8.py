"""fp8 through torchao: a linear layer multiplies in fp8 wherever it would have used bf16.

torchao would put a new module in each layer's place. Here a layer keeps its class, its hooks and
its parameters, and only its `forward` changes. So plans, adapters, optimizers and checkpoints see
an ordinary model, and GPT-2's transposed layers can be served too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from polyaccel.plugin import DeviceSpec, errors
from polyaccel.plugin.precision import Fp8Use
from polyaccel_torch.attachments import attach
from polyaccel_torch.layouts.guarded import is_plain

# The kernels need both sides of a weight to be multiples of this.
_ALIGNMENT = 16


def convert(model: Any, row: DeviceSpec, pieces: int, use: Fp8Use) -> int:
    """As `Precision.convert_to_fp8`."""
    if find_spec("torchao") is None:
        raise errors.FrameworkUnavailableError(
            "POLYACCEL_PRECISION=fp8 needs torchao. Install it with: pip install 'polyaccel[fp8]'"
        )
    inner = _linear_layers(model)[1:-1] if isinstance(model, nn.Module) else []
    chosen = [layer for layer in inner if _fits(layer, pieces)]
    recipe = _Float8(use, emulate=row.is_host)
    for layer in chosen:
        if "forward" not in vars(layer):
            attach(layer, "polyaccel_fp8", recipe)
            attach(layer, "forward", MethodType(_forward, layer))
    return len(chosen)


def _is_transposed(layer: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer whose weight has the input's axis first."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return conv1d is not None and type(layer).forward is conv1d.forward


def _linear_layers(model: nn.Module) -> list[nn.Module]:
    """In the model's order, without PEFT's adapters, which are too thin to gain anything."""
    adapters = {
        layer
        for module in model.modules()
        for name, child in module.named_children()
        if name in getattr(type(module), "adapter_layer_names", ())
        for layer in child.modules()
    }
    layers = (m for m in model.modules() if isinstance(m, nn.Linear) or _is_transposed(m))
    return [layer for layer in layers if layer not in adapters]


def _fits(layer: Any, pieces: int) -> bool:
    """A layer that computes in a way of its own, as a quantised one does, is left to it."""
    is_ordinary = type(layer).forward is nn.Linear.forward or _is_transposed(layer)
    if not is_ordinary or ("forward" in vars(layer) and "polyaccel_fp8" not in vars(layer)):
        return False
    weight = layer.weight
    if not is_plain(weight) or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    return all(size and size % (_ALIGNMENT * pieces) == 0 for size in weight.shape)


class _Float8:
    """torchao's recipe with one scale for each tensor, found at each call. Layers share it."""

    def __init__(self, use: Fp8Use, emulate: bool) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

        # A weight's gradient sums over the tokens, and their number need not be aligned.
        self._config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
        # This call also keeps inductor from a Triton fault that puts NaNs into fp8 tensors.
        sample = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=self._config)
        self._kernels = sample.linear_mm_config
        self._matmul, self._use = matmul_with_hp_or_float8_args, use

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        # An empty batch, as of an expert that got no token, has no scale.
        if dtype is not torch.bfloat16 or not x.numel():
            plain: Tensor = type(layer).forward(layer, x)
            _before_backward(plain, self._use.require)
            return plain
        self._use.note()
        weight = layer.weight.to(dtype)  # Rounded as a sharded one is, when it is gathered.
        matrix = weight.t() if isinstance(layer, nn.Linear) else weight
        output: Tensor = self._matmul.apply(x.to(dtype), matrix, self._kernels, self._config)
        _before_backward(output, _refuse_second_order)
        if layer.bias is not None:
            output = output + layer.bias.to(dtype)
        elif output.requires_grad:  # It is a view, on which autograd refuses an op in place.
            output = output.clone()
        return output


def _forward(layer: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
    """Bound as a method: torch.compile would compile each block anew for a callable object."""
    return layer.polyaccel_fp8.forward(layer, *args, *kwargs.values())


def _before_backward(output: Tensor, check: Callable[[], None]) -> None:
    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(lambda _: check())


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise errors.UnsupportedError(
            "A layer in fp8 has no second derivative, which create_graph=True asks for. Run that "
            'forward pass under polyaccel.autocast("fp32"), or set POLYACCEL_PRECISION=bf16.'
        )
