"""Which ops a sharded weight runs on its shards. Any other is given the whole weight.

It is a list of what is allowed, since DTensor's other rules may leave each rank its own part of a
maximum, copy where torch gives a view, or fail only on the rank whose shard is empty.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from polyaccel_torch import private
from polyaccel_torch.stored import name_of, tensors_in

_READ_NO_VALUES = {"detach", "alias", "is_same_size", "is_pinned", "record_stream"}
_READ_NO_VALUES |= {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
# A penalty's ops. Any other that records a gradient may use numbers that are the rank's own.
_WITH_GRADIENTS = _READ_NO_VALUES | {"abs", "pow", "sum", "linalg_vector_norm", "clone", "to_copy"}
_WITHOUT_GRADIENTS = _WITH_GRADIENTS | {"copy", "fill", "zero", "norm", "pin_memory"}
_NORMS = ("norm", "linalg_vector_norm")
_WRONGLY_TAGGED = ("max", "min", "equal")  # They have an overload that is not elementwise.


def is_fused(function: Any) -> bool:
    """Whether it is an optimizer's or a scaler's kernel, which goes through lists elementwise."""
    return name_of(function).startswith(("_fused_", "_amp_foreach_"))


class NeedsWholeError(Exception):
    """Stops a call at its first op that cannot run on shards."""


class OnlyShardOps(private.TorchDispatchMode):
    """Raises `NeedsWholeError` before such an op runs, and so on every rank alike."""

    def __init__(self, records_gradient: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._records_gradient = records_gradient

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, DTensor) for each in tensors_in([*args, *kwargs.values()])):
            name = _family_of(func)
            is_allowed = name in _WITH_GRADIENTS if self._records_gradient else _is_allowed(name)
            if not is_allowed or (name in _NORMS and args[1:2] not in ((), (1,), (2,))):
                raise NeedsWholeError
        return func(*args, **kwargs)


@cache
def _family_of(op: Any) -> str:
    """One name for an op's overloads, and for its in-place and multi-tensor forms."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").strip("_")


@cache
def _is_allowed(name: str) -> bool:
    family = getattr(torch.ops.aten, name, None)
    overloads = [getattr(family, each) for each in family.overloads()] if family else []
    is_elementwise = any(torch.Tag.pointwise in each.tags for each in overloads)
    return name in _WITHOUT_GRADIENTS or (is_elementwise and name not in _WRONGLY_TAGGED)
