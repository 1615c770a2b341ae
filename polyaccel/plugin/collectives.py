"""A framework's `collectives` part: its engine for moving data between ranks.

An engine needs `join`, `leave` and `gather`. The core builds every collective on those, for all
dtypes, and checks that the ranks agree and are alive. The other methods make it faster.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyaccel.base.call_names import public_call as public_call
from polyaccel.plugin.device import DeviceSpec
from polyaccel.plugin.tensors import Array, DType

MAX_TIMEOUT = 2_000_000
"""The longest timeout, in seconds: engines hold milliseconds in 32 bits."""


@dataclass(frozen=True)
class Rendezvous:
    """What an engine needs to join. Every rank has answered the roll call by now.

    Attributes:
        launcher: The launcher's name.
        rank: This process.
        size: The number of ranks.
        local_rank: This process among those on its host.
        hosts: Each rank's IP address.
        ports: A free port of each rank.
        timeout: The limit, in seconds, for joining and for each collective.
        local_size: The number of ranks on this host. If it is `size`, listen on the loopback alone.
        shares_device: Somewhere in the job two ranks have one device. An engine with
            `shared_kinds` takes a route that allows it. One that joins before a device is selected
            leaves the accelerators alone.
        addresses: Each rank's `host:port`.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int
    hosts: Sequence[str]
    ports: Sequence[int]
    timeout: float
    local_size: int = 1
    shares_device: bool = False
    addresses: Sequence[str] = ()


class RunningGroup(NamedTuple):
    """A group that the user started. `handle` tells it from a later one of the same size."""

    rank: int
    size: int
    handle: object = None


ShareAddress = Callable[[str | None], str | None]
"""A launcher's own service, through which rank 0 tells the others where it listens.

Rank 0 calls it once, with its address. The others call it with None, and get that address (perhaps
one from before a restart), or None if there is none yet.
"""


class DeviceCollectives(ABC):
    """Collectives on tensors that stay on their accelerator. They return new tensors.

    The tensors of one call have one dtype, and the ranks are known to agree on their shapes.
    """

    @abstractmethod
    def carries(self, tensor: Any) -> bool:
        """Whether the engine takes this tensor where it is. Any other goes through the host."""

    @abstractmethod
    def sum(self, tensors: Sequence[Any], divisor: int) -> Sequence[Any]:
        """The sums of floating tensors, added in at least float32 and divided by `divisor`."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Any], src: int) -> Sequence[Any]:
        """The tensors of rank `src`."""

    @abstractmethod
    def gather(self, tensor: Any, lengths: Sequence[int]) -> Any:
        """Every rank's tensor, joined on the first axis, whose length on each rank is given."""


class Collectives(ABC):
    """A framework's engine. Buffers are writable, one-dimensional, contiguous NumPy arrays.

    Attributes:
        summable: The dtypes that `sum` takes. Others are gathered and added on each rank.
        on_device: Set by `join` if tensors can travel without passing through the host.
        joins_alone: Under a launcher, `join` is called even in a world of size 1.
        is_tied_to_device: The engine must be left and joined anew when another device is selected.
        leaves_together: A rank that is done must wait for the others before it exits.
        shared_kinds: The kinds of device on which ranks can train together, although the row is
            not `shareable`; None for every kind.
        timeout: Set by polyaccel when the script changes the limit for a collective.
        tracing_advice: What to use in compiled code, where a collective cannot be traced.
        needs_all_addresses: If False, a `Rendezvous` gives only rank 0's address and this rank's,
            and joining takes a time that is linear in the number of ranks.
        check_job: Set by polyaccel. It raises once the job has failed or timed out, so an engine
            that calls it while waiting needs no timeout of its own.
    """

    summable: Set[DType] = frozenset()
    on_device: DeviceCollectives | None = None
    joins_alone = False
    is_tied_to_device = False
    leaves_together = True
    shared_kinds: Set[str] | None = frozenset()
    timeout = 0.0
    tracing_advice = "Call it outside the compiled function."
    needs_all_addresses = True
    check_job: Callable[[], None] = staticmethod(lambda: None)

    @abstractmethod
    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        """Start the engine for a device. `row` is None if the framework `joins_first`."""

    @abstractmethod
    def leave(self) -> None:
        """Stop what `join` started. It is never called for an adopted group."""

    @abstractmethod
    def gather(self, buffer: Array) -> Array:
        """Every rank's bytes, as uint8 of shape (ranks, length), bit for bit.

        `buffer` is uint8, and its length is the same multiple of 8 on every rank.
        """

    def abandon(self) -> None:
        """Let the process exit without the other ranks: the job has failed, or this is a fork.

        Python's exit follows, and nothing of the engine's may then wait for them.
        """

    def gather_to_main(self, buffer: Array) -> Array:
        """As `gather`, but only rank 0's result is used, so the others need receive nothing."""
        return self.gather(buffer)

    def broadcast(self, buffer: Array, src: int) -> Array:
        """The bytes of rank `src`. `buffer` is as for `gather`, and may be overwritten."""
        received: Array = self.gather(buffer)[src]
        return received

    def sum(self, buffer: Array) -> Array:
        """The sum over the ranks of a `summable` buffer, which may be overwritten."""
        raise NotImplementedError

    def running(self) -> RunningGroup | None:
        """A group that the user started, if any. It starts nothing."""
        return None

    def adopt(self, row: DeviceSpec | None, index: int, timeout: float) -> None:
        """Prepare to use the `running` group. Every rank calls it."""

    def identify_device(
        self, row: DeviceSpec | None, index: int, local_rank: int, local_size: int
    ) -> str | None:
        """The serial number of a device, or without a `row`, of the one that `join` would take.

        With None, ranks are compared by the devices' numbers and the row's `visible_devices`.
        """
        return None

    def open_directory(
        self, host: str | None, port: int, rank: int, size: int, timeout: float
    ) -> ShareAddress:
        """The service of the launcher that belongs to this framework."""
        raise NotImplementedError

    def check_launcher(self, launcher: str) -> None:
        """Raise if the engine cannot start under this launcher, before any rank is waited for."""

    def copy(self, tensor: Any) -> Any | None:
        """A copy made on the tensor's device, outside autodiff; None to copy through the host."""
        return None

    def densify(self, value: Any) -> Any:
        """A sparse value as a dense tensor; any other as it is."""
        return value

    def open_key(self, value: Any, stacked: bool) -> tuple[Any, Callable[[Any], Any]] | None:
        """A random key's integers, and what makes keys of such again; None for any other value.

        With `stacked`, a single key gives the integers of an array of one key.
        """
        return None

    def like(self, array: Array, tensor: Any) -> Any | None:
        """A tensor placed like `tensor`, which may keep `array`; None to use `from_host`."""
        return None

    def is_tracing(self) -> bool:
        """Whether the calling code is being compiled, so that it would run only once."""
        return False

    def reduce_traced(
        self,
        values: Sequence[Any],
        op: str,
        size: int,
        agree: Callable[[Sequence[tuple[str, tuple[int, ...]]]], None],
    ) -> Sequence[Any] | None:
        """`all_reduce` as part of a compiled function; None if the engine has no such thing.

        On every run, unless `size` is 1, the compiled code first calls `agree` with each value's
        dtype name and shape.
        """
        return None
