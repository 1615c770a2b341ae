"""Norms, clipping and differentiation on torch's tensors: dense, sparse and sharded."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

from polyaccel.plugin import DeviceSpec
from polyaccel.plugin.gradients import Axes, Differentiated, Gradients, Kind, Reduction, Tensor
from polyaccel_torch import fused, private, shards
from polyaccel_torch.fused.device import DTYPES, Shards

# With a thousand small gradients, a loop in Python over them costs as much as their norm.
_REQUIRES_GRAD, _LAYOUT, _IS_CPU = map(attrgetter, ("requires_grad", "layout", "is_cpu"))
_DTYPE = attrgetter("dtype")
_PLAIN = {torch.Tensor, torch.strided}
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


def _widen(x: Tensor) -> Tensor:
    if x.dtype == torch.complex32:
        return x.to(torch.complex64)
    return x.float() if x.dtype.itemsize < 4 else x


def _to(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    # In this order the cast happens on the CPU, if either side is: a device may lack float64.
    return x.to(dtype).to(device) if x.is_cpu else x.to(device).to(dtype)


def _is_canonical(grad: Tensor) -> bool:
    if shards.is_dtensor(grad):
        return not any(placement.is_partial() for placement in grad.placements)
    return not grad.is_sparse or bool(grad.is_coalesced())


def stored_values(grad: Tensor) -> Tensor:
    """The elements that this process stores of any gradient, to be changed in place."""
    return private.sparse_values(grad) if grad.is_sparse else GRADIENTS.values(grad)


def _shards_of(grads: Sequence[Tensor]) -> Shards:
    alike = shards.are_split_alike(grads)
    listed = grads[:1] if alike else grads
    return Shards(lambda vector, op: shards.reduce_across(vector, listed, op), alike)


def _clip_on_device(
    values: Sequence[Tensor],
    dtypes: set[torch.dtype],
    limit: float,
    p: float,
    in_place: bool,
    row: DeviceSpec,
    split: Shards | None,
) -> tuple[Sequence[Tensor], Tensor] | None:
    has_float64 = row.supports("float64", values[0].device.index or 0)
    if getattr(row, "triton", False) and has_float64 and p == 2 and (in_place or limit == math.inf):
        norm = fused.clip_with_triton(values, dtypes, limit, split)
        if norm is not None:
            return values, norm
    amp_kernels = getattr(row, "amp_kernels", False)
    return fused.clip_on_device(values, dtypes, limit, p, in_place, has_float64, split, amp_kernels)


class TorchGradients(Gradients):
    def kind(self, leaf: Any) -> Kind:
        if not isinstance(leaf, torch.Tensor):
            return "other"
        if leaf.is_floating_point():
            return "real"
        return "complex" if leaf.is_complex() else "other"

    def magnitude(self, x: Tensor) -> Tensor:
        return _widen(x).abs()

    def multiply(self, x: Tensor, *factors: Tensor) -> Tensor:
        product = _widen(x)
        double = product.dtype in (torch.float64, torch.complex128)
        for factor in factors:
            product = product * _to(factor, x.device, torch.float64 if double else torch.float32)
        return product.to(x.dtype)

    def convert(self, x: Tensor | float, like: Tensor) -> Tensor:
        if isinstance(x, torch.Tensor):
            return _to(x, like.device, like.dtype)
        # Made on the device, since a copy from the host waits; and `full` refuses to overflow.
        return torch.ones((), dtype=like.dtype, device=like.device) * x

    def reduce(self, x: Tensor, op: Reduction, axes: Axes = None) -> Tensor:
        if op == "sum" or x.numel() == 0:
            return x.sum() if axes is None else x.sum(axes, keepdim=True)
        # On torch_xla, `amax()` without axes reduces nothing.
        return x.max() if axes is None else x.amax(axes, keepdim=True)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(condition.to(y.device), x, y)

    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        home = next((x for x in scalars if self.is_double(x)), scalars[0])
        return torch.stack([_to(x, home.device, home.dtype) for x in scalars])

    def is_double(self, x: Tensor) -> bool:
        return bool(x.dtype == torch.float64)

    def is_traced(self, x: Tensor) -> bool:
        return torch.compiler.is_compiling() or private.in_functorch_transform()

    def unit_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank))

    def differentiate(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        if self.is_traced(inputs[0]):
            return self._differentiate_traced(fn, inputs)
        nested = _nesting.depth > 0
        _nesting.depth += 1
        try:
            with torch.enable_grad():
                given = [self._watch(x, nested) for x in inputs]
                value, aux = fn(given)
                if value.requires_grad:
                    grads = torch.autograd.grad(
                        value, given, create_graph=nested, materialize_grads=True
                    )
                else:
                    grads = tuple(torch.zeros_like(x) for x in given)
        finally:
            _nesting.depth -= 1
        if not nested:
            value, aux, grads = private.tree_map_only(
                torch.Tensor, torch.Tensor.detach, (value, aux, grads)
            )
        return Differentiated(value, aux, grads)

    def _watch(self, x: Tensor, nested: bool) -> Tensor:
        # A parameter is watched itself, since the function may reach it through its module.
        if isinstance(x, torch.nn.Parameter) and x.requires_grad:
            return x
        return x.view_as(x) if nested and x.requires_grad else x.detach().requires_grad_()

    def _differentiate_traced(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        # torch.func takes only tensors as aux, and None is what a function without one gives.
        def wrapped(given: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
            value, aux = fn(given)
            return value, [] if aux is None else [aux]

        grads, (value, aux) = torch.func.grad_and_value(wrapped, has_aux=True)(list(inputs))
        return Differentiated(value, aux[0] if aux else None, grads)

    def canonical(self, grad: Tensor) -> Tensor:
        if shards.is_dtensor(grad):
            return grad if _is_canonical(grad) else shards.settle(grad)
        return grad.coalesce() if grad.is_sparse else grad

    def values(self, grad: Tensor) -> Tensor:
        if shards.is_dtensor(grad):
            return grad.to_local()
        return grad if grad.layout == torch.strided else grad.values()

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        if shards.is_dtensor(grad):
            return shards.from_local(grad, values)
        if grad.layout == torch.strided:
            return values
        if grad.is_sparse:
            return torch.sparse_coo_tensor(
                grad.indices(), values, grad.shape, is_coalesced=True, check_invariants=False
            )
        if grad.layout in _ROW_COMPRESSED:
            indices = grad.crow_indices(), grad.col_indices()
        else:
            indices = grad.ccol_indices(), grad.row_indices()
        return torch.sparse_compressed_tensor(
            *indices, values, grad.shape, layout=grad.layout, check_invariants=False
        )

    def whole(self, grad: Tensor) -> Tensor:
        if isinstance(grad, torch.nn.Parameter):
            grad = grad.detach()
        if shards.is_dtensor(grad):
            return grad.full_tensor()
        return grad if grad.layout == torch.strided else grad.to_dense()

    def with_whole(self, grad: Tensor, whole: Tensor) -> Tensor:
        if shards.is_dtensor(grad):
            return shards.from_whole(grad, whole)
        return whole if grad.layout == torch.strided else whole.sparse_mask(grad)

    def across_shards(self, vector: Tensor, grads: Sequence[Tensor], op: Reduction) -> Tensor:
        return shards.reduce_across(vector, grads, op)

    def parameters(self, leaf: object) -> Sequence[Tensor] | None:
        if isinstance(leaf, torch.Tensor):
            return [leaf] if isinstance(leaf, torch.nn.Parameter) else None
        if isinstance(leaf, torch.nn.Module):
            return list(leaf.parameters())
        if isinstance(leaf, torch.optim.Optimizer):
            return [parameter for group in leaf.param_groups for parameter in group["params"]]
        return leaf if type(leaf) is list and set(map(type, leaf)) == {torch.nn.Parameter} else None

    def parameter_names(self, leaf: object) -> Sequence[tuple[object, ...]]:
        if isinstance(leaf, torch.nn.Module):
            return [(name,) for name, _ in leaf.named_parameters()]
        if hasattr(leaf, "param_groups"):
            return [
                (group["param_names"][i],) if "param_names" in group else ("param_groups", g, i)
                for g, group in enumerate(leaf.param_groups)
                for i in range(len(group["params"]))
            ]
        return [()]

    def holds_grad(self, tensor: Tensor) -> bool:
        # Reading `.grad` of any other tensor warns.
        if tensor.is_leaf or (not torch.compiler.is_compiling() and tensor.retains_grad):
            return tensor.grad is not None
        return False

    def assign(self, parameter: Tensor, grad: Tensor) -> Tensor:
        old = parameter.grad
        if old.layout != torch.strided or (
            shards.is_dtensor(old) and old.placements != grad.placements
        ):
            parameter.grad = grad
            return grad
        # Into the same memory, which DDP's buckets and CUDA graphs may point at.
        with torch.no_grad():
            return old.copy_(grad)

    def own_clip(self, owner: object) -> Callable[[float, float], Tensor] | None:
        clip = getattr(owner, "clip_grad_norm_", None) or getattr(owner, "clip_grad_norm", None)
        if not callable(clip):
            return None
        # Some of these methods take no norm_type.
        return lambda limit, p: torch.as_tensor(clip(limit) if p == 2 else clip(limit, norm_type=p))

    def quick_clip(
        self,
        grads: Sequence[Tensor],
        threshold: float,
        norm_type: float,
        in_place: bool,
        row_of: Callable[[Tensor], DeviceSpec],
    ) -> tuple[Sequence[Tensor], Tensor] | None:
        if self.is_traced(grads[0]):
            return None
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, grads)):
            return None
        dtypes = set(map(_DTYPE, grads))
        if not dtypes <= DTYPES and any(d.itemsize == 1 or d is torch.complex32 for d in dtypes):
            return None  # The fused kernels cannot widen these.
        dense = {*map(type, grads), *map(_LAYOUT, grads)} == _PLAIN
        if not dense and not all(map(_is_canonical, grads)):
            return None
        sharded = not dense and any(map(shards.is_dtensor, grads))
        values = grads if dense else [self.values(grad) for grad in grads]

        split = _shards_of(grads) if sharded else None
        if (not split or (split.alike and dtypes <= DTYPES)) and all(map(_IS_CPU, values)):
            reduce = split.reduce if split else None
            result = fused.clip_on_host(values, threshold, norm_type, in_place, reduce)
        else:
            result = _clip_on_device(
                values, dtypes, threshold, norm_type, in_place, row_of(values[0]), split
            )
        if result is None or dense:
            return result
        scaled, norm = result
        if scaled is values:
            return grads, norm
        return [self.with_values(grad, x) for grad, x in zip(grads, scaled, strict=True)], norm


GRADIENTS = TorchGradients()
