"""Kernels that are as right as the host's, but differ in their last bits, as real chips' do.

Each takes the host's op and host tensors. All are deterministic.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from polyaccel_simnpu.settings import Settings

# Reversing every operand of these reverses their results, and the order of their sums.
_SUMS = """
    addbmm addmm addmv baddbmm bmm dot mm mv
    linalg_vector_norm mean nansum prod std std_mean sum var var_mean mse_loss
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
"""
# These can be reversed only in their batch and channels: a stride may leave an edge unread.
_CONVOLUTIONS = "convolution convolution_backward"
_APPROXIMATE = """
    acos asin atan atan2 cos cosh elu erf erfc erfinv exp exp2 expm1 gelu gelu_backward log log10
    log1p log2 mish pow rsqrt sigmoid silu silu_backward sin sinh softplus tan tanh _softmax
"""
_SELECTIONS = "argmax argmin kthvalue max.dim min.dim sort.stable topk"
_STATISTICS = ("running_mean", "running_var")


def _named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    arguments = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _reversed_sums(op: Any, dims: int | None, /, *args: Any, **kwargs: Any) -> Any:
    def reverse(tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda t: t.flip(tuple(range(t.dim()))[:dims]), tree)

    operands = reverse(args)
    result = op(*operands, **kwargs)
    for argument, given, used in zip(op._schema.arguments, args, operands, strict=False):
        if argument.name in _STATISTICS and given is not None:
            given.copy_(reverse(used))
    return reverse(result)


def _approximate(compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Round float32 to two bits fewer: up to two ulps off, yet monotonic, and exact at 0 and 1."""
    result = compute(*args, **kwargs)
    if result.dtype is not torch.float32:
        return result
    rounded = ((result.view(torch.int32) + 2) & ~3).view(torch.float32)
    return result.copy_(rounded.where(rounded.isfinite() & result.isfinite(), result))


def _last_among_ties(op: Any, /, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    options = _named(op, (values, *args), kwargs)
    # torch's own formulas count on the first of equal integers, as in the argmax of a mask.
    if options.get("stable") or not values.dim() or not values.is_floating_point():
        return op(values, *args, **kwargs)
    dim = options["dim"]
    last = (values.numel() if dim is None else values.size(dim)) - 1
    result = op(values.flip(tuple(range(values.dim())) if dim is None else dim), *args, **kwargs)
    return (result[0], last - result[1]) if isinstance(result, tuple) else last - result


def _parallel_scan(op: Any, /, values: torch.Tensor, dim: int, **kwargs: Any) -> torch.Tensor:
    """A cumulative sum by doubling, in float32. The host adds one by one, in float64."""
    result: torch.Tensor = op(values, dim, **kwargs)
    if result.dtype is not torch.float32 or not values.dim():
        return result
    sums = result.copy_(values).movedim(dim, 0)
    for level in range((len(sums) - 1).bit_length()):
        sums[2**level :] += sums[: -(2**level)].clone()
    return result


def _other_kernel(op: Any) -> Callable[..., Any]:
    """The kernel for `op`: the op itself, unless it is one that chips differ in."""
    name = op.overloadpacket.__name__
    compute: Callable[..., Any] = op
    if op._schema.is_mutable and "batch_norm" not in name:
        return compute
    if name in _SUMS.split() and "out" not in op.__name__:
        compute = partial(_reversed_sums, op, None)
    elif name in _CONVOLUTIONS.split():
        compute = partial(_reversed_sums, op, 2)
    elif {name, op.__name__} & set(_SELECTIONS.split()):
        compute = partial(_last_among_ties, op)
    elif name == "cumsum":
        compute = partial(_parallel_scan, op)
    return partial(_approximate, compute) if name in _APPROXIMATE.split() else compute


def with_own_rounding(op: Any, settings: Settings) -> Callable[..., Any]:
    """`op`, computed in the other way whenever the settings ask for that."""
    other = _other_kernel(op)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (other if settings.own_rounding else op)(*args, **kwargs)

    return either
