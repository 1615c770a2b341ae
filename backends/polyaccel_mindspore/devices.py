"""MindSpore's rows: the CPU, NVIDIA GPUs and Ascend NPUs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import mindspore as ms

from polyaccel.plugin import Devices, DeviceSpec, MemoryStats, errors
from polyaccel_mindspore import private


@dataclass(frozen=True, kw_only=True, eq=False)
class MindSporeDevice(DeviceSpec):
    """A row for a MindSpore device target. A process uses one device, for good.

    The native device is the target's name, as `Tensor.move_to` takes it.

    Attributes:
        target: What `mindspore.set_device` takes.
        device_count: The target's own count of devices.
        install: What the target's plugin needs, for error messages.
    """

    framework: ClassVar[str] = "mindspore"
    # polyaccel has no path for these on MindSpore, whatever the device.
    always_lacks = frozenset({"pinned_memory", "sparse", "streams"})

    target: str
    device_count: Callable[[], int]
    install: str = ""

    def _has_plugin(self) -> bool:
        # The public is_available() says the same, and logs two warnings for each absent target.
        return bool(private.context().is_pkg_support_device(self.target))

    def count(self) -> int:
        return self.device_count() if self._has_plugin() else 0

    def diagnose(self) -> str | None:
        if self._has_plugin():
            return None
        failures = private.context().load_plugin_error().splitlines()
        cause = next((f" ({line})" for line in failures if self.target.lower() in line), "")
        return f"MindSpore could not load its {self.target} plugin{cause}. {self.install}"

    def native(self, index: int) -> str:
        return self.target

    def bind(self, index: int) -> None:
        if os.environ.get("MS_ROLE") == "MS_SCHED":
            # msrun runs the script once more, as the job's scheduler. That copy must not train.
            ms.set_device(CPU.target)
            ms.communication.init()
            raise SystemExit
        target, device_id = ms.get_context("device_target"), ms.get_context("device_id")
        try:
            ms.set_device(self.target, index)
        except RuntimeError as error:
            # A refused call has changed the target already, and any call sets it.
            with contextlib.suppress(RuntimeError):
                ms.set_device(target, device_id)
            if target != self.target or not (self.is_host or device_id == index):
                raise errors.DeviceUnavailableError(
                    f"mindspore cannot use '{self.kind}:{index}': this process already runs on "
                    f"{target} {device_id}, and MindSpore keeps one device for good. Call "
                    "set_backend once, before the first tensor operation."
                ) from error

    def supports(self, capability: str, index: int) -> bool:
        if capability == "bf16" and private.context().get_ascend_soc_version() == "ascend910":
            return False  # The first 910 has fp16 only.
        return super().supports(capability, index)

    def synchronize(self, index: int) -> None:
        private.executor.sync()  # Eager ops wait in a queue on the host first, even the CPU's.
        if not self.is_host:
            ms.runtime.synchronize()

    def empty_cache(self, index: int) -> None:
        if not self.is_host:
            ms.runtime.empty_cache()

    def memory_stats(self, index: int) -> MemoryStats:
        if self.is_host:
            return super().memory_stats(index)
        return MemoryStats(
            allocated=ms.runtime.memory_allocated(),
            peak=ms.runtime.max_memory_allocated(),
            reserved=ms.runtime.memory_reserved(),
        )

    def device_name(self, index: int) -> str | None:
        if self.is_host:
            return super().device_name(index)
        return str(ms.hal.get_device_name(index, self.target))


CPU = MindSporeDevice(
    kind="cpu",
    target="CPU",
    device_count=ms.device_context.cpu.device_count,
    collectives="mccl",
    lacks={"bf16"},
    priority=0,
    is_host=True,
)
CUDA = MindSporeDevice(
    kind="cuda",
    aliases=("gpu",),
    target="GPU",
    device_count=ms.device_context.gpu.device_count,
    install="It needs CUDA 11.1 or 11.6 and cuDNN, with nvcc on PATH.",
    collectives="nccl",
    visible_devices="CUDA_VISIBLE_DEVICES",
    lacks={"bf16"},
    priority=90,
)
NPU = MindSporeDevice(
    kind="npu",
    aliases=("ascend",),
    target="Ascend",
    device_count=ms.device_context.ascend.device_count,
    install="It needs the CANN toolkit, with its set_env.sh sourced.",
    collectives="hccl",
    visible_devices="ASCEND_RT_VISIBLE_DEVICES",
    lacks={"complex", "dynamic_shapes", "float64"},
    priority=80,
)


class MindSporeDevices(Devices):
    rows = (CPU, CUDA, NPU)

    def parse(self, device: object) -> tuple[str, int | None] | None:
        if isinstance(device, ms.device_manager.DeviceInfo):
            device = f"{device.device_target}:{device.device_id}"
        if not isinstance(device, str):
            return None
        target, _, index = device.partition(":")
        for row in self.rows:
            if row.target == target and (not index or index.isdecimal()):
                return row.kind, int(index) if index else None
        return None


DEVICES = MindSporeDevices()
