"""A row of the strategy table: all that differs between two devices of one framework."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from polyaccel.base.arguments import suggest
from polyaccel.base.probing import probe
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError

API_VERSION = 1
"""The plugin API's version. It rises when the API grows; plugins for older ones keep working."""

CAPABILITIES = frozenset(
    {
        "autocast",  # autocast() can lower the precision of a region
        "bf16",
        "collectives",  # several ranks can train together
        "compile",  # the framework's compiler can target the device
        "complex",
        "dynamic_shapes",  # a shape that depends on the data costs no recompilation
        "float64",
        "fp16",
        "fp8",  # linear layers can multiply in fp8; a row has it only if it says so
        "int64",
        "parallel_input",  # an input pipeline may map and prefetch in parallel
        "pinned_memory",
        "sharding",  # parallelize() can split a model over several devices
        "sparse",
        "streams",
    }
)


def check_capability(name: str) -> None:
    """Raise unless `name` is one of `CAPABILITIES`."""
    if name not in CAPABILITIES:
        raise InvalidValueError(f"Unknown capability {name!r}. {suggest(name, CAPABILITIES)}")


@dataclass(frozen=True)
class MemoryStats:
    """A device's memory, in bytes. What the device does not report is None.

    Attributes:
        allocated: In use by this process.
        peak: The most that `allocated` has been.
        reserved: Held by the framework's allocator, in use or cached.
        free: Available on the device, to any process.
        total: The device's size.
    """

    allocated: int | None = None
    peak: int | None = None
    reserved: int | None = None
    free: int | None = None
    total: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class DeviceSpec:
    """One row of the strategy table, keyed by `(framework, kind)`.

    Each backend subclasses it with the methods that fit its framework, so that a vendor's row
    is mostly data. An `index` counts the devices that this process can see, from 0.

    Attributes:
        kind: What users type, such as "cuda".
        aliases: Other names that users may type.
        requires: The vendor's module, imported before the device is probed.
        collectives: The name of the engine that carries collectives, such as "nccl".
        visible_devices: The environment variable that hides devices from a process.
        lacks: The `CAPABILITIES` that the device does not have. Without "float64" or "int64",
            such data is narrowed to 32 bits on its way to the device.
        host_ops: The framework's ops that must run on the host, because the device has no
            kernel for them, or a wrong one. `POLYACCEL_HOST_OPS` adds to them.
        compiler: The name of the compiler backend for the device, where the framework has
            several. Read it only if the row supports "compile".
        fp8: The device multiplies fp8 matrices, or emulates that if it is the host. Few do, so
            this capability is claimed here, and not denied in `lacks`.
        known_failures: Kernels that the conformance suite reports without failing: "erfinv", or
            "cumsum:float16" for one dtype.
        priority: "auto" takes the available row with the highest. With None, the row is
            loaded only when asked for by name.
        is_host: The device is the CPU: every rank may share it, and reading a value is free.
        shareable: Several ranks can train together where only one such device is visible.
        setup: Called once, with the index, before the device's first use.
        api_version: The plugin API that the row was written for.
    """

    framework: ClassVar[str]
    always_lacks: ClassVar[Set[str]] = frozenset()
    """What no device of the framework has. It is added to `lacks`."""
    can_shard: ClassVar[bool] = False
    """The framework's `layouts` part splits models. Without it no row has "sharding"."""
    loads_first: ClassVar[bool] = False
    """The framework finds its devices once, so `requires` is imported before it starts."""

    kind: str
    aliases: Sequence[str] = ()
    requires: str | None = None
    collectives: str | None = None
    visible_devices: str | None = None
    lacks: Set[str] = frozenset()
    host_ops: Set[str] = frozenset()
    compiler: str | None = None
    fp8: bool = False
    known_failures: Set[str] = frozenset()
    priority: int | None = 50
    is_host: bool = False
    shareable: bool = False
    setup: Callable[[int], object] | None = None
    api_version: int = API_VERSION

    def __post_init__(self) -> None:
        for field in ("aliases", "lacks", "host_ops", "known_failures"):
            if isinstance(names := getattr(self, field), str):
                raise InvalidTypeError(f"A row's {field} are several names. Write [{names!r}].")
        object.__setattr__(self, "lacks", frozenset({*self.lacks, *self.always_lacks}))
        object.__setattr__(self, "host_ops", frozenset(self.host_ops))
        for name in self.lacks:
            check_capability(name)

    def why_unavailable(self) -> str | None:
        """Why this process cannot use the device, or None if it can. Never raises."""
        absence = probe(self)
        return absence.reason if absence else None

    def load(self) -> None:
        """Import what the device needs."""
        if self.requires:
            importlib.import_module(self.requires)

    def diagnose(self) -> str | None:
        """Why `count` is 0, if the row knows (a build without support, no driver), and the cure."""
        return None

    def count(self) -> int:
        """How many of these devices the process can see."""
        raise NotImplementedError

    def native(self, index: int) -> Any:
        """The framework's own object for the device."""
        raise NotImplementedError

    def bind(self, index: int) -> None:
        """Make the device the framework's current one. Called by `set_backend`."""

    def current_index(self) -> int:
        """Which device is the framework's current one. It must not start the device to find out."""
        return 0

    def send_to_host(self, ops: Set[str]) -> None:
        """Run these ops on the host from now on. Called with `host_ops`, and the operator's."""
        if not self.is_host:
            raise UnsupportedError(
                f"{self.framework} cannot run single ops on the host ({', '.join(sorted(ops))}). "
                "Unset POLYACCEL_HOST_OPS, and put the code that needs them under run_on_host."
            )

    def supports(self, capability: str, index: int) -> bool:
        """Whether the device has one of `CAPABILITIES`."""
        if capability == "sharding" and (not self.can_shard or "collectives" in self.lacks):
            return False
        return capability not in self.lacks and (capability != "fp8" or self.fp8)

    def seed(self, seed: int) -> None:
        """Seed every device of this kind, if they have generators of their own."""

    def get_rng_state(self, index: int) -> Any:
        """The device generator's state, as NumPy arrays and plain values; None if it has none."""
        return None

    def set_rng_state(self, index: int, state: Any) -> None:
        """Restore what `get_rng_state` returned."""

    def synchronize(self, index: int) -> None:
        """Wait for the work queued on the device."""

    def empty_cache(self, index: int) -> None:
        """Give cached memory back to the device."""

    def memory_stats(self, index: int) -> MemoryStats:
        """The device's memory."""
        from polyaccel.base.host import host_memory  # psutil is slow to import.

        return MemoryStats(**host_memory()) if self.is_host else MemoryStats()

    def device_name(self, index: int) -> str | None:
        """The product's name, such as "NVIDIA H100"."""
        from polyaccel.base.host import cpu_name

        return cpu_name() if self.is_host else None


class Devices:
    """A framework's `devices` part: its built-in rows, and how it names a device."""

    rows: Sequence[DeviceSpec] = ()

    def discover(self) -> Sequence[DeviceSpec]:
        """Default rows for devices that registered themselves with the framework.

        One whose kind has a row already is ignored.
        """
        return ()

    def after_selection(self) -> None:
        """Called when one of the framework's devices has become the selection."""

    def parse(self, device: object) -> tuple[str, int | None] | None:
        """The kind and index of a native device object or name; None if it is not one."""
        return None
