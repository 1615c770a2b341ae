"""torch's rows, and a default one for any device that has registered itself with torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence

import torch

from polyaccel.plugin import Devices, DeviceSpec, MemoryStats
from polyaccel_keras import set_keras_policy
from polyaccel_torch.row import TorchDevice, plugin_device_kind
from polyaccel_torch.xla import XLA


def _not_built(what: str) -> str:
    return f"this build ({torch.__version__}) has no {what} support. Install torch for {what}."


class _Cuda(TorchDevice):
    def diagnose(self) -> str | None:
        if not torch.backends.cuda.is_built():
            return _not_built("CUDA")
        tool = "rocm-smi" if torch.version.hip else "nvidia-smi"
        return f"no GPU was found, or its driver is missing or too old. Check {tool}."

    def supports(self, capability: str, index: int) -> bool:
        if capability == "bf16":  # is_bf16_supported() counts a slow emulation too.
            return bool(torch.version.hip) or torch.cuda.get_device_capability(index)[0] >= 8
        if capability == "fp8" and torch.version.hip:  # MI300, MI350 and RDNA 4, as torch lists.
            chip = torch.cuda.get_device_properties(index).gcnArchName
            return bool(chip.startswith(("gfx94", "gfx95", "gfx120")))
        if capability == "fp8":
            return torch.cuda.get_device_capability(index) >= (8, 9)
        return super().supports(capability, index)


class _Xpu(TorchDevice):
    def diagnose(self) -> str | None:
        return super().diagnose() if torch.version.xpu else _not_built("XPU")

    def supports(self, capability: str, index: int) -> bool:
        if capability == "float64":
            return bool(torch.xpu.get_device_properties(index).has_fp64)
        if capability == "bf16":  # is_bf16_supported() counts a slow emulation too.
            return bool(torch.xpu.get_device_properties(index).has_bfloat16_conversions)
        return super().supports(capability, index)

    def _free_and_total(self, index: int) -> tuple[int | None, int | None]:
        try:
            return super()._free_and_total(index)
        except RuntimeError:  # Some GPUs and drivers cannot say what is free.
            return None, torch.xpu.get_device_properties(index).total_memory


class _Mps(TorchDevice):
    def diagnose(self) -> str | None:
        if not torch.backends.mps.is_built():
            return f"this build ({torch.__version__}) has no MPS support, which needs a Mac."
        return "no Metal device was found, or macOS is too old for this torch."

    def memory_stats(self, index: int) -> MemoryStats:
        return MemoryStats(
            allocated=torch.mps.current_allocated_memory(),
            reserved=torch.mps.driver_allocated_memory(),
            total=torch.mps.recommended_max_memory(),
        )

    def device_name(self, index: int) -> str | None:
        return str(torch.backends.mps.get_name())


class _Ascend(TorchDevice):
    def needs_scaler(self) -> bool:
        # Older chips give no infinity. They flag an overflow in a register that only it reads.
        return not importlib.import_module("torch_npu.npu.utils").is_support_inf_nan()


class _Gaudi(TorchDevice):
    def load(self) -> None:
        super().load()
        importlib.import_module("habana_frameworks.torch.distributed.hccl")


CPU = TorchDevice(
    kind="cpu",
    collectives="gloo",
    lacks={"pinned_memory", "streams"},
    priority=0,
    is_host=True,
    fp8=True,
    amp_kernels=True,
)
CUDA = _Cuda(
    kind="cuda",
    aliases=("gpu", "rocm"),
    collectives="nccl",
    visible_devices="HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES",
    amp_kernels=True,
    triton=True,
    priority=90,
)
ASCEND = _Ascend(
    kind="npu",
    aliases=("ascend",),
    requires="torch_npu",
    collectives="hccl",
    visible_devices="ASCEND_RT_VISIBLE_DEVICES",
    scaler="torch.npu.amp.GradScaler",
    lacks={"dynamic_shapes", "float64", "sparse"},
    # torch_npu's bincount cuts int64 to 32 bits, and its isin is missing or has crashed.
    host_ops={"bincount", "isin"},
    priority=80,
)
CAMBRICON = TorchDevice(
    kind="mlu",
    requires="torch_mlu",
    collectives="cncl",
    visible_devices="MLU_VISIBLE_DEVICES",
    lacks={"float64", "sparse"},
    priority=75,
)
MOORE_THREADS = TorchDevice(
    kind="musa",
    requires="torch_musa",
    collectives="mccl",
    visible_devices="MUSA_VISIBLE_DEVICES",
    lacks={"float64", "sparse"},
    priority=70,
)
GAUDI = _Gaudi(
    kind="hpu",
    requires="habana_frameworks.torch.core",
    collectives="hccl",
    visible_devices="HABANA_VISIBLE_MODULES",
    indexed=False,
    compiler="hpu_backend",
    # It has streams and pinned memory, but their calls do not all take a device, as CUDA's do.
    # Its int64 is computed in 32 bits unless Intel's own variable says otherwise.
    lacks={"complex", "dynamic_shapes", "float64", "pinned_memory", "sparse", "streams"}
    | (set() if os.environ.get("PT_ENABLE_INT64_SUPPORT") in ("1", "true") else {"int64"}),
    priority=65,
)
INTEL = _Xpu(
    kind="xpu",
    collectives="xccl",
    visible_devices="ZE_AFFINITY_MASK",
    lacks={"sparse"},
    priority=60,
)
APPLE = _Mps(
    kind="mps",
    collectives="gloo",
    indexed=False,
    lacks={"float64", "pinned_memory", "sparse", "streams"},
    # torch 2.13 lists no MPS kernel for these, so they would raise.
    host_ops={
        *("_adaptive_avg_pool3d", "_ctc_loss", "_linalg_eigh", "_pdist_forward", "_pdist_backward"),
        *("adaptive_max_pool3d", "channel_shuffle", "linalg_eig", "linalg_matrix_exp"),
        *("multi_margin_loss", "poisson", "put", "take"),
    },
    shareable=True,
    priority=55,
)


def _default_row(kind: str) -> TorchDevice:
    """A row from what torch was told about the device."""
    engine = None
    if torch.distributed.is_available():
        engine = torch.distributed.Backend.default_device_backend_map.get(kind)
    lacks = {"sparse"} if engine else {"collectives", "sparse"}
    return TorchDevice(kind=kind, collectives=engine, lacks=lacks, priority=10)


class TorchDevices(Devices):
    rows = (CPU, CUDA, ASCEND, CAMBRICON, MOORE_THREADS, GAUDI, INTEL, APPLE, XLA)

    def discover(self) -> Sequence[DeviceSpec]:
        kinds = {plugin_device_kind()}
        if built_in := torch.accelerator.current_accelerator():
            kinds.add(built_in.type)
        return [_default_row(kind) for kind in sorted(kinds) if hasattr(torch, kind)]

    def after_selection(self) -> None:
        set_keras_policy()

    def parse(self, device: object) -> tuple[str, int | None] | None:
        return (device.type, device.index) if isinstance(device, torch.device) else None


DEVICES = TorchDevices()
