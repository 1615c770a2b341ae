"""A framework's `parallel` part: how it feeds and replicates a model.

Every method has a default, so a plain `Parallel()` serves a framework whose tensors can be
indexed with a NumPy array and whose users average gradients with `all_reduce`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from polyaccel.errors import UnsupportedError
from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.tensors import Array

Collate = Callable[[list[Any]], Any]
Indexer = Callable[[Array], list[Any]]


class Job(NamedTuple):
    """One batch for a worker process: it seeds its generators, and then reads `indices`."""

    indices: Array
    seed: int


class LocalValues(NamedTuple):
    """The part of a tensor that this rank holds.

    Attributes:
        values: On the host.
        is_replica: Another rank holds the same values of the same array, and counts them.
    """

    values: Array
    is_replica: bool = False


class SideStream(ABC):
    """A second queue on a device, on which copies overlap with the training step."""

    @abstractmethod
    def send(self, place: Callable[[], list[Any]]) -> Callable[[], None]:
        """Run `place`, which returns the leaves that it copied, on this stream.

        Returns:
            A call after which the caller's stream may use those leaves, and may free them.
        """


class GlobalArrays(ABC):
    """For a framework whose compiler runs one program over arrays that span the ranks.

    `devices` is what `identify` gave on each rank, in the order of the ranks.
    """

    @abstractmethod
    def identify(self, device: Any) -> int:
        """The number by which every rank knows this rank's native `device`."""

    @abstractmethod
    def concatenate(self, tensor: Any, devices: tuple[int, ...]) -> Any:
        """One array whose rows are those of each rank's `tensor`. No data moves."""

    @abstractmethod
    def replicate(self, tensor: Any, devices: tuple[int, ...]) -> Any:
        """One array of which each rank's equal `tensor` is a copy."""

    @abstractmethod
    def localize(self, tensor: Any) -> Any:
        """This rank's copy of a replicated array; any local tensor as it is."""

    @abstractmethod
    def local_values(self, tensor: Any) -> LocalValues:
        """This rank's rows of an array, which may be a global one."""


class Parallel:
    """The primitives behind `Loader`, `Mean` and `data_parallel`.

    Attributes:
        global_arrays: Set where gradients are averaged by compiling over a `global_batch`.
        collate: The framework's own way to make a batch of a list of samples, if it has one.
    """

    global_arrays: GlobalArrays | None = None
    collate: Collate | None = None

    def take(self, tensor: Any, indices: Array) -> Any:
        """The rows of one of the framework's tensors at the int64 `indices`."""
        return tensor[indices]

    def indexer(self, arrays: Sequence[Any], row: DeviceSpec, device: Any) -> Indexer | None:
        """A faster way to what `take` and `to_device` give for each of `arrays`, or None."""
        return None

    def run_workers(
        self, read: Callable[[Array], Any], jobs: Sequence[Job], *, workers: int, pin: bool
    ) -> Iterator[Any]:
        """`read` of each job's indices, in order, computed ahead in other processes.

        It must draw nothing from this process's generators. `pin` asks for page-locked memory.
        """
        raise UnsupportedError(
            "Loader(workers=...) runs on the worker processes of the dataset's framework, and "
            "this one has none. Make the dataset a subclass of torch.utils.data.Dataset, which "
            "works with any backend, or pass workers=0."
        )

    def side_stream(self, device: Any) -> SideStream | None:
        """A new stream on a device whose row supports "streams"; None if there is no such API."""
        return None

    def number(self, tensor: Any) -> float | None:
        """A shortcut for reading a loss: the value of a real scalar on the host, or else None."""
        return None

    def snapshot(self, tensor: Any) -> Any:
        """The tensor's present values, on its device, without its graph and without waiting."""
        return tensor

    def wrap(self, model: Any, row: DeviceSpec, device: Any, options: Mapping[str, Any]) -> Any:
        """A model that averages its gradients over the ranks. Called on several ranks only."""
        raise UnsupportedError(
            f"{row.framework} has no model wrapper that averages gradients. Give every rank the "
            "same weights (the same set_seed, or broadcast), and apply "
            'all_reduce(grads, "mean") in the training step.'
        )

    def no_sync(self, model: Any) -> AbstractContextManager[object]:
        """A region in which a wrapped model keeps its gradients to itself."""
        return nullcontext()

    def unwrap(self, model: Any) -> Any:
        """The model inside the framework's wrappers."""
        return model
