"""The ops that torch expects of every accelerator, and has no CPU kernel for."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Any, h: Any, cell: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(x: Any, h: Any, state: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    x_reset, x_keep, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), new


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _merge_statistics(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The whole batch's statistics, from one row for each rank."""
    total = _wide(counts).sum()
    shares = (counts / total).view(-1, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (variance + eps).rsqrt()


def _normalise(x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float) -> Any:
    scale = invstd if weight is None else invstd * weight
    result = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool
) -> tuple[Tensor, ...]:
    dims, dtype = _all_but_channels(x), (mean if weight is None else weight).dtype
    plain, centred = _wide(grad).sum(dims), (grad * (x - _per_channel(mean, x))).sum(dims)
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(invstd.square() * centred_sum / total, x)
    centred = grad - _per_channel(plain_sum / total, x) - (x - _per_channel(mean, x)) * slope
    return (centred * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _through_host(op: Any, x: Tensor, **options: Any) -> Any:
    """For an op whose tolerances torch puts in float64 tensors."""
    options = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in options.items()}
    return op(x.cpu(), **options).to(x.device)


def _can_take_data(tensor: Tensor, other: Tensor) -> bool:
    return tensor.layout is other.layout and not (tensor.is_meta or other.is_meta)


def register_accelerator_ops() -> torch.library.Library:
    """Register the ops. They last for as long as the returned library is kept."""
    ops = torch.library.Library("aten", "IMPL")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        ops.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        ops.impl("_thnn_fused_gru_cell", _gru_cell, key)
        # So Module.to keeps each parameter, and with it tied weights and optimizers, as on CUDA.
        ops.impl("_has_compatible_shallow_copy_type", _can_take_data, key)
        for packet in (torch.ops.aten.linalg_pinv, torch.ops.aten.linalg_matrix_rank):
            for op in (packet.atol_rtol_float, packet.atol_rtol_tensor):
                ops.impl(op, partial(_through_host, op), key)
    # SyncBatchNorm's.
    ops.impl("batch_norm_stats", _batch_statistics, "PrivateUse1")
    ops.impl("batch_norm_gather_stats_with_counts", _merge_statistics, "PrivateUse1")
    ops.impl("batch_norm_elemt", _normalise, "PrivateUse1")
    ops.impl("batch_norm_backward_reduce", _gradient_sums, "PrivateUse1")
    ops.impl("batch_norm_backward_elemt", _input_gradient, "PrivateUse1")
    # Work is never queued, so no stream can still be reading a tensor.
    ops.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    return ops
