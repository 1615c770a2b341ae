"""A framework's `probes` part: the native calls that the conformance suite needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.tensors import Array

T = TypeVar("T")

LEARNING_RATE = 0.5
MOMENTUM = 0.5


class Model(NamedTuple):
    """A model that computes `x @ weight`, with SGD at `LEARNING_RATE` and `MOMENTUM`.

    Attributes:
        module: The framework's own model object.
        optimizer: Its own optimizer object.
        weight: The model's one parameter.
        apply: Takes an optimizer step, given the gradient of `weight`.
    """

    module: Any
    optimizer: Any
    weight: Any
    apply: Callable[[Any], object]


class Network(NamedTuple):
    """A model that computes `x @ up.T @ down.T`, ready for `parallelize`.

    Attributes:
        model: On the host.
        plan: For tensor parallelism: it splits `up` by its rows, and `down` by its columns.
        step: Given the laid-out model and a batch, takes a step of plain SGD at `LEARNING_RATE`
            on the mean of the squared outputs, and returns the model.
    """

    model: Any
    plan: Any
    step: Callable[[Any, Any], Any]


class Probes(ABC):
    """Small uses of the framework, written as its users would. None means that it has no such use.

    They call the framework directly, so that the suite compares polyaccel with something else.
    """

    @abstractmethod
    def uniform(self, count: int, device: Any) -> Any:
        """Numbers in [0, 1), drawn on the native `device` from the generators that are seeded."""

    def model(self, weight: Array, device: Any) -> Model | None:
        """A model on the native `device` that starts from `weight`."""
        return None

    def network(self, up: Array, down: Array) -> Network | None:
        """A model of two layers, for a framework whose rows can shard."""
        return None

    def compile(self, fn: Callable[..., T]) -> Callable[..., T] | None:
        """`fn` as one traced graph."""
        return None

    def sparse_rows(self, indices: Any, rows: Any, length: int) -> Any | None:
        """An embedding's gradient: `length` rows, with `rows` at `indices`, which may repeat."""
        return None

    def dense(self, sparse: Any) -> Any:
        """A gradient like those of `sparse_rows`, as a dense tensor."""
        raise NotImplementedError

    def sharded(self, row: DeviceSpec, rows: Any) -> Any | None:
        """One tensor that spans the ranks, each of which holds its own `rows` of it."""
        return None

    def fp8_product(self, left: Any, right: Any) -> Any | None:
        """`left @ right.T` in float32, by the device's kernel for fp8."""
        return None

    def pinned(self, array: Array) -> Any | None:
        """A host tensor in page-locked memory."""
        return None

    def on_side_stream(self, row: DeviceSpec, fn: Callable[[], T]) -> T | None:
        """`fn()`, queued on a new stream that the current one then waits for."""
        return None
