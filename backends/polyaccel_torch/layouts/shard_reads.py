"""The rule of `stored.py`, for a sharded model's weights, gradients and optimizer state.

Elementwise arithmetic and sums of such tensors run on the shards (`shard_ops.py`). Every other op
is given whole copies (`gathering.py`), so all ranks must run it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from polyaccel.plugin import errors
from polyaccel_torch import private, shards
from polyaccel_torch.layouts import aliases
from polyaccel_torch.layouts.gathering import (
    FACTS,
    EngineCopy,
    View,
    gathered,
    run_on_whole,
)
from polyaccel_torch.layouts.private import is_fake
from polyaccel_torch.layouts.shard_ops import NeedsWholeError, OnlyShardOps, is_fused
from polyaccel_torch.layouts.values import local_of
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
_IN_PLACE = {Tensor.mul_, Tensor.add_, Tensor.lerp_, Tensor.addcmul_, Tensor.addcdiv_}
_ARITHMETIC = _IN_PLACE | {Tensor.sqrt, Tensor.div}
_DETACH = {Tensor.detach, torch.detach}
_COPIES = {Tensor.to, Tensor.clone, Tensor.view_as}


class ShardedWeight(Stored, DTensor):
    """A sharded parameter, its gradient or its optimizer's state, or what is made of those alone.

    Attributes:
        is_made_of_weights: It was computed from parameters, with no gradient or state.
        is_data: It is another's `data`, through which no gradient passes.
        is_traced: It is the compiler's stand-in for one.
        is_behind_fsdp: Its layer computes on FSDP's whole copy, and not on this tensor.
        engine_copy: That copy, if FSDP has kept it after the forward pass.
    """

    is_made_of_weights = is_data = is_traced = is_behind_fsdp = False
    engine_copy: EngineCopy | None = None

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
        return marked(made)

    @property
    def grad(self) -> Any:
        """It follows the same rule, so that its norm is the whole gradient's."""
        with private.without_subclasses():
            return marked(_GRAD.__get__(self))

    @grad.setter
    def grad(self, grad: Any) -> None:
        with private.without_subclasses():
            _GRAD.__set__(self, marked(grad))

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

    def register_hook(self, hook: Any) -> Any:
        _check_gets_gradients("register_hook", [self], "register_post_accumulate_grad_hook")
        return Tensor.register_hook(self, hook)  # type: ignore[no-untyped-call]

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        with private.without_subclasses():
            return gathered(self)


_NUMBERS_AND_SHARDS = {ShardedWeight, float, int}


def marked(value: Any) -> Any:
    """`value`, which if it is a bare DTensor becomes a `ShardedWeight`."""
    if type(value) is DTensor:
        value.__class__ = ShardedWeight
    return value


def _is_of_weights(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.is_made_of_weights


def _check_gets_gradients(call: str, tensors: Iterable[Any], way_out: str) -> None:
    if any(getattr(each, "is_behind_fsdp", False) for each in tensors):
        raise errors.UnsupportedError(
            f"{call} would miss a sharded weight's gradient, which FSDP only stores. Use "
            f"{way_out}, or set POLYACCEL_PARALLEL=replicate."
        )


def _differentiate(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = list(tensors_in([*args[1:2], kwargs.get("inputs")]))
    _check_gets_gradients("autograd.grad or inputs=", inputs, "a plain backward and its grad")
    grads = function(*args, **kwargs)
    is_traced = any(getattr(each, "is_traced", False) for each in inputs)
    return grads if is_traced else with_brought(grads, DTensor, marked)


def _run_on_shards(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Raises `NeedsWholeError`, with nothing changed, if the call cannot be made that way."""
    if _is_optimizers_arithmetic(function, args, kwargs):
        return _run_arithmetic(function, args, kwargs)
    operands = [*tensors_in(args), *tensors_in(kwargs.values())]
    sharded = [each for each in operands if isinstance(each, ShardedWeight)]
    plain = [each for each in operands if not isinstance(each, ShardedWeight)]
    if any(isinstance(each, DTensor) for each in plain):  # A split layer's input, or a script's.
        return function(*args, **kwargs)
    if any(each.is_traced for each in sharded):
        return _trace(function, args, kwargs, plain)
    if function is Tensor.view_as and args[0] is args[1]:  # How autograd finds a leaf's node.
        return marked(function(*args))
    if name_of(function).startswith("new") and not plain:  # It takes only the dtype and the device.
        return function(local_of(args[0]), *args[1:], **kwargs)
    written = written_by(function, args, kwargs)
    is_of_weights = all(map(_is_of_weights, sharded))
    if not all(isinstance(each, ShardedWeight) for each in written):
        raise NeedsWholeError
    if any(each.dim() for each in plain):
        args, kwargs = _with_own_parts(args, kwargs, plain, written)
    elif plain and is_of_weights and not written:  # Unlike an optimizer's, it may be a rank's own.
        raise NeedsWholeError
    if is_fused(function):
        _run_fused(function, args, kwargs, sharded)
        return None
    with OnlyShardOps(torch.is_grad_enabled() and any(each.requires_grad for each in operands)):
        result = _by_dtensor(function, args, kwargs)
    if written and isinstance(args and args[0], list | tuple):
        torch.autograd.graph.increment_version(written)  # DTensor does not count these writes.
    if function in _DETACH:
        aliases.note_detached(result)
    return _finished(function, result, sharded, is_of_weights)


def _is_optimizers_arithmetic(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if function not in _ARITHMETIC:
        return False
    if not _NUMBERS_AND_SHARDS.issuperset(map(type, args)) or [*tensors_in(kwargs.values())]:
        return False
    if torch.is_grad_enabled() or args[0].is_traced:
        return False
    return function in _IN_PLACE or not _is_of_weights(args[0])


def _run_arithmetic(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In place, on tensors that are laid out alike, it needs none of DTensor's costly planning."""
    target, others = args[0], [each for each in args[1:] if type(each) is ShardedWeight]
    layout = _layout_of(target)
    is_alike = all(_layout_of(each) == layout for each in others)
    if function not in _IN_PLACE or not is_alike or any(p.is_partial() for p in target.placements):
        return marked(_by_dtensor(function, args, kwargs))
    function(*[each.to_local() if type(each) is ShardedWeight else each for each in args], **kwargs)
    torch.autograd.graph.increment_version(target)
    return target


def _layout_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.placements, tensor.device_mesh


def _run_fused(function: Any, args: Any, kwargs: dict[str, Any], sharded: Sequence[Any]) -> None:
    """DTensor has no rule for most such kernels, and may not tell all ranks of an overflow."""
    local_args, local_kwargs = with_brought((args, kwargs), DTensor, local_of)
    function(*local_args, **local_kwargs)
    torch.autograd.graph.increment_version(sharded)
    if function is private.unscale_:
        for group in sharded[0].device_mesh.get_all_groups():
            dist.all_reduce(args[1], dist.ReduceOp.MAX, group)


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
    """Cut the whole tensors that an op writes to one sharded one. All ranks hold them alike."""
    if len(written) != 1 or any(e.shape != written[0].shape or isinstance(e, View) for e in plain):
        raise NeedsWholeError

    def own_part(tensor: Tensor) -> Any:
        return tensor if isinstance(tensor, DTensor) else shards.from_whole(written[0], tensor)

    return with_brought((args, kwargs), Tensor, own_part)


def _finished(function: Any, result: Any, operands: list[Any], is_of_weights: bool) -> Any:
    """Mark an op's elementwise results, and gather its sums and the scalars of a loss."""
    shapes = {each.shape for each in operands}

    def finish(tensor: Any) -> Any:
        if type(tensor) is not DTensor:  # The op was in place.
            return tensor
        is_sum = tensor.shape not in shapes or any(each.is_partial() for each in tensor.placements)
        if is_sum or (tensor.grad_fn and not tensor.dim()):
            return gathered(tensor)
        vars(tensor)["is_made_of_weights"] = is_of_weights and "_like" not in name_of(function)
        return marked(tensor)

    if function is private.foreach_norm:  # One exchange serves all the norms.
        with suppress(NeedsWholeError):
            return gathered(_by_dtensor(torch.stack, [result], {})).unbind()
    return with_brought(result, DTensor, finish)
