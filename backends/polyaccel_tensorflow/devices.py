"""TensorFlow's rows: the CPU, GPUs, Ascend, and a default one for any PluggableDevice."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tensorflow as tf

from polyaccel.plugin import Devices, DeviceSpec, MemoryStats, errors
from polyaccel_keras import set_keras_policy
from polyaccel_tensorflow import private

_log = logging.getLogger("polyaccel")
_LOCAL_TASK = "/job:localhost/replica:0/task:0"
_DEVICE_NODES = Path("/dev")


class _Binding(threading.local):
    """The device scope that `bind` holds open. TensorFlow has no other current device."""

    def __init__(self) -> None:
        self.scope = ExitStack()


_binding = _Binding()


def _kind_of(device_type: str) -> str:
    return "cuda" if device_type == "GPU" else device_type.lower()


@dataclass(frozen=True, kw_only=True, eq=False)
class TensorFlowDevice(DeviceSpec):
    """A row for a TensorFlow device type. Its native device is the full name, a string.

    Attributes:
        device_type: What `tf.config.list_physical_devices` takes, if not `kind` in capitals.
    """

    framework: ClassVar[str] = "tensorflow"
    # These follow from how TensorFlow works, so that no device has them.
    always_lacks = frozenset({"autocast", "pinned_memory", "streams"})

    device_type: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "device_type", self.device_type or self.kind.upper())
        # A tensor's row is found by its device's type.
        if self.kind != (kind := _kind_of(str(self.device_type))):
            raise errors.PluginError(
                f"The row for {self.device_type} must have kind={kind!r}. "
                f"Put {self.kind!r} in its aliases."
            )

    def _physical(self) -> list[Any]:
        """The physical device behind each logical one, found without starting the runtime."""
        return [
            device
            for device in tf.config.get_visible_devices(self.device_type)
            for _ in tf.config.get_logical_device_configuration(device) or [None]
        ]

    def count(self) -> int:
        return len(self._physical())

    def diagnose(self) -> str | None:
        if tf.config.list_physical_devices(self.device_type):
            return "tf.config.set_visible_devices has hidden them all."
        return None

    def native(self, index: int) -> str:
        # The job and task differ in a cluster, but asking would start the runtime, after which
        # nothing can be configured. A process that has joined a cluster has started it.
        host = ""
        if private.has_started(private.runtime()):
            host = tf.config.list_logical_devices("CPU")[0].name.rpartition("/")[0]
        return f"{host or _LOCAL_TASK}/device:{self.device_type}:{index}"

    def bind(self, index: int) -> None:
        _binding.scope.close()
        # A scope also pins what TensorFlow would rather place elsewhere, so none is opened for
        # the device that it takes anyway: the first, where no other type of accelerator competes.
        types = {device.device_type for device in tf.config.get_visible_devices()}
        if tf.executing_eagerly() and (index or types - {"CPU", self.device_type}):
            _binding.scope.enter_context(tf.device(self.native(index)))

    def synchronize(self, index: int) -> None:
        tf.test.experimental.sync_devices()

    def memory_stats(self, index: int) -> MemoryStats:
        if self.is_host:
            return super().memory_stats(index)
        try:
            info = tf.config.experimental.get_memory_info(f"{self.device_type}:{index}")
        except ValueError:  # The device's allocator keeps no statistics.
            return MemoryStats()
        return MemoryStats(allocated=info["current"], peak=info["peak"])

    def device_name(self, index: int) -> str | None:
        if self.is_host:
            return super().device_name(index)
        details = tf.config.experimental.get_device_details(self._physical()[index])
        name: str | None = details.get("device_name")
        return name


class _Gpu(TensorFlowDevice):
    def diagnose(self) -> str | None:
        if not tf.test.is_built_with_gpu_support():
            return (
                f"this build ({tf.__version__}) has no CUDA support. "
                "Install one with: pip install 'tensorflow[and-cuda]'"
            )
        return super().diagnose() or "no GPU, driver or CUDA library was found. Check nvidia-smi."


class _Ascend(TensorFlowDevice):
    """npu_device replaces TensorFlow's context, and is not among its physical devices."""

    def count(self) -> int:
        # npu_device has no call that counts. The driver makes one node for each chip.
        chips = len(list(_DEVICE_NODES.glob("davinci[0-9]*")))
        visible = os.environ.get(str(self.visible_devices))
        if visible is None:
            return chips
        return min(chips, sum(token.strip().isdigit() for token in visible.split(",")))

    def diagnose(self) -> str | None:
        return f"there is no {_DEVICE_NODES}/davinci<N>. Check the driver with npu-smi info."

    def native(self, index: int) -> str:
        return f"{_LOCAL_TASK}/device:NPU:{index}"

    def bind(self, index: int) -> None:
        import npu_device

        opened = npu_device.npu_device.global_npu_ctx().name()
        if opened != self.native(index):
            raise errors.DeviceUnavailableError(
                f"npu_device drives one NPU in a process, and {opened} is open. "
                f"Start another process for npu:{index}."
            )

    def memory_stats(self, index: int) -> MemoryStats:
        return MemoryStats()

    def device_name(self, index: int) -> str | None:
        return None


def _open_npu(index: int) -> None:
    import npu_device

    if npu_device.npu_device.global_npu_ctx() is None:
        _binding.scope.close()
        npu_device.open(index).as_default()


def grow_gpu_memory(index: int = 0) -> None:
    """Take GPU memory as it is needed. Left alone, each process takes all of every GPU's."""
    # TensorFlow wants one setting for all GPUs, and none beside a memory limit.
    gpus = tf.config.get_visible_devices("GPU")
    if any(tf.config.get_logical_device_configuration(gpu) for gpu in gpus):
        return
    try:
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:
        _log.warning(
            "TensorFlow had started before set_backend, so it holds all the GPU's memory. "
            "Call set_backend first, or set TF_FORCE_GPU_ALLOW_GROWTH=true."
        )


CPU = TensorFlowDevice(kind="cpu", collectives="ring", priority=0, is_host=True)
CUDA = _Gpu(
    kind="cuda",
    aliases=("gpu", "rocm"),
    device_type="GPU",
    collectives="ring",
    visible_devices="CUDA_VISIBLE_DEVICES",
    priority=90,
    setup=grow_gpu_memory,
)
ASCEND = _Ascend(
    kind="npu",
    aliases=("ascend",),
    requires="npu_device",
    visible_devices="ASCEND_RT_VISIBLE_DEVICES",
    # Opening the device discards the context in which TensorFlow's collective ops would run.
    lacks={"collectives", "complex", "dynamic_shapes", "float64", "parallel_input", "sparse"},
    priority=80,
    setup=_open_npu,
)


class TensorFlowDevices(Devices):
    rows = (CPU, CUDA, ASCEND)

    def discover(self) -> Sequence[DeviceSpec]:
        types = {device.device_type for device in tf.config.list_physical_devices()}
        return [
            TensorFlowDevice(kind=_kind_of(name), device_type=name, collectives="ring", priority=10)
            for name in sorted(types)
            if not name.startswith("XLA_") and name != "TPU_SYSTEM"
        ]

    def after_selection(self) -> None:
        set_keras_policy()

    def parse(self, device: object) -> tuple[str, int | None] | None:
        if isinstance(device, tf.config.LogicalDevice | tf.config.PhysicalDevice):
            device = device.name.replace("/physical_device:", "/device:")
        if isinstance(device, str) and device.startswith("/"):
            try:
                device = tf.DeviceSpec.from_string(device)
            except ValueError:
                return None
        if not isinstance(device, tf.DeviceSpec) or device.device_type is None:
            return None
        return _kind_of(device.device_type), device.device_index


DEVICES = TensorFlowDevices()
