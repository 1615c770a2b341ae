"""Sends accelerate, transformers and Lightning to the device. Left alone, each takes the CPU.

A library that knows the row's device finds it by itself. For any other device, the part of the
library that chooses one counts as the program, and takes its CUDA path. The rest of it, which
chooses kernels, still hears that there is no CUDA.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from polyaccel_torch.redirect import private, streams
from polyaccel_torch.redirect.patching import Function, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, note, place

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
# These save and restore the random state, and pick the device, after trying those that they know.
_TRANSFORMERS = ("transformers.trainer", "transformers.training_args")
_KNOWN_TO_ACCELERATE = ("npu", "mlu", "musa", "xpu", "hpu", "mps", "xla", "sdaa", "neuron")


def install() -> None:
    redirection = TARGET.redirection
    redirection.add_to_program([*_LIGHTNING, *_TRANSFORMERS])
    _patch_accelerator()
    redirection.when_imported("accelerate.state", _point_accelerate)
    redirection.when_imported("accelerate.accelerator", _report_lost_fp16)
    redirection.when_imported("transformers.training_args", _point_trainer)
    redirection.when_imported("transformers.pipelines.base", _point_pipelines)
    redirection.when_imported("transformers.integrations.hub_kernels", _skip_hub_kernels)


def _patch_accelerator() -> None:
    """`torch.accelerator` tells the truth, once the row's package has been imported."""

    def load_row_first(name: str) -> None:
        @wrap(torch.accelerator, name)
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
            if package == "torch" or package.startswith("polyaccel"):
                return original(*args, **kwargs)
            is_misled = TARGET.row.kind not in _KNOWN_TO_ACCELERATE and package == "accelerate"
            if name == "current_accelerator" and is_misled and TARGET.count():
                TARGET.redirection.add_to_program(["accelerate"])
                return torch.device("cuda")
            if name == "device_count" and TARGET.redirection.is_program(sys._getframe(2)):
                return TARGET.count()
            return original(*args, **kwargs)

    for name in ("current_accelerator", "is_available", "device_count"):
        load_row_first(name)

    @wrap(torch.accelerator, "synchronize")  # Compiled code calls it for torch.cuda's.
    def synchronize(original: Function, device: Any = None, /) -> None:
        is_cuda = is_cuda_name(device) and not isinstance(device, int)
        (streams.synchronize if is_cuda else original)(device)

    @wrap(torch.accelerator, "set_device_index")
    def set_index(original: Function, device: Any, /) -> None:
        if TARGET.redirection.is_program(sys._getframe(2)):
            TARGET.set_current(TARGET.index_of(device))
        else:
            original(device)


def _point_accelerate(module: ModuleType) -> None:
    @wrap(module.PartialState, "set_device")
    def set_device(original: Function, state: Any) -> None:
        original(state)
        if is_cuda_name(state.device):
            note("redirected", "accelerate")
            state.device = place(state.device)


def _report_lost_fp16(module: ModuleType) -> None:
    @wrap(module.Accelerator, "__init__")
    def make(original: Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
            note("ignored", "accelerate's fp16, which is float32 on the CPU")


def _point_trainer(module: Any) -> None:
    is_bf16_available, get_device = (
        module.is_torch_bf16_gpu_available,
        module.TrainingArguments.device.fget,
    )
    module.is_torch_bf16_gpu_available = lambda: (
        TARGET.supports("bf16") if TARGET.count() else is_bf16_available()
    )
    module.TrainingArguments.device = property(lambda self: place(get_device(self)))


def _point_pipelines(module: Any) -> None:
    module.is_torch_cuda_available = lambda: TARGET.count() > 0


def _skip_hub_kernels(module: ModuleType) -> None:
    """`from_pretrained` fetches CUDA's kernels for "cuda", and raises on a device unknown to it."""
    if not hasattr(module, private.KERNELIZE):
        return

    @wrap(module, private.KERNELIZE)
    def kernelize(original: Function, model: Any, /, **options: Any) -> Any:
        if is_cuda_name(options.get("device")):
            return model
        try:
            return original(model, **options)
        except ValueError as error:
            if f"Unsupported device type '{TARGET.kind}'" not in str(error):
                raise
            return model
