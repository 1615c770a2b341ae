"""A framework's `precision` part: autocast, and what a loss scaler needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, NamedTuple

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


class Growth(NamedTuple):
    """How a loss scale changes: up by `factor` after `interval` good steps, down by `backoff`."""

    interval: int
    factor: float
    backoff: float
    lowest: float
    highest: float


class DeviceScale(ABC):
    """A loss scale that lives on the device, and is updated there.

    Attributes:
        tensor: The scale, as a float32 scalar that is written in place.
        cells: The scale and the number of good steps. Reading them waits.
    """

    tensor: Tensor
    cells: tuple[Cell, Cell]

    @abstractmethod
    def update(self, overflow: Tensor, empty: Tensor | None) -> None:
        """Count a step. The flags are float32 0 or 1, and an `empty` step changes nothing."""


class Reach(NamedTuple):
    """The tensors whose `.grad` a backward pass writes.

    Attributes:
        leaves: All that can be seen.
        parameters: Those of them that are parameters, and not inputs.
        complete: No part of the graph is made only as the pass runs.
    """

    leaves: Sequence[Tensor] = ()
    parameters: Sequence[Tensor] = ()
    complete: bool = False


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

    def context(self) -> Hashable:
        """The graph that is being traced and the replica that runs; None if there is neither.

        It is needed where compiled code closes over a scaler, and so shares it with other code.
        """
        return None

    def on_all_replicas(self, finite: Tensor) -> Tensor:
        """Whether a flag holds on all replicas, where the framework runs several in a process."""
        return finite

    def scale_loss(self, loss: Tensor, scale: Any) -> Tensor | None:
        """A quicker `loss * scale`, in 32 bits or more. None leaves it to the core."""
        return None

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

    def step_optimizer(self, optimizer: Any) -> None:
        """Apply the gradients."""
        optimizer.step()

    def zero_grad(self, optimizer: Any) -> None:
        """Clear the gradients of an optimizer's parameters."""
        optimizer.zero_grad()

    # Telling apart the passes that wrote to `.grad`. With the defaults, only None is noticed.

    def reach(self, loss: Tensor) -> Reach:
        """What a backward pass from `loss` writes to."""
        return Reach()

    def version(self, grad: Tensor) -> int:
        """A number that goes up by one whenever `grad` is written in place."""
        return 0

    def are_zero(self, grads: Sequence[Tensor]) -> Sequence[bool]:
        """For each gradient, whether all that this process stores of it is zero."""
        return [False] * len(grads)

    def fill_with_zeros(self, grad: Tensor) -> None:
        """Zero a gradient of which `are_zero` was once true, in place."""
        raise NotImplementedError

    def copy(self, tensor: Tensor) -> Tensor:
        """The same values, in memory of their own."""
        return tensor * 1

    def scalar(self, value: Any, like: Tensor) -> Tensor:
        """A number or a scalar tensor as a float32 scalar on the device of `like`, or a float."""
        return float(value)

    # Steps that never wait. The others here are called only after the first two have agreed.

    def unread_weight(self, weight: object, row: DeviceSpec) -> Tensor | None:
        """A weight that is on the device as a float32 scalar, NaN if negative. None reads it."""
        return None

    def can_fuse(
        self, optimizers: Sequence[Any], parameters: Sequence[Tensor], row: DeviceSpec, skips: bool
    ) -> bool:
        """Whether `fused_step` serves these optimizers, with a flag to skip if `skips`."""
        return False

    def backward_share(self, loss: Tensor, share: Tensor) -> None:
        """`backward(loss * share)`, which adds zeros if `share` is 0, even for a NaN loss."""
        raise NotImplementedError

    def overflow_flag(self, norm: Tensor) -> Tensor:
        """A float32 scalar: 0 if `norm` is finite, and otherwise 1."""
        raise NotImplementedError

    def fused_step(
        self,
        optimizers: Sequence[Any],
        norm: Tensor | float,
        divisor: Tensor | float,
        limit: float | None,
        skip: Tensor | None,
    ) -> None:
        """Unless `skip` is 1, step on `.grad` over `divisor`, clipped from `norm` to `limit`."""
        raise NotImplementedError

    def device_scale(
        self, scale: float, good_steps: float, growth: Growth, like: Tensor
    ) -> DeviceScale:
        """A scaler's state, moved to the device of `like`."""
        raise NotImplementedError
