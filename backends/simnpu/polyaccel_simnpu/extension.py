"""Registers the simulated device with torch, with a module shaped like `torch.cuda`."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.utils import backend_registration

from polyaccel_simnpu.autocast import register_autocast
from polyaccel_simnpu.kernels import register_kernels
from polyaccel_simnpu.memory import Memory
from polyaccel_simnpu.process_group import register_collectives


class Event:
    """Work is never queued, so every event has happened."""

    def __init__(self, *args: object, **options: object) -> None: ...

    def record(self, stream: object = None) -> None: ...

    def wait(self, stream: object = None) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True


class Stream:
    """As much of a stream as FSDP asks for. There is never anything to wait for."""

    def __init__(self, *args: object, **options: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class DeviceModule(ModuleType):
    """What becomes `torch.<kind>`."""

    Event = Event
    Stream = Stream

    def __init__(self, memory: Memory, visible_devices: str) -> None:
        super().__init__(f"torch.{memory.device.type}")
        self._memory = memory
        self._visible_devices = visible_devices
        # torch.manual_seed may have been called before the device was loaded.
        self._generator = torch.Generator().manual_seed(torch.initial_seed())
        self._libraries: list[torch.library.Library] = []
        self._stream = Stream()
        self.amp = _amp_module(memory)

    def device_count(self) -> int:
        return 0 if os.environ.get(self._visible_devices, "0").strip() in ("", "-1") else 1

    def is_available(self) -> bool:
        return self.device_count() > 0

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def current_device(self) -> int:
        return 0

    def set_device(self, device: int | str | torch.device, /) -> None:
        if device if isinstance(device, int) else torch.device(device).index:
            raise RuntimeError(f"Invalid device {device}: there is only {self._memory.device}.")

    def device(self, device: object, /) -> AbstractContextManager[None]:
        return nullcontext()

    def current_stream(self, device: object = None, /) -> object:
        return self._stream

    def stream(self, stream: object, /) -> AbstractContextManager[None]:
        return nullcontext()

    def get_device_name(self, device: object = None, /) -> str:
        return "Simulated NPU"

    def synchronize(self, device: object = None, /) -> None:
        """Every op has finished when it returns."""

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def memory_allocated(self, device: object = None, /) -> int:
        return self._memory.allocated

    def max_memory_allocated(self, device: object = None, /) -> int:
        return self._memory.peak

    def manual_seed_all(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return self._generator.get_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        self._generator.set_state(state)

    def is_bf16_supported(self, including_emulation: bool = False) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _amp_module(memory: Memory) -> ModuleType:
    class GradScaler(torch.amp.GradScaler):
        """torch's scaler, but for the one float64 reciprocal that it takes."""

        def __init__(self, **settings: Any) -> None:
            super().__init__(memory.device.type, **settings)

        def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
            with memory.float64_allowed():
                super().unscale_(optimizer)

    module = ModuleType(f"torch.{memory.device.type}.amp")
    vars(module)["GradScaler"] = GradScaler
    return module


def _patch_torch(memory: Memory) -> None:
    """Route round the parts of torch that want a C++ allocator, float64 or nested tensors."""
    kind = memory.device.type
    clone: Any = torch.UntypedStorage.clone
    format_values: Any = torch._tensor_str._tensor_str

    def restore(storage: Any, location: str) -> Any:
        return memory.storage(storage) if location.partition(":")[0] == kind else None

    def clone_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != kind:
            return clone(storage)
        return memory.storage(clone(memory.host_storage(storage)))

    def format_on_host(tensor: torch.Tensor, indent: int) -> Any:
        return format_values(tensor.cpu() if memory.holds(tensor) else tensor, indent)

    torch.serialization.register_package(1, lambda storage: None, restore)  # For torch.load.
    torch.UntypedStorage.clone = clone_storage  # type: ignore[method-assign, assignment]
    torch._tensor_str._tensor_str = format_on_host
    torch.backends.mha.set_fastpath_enabled(False)


def register(*, kind: str, collectives: str, visible_devices: str) -> None:
    """Register the device under these names. A process can do so once."""
    if (holder := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"torch has one slot for an outside device, and {holder!r} holds it")
    backend_registration.rename_privateuse1_backend(kind)
    memory = Memory(torch.device(kind, 0))
    module = DeviceModule(memory, visible_devices)
    backend_registration._setup_privateuseone_for_python_backend(kind, module)
    sys.modules[module.amp.__name__] = module.amp
    module._libraries = [register_kernels(memory, module._generator), *register_autocast(memory)]
    register_collectives(collectives, memory)
    _patch_torch(memory)
    # Autograd counts its device threads at the first backward pass, which may have been already.
    torch.autograd.set_multithreading_enabled(False)
