"""Registers the simulated device with torch, and stands in for what a vendor writes in C++."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils import backend_registration

from polyaccel_simnpu.accelerator_ops import register_accelerator_ops
from polyaccel_simnpu.autocast import register_autocast
from polyaccel_simnpu.device_module import DeviceModule
from polyaccel_simnpu.generators import register_generators
from polyaccel_simnpu.kernels import overloads_of, register_kernels
from polyaccel_simnpu.memory import Memory
from polyaccel_simnpu.pinning import register_pinning
from polyaccel_simnpu.process_group import register_collectives
from polyaccel_simnpu.settings import read_settings

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises it after any such call.
_backward_errors: list[BaseException] = []


class _Guard(torch._C._acc.DeviceGuard):
    """torch also asks for the type while an error from a backward hook unwinds its C++ stack.

    Returning with that error pending would abort the process, so it is set aside for `_Engine`.
    """

    def type_(self) -> Any:
        try:
            _raise_pending_error()
        except BaseException as error:
            _backward_errors.append(error)
        return _DEVICE_TYPE


class _Engine(torch._C._ImperativeEngine):
    """Autograd's engine, raising the error that `_Guard` set aside."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError:
            if not _backward_errors:
                raise
        raise _backward_errors.pop()


def _serve_storages(memory: Memory) -> None:
    """Without a C++ allocator, making a raw storage on the device would crash."""

    def new(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is not None and torch.device(device).type == memory.device.type:
            return memory.storage(torch.UntypedStorage(*args))
        placed = kwargs if device is None else {**kwargs, "device": device}
        return torch._C.StorageBase.__new__(cls, *args, **placed)

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _serve_accelerator_calls(module: DeviceModule) -> None:
    """Answer the calls of `torch.accelerator` that would go to a C++ allocator or guard."""
    answers = {
        "isAllocatorInitialized": module.is_initialized,
        "emptyCache": module.empty_cache,
        "emptyHostCache": module.empty_cache,
        "getDeviceStats": module.memory_stats,
        "getMemoryInfo": module.mem_get_info,
        "resetAccumulatedStats": lambda index: None,
        "resetPeakStats": module.reset_peak_memory_stats,
        "setDeviceIndex": module.set_device,
        "synchronizeDevice": module.synchronize,
    }
    for name, answer in answers.items():
        setattr(torch._C, f"_accelerator_{name}", answer)


def _print_from_host(memory: Memory) -> None:
    """torch formats a tensor's values in float64."""
    format_values: Any = torch._tensor_str._tensor_str

    def format_on_host(tensor: torch.Tensor, indent: int) -> Any:
        return format_values(tensor.cpu() if memory.holds(tensor) else tensor, indent)

    torch._tensor_str._tensor_str = format_on_host


def _hide_from_dynamo(code: CodeType) -> None:
    """After a graph break `torch.compile` would trace into the kernels, as it cannot into C++."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _hide_from_dynamo(inner)


def _own_functions() -> Iterator[FunctionType]:
    modules = [
        one for name, one in sys.modules.copy().items() if name.startswith(f"{__package__}.")
    ]
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
                members = vars(value).values() if isinstance(value, type) else [value]
                yield from (member for member in members if isinstance(member, FunctionType))


def register(*, kind: str, collectives: str, visible_devices: str) -> None:
    """Register the device under these names. A process can do so once."""
    if (holder := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"torch has one slot for an outside device, and {holder!r} holds it")
    settings = read_settings()
    missing = overloads_of(settings.missing_ops)
    backend_registration.rename_privateuse1_backend(kind)
    memory = Memory(torch.device(kind, 0), settings)
    module = DeviceModule(memory, visible_devices)
    backend_registration._setup_privateuseone_for_python_backend(kind, module, None, _Guard())
    torch.autograd.Variable._execution_engine = _Engine()
    sys.modules[module.amp.__name__] = module.amp
    module._libraries = [
        register_kernels(memory, module._generator, missing),
        register_accelerator_ops(),
        register_pinning(),
        *register_autocast(memory),
    ]
    register_generators(kind)
    register_collectives(collectives, memory)
    _serve_storages(memory)
    _serve_accelerator_calls(module)
    _print_from_host(memory)
    for function in _own_functions():
        if not hasattr(function, "__wrapped__"):  # That would be a decorator's code.
            _hide_from_dynamo(function.__code__)
    torch.backends.mha.set_fastpath_enabled(False)  # It makes nested tensors.
    # Autograd counts its device threads at the first backward pass, which may have been already.
    torch.autograd.set_multithreading_enabled(False)
