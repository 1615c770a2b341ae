"""The functions of `torch.cuda` that a row can answer: devices, memory and generators."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polyaccel.plugin import MemoryStats
from polyaccel_torch.redirect.target import TARGET

CUDA_VERSION = "12.8"
CUDNN_VERSION = 91000


def _vendor(name: str) -> Any:
    """A member of the device's own module, such as `torch.npu`; None if there is none."""
    return getattr(getattr(torch, TARGET.row.kind, None), name, None)


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        TARGET.set_current(TARGET.index_of(device))


class DeviceScope:
    """`torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self.idx = TARGET.index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = TARGET.current()
        TARGET.set_current(self.idx, in_this_thread=True)

    def __exit__(self, *error: object) -> None:
        TARGET.set_current(self.prev_idx, in_this_thread=True)


class DeviceOf(DeviceScope):
    """`torch.cuda.device_of`."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device)


def get_device_name(device: Any = None) -> str:
    return TARGET.row.device_name(TARGET.row_index(device)) or TARGET.row.kind


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """Programs read this to choose a precision: 8.0 brought bf16, and 7.0 has fp16."""
    return (8, 0) if TARGET.row.supports("bf16", TARGET.row_index(device)) else (7, 0)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int = 1
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32


def get_device_properties(device: Any = None) -> DeviceProperties:
    major, minor = get_device_capability(device)
    return DeviceProperties(get_device_name(device), major, minor, mem_get_info(device)[1])


def _memory(device: Any) -> MemoryStats:
    return TARGET.row.memory_stats(TARGET.row_index(device))


def memory_allocated(device: Any = None) -> int:
    return _memory(device).allocated or 0


def max_memory_allocated(device: Any = None) -> int:
    return _memory(device).peak or memory_allocated(device)


def memory_reserved(device: Any = None) -> int:
    return _memory(device).reserved or memory_allocated(device)


def max_memory_reserved(device: Any = None) -> int:
    return max(memory_reserved(device), max_memory_allocated(device))


def mem_get_info(device: Any = None) -> tuple[int, int]:
    stats = _memory(device)
    if stats.total is None:  # Such a device works in the host's memory.
        from polyaccel_torch.devices import CPU

        stats = CPU.memory_stats(0)
    total = stats.total or 0
    return total - (stats.allocated or 0) if stats.free is None else stats.free, total


def memory_stats(device: Any = None) -> dict[str, int]:
    """The totals, under CUDA's keys. Its allocator's other counters read 0."""
    allocated = memory_allocated(device), max_memory_allocated(device)
    reserved = memory_reserved(device), max_memory_reserved(device)
    stats: dict[str, int] = defaultdict(int)
    for name, sizes in (("allocated", allocated), ("active", allocated), ("reserved", reserved)):
        stats[f"{name}_bytes.all.current"], stats[f"{name}_bytes.all.peak"] = sizes
    return stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"{get_device_name(device)}: {_memory(device)}"


def reset_peak_memory_stats(device: Any = None) -> None:
    if reset := _vendor("reset_peak_memory_stats"):
        reset(TARGET.device(device).index)


def empty_cache() -> None:
    if TARGET.count():
        TARGET.row.empty_cache(TARGET.row_index())


def manual_seed_all(seed: int) -> None:
    """On the host one generator serves both "cpu" and "cuda"."""
    if TARGET.row.is_host:
        torch.default_generator.manual_seed(int(seed))
    elif TARGET.count():
        TARGET.row.seed(int(seed))


def seed_all() -> None:
    manual_seed_all(secrets.randbits(63))


def initial_seed() -> int:
    return int((_vendor("initial_seed") or torch.initial_seed)())


def get_rng_state(device: Any = "cuda") -> torch.Tensor:
    state = TARGET.row.get_rng_state(TARGET.row_index(device))
    return torch.get_rng_state() if state is None else torch.as_tensor(state, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    if new_state.shape != get_rng_state(device).shape:
        raise TARGET.redirection.refusal(
            "A random state that another kind of device saved",
            "Resume without it: the random draws will differ, and nothing else.",
        )
    if TARGET.row.is_host:
        torch.set_rng_state(new_state)
    else:
        TARGET.row.set_rng_state(TARGET.row_index(device), new_state.numpy(force=True))


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(TARGET.count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


class DefaultGenerators(Sequence[torch.Generator]):
    """`torch.cuda.default_generators`, which torch itself takes to be empty."""

    def __len__(self) -> int:
        return TARGET.count() if TARGET.kind else 0

    def __iter__(self) -> Iterator[torch.Generator]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if TARGET.row.is_host:
            return torch.default_generator
        if not (generators := _vendor("default_generators")):
            raise TARGET.redirection.refusal(
                "torch.cuda.default_generators", "Use get_rng_state() and set_rng_state()."
            )
        return generators[TARGET.row_index(index)]
