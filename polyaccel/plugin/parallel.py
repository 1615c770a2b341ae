"""A framework's `parallel` part: how it feeds and replicates a model.

Every method has a default, so a plain `Parallel()` serves a framework whose tensors can be
indexed with a NumPy array and whose users average gradients with `all_reduce`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.seeding import Seeding
from polyaccel.plugin.tensors import Array

Collate = Callable[[list[Any]], Any]
Indexer = Callable[[Array], list[Any]]
Backward = Callable[[Sequence[Any], bool], Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """What a `Loader` reads, and how. The fields that are not described are `Loader`'s arguments.

    Attributes:
        is_stream: `data` is read by iterating, even if it seems to have an index.
        pipeline: Set if `data` is a framework's pipeline, which reads ahead by its own means.
            It holds the pipeline's random state.
        read_batch: Given the dataset and some keys, a quicker way to collate their samples.
        interleaved: Rank r gets rows r, r + ranks, ... of each batch, rather than a run of rows.
        on_epoch: Called in each epoch, between `iter(sampler)` and the first index.
        worker_init: Called once in each worker, with its number.
        worker_context: The `multiprocessing` context that starts the workers.
        worker_depth: How many batches each worker reads ahead.
        worker_timeout: Seconds to wait for a worker's batch. None is no limit.
    """

    data: Any
    batch_size: int | None = None
    shuffle: bool = False
    drop_last: bool = False
    sampler: Iterable[Any] | None = None
    batch_sampler: Iterable[Iterable[Any]] | None = None
    collate_fn: Collate | None = None
    workers: int = 0
    persistent_workers: bool = False
    shard: bool = True
    is_stream: bool = False
    pipeline: Seeding | None = None
    read_batch: Callable[[Any, list[Any]], Any] | None = None
    interleaved: bool = False
    on_epoch: Callable[[], object] | None = None
    worker_init: Callable[[int], object] | None = None
    worker_context: Any = None
    worker_depth: int = 2
    worker_timeout: float | None = None


class LocalValues(NamedTuple):
    """The part of a tensor that this rank holds.

    Attributes:
        values: On the host.
        is_replica: Another rank holds the same values of the same array, and counts them.
        is_whole: They are the whole of an array that spans the ranks.
    """

    values: Array
    is_replica: bool = False
    is_whole: bool = False


class SideStream(ABC):
    """A second queue on a device, on which copies overlap with the training step."""

    @abstractmethod
    def send(self, place: Callable[[], list[Any]]) -> Callable[[], None]:
        """Run `place`, which returns the leaves that it copied, on this stream.

        Returns:
            A call after which the caller's stream may use those leaves, and may free them.
        """

    def settle(self) -> None:
        """Wait until the last copy is done, and until the device is at most a few steps behind."""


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

    def indexer(
        self, arrays: Sequence[Any], row: DeviceSpec, device: Any, *, pinned: bool = False
    ) -> Indexer | None:
        """A faster way to what `take` and `to_device` give for each of `arrays`, or None.

        With `pinned`, the rows of host arrays are to go into pinned memory, and not to the device.
        """
        return None

    def open_loader(self, settings: LoaderSettings) -> LoaderSettings:
        """`settings`, with the framework's own loader, dataset or sampler in them taken apart."""
        return settings

    def guard_split_loop(self, parts: int) -> AbstractContextManager[object]:
        """A region for a `Loader`'s loop that cuts each batch in `parts`, one for each data rank.

        In it, training a model that polyaccel was never given raises, if that would be wrong.
        """
        return nullcontext()

    def host_generator(self, value: Any = None) -> Seeding | None:
        """The default generator; or, given a `value`, that value if it is a generator.

        It must take seeds below 2**64, and seed no device's generator.
        """
        return None

    def enter_worker(self, index: int, count: int, seed: int, data: Any) -> Callable[[], bool]:
        """Tell the framework that this process is a worker. Called in it before each epoch.

        Returns:
            A function that says whether any code has since asked which worker this is.
        """
        return lambda: False

    def reduce_tensor(self, tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        """A `__reduce__` result that holds NumPy arrays, which leave a worker without pickling."""
        return None

    def attach_gradient(
        self, inputs: Sequence[Any], results: Sequence[Any], backward: Backward
    ) -> Sequence[Any]:
        """`results` of a collective on floating `inputs`, joined to them in the autodiff graph.

        `backward` takes the results' gradients, and whether a parallel model will still apply the
        batch's share. It is a collective, and gives each input's gradient, or None for zeros.
        """
        return results

    def side_stream(self, device: Any) -> SideStream | None:
        """A new stream on a device whose row supports "streams"; None if there is no such API."""
        return None

    def number(self, tensor: Any) -> float | None:
        """A shortcut for reading a loss: the value of a real scalar on the host, or else None."""
        return None

    def snapshot(self, tensor: Any) -> Any:
        """The tensor's present values, on its device, without its graph and without waiting."""
        return tensor
