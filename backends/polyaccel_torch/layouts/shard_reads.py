"""The rule of `stored.py`, for a sharded model's weights. All ranks must run such an op.

A rank may index or scale a weight in its own way, so an op mostly gets the whole weight. What stays
sharded is a penalty's ops, which gather only their sums, and an optimizer's or an EMA's arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from polyaccel.plugin import errors
from polyaccel_torch import private, shards
from polyaccel_torch.stored import (
    DIFFERENTIATION,
    HostTensor,
    Stored,
    gives_stored,
    name_of,
    tensors_in,
    with_brought,
    written_by,
)

# What an optimizer asks of each parameter, several times in a step.
_ATTRIBUTES = ("requires_grad", "dtype", "device", "shape", "layout", "is_sparse")
_QUICK = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}
_QUICK |= {torch.is_complex, Tensor.is_complex}
_GRAD: Any = Tensor.grad
# Even of a scalar. A script may write to them, and autograd finds a leaf's node by `view_as`.
_GIVE_SHARDS = {"data", "detach", "view_as"}
_PENALTIES = {"abs", "square", "pow", "__pow__", "sum", "mean", "norm", "linalg_vector_norm"}
_PENALTIES |= {"view_as", "float", "flatten", "clone", "to"}
_INDEXING = {"__getitem__", "narrow", "select", "expand", "repeat", "split", "chunk", "roll"}
_LEAVE_TORCH = {"item", "__float__", "tolist", "numpy", "__array__"}


class _Job:
    share_to_apply: Callable[[], float]
    averaged_in = -1  # The last backward pass in which a gathered weight got a gradient.


def was_gathered_for_this_pass() -> bool:
    return bool(_Job.averaged_in == private.current_backward_id())


class _Gather(torch.autograd.Function):
    """Each rank uses the whole tensor for its own loss, so the gradient is their weighted mean."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, device: torch.device) -> Tensor:
        ctx.like, ctx.device = tensor.to("meta"), tensor.device
        return shards.gather(tensor).to(device, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        like, share = ctx.like, _Job.share_to_apply()
        _Job.averaged_in = private.current_backward_id()
        mesh = like.device_mesh
        mean = grad.contiguous() * (share / mesh.size()) if share else grad.new_zeros(grad.shape)
        for axis in range(mesh.ndim):
            dist.all_reduce(mean, group=mesh.get_group(axis))
        local = shards.own_part(mean, like).to(ctx.device, copy=True).contiguous()
        placements = [Replicate() if isinstance(p, Partial) else p for p in like.placements]
        return shards.from_local(like, local, placements), None


def _gathered(tensor: Any, device: torch.device | None = None) -> Tensor:
    apply: Callable[..., Tensor] = _Gather.apply
    whole = apply(tensor, device or tensor.device)
    if whole.is_cpu and tensor.device_mesh.device_type != whole.device.type:
        whole.__class__ = HostTensor
    return whole


class ShardedWeight(Stored, DTensor):
    """A sharded parameter, or a value that was computed from such parameters alone."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():
            if function in _QUICK or function in DIFFERENTIATION or _is_optimizers(function, args):
                return function(*args, **kwargs)
            operands = [*tensors_in(args), *tensors_in(kwargs.values())]
            plain = [each for each in operands if not isinstance(each, ShardedWeight)]
            if any(isinstance(each, DTensor) for each in plain):  # An optimizer's, or a script's.
                return function(*args, **kwargs)
            if any(isinstance(each, ShardedWeight) for each in written_by(function, args, kwargs)):
                return _write(function, args, kwargs, plain)
            name = name_of(function)
            if plain or name in _LEAVE_TORCH:
                return _on_whole(function, args, kwargs, plain)
            if name in _INDEXING:
                return _read_only(_on_whole(function, args, kwargs, plain))
            try:
                result = function(*args, **kwargs)
            except (NotImplementedError, RuntimeError):  # DTensor has no rule for this op.
                return _on_whole(function, args, kwargs, plain)
            if name not in _PENALTIES and any(each.grad_fn for each in tensors_in([result])):
                return _on_whole(function, args, kwargs, plain)  # Its gradient is each rank's own.
            is_value = type(result) is DTensor and result.dim() and name not in _GIVE_SHARDS
            if is_value and any(placement.is_partial() for placement in result.placements):
                result = shards.settle(result)  # No in-place op takes a pending sum.
            if gives_stored(function, operands):
                for tensor in tensors_in([result]):
                    if type(tensor) is DTensor:
                        tensor.__class__ = ShardedWeight
            is_new = isinstance(result, ShardedWeight) and all(result is not e for e in operands)
            # A scalar is a term of the loss, or a figure to print.
            is_term = is_new and not result.dim() and name not in _GIVE_SHARDS
            return _gathered(result) if is_term else result

    @property
    def grad(self) -> Any:
        """It follows the same rule, so that its norm is the whole gradient's."""
        with private.without_subclasses():
            grad = _GRAD.__get__(self)
        if type(grad) is DTensor:
            grad.__class__ = ShardedWeight
        return grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        with private.without_subclasses():
            _GRAD.__set__(self, grad)

    @property
    def data(self) -> Any:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch would keep the old values, and say nothing."""
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise errors.UnsupportedError(
                "A sharded weight cannot change its shape or dtype. Do that before parallelize."
            )
        self.data.copy_(values)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        with private.without_subclasses():
            return _gathered(self)


def _is_optimizers(function: Any, args: Any) -> bool:
    """A quick test for most of a step's ops: weight decay, and those with an optimizer's state."""
    return DTensor in map(type, args) or (function is Tensor.mul_ and type(args[-1]) is float)


class _GatheredPart(Tensor):
    """A copy of a part of a sharded weight, where torch would give a view."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(type(each) is cls for each in written_by(function, args, kwargs)):
            _refuse_write(function)
        with private.without_subclasses():
            args, kwargs = with_brought((args, kwargs), cls, _as_ordinary)
        return function(*args, **kwargs)


def _read_only(result: Any) -> Any:
    for tensor in tensors_in([result]):
        vars(tensor)["ordinary_class"], tensor.__class__ = type(tensor), _GatheredPart
    return result


def _as_ordinary(part: Any) -> Tensor:
    ordinary: Tensor = part.as_subclass(part.ordinary_class)
    return ordinary


def _refuse_write(function: Any) -> NoReturn:
    raise errors.UnsupportedError(
        f"{name_of(function)} cannot write to a part of a sharded weight. Change the weight before "
        "parallelize, or give its copy_ a whole tensor."
    )


def _on_whole(function: Any, args: Any, kwargs: dict[str, Any], plain: list[Tensor]) -> Any:
    device = next((each.device for each in plain if not each.is_cpu), None)

    args, kwargs = with_brought((args, kwargs), ShardedWeight, partial(_gathered, device=device))
    return HostTensor.__torch_function__(function, (), args, kwargs)  # They may be on the host.


def _write(function: Any, args: Any, kwargs: dict[str, Any], plain: list[Tensor]) -> Any:
    """Each rank writes its own part of a whole tensor, which all ranks must hold alike."""
    if not any(each.dim() for each in plain) or isinstance(args[0], list | tuple):
        return function(*args, **kwargs)
    if len(args) != 2 or plain[0] is not args[1] or args[1].shape != args[0].shape:
        _refuse_write(function)
    return function(args[0], shards.from_whole(args[0], args[1]), **kwargs)


def gather_when_read(parameters: Iterable[Any], share_to_apply: Callable[[], float]) -> None:
    """Let code outside FSDP's hooks use these parameters as ordinary ones."""
    _Job.share_to_apply = share_to_apply
    private.allow_foreach(ShardedWeight)
    for parameter in parameters:
        if type(parameter) is DTensor:
            parameter.__class__ = ShardedWeight
