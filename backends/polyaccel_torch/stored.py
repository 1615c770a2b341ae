"""Weights that are stored away from where they are used: on the host, or in shards.

An engine brings a block's weights while the block runs. Other code reads them too: a method such as
`encode_text`, or a term of the loss. One rule serves it all. A stored weight, or a value computed
from stored weights alone, comes whole to the device when an op uses it beside a tensor there.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from polyaccel_torch import private

# By a host parameter's id, what must `drop()` its copy on the device once the parameter is touched.
COPIED: WeakValueDictionary[int, Any] = WeakValueDictionary()

IS_ALIASED = "polyaccel_is_aliased"  # A write to its memory may not show, so no copy is kept.

# They are about the very tensors that they are given, and not about their values.
DIFFERENTIATION = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_NOT_SETTERS = ("__index__", "__int__", "__invert__")
_FACTS = (bool, int, torch.dtype, torch.device, torch.Size, torch.layout)


def drop_all_copies() -> None:
    """Free what any offloaded model has kept on the device."""
    for copied in list(COPIED.values()):
        copied.drop()


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among an op's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def with_brought(value: Any, kind: type, bring: Callable[[Any], Tensor]) -> Any:
    """An op's arguments, with what `bring` gives for each tensor of this kind."""
    if isinstance(value, kind):
        return bring(value)
    if type(value) is dict:
        return {key: with_brought(item, kind, bring) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_brought(item, kind, bring) for item in value)
    return value


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an op changes."""
    name = name_of(function)
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_setter = name.startswith(("__set", "__i")) and name not in _NOT_SETTERS
    return list(tensors_in([*args[: is_in_place or is_setter], kwargs.get("out")]))


def gives_stored(function: Any, operands: list[Tensor]) -> bool:
    """Whether an op's result is computed from the values of stored weights alone."""
    name = name_of(function)
    if name == "grad" or name.endswith("_like") or name.startswith("new"):
        return False
    return all(isinstance(each, Stored) or not each.is_floating_point() for each in operands)


class Stored:
    """Marks a stored weight, and a value computed from such weights."""

    def unmarked(self: Any) -> Any:
        """The same memory, as a tensor or a parameter of torch's own class."""
        with private.without_subclasses():
            values = self.detach().requires_grad_(self.requires_grad)
            is_parameter = isinstance(self, nn.Parameter)
            return nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """A pickle holds one of torch's own classes."""
        return self.unmarked().__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        twin = copy.deepcopy(self.unmarked())
        twin.__class__ = type(self)
        return twin

    def __format__(self, spec: str) -> str:
        return format(self.unmarked(), spec)


class _OnHost(Stored):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(each, Stored) and not issubclass(each, _OnHost) for each in types):
            return NotImplemented  # A sharded operand's class decides.
        with private.without_subclasses():
            if function in DIFFERENTIATION:
                return function(*args, **kwargs)
            operands = [*tensors_in(args), *tensors_in(kwargs.values())]
            if away := [each for each in operands if not (each.is_cpu or each.is_meta)]:
                is_target = any(each.is_cpu for each in written_by(function, args, kwargs))
                device = torch.device("cpu") if is_target else away[0].device
                moved = Tensor if is_target else _OnHost
                args, kwargs = with_brought((args, kwargs), moved, _mover_to(device))
            result = function(*args, **kwargs)
            if isinstance(result, _FACTS):
                return result
            for tensor in operands:
                if (copied := COPIED.get(id(tensor))) is not None:
                    copied.drop()
            is_from_host = any(isinstance(operand, _OnHost) for operand in operands)
            if is_from_host and gives_stored(function, operands):
                for tensor in tensors_in([result]):
                    is_new = all(tensor is not operand for operand in operands)
                    if is_new and type(tensor) is Tensor and tensor.is_cpu:
                        tensor.__class__ = HostTensor
            return result


def _mover_to(device: torch.device) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(device)


class HostTensor(_OnHost, Tensor):
    """A value that was computed on the host, from offloaded weights."""


class HostParameter(_OnHost, nn.Parameter):
    """An offloaded parameter. It is on the host, as its gradient and its optimizer's state are."""

    @property
    def data(self) -> Any:
        return self.detach()  # Unlike torch's `data`, a write through it shows in the version.

    @data.setter
    def data(self, values: Any) -> None:
        """`Module.to` comes here too, and so casts an offloaded model but does not move it."""
        values = values.cpu()
        if values.untyped_storage().nbytes() > values.nbytes:  # As of `vector_to_parameters`.
            vars(self)[IS_ALIASED] = True
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
