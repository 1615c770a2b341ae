"""A framework's `precision` part: autocast, and what a loss scaler needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

from polyaccel.base.dtypes import by_name
from polyaccel.errors import UnsupportedError
from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.gradients import Tensor


class Cell:
    """A float32 number that a training step reads and writes. This one lives on the host."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def read(self) -> Any:
        """The number: a Python float, or a native scalar that compiled code can use."""
        return self._value

    def write(self, value: Any) -> None:
        """Replace the number."""
        self._value = value


class Scaling(ABC):
    """Scales a loss and unscales parameters' gradients, in place of the core: a vendor's scaler."""

    @abstractmethod
    def scale(self, loss: Tensor, scale: float) -> Tensor:
        """`loss` times `scale`."""

    @abstractmethod
    def unscale(self, parameters: Sequence[Tensor], scale: float) -> bool:
        """Divide each `.grad` by `scale`. False if the device saw an overflow."""


class _Unchanged(ContextDecorator, AbstractContextManager[None]):
    def __exit__(self, *error: object) -> None:
        return None


class Precision:
    """The defaults suit a framework with no autocast, whose steps run eagerly.

    Attributes:
        instead_of_autocast: How users of the framework lower precision, for the error.
        traced_steps_agree: A compiled step works on global arrays, so that every rank sees an
            overflow with no collective.
    """

    instead_of_autocast = "Cast the arrays yourself, with to_device(tree, dtype=...)."
    traced_steps_agree = False

    def autocast_device(self, row: DeviceSpec, index: int) -> str:
        """What `autocast` calls the device."""
        return row.kind

    def autocast(self, device: str, precision: str) -> AbstractContextManager[object]:
        """A region in "fp32", or in "bf16" or "fp16" on a device that supports it and autocast."""
        return _Unchanged()

    def has_autocast(self) -> bool:
        """Whether `autocast` can lower the precision."""
        return False

    def native_dtype(self, precision: str) -> Any:
        """The framework's dtype for "fp32", "bf16" or "fp16". The default is NumPy's."""
        return by_name(precision)

    def cell(self, value: float) -> Cell:
        """Storage for one number of a loss scaler's state."""
        return Cell(value)

    def register(
        self,
        cls: type,
        split: Callable[[Any], tuple[Sequence[Cell], object]],
        join: Callable[[object, Sequence[Cell]], Any],
    ) -> None:
        """Let compiled functions take and return instances of `cls`, if the compiler needs that.

        `split` gives an instance's cells and its hashable settings, and `join` undoes it.
        """

    def choose(self, condition: Any, x: Any, y: Any) -> Any:
        """`x if condition else y`, for the values of cells."""
        return x if condition else y

    def scaling(self, row: DeviceSpec) -> Scaling | None:
        """The vendor's scaler, if the row names one."""
        return None

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to each parameter's `.grad`."""
        raise UnsupportedError(
            "This framework's parameters do not hold their gradients, so LossScaler cannot run "
            "the backward pass. Differentiate scaler.scale(loss), and pass the gradients to "
            "scaler.unscale."
        )

    def backward_nothing(self, loss: Tensor) -> None:
        """A backward pass that adds zeros. The other ranks wait for this one's collectives."""
        self.backward(loss * 0)

    def multiply_grads(self, parameters: Sequence[Tensor], factor: float) -> None:
        """Multiply each parameter's `.grad`, in place."""
        raise NotImplementedError

    def zero_grad(self, optimizer: Any) -> None:
        """Clear the gradients of an optimizer's parameters."""
        optimizer.zero_grad()
