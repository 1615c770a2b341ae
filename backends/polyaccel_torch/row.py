"""The row class for torch: its methods call the device's module, such as `torch.cuda`."""

from __future__ import annotations

import pkgutil
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from polyaccel.plugin import DeviceSpec, MemoryStats
from polyaccel_torch.stored import drop_all_copies

_LOW_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def plugin_device_kind() -> str:
    """The name that a vendor's package has given to torch's slot for another device."""
    return torch.device("privateuseone").type


@dataclass(frozen=True, kw_only=True, eq=False)
class TorchDevice(DeviceSpec):
    """A row for a torch device type. Its native device is a `torch.device`.

    The methods call `torch.<kind>`, a module shaped like `torch.cuda`. What that module leaves
    out is skipped, or reported as unknown. Arguments go by position, since vendors rename them.

    Attributes:
        compiler: The `backend` for `torch.compile`. "aot_eager" runs on any device.
        scaler: The dotted path of the vendor's own `GradScaler`, if polyaccel's own loss
            scaling does not fit.
        indexed: False where a process drives one device, which `set_device` picks: torch then
            calls it number 0, and `synchronize` takes no index.
        amp_kernels: The device has torch's multi-tensor kernels for mixed precision, and its
            fused optimizers take a scale and a flag to skip as tensors.
        triton: Triton compiles for the device, so clipping may use polyaccel's own kernels.
    """

    framework: ClassVar[str] = "torch"
    can_shard: ClassVar[bool] = True

    compiler: str = "inductor"
    scaler: str | None = None
    indexed: bool = True
    amp_kernels: bool = False
    triton: bool = False

    def _call(self, name: str, *args: object) -> Any:
        """Call a function of the device's module; None if there is no such function."""
        function = getattr(getattr(torch, self.kind, None), name, None)
        return None if function is None else function(*args)

    def _call_on(self, index: int, name: str) -> Any:
        return self._call(name, index if self.indexed else 0)

    def _has(self, name: str) -> bool:
        return hasattr(getattr(torch, self.kind, None), name)

    def count(self) -> int:
        if not self._call("is_available"):
            return 0
        return int(self._call("device_count")) if self._has("device_count") else 1

    def diagnose(self) -> str | None:
        if not hasattr(torch, self.kind):
            return f"there is no torch.{self.kind}: its package has not registered the device."
        return f"torch.{self.kind} finds no device. Check the driver."

    def native(self, index: int) -> torch.device:
        if self.is_host:  # A CPU tensor's device has no index, and "cpu" is not equal to "cpu:0".
            return torch.device(self.kind)
        return torch.device(self.kind, index if self.indexed else 0)

    def bind(self, index: int) -> None:
        self._call("set_device", index)

    def current_index(self) -> int:
        is_started = self.indexed and not self.is_host and self._call("is_initialized")
        return int(self._call("current_device") or 0) if is_started else 0

    def send_to_host(self, ops: Set[str]) -> None:
        from polyaccel_torch import host_ops

        if self.is_host:  # They run there already, but a misspelt one is still an error.
            host_ops.find_overloads(ops)
        else:
            host_ops.install(self.kind, ops)

    def supports(self, capability: str, index: int) -> bool:
        if not super().supports(capability, index):
            return False
        if capability == "sharding":  # FSDP needs streams, and an engine that reaches the device.
            return self.is_host or (self.collectives not in (None, "gloo") and self._has("Stream"))
        if capability in ("pinned_memory", "streams"):
            return self._has("Stream")
        if capability == "autocast" and self.kind == plugin_device_kind():
            return self._has("get_amp_supported_dtype")
        if capability in _LOW_DTYPES:  # torch switches autocast off for one that is not listed.
            listed = self._call("get_amp_supported_dtype")
            if listed is not None and _LOW_DTYPES[capability] not in listed:
                return False
        if capability == "bf16" and self._has("is_bf16_supported"):
            return bool(self._call("is_bf16_supported"))
        return True

    def needs_scaler(self) -> bool:
        """Whether this chip needs the vendor's `scaler`."""
        return self.scaler is not None

    def grad_scaler(self, **options: Any) -> Any:
        """torch's `GradScaler`, or the vendor's own, made with `options`. On the CPU it is off."""
        if self.is_host or not self.supports("autocast", 0):
            return torch.amp.GradScaler("cpu", **options | {"enabled": False})
        if self.scaler is not None:
            return pkgutil.resolve_name(self.scaler)(**options)
        # torch's own computes in float64, so a device without that brings a subclass.
        own = getattr(getattr(getattr(torch, self.kind, None), "amp", None), "GradScaler", None)
        if own is not None and "float64" in self.lacks:
            return own(**options)
        return torch.amp.GradScaler(self.kind, **options)

    def seed(self, seed: int) -> None:
        self._call("manual_seed_all" if self._has("manual_seed_all") else "manual_seed", seed)

    def get_rng_state(self, index: int) -> Any:
        if not self._has("get_rng_state"):
            return None
        return self._call("get_rng_state", self.native(index)).numpy(force=True).copy()

    def set_rng_state(self, index: int, state: Any) -> None:
        if state is not None:
            self._call("set_rng_state", torch.from_numpy(np.array(state)), self.native(index))

    def synchronize(self, index: int) -> None:
        self._call("synchronize", *([index] if self.indexed else []))

    def empty_cache(self, index: int) -> None:
        drop_all_copies()  # Those that offloading keeps for inference.
        self._call("empty_cache")

    def _free_and_total(self, index: int) -> tuple[int | None, int | None]:
        return self._call_on(index, "mem_get_info") or (None, None)

    def memory_stats(self, index: int) -> MemoryStats:
        if self.is_host:
            return super().memory_stats(index)
        free, total = self._free_and_total(index)
        return MemoryStats(
            allocated=self._call_on(index, "memory_allocated"),
            peak=self._call_on(index, "max_memory_allocated"),
            reserved=self._call_on(index, "memory_reserved"),
            free=free,
            total=total,
        )

    def device_name(self, index: int) -> str | None:
        if self.is_host:
            return super().device_name(index)
        name: str | None = self._call_on(index, "get_device_name")
        return name
