"""Keeps autograd from holding weights on the device between the forward and the backward pass.

Where it would save a weight, a view of one or autocast's cast of one, it saves how to make that
again. The backward pass then fetches only the weights that it reads, each a block ahead.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from polyaccel_torch import private
from polyaccel_torch.offload.private import to_copy
from polyaccel_torch.offload.weights import ORIGIN, Origin, StandIn, Weight


def _origin_of(tensor: Tensor) -> Origin | None:
    """How to make this very tensor again, if it holds a weight's unchanged values."""
    if type(tensor) not in (Tensor, StandIn) or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    whole: Origin | None = getattr(tensor.untyped_storage(), ORIGIN, None)
    if whole is None or whole.dtype is not tensor.dtype or private.version(tensor):
        return None
    place = tensor.shape, tensor.stride(), tensor.storage_offset()
    return whole._replace(from_copy=lambda copy: whole.from_copy(copy).as_strided(*place))


class NoteCasts(private.TorchDispatchMode):
    """Gives a weight's cast an origin. Only a dispatch mode sees those that autocast makes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is to_copy and (source := _origin_of(args[0])):
            cast = partial(op, **(kwargs or {}))
            origin = Origin(source.weight, lambda copy: cast(source.from_copy(copy)), result.dtype)
            setattr(result.untyped_storage(), ORIGIN, origin)
        return result


class _SavedWeight:
    """`earlier` is the one that was saved before it, and so is likely read after it."""

    def __init__(self, weight: Weight, origin: Origin, earlier: _SavedWeight | None) -> None:
        self.weight, self.from_copy, self.earlier = weight, origin.from_copy, earlier
        self.version = weight.version


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


def _check_unchanged(version: int, saved_at: int, shape: torch.Size) -> None:
    """torch makes this check itself, but not for a tensor that went through hooks."""
    if version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(shape)} is at version {version}, and was saved "
            f"at {saved_at}. Change it after the backward pass, or change a clone."
        )


class SaveOrigins(saved_tensors_hooks):
    """The region of one forward pass.

    Args:
        fetch_ahead: Starts the copy of a weight that will soon be read, if there is room.
        window: How many bytes ahead that is done.
    """

    def __init__(self, fetch_ahead: Callable[[list[Weight]], object], window: int) -> None:
        last: list[weakref.ref[_SavedWeight]] = []

        def pack(tensor: Tensor) -> _SavedWeight | _SavedTensor:
            origin = _origin_of(tensor)
            if origin is None or (weight := origin.weight()) is None:
                return _SavedTensor(tensor.detach(), private.version(tensor))
            weight.is_saved = True
            saved = _SavedWeight(weight, origin, last[0]() if last else None)
            last[:] = [weakref.ref(saved)]
            return saved

        def unpack(saved: _SavedWeight | _SavedTensor) -> Tensor:
            if isinstance(saved, _SavedTensor):
                _check_unchanged(private.version(saved.tensor), saved.version, saved.tensor.shape)
                return saved.tensor
            weight = saved.weight
            _check_unchanged(weight.version, saved.version, weight.parameter.shape)
            values = saved.from_copy(weight.on_device())
            if weight not in (soon := _read_after(saved, window)):
                weight.drop()
            fetch_ahead(soon)
            return values

        super().__init__(pack, unpack)


def _read_after(saved: _SavedWeight, window: int) -> list[Weight]:
    weights, following = [], saved.earlier
    while following is not None and (window := window - following.weight.nbytes) >= 0:
        weights.append(following.weight)
        following = following.earlier
    return weights
