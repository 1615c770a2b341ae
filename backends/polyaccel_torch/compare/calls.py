"""One call of an op on a device, and its repetitions on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polyaccel.plugin import Array
from polyaccel_torch.compare import ops, reproducer, ties
from polyaccel_torch.compare.places import Place

CPU = torch.device("cpu")
_IN_NUMPY = (torch.float32, torch.float64)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _converted(value: Any, convert: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """An argument with `convert` applied to each tensor, dtype and device; to a tensor, once."""
    if isinstance(value, torch.Tensor):
        if id(value) not in done:
            done[id(value)] = convert(value)
        return done[id(value)]
    if isinstance(value, list | tuple):
        return [_converted(item, convert, done) for item in value]
    return convert(value) if isinstance(value, torch.dtype | torch.device) else value


def to_host(value: Any) -> Any:
    """A copy of a tensor on the host; for a device, the host."""
    if isinstance(value, torch.Tensor):
        return value.to(CPU, copy=True)
    return CPU if isinstance(value, torch.device) else value


def _at_least(least: torch.dtype) -> Callable[[Any], Any]:
    def widen(value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
            dtype = least if dtype.itemsize < 4 else torch.promote_types(dtype, least)
        return value.to(dtype, copy=True) if isinstance(value, torch.Tensor) else dtype

    return widen


def _array(tensor: torch.Tensor) -> Array:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in _IN_NUMPY and tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    now, before = _array(one), _array(other)
    return bool(np.array_equal(now, before) or np.array_equal(now, before, equal_nan=True))


class TorchCall:
    """A `polyaccel.compare.part.Call`. Make it before the device runs the op, which may write.

    Attributes:
        given: The arguments by name, as the device gets them.
        copies: Their copies on the host, which stay as they are.
    """

    def __init__(
        self, overload: Any, given: dict[str, Any], positional: int, device: str, place: Place
    ) -> None:
        self.overload, self.given, self.positional = overload, given, positional
        self.traits = ops.traits_of(overload)
        self.op, self.device = self.traits.name, device
        self.model, self.module, self.where, self.backward = place
        done: dict[int, Any] = {}
        self.copies = {name: _converted(value, to_host, done) for name, value in given.items()}
        self._for_host: Callable[[Any], Any] = to_host
        self.positions: list[int] = []
        self._got: list[torch.Tensor] = []
        self._host: list[torch.Tensor] = []

    def run_on_host(self, convert: Callable[[Any], Any] | None = None) -> tuple[Any, Any]:
        """The op's result, and its arguments afterwards. `convert` must copy each tensor."""
        done: dict[int, Any] = {}
        arguments = dict(self.copies)
        for name in arguments if convert else arguments.keys() & self.traits.written:
            arguments[name] = _converted(arguments[name], convert or to_host, done)
        if arguments.get("half_to_float"):  # The host has no such softmax.
            widened = _at_least(torch.float32)(arguments["self"])
            arguments |= {"self": widened, "half_to_float": False}
        items = list(arguments.items())
        args = [value for _, value in items[: self.positional]]
        return self.traits.on_host(*args, **dict(items[self.positional :])), arguments

    def _outputs(self, result: Any, arguments: dict[str, Any]) -> dict[int, torch.Tensor]:
        """What the op wrote and then what it returned, by position. Some are left out."""
        outputs = list(tensors_in(map(arguments.get, self.traits.written)))
        numbered = dict(enumerate(outputs))
        results = result if isinstance(result, list | tuple) else [result]
        defined = ops.defined_outputs(self.traits, self.given, len(results))
        for number, each in enumerate(results):
            if isinstance(each, bool | int | float):
                each = torch.tensor(each, device=CPU)
            is_new = isinstance(each, torch.Tensor) and not any(each is one for one in outputs)
            if is_new and defined[number]:
                numbered[len(outputs) + number] = each
        return numbered

    def repeat(self, result: Any) -> str | None:
        """Run the op on the host, beside the device's `result`. Returns a fault in its dtype."""
        got = self._outputs(result, self.given)
        try:
            host = self._outputs(*self.run_on_host())
        except (RuntimeError, TypeError):  # The host lacks many kernels for narrow floats.
            self._for_host = _at_least(torch.float32)
            host = self._outputs(*self.run_on_host(self._for_host))
        is_alike = self._for_host is to_host
        self.positions = [position for position in host if position in got]
        self._got = [got[position].to(CPU) for position in self.positions]
        self._host = [host[position] for position in self.positions]
        # Only the first: devices differ in the dtype of the statistics that they save.
        if is_alike and self._got and self._got[0].dtype != self._host[0].dtype:
            return f"The output is {_name(self._got[0].dtype)}, not {_name(self._host[0].dtype)}."
        if self.op in ties.HAVE_TIES:
            self._got = ties.settle(self.op, self.copies, self._got, self._host)
        return None

    def changed_input(self) -> str | None:
        """The name of an argument that the device wrote to, though the op only reads it."""
        written = tensors_in(map(self.given.get, self.traits.written))
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}
        for name, value in self.given.items():
            pairs = zip(tensors_in([value]), tensors_in([self.copies[name]]), strict=True)
            for now, before in pairs:
                may_change = now.untyped_storage().data_ptr() in storages
                if not (may_change or _is_same(now.to(CPU), before)):
                    return name
        return None

    def describe_inputs(self) -> list[str]:
        tensors = tensors_in(self.copies.values())
        return [f"{_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors]

    def inputs(self) -> list[Array]:
        return [_array(tensor) for tensor in tensors_in(self.copies.values())]

    def precisions(self) -> Iterator[str]:
        # A lone number, such as a learning rate, is taken as it is.
        inputs = (tensor for tensor in tensors_in(self.copies.values()) if tensor.dim())
        dtypes = {tensor.dtype for tensor in (*inputs, *self._got)}
        yield from map(_name, dtypes)
        if self.traits.family and torch.float32 in dtypes:
            yield ops.chosen_precision(self.traits.family, self.device) or "float32"

    def on_device(self) -> list[Array]:
        return [_array(tensor) for tensor in self._got]

    def on_host(self) -> list[Array]:
        return [_array(tensor) for tensor in self._host]

    def _repeat_with(self, convert: Callable[[Any], Any]) -> list[Array] | None:
        try:
            outputs = self._outputs(*self.run_on_host(convert))
        except (RuntimeError, TypeError):
            return None
        return [_array(outputs[position]) for position in self.positions]

    def in_float64(self) -> list[Array] | None:
        return self._repeat_with(_at_least(torch.float64))

    def nudged(self, change: Callable[[Array], Array]) -> list[Array] | None:
        def convert(value: Any) -> Any:
            value = self._for_host(value)
            if isinstance(value, torch.Tensor) and (
                value.is_floating_point() or value.is_complex()
            ):
                parts = torch.view_as_real(value) if value.is_complex() else value
                parts.copy_(torch.from_numpy(np.asarray(change(_array(parts)))))
            return value

        return self._repeat_with(convert)

    def write_reproducer(
        self, script: Path, requires: str | None, check: dict[str, Any] | None
    ) -> bool:
        if check:
            check = {**check, "output": self.positions[check["output"]]}
        title = f"{self.overload} on {self.device}, from {self.where}"
        call = reproducer.SavedCall(self.overload, self.given, self.copies, self.traits.written)
        reproducer.write(script, title, call, self.device, requires, check)
        return True
