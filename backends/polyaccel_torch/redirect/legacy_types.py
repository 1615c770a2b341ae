"""`torch.cuda.FloatTensor` and its kin: as constructors, in `.type()`, and as the default type."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

from polyaccel_torch.redirect.identity import TwoNames
from polyaccel_torch.redirect.patching import Function, assign, replace, wrap
from polyaccel_torch.redirect.target import TARGET

NAMES = [name for name in torch.cuda.__all__ if name.endswith("Tensor")]


class CudaTensorType(type):
    """The class of the stand-ins. Each makes its CPU counterpart, and moves that."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None, size: Any = None) -> Any:
        args = args if size is None else (torch.Size(size),)
        if args and isinstance(args[0], torch.Tensor):
            return args[0].to(cls.dtype).cuda(device)
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype is cls.dtype and TARGET.holds(value)


def _stand_in_for(name: object) -> Any:
    """The stand-in that a type, or the name of one on CUDA or on the row, means. Or None."""
    if isinstance(name, type):
        name = f"{name.__module__}.{name.__name__}"
    if not isinstance(name, str):
        return None
    module, _, last = getattr(name, "cuda_name", name).rpartition(".")
    is_on_device = module in ("torch.cuda", f"torch.{TARGET.kind}") and last in NAMES
    return getattr(torch.cuda, last) if is_on_device else None


def _make_sparse(dtype: torch.dtype, indices: Any, values: Any, size: Any = None) -> Any:
    return torch.sparse_coo_tensor(indices, values, size, dtype=dtype, device="cuda")


def install() -> None:
    for name in NAMES:
        fields = {"dtype": getattr(torch, name).dtype, "layout": torch.strided}
        fields |= {"is_cuda": True, "is_sparse": False, "__module__": "torch.cuda"}
        assign(torch.cuda, name, CudaTensorType(name, (), fields))
        assign(torch.cuda.sparse, name, partial(_make_sparse, getattr(torch, name).dtype))
    true_type = torch.Tensor.type

    def type_(
        self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> Any:
        if dtype is None:
            name = true_type(self)
            if TARGET.redirection.is_program(sys._getframe(1)) and TARGET.holds(self):
                return TwoNames(name, f"torch.cuda.{name.rpartition('.')[2]}")
            return name
        if isinstance(dtype, torch.dtype):
            return self.to(dtype, non_blocking, **kwargs)
        if dtype is torch.Tensor and TARGET.default_is_cuda:
            return self.to("cuda", torch.get_default_dtype())
        if stand_in := _stand_in_for(dtype):
            device = self.device if TARGET.holds(self) else "cuda"
            return self.to(device, stand_in.dtype, non_blocking, **kwargs)
        return true_type(self, dtype, non_blocking, **kwargs)

    replace(torch.Tensor, "type", type_)

    @wrap(torch, "set_default_tensor_type")
    def set_default(original: Function, tensor_type: Any) -> None:
        stand_in = _stand_in_for(tensor_type)
        original(getattr(torch, stand_in.__name__) if stand_in else tensor_type)
        TARGET.default_is_cuda = stand_in is not None
        # Not `__new__`, whose signature dynamo checks when it is imported.
        torch.Tensor.__init__ = _follow_default_type  # type: ignore[method-assign, assignment]


def _follow_default_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(...)` makes the default type, and no default device affects it."""
    is_alias = args and isinstance(args[0], torch.Tensor)
    if TARGET.default_is_cuda and type(self) is torch.Tensor and not is_alias and not kwargs:
        self.data = self.cuda()
