"""The rule of `stored.py`, for a sharded model's weights, gradients and optimizer state.

Elementwise arithmetic and sums of such tensors run on the shards (`shard_ops.py`). Every other op
is given whole copies (`gathering.py`), so all ranks must run it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from polyaccel.plugin import errors
from polyaccel_torch import private, shards
from polyaccel_torch.layouts import aliases
from polyaccel_torch.layouts.gathering import (
    FACTS,
    View,
    gathered,
    run_on_whole,
    weigh_gradients_by,
)
from polyaccel_torch.layouts.private import is_fake
from polyaccel_torch.layouts.shard_ops import NeedsWholeError, OnlyShardOps
from polyaccel_torch.stored import (
    DIFFERENTIATION,
    Stored,
    name_of,
    tensors_in,
    with_brought,
    written_by,
)

_GRAD: Any = Tensor.grad
# Most of an optimizer's calls. They are known to be elementwise, and so need no watching.
_ARITHMETIC = {Tensor.mul_, Tensor.add_, Tensor.lerp_, Tensor.addcmul_, Tensor.addcdiv_}
_ARITHMETIC |= {Tensor.sqrt, Tensor.div}
_DETACH = {Tensor.detach, torch.detach}
_COPIES = {Tensor.to, Tensor.clone, Tensor.view_as}


class ShardedWeight(Stored, DTensor):
    """A sharded parameter, or a tensor that was made of such parameters alone."""

    is_traced = False  # It is the compiler's stand-in for one.
    is_behind_fsdp = False  # Its layer computes on FSDP's whole copy, and not on this tensor.

    @classmethod
    @private.eagerly
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with private.without_subclasses():
            if function in FACTS:
                return function(*args, **kwargs)
            if function in DIFFERENTIATION:
                return _differentiate(function, args, kwargs)
            try:
                return _run_on_shards(function, args, kwargs)
            except NeedsWholeError:
                pass
            return run_on_whole(function, args, kwargs)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> Any:
        """Compiled code takes only the class that it was traced with."""
        unflatten: Callable[..., Any] = DTensor.__tensor_unflatten__
        made = unflatten(*parts)
        made.is_traced = is_fake(made)
        return _marked(made)

    @property
    def grad(self) -> Any:
        """It follows the same rule, so that its norm is the whole gradient's."""
        with private.without_subclasses():
            return _marked(_GRAD.__get__(self))

    @grad.setter
    def grad(self, grad: Any) -> None:
        with private.without_subclasses():
            is_whole = isinstance(grad, Tensor) and not isinstance(grad, DTensor)
            if is_whole and grad.shape == self.shape:
                grad = shards.from_whole(self, grad)
            _GRAD.__set__(self, _marked(grad))

    @property
    def data(self) -> Any:
        alias: Any = self.detach()  # Unlike torch's `data`, a write to it shows in the version.
        alias.is_data = True
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch would keep the old values, and say nothing."""
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise errors.UnsupportedError(
                "A sharded weight cannot change its shape or dtype. Do that before parallelize."
            )
        aliases.set_data(self, values)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        with private.without_subclasses():
            return gathered(self)


_NUMBERS_AND_SHARDS = {ShardedWeight, float, int}


def _marked(value: Any) -> Any:
    if type(value) is DTensor:
        value.__class__ = ShardedWeight
    return value


def _differentiate(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is not torch.autograd.grad:
        return function(*args, **kwargs)
    inputs = list(tensors_in(args[1:2]))
    if any(getattr(each, "is_behind_fsdp", False) for each in inputs):
        raise errors.UnsupportedError(
            "torch.autograd.grad cannot find the gradient of a sharded weight, which FSDP only "
            "stores. Call backward and read its grad, or set POLYACCEL_PARALLEL=replicate."
        )
    grads = function(*args, **kwargs)
    is_traced = any(getattr(each, "is_traced", False) for each in inputs)
    return grads if is_traced else with_brought(grads, DTensor, _marked)


def _run_on_shards(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Raises `NeedsWholeError`, with nothing changed, if the call cannot be made that way."""
    is_arithmetic = function in _ARITHMETIC and _NUMBERS_AND_SHARDS.issuperset(map(type, args))
    if is_arithmetic and not (torch.is_grad_enabled() or args[0].is_traced):
        return _marked(_by_dtensor(function, args, kwargs))
    operands = [*tensors_in(args), *tensors_in(kwargs.values())]
    plain = [each for each in operands if not isinstance(each, ShardedWeight)]
    if any(isinstance(each, DTensor) for each in plain):  # A split layer's input, or a script's.
        return function(*args, **kwargs)
    if any(getattr(each, "is_traced", False) for each in operands):
        return _trace(function, args, kwargs, plain)
    if function is Tensor.view_as and args[0] is args[1]:  # How autograd finds a leaf's node.
        return _marked(function(*args))
    if function in _DETACH:
        aliases.note_detached(alias := function(*args, **kwargs))
        return _marked(alias)
    if name_of(function).startswith("new") and not plain:  # It takes only the dtype and the device.
        return function(args[0].detach().to_local(), *args[1:], **kwargs)
    if plain:
        args, kwargs = _with_own_parts(args, kwargs, plain, written_by(function, args, kwargs))
    with OnlyShardOps(torch.is_grad_enabled() and any(each.requires_grad for each in operands)):
        result = _by_dtensor(function, args, kwargs)
    return _finished(result, operands)


def _trace(function: Any, args: Any, kwargs: dict[str, Any], plain: list[Tensor]) -> Any:
    """An optimizer's ops, and the compiler's own, are traced as DTensor's. A loss's are not."""
    if function in _COPIES or written_by(function, args, kwargs):
        return function(*args, **kwargs)
    if not any(each.dim() for each in plain):
        result = function(*args, **kwargs)
        if not any(each.grad_fn for each in tensors_in([result])):
            return result
    # Unless the graph must be whole, the compiler takes this to mean: run the op outside it.
    raise NotImplementedError("A sharded weight cannot be gathered inside a compiled graph.")


def _by_dtensor(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # No rule fits. If the script is at fault, torch will say so again.
        raise NeedsWholeError from None


def _with_own_parts(args: Any, kwargs: Any, plain: list[Tensor], written: list[Tensor]) -> Any:
    """The arguments of a write of ordinary tensors to shards. All ranks must hold them alike."""
    if not written or not all(isinstance(each, ShardedWeight) for each in written):
        raise NeedsWholeError
    if not any(each.dim() for each in plain):
        return args, kwargs
    if len(written) > 1 or any(e.shape != written[0].shape or isinstance(e, View) for e in plain):
        raise NeedsWholeError

    def own_part(tensor: Tensor) -> Any:
        return tensor if isinstance(tensor, DTensor) else shards.from_whole(written[0], tensor)

    return with_brought((args, kwargs), Tensor, own_part)


def _finished(result: Any, operands: list[Tensor]) -> Any:
    """What has a weight's shape stays sharded. A sum, or a scalar for the loss, comes whole."""
    shapes = {each.shape for each in operands}

    def stays_sharded(tensor: Any) -> bool:
        is_term = tensor.grad_fn and not tensor.dim()
        is_sum = tensor.shape not in shapes or any(each.is_partial() for each in tensor.placements)
        return not (is_term or is_sum)

    new = [each for each in tensors_in([result]) if type(each) is DTensor]
    if len(new) > 1 and not any(each.dim() or stays_sharded(each) for each in new):
        return gathered(_by_dtensor(torch.stack, [result], {})).unbind()  # Norms, in one exchange.
    if not new:
        return result

    def finish(tensor: Any) -> Any:
        return _marked(tensor) if stays_sharded(tensor) else gathered(tensor)

    return with_brought(result, DTensor, finish)


def gather_when_read(parameters: Iterable[Any], share_to_apply: Callable[[], float]) -> None:
    """Let code outside the engine's hooks use these parameters as ordinary ones."""
    weigh_gradients_by(share_to_apply)
    private.allow_foreach(ShardedWeight)
    for parameter in parameters:
        if isinstance(_marked(parameter), ShardedWeight) and parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_mark_gradient)


def _mark_gradient(parameter: Any) -> None:
    """A compiled optimizer's guards read the gradient's class, without calling `grad`."""
    _marked(parameter.grad)
