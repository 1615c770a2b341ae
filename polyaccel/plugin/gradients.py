"""A framework's `gradients` part: the few operations in which the core writes its rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from polyaccel.errors import UnsupportedError
from polyaccel.plugin.device import DeviceSpec

Tensor: TypeAlias = Any
Axes: TypeAlias = tuple[int, ...] | None
Kind: TypeAlias = Literal["real", "complex", "absent", "other"]
Reduction: TypeAlias = Literal["sum", "max"]
T = TypeVar("T")

# A float32 sum of squares in this range lost nothing that matters to underflow or overflow.
ORDINARY_SQUARES = (1e-20, 1e38)


def is_optimizer(value: object) -> bool:
    """Whether it looks like a torch optimizer. Wrappers of one need not share its class."""
    if type(value) in (dict, list, tuple) or hasattr(type(value), "shape"):
        return False
    return hasattr(value, "step") and hasattr(value, "param_groups")


def optimizer_parameters(optimizer: Any) -> list[Tensor]:
    """The parameters in `param_groups`."""
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        # mmengine adds a group whose "params" is a bare tensor, to keep the base settings in.
        if not hasattr(group["params"], "shape"):
            parameters += group["params"]
    return parameters


class Differentiated(NamedTuple):
    """A function's scalar value, what else it returned, and one gradient per input."""

    value: Tensor
    aux: Any
    grads: Sequence[Tensor]


class Gradients(ABC):
    """Primitives for norms, clipping and differentiation.

    Only the abstract methods are required. Beside them the core uses `.shape`, indexing, and the
    arithmetic, comparison and `&` operators, between tensors of one dtype or with a Python number.
    "Wide" means float32, or float64 for float64 and complex128 input.

    Attributes:
        fuses_reductions: `run` compiles several sums over one tensor into one pass over it, and
            the framework itself adds across shards.
    """

    fuses_reductions = False

    @abstractmethod
    def kind(self, leaf: object) -> Kind:
        """What a leaf holds: floats, complex numbers, a mark for no gradient, or anything else."""

    @abstractmethod
    def magnitude(self, x: Tensor) -> Tensor:
        """The absolute values, wide."""

    @abstractmethod
    def multiply(self, x: Tensor, *factors: Tensor) -> Tensor:
        """`x` times each real, wide factor in turn, computed wide and returned in its own dtype."""

    @abstractmethod
    def convert(self, x: Tensor | float, like: Tensor) -> Tensor:
        """A number or a tensor, in the dtype and on the device of `like`."""

    @abstractmethod
    def reduce(self, x: Tensor, op: Reduction, axes: Axes = None) -> Tensor:
        """Reduce everything to a scalar, or reduce `axes` and keep them with length 1.

        `x` is not negative. A NaN propagates, and the maximum of nothing is at most 0.
        """

    @abstractmethod
    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Choose between two tensors of one dtype, with broadcasting, on the device of `y`."""

    @abstractmethod
    def stack(self, scalars: Sequence[Tensor]) -> Tensor:
        """Wide scalars as a vector, on one device, in the widest of their dtypes."""

    @abstractmethod
    def is_double(self, x: Tensor) -> bool:
        """Whether a wide tensor is float64."""

    def is_traced(self, x: Tensor) -> bool:
        """Whether a compiler is tracing, so that what is computed from `x` cannot be read."""
        return False

    def unit_axes(self, rank: int) -> tuple[int, ...]:
        """The axes that one output unit of a weight spans, for a rank of 2 or more."""
        return tuple(range(rank - 1))

    def differentiate(
        self, fn: Callable[[Sequence[Tensor]], tuple[Tensor, Any]], inputs: Sequence[Tensor]
    ) -> Differentiated:
        """Differentiate `fn(inputs) -> (scalar, aux)`. An unused input gets zeros."""
        raise UnsupportedError(
            "These arrays belong to a framework that cannot differentiate. Select torch, jax or "
            "tensorflow, and convert the arguments with to_device."
        )

    def differentiate_model(
        self, fn: Callable[[Any], tuple[Tensor, Any]], argument: Any
    ) -> Differentiated | None:
        """Differentiate `fn(argument) -> (scalar, aux)` by a model that holds more than weights.

        The result's `grads` is the finished tree. None leaves the argument to the core, which
        takes only floating tensors.
        """
        return None

    def prepare(self, fn: Callable[..., T]) -> Callable[..., T]:
        """A user's function, as the framework's compiler would call it."""
        return fn

    # Sparse and sharded gradients.

    def canonical(self, grad: Tensor) -> Tensor:
        """The same gradient with each element stored once: repeated indices are summed."""
        return grad

    def values(self, grad: Tensor) -> Tensor:
        """The elements of a canonical gradient that this process stores, as a dense tensor."""
        return grad

    def with_values(self, grad: Tensor, values: Tensor) -> Tensor:
        """A gradient like `grad`, that stores `values`."""
        return values

    def whole(self, grad: Tensor) -> Tensor:
        """All of a canonical gradient or a parameter, as a dense tensor."""
        return grad

    def with_whole(self, grad: Tensor, whole: Tensor) -> Tensor:
        """A gradient stored like `grad`, with the elements of `whole`."""
        return whole

    def across_shards(self, vector: Tensor, grads: Sequence[Tensor], op: Reduction) -> Tensor:
        """Reduce `vector[i]` over the processes that store different parts of `grads[i]`."""
        return vector

    # Frameworks whose parameters hold their gradients, as `.grad`.

    def parameters(self, leaf: object) -> Sequence[Tensor] | None:
        """The parameters of a model or an optimizer, or a parameter alone; None for any other.

        For speed, it may also return a list that holds only parameters.
        """
        return None

    def parameter_names(self, leaf: object) -> Sequence[tuple[object, ...]]:
        """The path of each of `parameters(leaf)` within `leaf`."""
        return ()

    def holds_grad(self, tensor: Tensor) -> bool:
        """Whether a tensor that is no parameter has a gradient of its own."""
        return False

    def assign(self, parameter: Tensor, grad: Tensor) -> Tensor:
        """Write `grad` into the parameter's gradient, and return that."""
        raise NotImplementedError

    def own_clip(self, owner: object) -> Callable[[float, float], Tensor] | None:
        """A sharded model's or optimizer's own `(threshold, norm_type) -> norm`, if it has one."""
        return None

    # Speed. The defaults are right, and never wait for the device.

    def run(self, rule: Callable[..., T], options: object, *tensors: Any) -> T:
        """Call `rule(self, options, *tensors)`, which is pure and may be compiled.

        `options` is hashable. `tensors` are tensors, lists of them, numbers and None.
        """
        return rule(self, options, *tensors)

    def sum_squares(self, x: Tensor) -> Tensor:
        """The wide sum of squared magnitudes, with no care for overflow."""
        size = self.magnitude(x)
        return self.reduce(size * size, "sum")

    def shortcut(
        self, values: Sequence[Tensor], quick: Callable[[], tuple[Tensor, T]], safe: Callable[[], T]
    ) -> T:
        """`safe()`; or, where a branch on `values` is free, `quick()[1]` if `quick()[0]` holds."""
        return safe()

    def rescale(
        self, values: Sequence[Tensor], needed: Tensor, first: Tensor, second: Tensor
    ) -> Sequence[Tensor] | None:
        """Each of `values` times two scalars if `needed`, else as it is. `first` is mostly 1.

        None leaves it to the core.
        """
        return None

    def quick_clip(
        self,
        grads: Sequence[Tensor],
        threshold: float,
        norm_type: float,
        in_place: bool,
        row_of: Callable[[Tensor], DeviceSpec],
    ) -> tuple[Sequence[Tensor], Tensor] | None:
        """Clip by global norm, unless any gradient is not finite: the gradients and their norm.

        An infinite threshold only measures. None, with nothing changed, leaves it to the core,
        which asks again if it has to make the gradients canonical.
        """
        return None
