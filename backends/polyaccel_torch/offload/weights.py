"""One offloaded parameter: its copy on the device, and what stands in for it while it is used."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyaccel_torch import private
from polyaccel_torch.offload.link import Link
from polyaccel_torch.stored import COPIED

ORIGIN = "polyaccel_origin"


class Origin(NamedTuple):
    """Kept on a storage whose values can be made again, by `from_copy`, from a weight's copy."""

    weight: weakref.ref[Weight]
    from_copy: Callable[[Tensor], Tensor]
    dtype: torch.dtype


class StandIn(nn.Parameter):
    """What a module holds in place of a parameter while it runs."""

    @property
    def data(self) -> Any:
        return self.detach()  # So that a write through it shows, and reaches the parameter.

    @data.setter
    def data(self, values: Tensor) -> None:
        self.detach().copy_(values)


class _Upload(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, weight: Weight) -> Tensor:
        ctx.link = weight.link
        ctx.set_materialize_grads(False)
        return weight.on_device().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        is_read_at_once = torch.is_grad_enabled() or torch.is_anomaly_enabled()
        if is_read_at_once or grad.layout is not torch.strided:
            return grad.to("cpu"), None
        return ctx.link.download(grad), None


def _complete(link: Link, grads: tuple[Tensor | None, ...]) -> None:
    if grads[0] is not None:
        link.complete(grads[0])


class Weight:
    """A host parameter, and its copy on the device if it has one now.

    Attributes:
        is_saved: A backward pass will need it, as far as its last use has shown.
    """

    def __init__(self, parameter: nn.Parameter, link: Link) -> None:
        self.parameter, self.link = parameter, link
        self.nbytes = parameter.nbytes
        self.is_saved = False
        self._copy: tuple[Tensor, Callable[[], None], int] | None = None

    @classmethod
    def of(cls, parameter: nn.Parameter, link: Link) -> Weight:
        """Models that share a parameter share its copy too."""
        weight: Weight = COPIED.setdefault(id(parameter), cls(parameter, link))
        return weight

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    @property
    def version(self) -> int:
        with private.without_subclasses():
            return int(private.version(self.parameter))

    def fetch(self) -> tuple[Tensor, Callable[[], None], int]:
        """Start the copy, unless there is one of today's values."""
        found, version = self._copy, self.version
        if found is None or found[2] != version:
            found = self._copy = None
            with private.without_subclasses(), torch.inference_mode(False):
                self.nbytes = self.parameter.nbytes
                copy, before_use = self.link.upload(self.parameter.detach())
                copy = copy.data  # Its version starts at 0, so any other shows a write.
            setattr(copy.untyped_storage(), ORIGIN, Origin(weakref.ref(self), _itself, copy.dtype))
            found = self._copy = copy, before_use, version
        return found

    def on_device(self) -> Tensor:
        """The copy, ready for the current stream."""
        copy, before_use, _ = self.fetch()
        before_use()
        return copy

    def drop(self) -> None:
        self._copy = None

    def stand_in(self) -> Tensor:
        """The copy, as a tensor whose gradient goes to the parameter."""
        self.is_saved = False
        with private.without_subclasses():
            if not (torch.is_grad_enabled() and self.parameter.requires_grad):
                return self.on_device().detach()
            # Autograd runs this view's node on the host's thread. So that one waits for the
            # gradient's copy, while the device's thread goes on to the next layer.
            view: Any = torch.ops.aten.alias(self.parameter)
            view.grad_fn.register_prehook(lambda grads, link=self.link: _complete(link, grads))
            apply: Callable[..., Tensor] = _Upload.apply
            return apply(view, self)

    def keep_writes(self, stand_in: Tensor) -> None:
        """Give the parameter what the model wrote to its stand-in, as `max_norm` does."""
        if private.version(stand_in):
            with private.without_subclasses():
                Tensor.data.__get__(self.parameter).copy_(stand_in.detach())  # type: ignore[attr-defined]
            self.drop()


def _itself(copy: Tensor) -> Tensor:
    return copy
