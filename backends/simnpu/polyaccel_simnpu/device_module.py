"""The device's module, `torch.<kind>`, shaped like `torch.cuda`."""

from __future__ import annotations

import os
import time
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from polyaccel_simnpu.generators import DeviceGenerator
from polyaccel_simnpu.memory import Memory


class Event(torch.Event):
    """Work is never queued, so every event has happened."""

    def __new__(cls, *args: object, **options: object) -> Event:
        base: Any = super()
        event: Event = base.__new__(cls, torch._C._get_privateuse1_backend_name())
        return event

    def __init__(self, *args: object, **options: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: Any) -> float:
        """In milliseconds."""
        return float(1000 * (end._seconds - self._seconds))


class Stream(torch.Stream):
    """There is never anything to wait for."""

    def __new__(cls, *args: object, **options: object) -> Stream:
        base: Any = super()
        stream: Stream = base.__new__(cls, torch._C._get_privateuse1_backend_name())
        return stream

    def __init__(self, *args: object, **options: object) -> None: ...

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event


class DeviceModule(ModuleType):
    """What becomes `torch.<kind>`."""

    Event = Event
    Stream = Stream

    def __init__(self, memory: Memory, visible_devices: str) -> None:
        super().__init__(f"torch.{memory.device.type}")
        self.settings = memory.settings
        # Without it, `torch.utils.checkpoint` would recompute with other random draws.
        self._initialized = True
        self._memory = memory
        self._visible_devices = visible_devices
        # torch.manual_seed may have been called before the device was loaded.
        self._generator = DeviceGenerator().manual_seed(torch.initial_seed())
        self.default_generators = (self._generator,)
        self._libraries: list[torch.library.Library] = []
        self.amp = _amp_module(memory)

    def device_count(self) -> int:
        return 0 if os.environ.get(self._visible_devices, "0").strip() in ("", "-1") else 1

    def is_available(self) -> bool:
        return self.device_count() > 0

    def init(self) -> None:
        """It is ready once it is registered."""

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
        return Stream()

    default_stream = current_stream

    def set_stream(self, stream: object, /) -> None:
        """All streams are one."""

    def stream(self, stream: object, /) -> AbstractContextManager[None]:
        return nullcontext()

    def get_device_name(self, device: object = None, /) -> str:
        return "Simulated NPU"

    def get_device_properties(self, device: object = None, /) -> SimpleNamespace:
        return SimpleNamespace(name=self.get_device_name(), total_memory=self.settings.capacity)

    def synchronize(self, device: object = None, /) -> None:
        """Every op has finished when it returns."""

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def memory_allocated(self, device: object = None, /) -> int:
        return self._memory.allocated

    def max_memory_allocated(self, device: object = None, /) -> int:
        return self._memory.peak

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device: object = None, /) -> None:
        self._memory.peak = self._memory.allocated

    def memory_stats(self, device: object = None, /) -> dict[str, int]:
        now = {"current": self._memory.allocated, "peak": self._memory.peak}
        kinds = ("active", "allocated", "reserved")
        return {f"{kind}_bytes.all.{when}": now[when] for kind in kinds for when in now}

    def mem_get_info(self, device: object = None, /) -> tuple[int, int]:
        return self.settings.capacity - self._memory.allocated, self.settings.capacity

    def initial_seed(self) -> int:
        return self._generator.initial_seed()

    def seed_all(self) -> None:
        self._generator.seed()

    seed = seed_all

    def manual_seed_all(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return self._generator.get_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        self._generator.set_state(state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state()]

    def set_rng_state_all(self, states: list[torch.Tensor]) -> None:
        self.set_rng_state(states[0])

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
