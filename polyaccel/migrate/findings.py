"""What the report says about a line. The codes are stable: scripts and CI match on them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    REWRITTEN = "rewritten"
    NEEDS_PERSON = "needs-person"
    CANNOT_MOVE = "cannot-move"


_REWRITTEN = {
    "move": "The move now goes to the selected device.",
    "device": "The name now means the selected device.",
    "branch": "The arms differed only by device, and are now one.",
    "condition": "The test now holds on any accelerator.",
    "repeated-test": "The test's answer was known here already.",
    "amp": "Mixed precision now follows the selected device.",
    "runtime": "The call now goes to the selected device.",
    "tensor-type": "The tensor is now made on the selected device.",
    "engine": "The process group now uses the selected device's engine.",
    "ddp-devices": "The model is now wrapped on the selected device.",
    "import": "Nothing needs this import any more.",
}
_NEEDS_PERSON = {
    "device-branch": "This depends on the kind of device in a way that is not only placement. "
    "Ask polyaccel.supports(...) for what it needs, or put polyaccel.run_on_host on a function "
    "whose ops a device lacks.",
    "capability": 'This branch is about a capability. Ask polyaccel.supports("{}").',
    "needs-capability": 'Not every device can do this. Guard it with polyaccel.supports("{}").',
    "device-name": "This may name a device. If so, use polyaccel.get_device(), or its .type for "
    "a string.",
    "unsure-move": "This may not be torch's own move. If it is, write .to(polyaccel.get_device()).",
    "own-move": "Give this class a to(device) method, and call that with polyaccel.get_device().",
    "vendor-call": "{} belongs to one vendor. {}",
    "default-type": "Call torch.set_default_device(polyaccel.get_device()). torch.Tensor(...) does "
    "not follow it, so write torch.tensor(...) or torch.empty(...).",
    "engine-name": "This names one vendor's engine. polyaccel.get_backend().row.collectives is "
    "the selected device's.",
    "data-parallel": "DataParallel drives several GPUs from one process. Start a rank for each "
    "device with `polyaccel run`, call polyaccel.data_parallel(model), and move each batch.",
    "sync-batchnorm": "torch's SyncBatchNorm needs kernels that not every device has. Leave it to "
    "polyaccel.data_parallel(model).",
    "visible-devices": "Only one vendor reads this variable. Choose devices outside the program, "
    "or run a task on each with polyaccel.launch(fn, each=...).",
    "lacks": "{}",
    "unreadable": "The file is left as it is: {}",
}
_CANNOT_MOVE = {
    "extension": "A compiled CUDA extension runs only on CUDA. Add a path in plain torch.",
    "cupy": "CuPy runs only on GPUs. Use torch's ops.",
    "triton": "A Triton kernel needs a compiler for the device. Add a path in plain torch.",
    "apex": "apex is built for one vendor. Use polyaccel.autocast and polyaccel.LossScaler, and "
    "torch's own optimizers and layers.",
    "nvml": "This asks one vendor's driver. Use polyaccel.memory_stats and polyaccel.device_info.",
    "vendor-library": "{} runs on one vendor's devices. Add a path in plain torch.",
}
CODES = {
    code: (status, advice)
    for status, table in zip(Status, (_REWRITTEN, _NEEDS_PERSON, _CANNOT_MOVE), strict=True)
    for code, advice in table.items()
}


@dataclass(frozen=True)
class Finding:
    """One line of the report. In a notebook, `line` counts within `cell`; both start at 1."""

    file: str
    cell: int | None
    line: int
    code: str
    status: Status
    advice: str


@dataclass(frozen=True)
class Note:
    """A finding within one text. `details` fill the gaps in the code's advice."""

    code: str
    line: int
    details: tuple[str, ...] = ()

    @property
    def status(self) -> Status:
        return CODES[self.code][0]

    @property
    def advice(self) -> str:
        return CODES[self.code][1].format(*self.details)
