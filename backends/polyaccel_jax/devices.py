"""JAX's rows: the CPU, GPUs, TPUs, and a default one for any other PJRT plugin."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax.extend.backend import backends

from polyaccel.plugin import Devices, DeviceSpec, MemoryStats, errors
from polyaccel_keras import set_keras_policy

_start_failures: list[str] = []


def _platforms() -> Mapping[str, Any]:
    """Start JAX, and return its clients."""
    try:
        return backends()
    except RuntimeError as error:
        # A plugin that fails stops JAX's first call only. The next gives those that did start.
        running = backends()
        _start_failures.append(str(error))
        logging.getLogger("polyaccel").warning("%s", error)
        return running


def _kind_of(platform: str) -> str:
    return "cuda" if platform == "gpu" else platform.lower()


@dataclass(frozen=True, kw_only=True, eq=False)
class JaxDevice(DeviceSpec):
    """A row for a JAX platform. Its native device is a `jax.Device` of this process.

    Attributes:
        platform: What `jax.devices` takes, if it is not in lower case.
        install: The command that installs the platform's plugin, for error messages.
    """

    framework: ClassVar[str] = "jax"
    # These follow from how JAX works, so that no device has them.
    always_lacks = frozenset({"autocast", "dynamic_shapes", "pinned_memory", "sparse", "streams"})
    can_shard: ClassVar[bool] = True
    loads_first: ClassVar[bool] = True  # JAX reads its list of platforms once.

    platform: str | None = None
    install: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # An array's row is found by its platform's name.
        if self.kind != (kind := _kind_of(self.platform or self.kind)):
            raise errors.PluginError(
                f"The row for this platform must have kind={kind!r}. "
                f"Put {self.kind!r} in its aliases."
            )

    def _devices(self) -> Sequence[Any]:
        # In a cluster, jax.devices() starts with another process's devices.
        return list(jax.local_devices(backend=self.platform or self.kind))

    def count(self) -> int:
        _platforms()
        try:
            return len(self._devices())
        except RuntimeError:
            return 0

    def diagnose(self) -> str | None:
        try:
            self._devices()
        except RuntimeError as error:
            if _start_failures and "topology/cpu" in _start_failures[0]:
                return (
                    "It is built on XLA's CPU client, of which a job can have only one. Set "
                    f"JAX_PLATFORMS={self.platform or self.kind}, to leave out the other."
                )
            if _start_failures:
                return _start_failures[0]
            advice = f" Its plugin comes with: {self.install}" if self.install else ""
            if self.requires:
                advice += (
                    f" If JAX had started before {self.requires} was imported, call "
                    "polyaccel.set_backend before the first JAX computation."
                )
            if allowed := jax.config.values["jax_platforms"]:
                advice = f" JAX_PLATFORMS allows only {allowed!r}."
            return f"{str(error).rstrip('.')}.{advice}"
        return None

    def native(self, index: int) -> Any:
        return self._devices()[index]

    def bind(self, index: int) -> None:
        device = self.native(index)
        # JAX's own first choice is left unset, since the setting is part of every jit cache key.
        default = None if device == jax.local_devices()[0] else device
        jax.config.update("jax_default_device", default)

    def supports(self, capability: str, index: int) -> bool:
        if capability in ("float64", "int64") and not jax.config.read("jax_enable_x64"):
            return False
        return super().supports(capability, index)

    def synchronize(self, index: int) -> None:
        # JAX has no call that drains a device: pending work is known by the arrays it will fill.
        device = self.native(index)
        for array in jax.live_arrays(self.platform or self.kind):
            if not array.is_deleted() and device in array.devices():
                array.block_until_ready()
        jax.effects_barrier()

    def memory_stats(self, index: int) -> MemoryStats:
        stats = self.native(index).memory_stats()
        if not stats:
            return super().memory_stats(index)
        # "bytes_limit" is this process's share, so it says nothing of `free` or `total`.
        return MemoryStats(
            allocated=stats.get("bytes_in_use"),
            peak=stats.get("peak_bytes_in_use"),
            reserved=stats.get("pool_bytes"),
        )

    def device_name(self, index: int) -> str | None:
        return super().device_name(index) if self.is_host else str(self.native(index).device_kind)


CPU = JaxDevice(kind="cpu", collectives="gloo", priority=0, is_host=True)
CUDA = JaxDevice(
    kind="cuda",
    aliases=("gpu", "rocm"),
    platform="gpu",
    install="pip install 'jax[cuda13]'",
    collectives="nccl",
    visible_devices="CUDA_VISIBLE_DEVICES",
    priority=90,
)
TPU = JaxDevice(
    kind="tpu",
    install="pip install 'jax[tpu]'",
    collectives="xla",
    visible_devices="TPU_VISIBLE_CHIPS",
    lacks={"float64"},
    priority=95,
)


class JaxDevices(Devices):
    rows = (CPU, CUDA, TPU)

    def discover(self) -> Sequence[DeviceSpec]:
        return [
            JaxDevice(kind=name.lower(), platform=name, collectives="xla", priority=10)
            for name, client in _platforms().items()
            if client.platform != CUDA.platform
        ]

    def after_selection(self) -> None:
        set_keras_policy()

    def parse(self, device: object) -> tuple[str, int | None] | None:
        if isinstance(device, jax.sharding.Sharding):
            devices: Any = device.addressable_devices
            device = min(devices, key=lambda one: one.id)
        if not isinstance(device, jax.Device):
            return None
        name = device.platform
        if name != CUDA.platform:  # A plugin may be registered under another name than its own.
            name = next((key for key, one in _platforms().items() if one is device.client), name)
        local = device.client.local_devices()
        return (_kind_of(name), local.index(device)) if device in local else None


DEVICES = JaxDevices()
