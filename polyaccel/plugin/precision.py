"""A framework's `precision` part: autocast, and what a loss scaler needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import Any, NamedTuple

from polyaccel.base.dtypes import by_name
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


class Growth(NamedTuple):
    """How a loss scale changes: up by `factor` after `interval` good steps, down by `backoff`."""

    interval: int
    factor: float
    backoff: float
    lowest: float
    highest: float


class Clipping(NamedTuple):
    """The arguments of `clip_grad`, checked. A `limit` of None only measures."""

    limit: Tensor | float | None
    mode: str
    norm_type: float


class Step(NamedTuple):
    """What `LossScaler.step` returns.

    Attributes:
        norm: The norm of the unscaled gradients before clipping, as a native scalar.
        stepped: Whether the gradients were applied. It is the same on every rank. Where the
            device decided it, this is a stand-in for a bool, which waits only when it is read.
    """

    norm: Tensor
    stepped: bool


class StepSetup(NamedTuple):
    """What a `LossScaler` lends to its framework's `Steps`.

    Attributes:
        row: The selected device's row.
        average: The scaler's argument.
        cells: The loss scale, and the number of good steps since it changed.
        growth: The rule for the scale.
        update_scale: Applies that rule to the cells, given whether the gradients were finite.
        report: Takes whether each step's gradients were finite. It logs, and may raise.
        clip: `(parameters, the model's own clip or None, Clipping) -> norm`, in place.
        world_size: polyaccel's `get_world_size`.
        data_size: Gives the number of ranks that read different data.
        all_reduce: polyaccel's `all_reduce`.
        averaged: Says of each parameter whether a parallel model averages its gradient.
        no_sync: polyaccel's `no_sync`.
        current_batch: Gives the `count`, `total` and `ranks` of the `Loader`'s batch, or None.
        share_applied: A region in which a parallel model leaves the batch's share to the caller.
            Both take the script's `weight`, or None.
    """

    row: DeviceSpec
    average: bool
    cells: Sequence[Cell]
    growth: Growth
    update_scale: Callable[[bool], None]
    report: Callable[[bool], None]
    clip: Callable[[Sequence[Tensor], Any, Clipping], Tensor]
    world_size: Callable[[], int]
    data_size: Callable[[], int]
    all_reduce: Callable[..., Any]
    averaged: Callable[..., list[bool]]
    no_sync: Callable[[Any, bool], AbstractContextManager[object]]
    current_batch: Callable[[Any], Any]
    share_applied: Callable[[Any], AbstractContextManager[object]]


class Steps(ABC):
    """One scaler's backward passes and steps, where parameters hold their gradients.

    Most methods are `LossScaler`'s of the same names.
    """

    @abstractmethod
    def start_scaling(self) -> None:
        """Scale every loss from now on."""

    @abstractmethod
    def scale(self, loss: Tensor) -> Tensor:
        """The loss for a backward pass that the script runs itself."""

    @abstractmethod
    def backward(self, loss: Tensor, weight: Any) -> None:
        """Add a micro-batch's gradient."""

    @abstractmethod
    def accumulate(self, model: Any, every: int, last: bool) -> AbstractContextManager[None]:
        """A region for one micro-batch."""

    @abstractmethod
    def step(
        self, loss: Tensor, optimizer: Any, clipping: Clipping, weight: Any, model: Any
    ) -> Step:
        """Add the last micro-batch's gradient, and apply the mean."""

    @abstractmethod
    def unscale(
        self, given: Any, parameters: Sequence[Tensor] | None, scale: float
    ) -> tuple[float, bool]:
        """Unscale the gradients of the `parameters` in `given`. With None, `given` lists a tree's.

        Returns:
            What the gradients still have to be divided by, and False if the device overflowed.
        """

    @abstractmethod
    def after_unscale(self, parameters: Sequence[Tensor] | None) -> None:
        """Those gradients have been clipped too, and are now the script's."""

    @abstractmethod
    def settle(self) -> int:
        """Report the steps whose outcome is unread, and count the micro-batches that wait."""


class Fp8Use(NamedTuple):
    """How converted layers tell polyaccel whether a script really computes in fp8.

    Attributes:
        note: Call it before a product in fp8. A compiler can trace this call.
        require: Raises if there has been none yet. Call it where a layer is trained without fp8.
    """

    note: Callable[[], None]
    require: Callable[[], None]


class _NoAutocast(ContextDecorator, nullcontext[None]):
    """It changes nothing, as a region or as a decorator."""


class Precision:
    """The defaults suit a framework with no autocast, whose steps run eagerly.

    Attributes:
        has_autocast: `autocast` can lower the precision.
        instead_of_autocast: How users of the framework lower precision, for the error.
        traced_steps_agree: A compiled step works on global arrays, so that every rank sees an
            overflow with no collective.
    """

    has_autocast = False
    instead_of_autocast = "Cast the arrays yourself, with to_device(tree, dtype=...)."
    traced_steps_agree = False

    def autocast_device(self, row: DeviceSpec, index: int) -> str:
        """What `autocast` calls the device."""
        return row.kind

    def autocast(self, device: str, precision: str) -> AbstractContextManager[object]:
        """A region in "fp32", or in "bf16" or "fp16" on a device that supports it and autocast."""
        return _NoAutocast()

    def native_dtype(self, precision: str) -> Any:
        """The framework's dtype for "fp32", "bf16" or "fp16". The default is NumPy's."""
        return by_name(precision)

    def convert_to_fp8(self, model: Any, row: DeviceSpec, pieces: int, use: Fp8Use) -> int:
        """Make a model's inner linear layers multiply in fp8 where they would use bf16.

        It is called before the model is laid out, if the row supports "fp8". A layer may then be
        split into `pieces`. Returns the number of layers that fit.
        """
        return 0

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

    def steps(self, setup: StepSetup) -> Steps | None:
        """What runs a scaler's backward passes. None if parameters do not hold their gradients."""
        return None
