"""What compare needs of a framework: the object `COMPARE` in `<package>.compare`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from polyaccel.plugin import Array, Framework

T = TypeVar("T")


class Call(Protocol):
    """One call of one op on a device, with host copies of its inputs.

    Its outputs are NumPy arrays: those of 16 bits or fewer as float32, a complex one as pairs.
    Each method that gives outputs gives them in the same order.

    Attributes:
        op: Its name, as `host_ops` takes it.
        model: The class of the outermost module that was running, or "".
        module: The innermost one's path within the model, or "".
        where: The program's `file:line`. For a backward op, that of its forward op.
        backward: It computes a gradient.
        device: The kind of device that ran it.
    """

    op: str
    model: str
    module: str
    where: str
    backward: bool
    device: str

    def describe_inputs(self) -> list[str]:
        """Each input's dtype and shape, such as "float32[8, 16]"."""

    def inputs(self) -> Sequence[Array]:
        """The inputs, as they were before the call."""

    def precisions(self) -> Iterable[str]:
        """The dtypes that it reads and writes, and any that the user lets it compute in."""

    def on_device(self) -> Sequence[Array]:
        """The outputs that the device gave."""

    def on_host(self) -> Sequence[Array] | None:
        """Those of the host, in the same dtypes. None if that would be the very same kernel."""

    def in_float64(self) -> Sequence[Array] | None:
        """Those of the host in float64. None if it cannot compute them."""

    def nudged(self, change: Callable[[Array], Array]) -> Sequence[Array] | None:
        """Those of `on_host`, or else `in_float64`, after `change` to each float input."""

    def write_reproducer(
        self, script: Path, requires: str | None, check: dict[str, Any] | None
    ) -> bool:
        """Write a script that repeats the call, with its data beside it. False if it cannot.

        Args:
            script: The file to write.
            requires: The module that registers the device.
            check: The script fails unless output number `output` is within `allowed` of
                `expected` in every element, and within `average` times that on the whole.
                With None it fails if the op raises, changes an input or gives another dtype.
        """


class Observer(Protocol):
    """What a part tells of each op."""

    def check(self, call: Call) -> None:
        """Judge a call that the device and the host have both made."""

    def fault(self, call: Call, kind: str, detail: str) -> None:
        """Note a difference that needs no measuring. `kind` is one of `Difference.kind`."""

    def skip(self, op: str, reason: str) -> None:
        """Note a call that cannot be compared."""


class Comparing(Protocol):
    """A framework's `compare` part. `on_host` asks for the host's own ops to be watched too."""

    can_judge_host: bool
    """With the host as the device, its ops are still checked against float64."""

    def host_op_for(self, op: str) -> str | None:
        """The name under which `POLYACCEL_HOST_OPS` moves that op to the host, if it can."""

    def call(self, observer: Observer, fn: Callable[[], T], device: Any, on_host: bool) -> T:
        """Call `fn`, and tell `observer` of each op. `device` is the selected native device."""

    def watch(
        self, observer: Observer, on_host: bool, steps: int | None = None
    ) -> AbstractContextManager[object] | None:
        """Do so for a block; None if the framework's ops cannot be watched as they run.

        An optimizer that has taken `steps` steps raises `SystemExit` in place of the next.
        """

    def samples(self, dtype: str, device: Any) -> Iterable[tuple[str, Callable[[], object]]]:
        """Named functions that between them use the common ops in `dtype`, for conformance."""

    def published_samples(
        self, dtype: str, device: Any
    ) -> Iterable[tuple[str, Callable[[], object]]]:
        """The same, from the framework's own tests. Raises ImportError if it has none here."""


def comparing(framework: Framework) -> Comparing:
    """The framework's part, or `MissingPartError`."""
    return cast(Comparing, framework.part("compare"))
