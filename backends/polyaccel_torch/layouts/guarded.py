"""The class of a parameter from the end of `empty_parameters` until it has memory.

A parameter's version shows that it was written since its initialisation was noted. This class
also counts the two kinds of write that torch does not, and which would otherwise be lost.
"""

from __future__ import annotations

import inspect
import threading
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version

from polyaccel_torch.stored import HostParameter

THREAD = threading.local()  # Its `tape` notes the ops, inside `empty_parameters`.
_DATA: Any = torch.Tensor.data
_IS_META: Any = torch.Tensor.is_meta


def calling_initialiser() -> FrameType | None:
    """The frame of the function of `nn.init` that called the caller, if one did.

    `trunc_normal_`, `orthogonal_`, `dirac_` and `sparse_` ask `is_meta`, and then do nothing. No
    mode or hook sees them, so only the caller tells that an initialisation is being skipped.
    """
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    return frame if frame and frame.f_globals is vars(nn.init) else None


class EmptyParameter(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # A copy has no noted initialisation to guard.

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """As `Parameter`'s, which would take `data`."""
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        if not _IS_META.__get__(self):
            self.__class__ = nn.Parameter  # type: ignore[assignment]
            return False
        if calling_initialiser():
            increment_version(self)
        return True

    @property
    def data(self) -> Any:
        # What it gives has a version of its own, so to take it must count as a write.
        if self.is_meta and not getattr(THREAD, "tape", None):
            increment_version(self)
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Any) -> None:
        _DATA.__set__(self, values)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor or parameter."""
    ordinary = (torch.Tensor, nn.Parameter, EmptyParameter, HostParameter)
    return type(tensor) in ordinary and tensor.layout is torch.strided
