"""Running an op on whole copies of sharded weights. Gradients and writes go back to the shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from polyaccel.plugin import errors
from polyaccel_torch import private, shards
from polyaccel_torch.layouts.shard_ops import is_fused
from polyaccel_torch.stored import HostTensor, name_of, tensors_in, with_brought, written_by

# What an optimizer asks of each parameter, several times in a step.
_ATTRIBUTES = ("requires_grad", "dtype", "device", "shape", "layout", "is_sparse")
FACTS = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}
FACTS |= {torch.is_complex, Tensor.is_complex, Tensor.size, Tensor.dim, Tensor.numel}


class _Job:
    share_to_apply: Callable[[], float]
    averaged_in = -1  # The last backward pass in which a gathered weight got a gradient.


def weigh_gradients_by(share_to_apply: Callable[[], float]) -> None:
    _Job.share_to_apply = share_to_apply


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
        return mean_in_shards(grad, ctx.like, ctx.device), None


def mean_in_shards(grad: Tensor, like: Any, device: torch.device, weighs: bool = True) -> Any:
    """The ranks' mean of a whole gradient, laid out as the DTensor `like`.

    If it `weighs`, each rank's counts by its share of the batch.
    """
    share, mesh = _Job.share_to_apply() if weighs else 1.0, like.device_mesh
    _Job.averaged_in = private.current_backward_id()
    mean = grad.contiguous() * (share / mesh.size()) if share else grad.new_zeros(grad.shape)
    for axis in range(mesh.ndim):
        dist.all_reduce(mean, group=mesh.get_group(axis))
    local = shards.own_part(mean, like).to(device, copy=True).contiguous()
    placements = [Replicate() if isinstance(p, Partial) else p for p in like.placements]
    return shards.from_local(like, local, placements)


def gathered(tensor: Any, device: torch.device | None = None) -> Tensor:
    """A copy of all of a DTensor's values. Call it under `without_subclasses`."""
    apply: Callable[..., Tensor] = _Gather.apply
    whole = apply(tensor, device or tensor.device)
    if whole.is_cpu and tensor.device_mesh.device_type != whole.device.type:
        whole.__class__ = HostTensor
    return whole


class EngineCopy:
    """A whole weight that FSDP keeps from the forward pass until the backward pass."""

    def __init__(self, shard: Any, whole: Tensor) -> None:
        self.whole, self._version = whole, _version(shard)

    def is_current(self, shard: Any) -> bool:
        if self.whole.requires_grad != shard.requires_grad:
            return False
        return self._version == _version(shard) and self.whole.untyped_storage().size() > 0


def _whole_of(weight: Any, device: torch.device | None) -> Tensor:
    """FSDP's own copy takes no exchange, so each rank may use it as often as it likes."""
    kept: EngineCopy | None = getattr(weight, "engine_copy", None)
    has_gradients = torch.is_grad_enabled()
    if kept and kept.is_current(weight):
        is_in_backward = private.current_backward_id() >= 0
        may_round = is_in_backward or torch.is_autocast_enabled(kept.whole.device.type)
        if may_round or kept.whole.dtype == weight.dtype:
            return kept.whole
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):  # For a version.
        return gathered(weight, device)


class _WholeCopy:
    """A gathered weight, which is good until the weight changes."""

    def __init__(self, weight: Any, device: torch.device | None) -> None:
        self.weight, self.whole = weight, _whole_of(weight, device)
        self._node = self.whole.grad_fn
        self._note_versions()

    def _note_versions(self) -> None:
        self._weight_version, self._whole_version = _version(self.weight), _version(self.whole)

    @property
    def was_written(self) -> bool:
        return self._whole_version != _version(self.whole)

    def check_is_current(self, function: Any) -> None:
        if self._weight_version != _version(self.weight):
            raise errors.UnsupportedError(
                f"{name_of(function)} was given a view of a sharded weight, which has changed "
                "since. Take the view again, or clone it to keep the old values."
            )

    def write_back(self, function: Any) -> None:
        """Give the shards what `function` has written to this copy."""
        is_data = getattr(self.weight, "is_data", False)  # No gradient passes through `data`.
        is_recorded = self.whole.grad_fn is not self._node and not is_data
        if is_recorded or self.whole.shape != self.weight.shape:
            raise errors.UnsupportedError(
                f"{name_of(function)} cannot change a sharded weight's shape, or write to it with "
                "gradients on. Use an op that is not in place, or torch.no_grad()."
            )
        if self.whole.dtype != self.weight.dtype:
            raise errors.UnsupportedError(
                f"{name_of(function)} would round a sharded weight. Call it outside autocast."
            )
        with torch.no_grad():
            self.weight.copy_(shards.from_whole(self.weight, self.whole))
        self._note_versions()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else private.grad_version(tensor)


class View(Tensor):
    """A view of a `_WholeCopy`, which stands for a view of its weight."""

    source: _WholeCopy

    @classmethod
    @private.eagerly
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with private.without_subclasses():
            if function in FACTS or name_of(function) == "_base":
                return function(*args, **kwargs or {})
            return run_on_whole(function, args, kwargs or {})

    @property
    def data(self) -> Any:
        return self.detach()  # Unlike torch's `data`, a write through it shows in the version.

    @data.setter
    def data(self, values: Tensor) -> None:
        with torch.no_grad():
            self.copy_(values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class _HostView(View, HostTensor):
    """A view of an offloaded weight."""


def run_on_whole(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` as it would be called on one device. Call it under `without_subclasses`."""
    operands = [*tensors_in(args), *tensors_in(kwargs.values())]
    ordinary = (each for each in operands if not isinstance(each, DTensor))
    device = next((each.device for each in ordinary if not each.is_cpu), None)
    copies: dict[int, _WholeCopy] = {}
    for each in operands:
        if isinstance(each, View):
            each.source.check_is_current(function)
            copies[id(each)] = each.source
        elif isinstance(each, DTensor) and id(each) not in copies:
            copies[id(each)] = _WholeCopy(each, device)

    whole_args, whole_kwargs = with_brought((args, kwargs), DTensor, lambda e: copies[id(e)].whole)
    result = HostTensor.__torch_function__(function, (), whole_args, whole_kwargs)  # If offloaded.
    written = [each for each in written_by(function, args, kwargs) if id(each) in copies]
    # Multi-tensor kernels may not count their writes, and a fused one writes to all its lists.
    uncounted = copies if is_fused(function) else map(id, written)
    torch.autograd.graph.increment_version([copies[key].whole for key in uncounted])
    _write_back(function, [copy for copy in dict.fromkeys(copies.values()) if copy.was_written])
    if written and isinstance(result, Tensor):
        return written[0]
    if any(result is copy.whole for copy in copies.values()):
        result = result.view_as(result)  # It must not refer to itself, or it would outlive its use.
    _mark_views(result, copies.values())
    return result


def _write_back(function: Any, copies: list[_WholeCopy]) -> None:
    with torch.no_grad():
        parts = [copy.weight.to_local() for copy in copies]
    places = [(part.untyped_storage(), part.storage_offset()) for part in parts if part.numel()]
    if len(set(places)) < len(places):
        raise errors.UnsupportedError(
            f"{name_of(function)} cannot write to several views of one sharded weight. Take "
            "each view, and write to it, before the next."
        )
    for copy in copies:
        copy.write_back(function)


def _mark_views(result: Any, copies: Iterable[_WholeCopy]) -> None:
    for tensor in tensors_in([result]):
        for copy in copies if tensor.layout is torch.strided else ():
            if tensor.untyped_storage() is copy.whole.untyped_storage():
                tensor.__class__ = _HostView if isinstance(copy.whole, HostTensor) else View
                vars(tensor)["source"] = copy
