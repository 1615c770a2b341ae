"""`torch.cuda`, name by name: each is mapped, ignored or refused."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from polyaccel_torch.redirect import private, queries, streams
from polyaccel_torch.redirect.patching import Function, assign, convert_arguments, replace, wrap
from polyaccel_torch.redirect.target import TARGET, kind_for, note

# They find the device in other ways.
_FIND_THE_DEVICE = ("torch", "transformers", "accelerate", "diffusers", "peft")


def _is_available() -> bool:
    return TARGET.count() > 0


# The program gets these answers. A library gets the second value: to it there is no CUDA.
BY_CALLER: dict[str, tuple[Function, object]] = {
    "is_available": (_is_available, False),
    "device_count": (TARGET.count, 0),
    "is_initialized": (lambda: TARGET.is_used, False),
    "manual_seed": (queries.manual_seed_all, None),
    "manual_seed_all": (queries.manual_seed_all, None),
    "seed": (queries.seed_all, None),
    "seed_all": (queries.seed_all, None),
    "empty_cache": (queries.empty_cache, None),
}
MAPPED: dict[str, Any] = {
    **{
        name: getattr(queries, name)
        for name in (
            *("set_device", "get_device_name", "get_device_capability", "get_device_properties"),
            *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
            *("mem_get_info", "memory_stats", "memory_summary", "reset_peak_memory_stats"),
            *("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all"),
            "initial_seed",
        )
    },
    "memory_cached": queries.memory_reserved,
    "max_memory_cached": queries.max_memory_reserved,
    "device_memory_used": queries.memory_reserved,
    "reset_max_memory_allocated": queries.reset_peak_memory_stats,
    "reset_max_memory_cached": queries.reset_peak_memory_stats,
    "default_generators": queries.DefaultGenerators(),
    "current_device": TARGET.current,
    "device": queries.DeviceScope,
    "device_of": queries.DeviceOf,
    "init": TARGET.count,
    "is_bf16_supported": lambda including_emulation=True: TARGET.supports("bf16"),
    "is_tf32_supported": lambda: False,
    "is_current_stream_capturing": lambda: False,
    "can_device_access_peer": lambda device, peer_device: False,
    "synchronize": streams.synchronize,
    "current_stream": streams.current_stream,
    "default_stream": streams.current_stream,
    "stream": lambda stream: streams.StreamContext(stream),
    "Stream": streams.Stream,
    "StreamContext": streams.StreamContext,
    "Event": streams.Event,
    "make_graphed_callables": lambda callables, *args, **kwargs: callables,
}
# Hints and settings of CUDA's own machinery, with what each returns.
IGNORED: dict[str, object] = {
    **dict.fromkeys(
        (
            *("set_stream", "ipc_collect", "set_sync_debug_mode", "caching_allocator_enable"),
            *("set_per_process_memory_fraction", "reset_accumulated_memory_stats", "check_error"),
            *("reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats"),
            *("profiler.start", "profiler.stop", "nvtx.mark", "nvtx.range_end", "tunable.enable"),
            *("memory._record_memory_history", "memory._dump_snapshot"),
            "memory._set_allocator_settings",
        )
    ),
    **dict.fromkeys(("get_sync_debug_mode", "nvtx.range_push", "nvtx.range_pop"), 0),
    "nvtx.range_start": 0,
    "get_per_process_memory_fraction": 1.0,
    "get_allocator_backend": "native",
    "memory_snapshot": (),
    "nccl.version": (2, 27, 0),
    "cudart": SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0),
}
IGNORED_BLOCKS = ("nvtx.range", "profiler.profile", "caching_allocator_disabled")
# What has no equivalent, by the way out.
REFUSED = {
    "Run the step directly, without capturing a graph.": (
        "CUDAGraph graph graph_pool_handle export_dot export_graph_data"
    ),
    "It reads NVIDIA's driver. Remove the call, or use polyaccel.memory_stats().": (
        "utilization memory_usage temperature power_draw clock_rate list_gpu_processes "
        "memory_stats_as_nested_dict host_memory_stats host_memory_stats_as_nested_dict"
    ),
    "It works on CUDA's own handles and memory. Use torch's ops and tensors in its place.": (
        "ExternalStream get_stream_from_external current_blas_handle current_solver_handle "
        "caching_allocator_alloc caching_allocator_delete CUDAPluggableAllocator MemPool "
        "change_current_allocator use_mem_pool GreenContext jiterator._create_jit_fn "
        "jiterator._create_multi_output_jit_fn HostMemPool LocalizedAllocator execute_on_streams"
    ),
    "Use torch.distributed.": (
        "nccl.all_reduce nccl.reduce nccl.broadcast nccl.all_gather nccl.reduce_scatter"
    ),
    "Make a tensor on the device, and take its untyped_storage().": " ".join(
        name for name in torch.cuda.__all__ if name.endswith("Storage")
    ),
}


def install() -> None:
    for name, (answer, truth) in BY_CALLER.items():
        _put(name, _by_caller(answer, truth))
    for name, value in MAPPED.items():
        _put(name, _forward(name, value) if inspect.isroutine(value) else value)
    for name, result in IGNORED.items():
        _put(name, _ignored(name, result))
    for name in IGNORED_BLOCKS:
        _put(name, _ignored_block(name))
    for way_out, names in REFUSED.items():
        for name in names.split():
            _refuse(name, way_out)
    _patch_elsewhere()
    _patch_build_facts()


def _owners(name: str) -> list[tuple[Any, str]]:
    """Where a name lives: `torch.cuda` repeats those of its submodules. This torch may lack it."""
    module, _, last = name.rpartition(".")
    modules = [module] if module else ["memory", "random", "streams", "graphs"]
    owners = [getattr(torch.cuda, each) for each in modules] + [torch.cuda] * (not module)
    return [(owner, last) for owner in owners if hasattr(owner, last)]


def _put(name: str, value: Any) -> None:
    for at, (owner, last) in enumerate(reversed(_owners(name))):
        (replace if at == 0 and inspect.isfunction(value) else assign)(owner, last, value)


def _forward(name: str, function: Function) -> Function:
    """A function of its own for each name: dynamo refuses one that has two."""
    if name not in ("get_device_properties", "get_device_capability"):
        return lambda *args, **kwargs: function(*args, **kwargs)
    original = getattr(torch.cuda, name)

    def describe(*args: Any, **kwargs: Any) -> Any:
        # Inductor finds out that there is no GPU by this call's failing.
        is_inductor = str(sys._getframe(1).f_globals.get("__name__")).startswith(private.INDUCTOR)
        return (original if is_inductor else function)(*args, **kwargs)

    return describe


def _by_caller(answer: Function, truth: object) -> Function:
    def by_caller(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if TARGET.redirection.is_program(caller):
            return answer(*args, **kwargs)
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if (
            answer is _is_available
            and package not in _FIND_THE_DEVICE
            and "polyaccel" not in package
        ):
            note("heard that there is no CUDA (see POLYACCEL_REDIRECT_PACKAGES)", package)
        return truth

    return by_caller


def _ignored(name: str, result: object) -> Function:
    topic = name.partition(".")[0] if name.startswith(("nvtx", "prof")) else name

    def ignored(*args: object, **kwargs: object) -> object:
        note("ignored", topic)
        return result

    return ignored


def _ignored_block(name: str) -> Function:
    ignore = _ignored(name, None)

    @contextmanager
    def block(*args: object, **kwargs: object) -> Iterator[None]:
        ignore()
        yield

    return block


def _refuse(name: str, way_out: str) -> None:
    def refuse(*args: object, **kwargs: object) -> None:
        raise TARGET.redirection.refusal(f"torch.cuda.{name}", way_out)

    for owner, last in _owners(name)[:1]:
        if isinstance(cls := getattr(owner, last), type):
            with private.unlocked(cls):
                cls.__new__ = staticmethod(refuse)  # type: ignore[assignment]
        else:
            _put(name, refuse)


def _patch_elsewhere() -> None:
    @wrap(*private.LAZY_INIT)  # torch calls it before any real use of CUDA.
    def start_cuda(original: Function) -> None:
        raise TARGET.redirection.refusal(
            "This use of CUDA", "Make the tensor on the CPU, and move it with .to(device)."
        )

    @wrap(torch.Tensor, "record_stream")
    def record_stream(original: Function, tensor: torch.Tensor, s: object) -> None:
        if not isinstance(s, streams.Stream):
            original(tensor, s)

    convert_arguments(torch.random, "fork_rng", device_type=kind_for, devices=_real_indices)
    replace(torch.autograd.profiler.emit_nvtx, "__enter__", _ignored("nvtx", None))
    replace(torch.autograd.profiler.emit_nvtx, "__exit__", _ignored("nvtx", None))

    @wrap(torch.optim.Optimizer, "add_param_group")
    def add_param_group(original: Function, optimizer: Any, param_group: Any) -> None:
        original(optimizer, param_group)
        if param_group.get("capturable"):  # It prepares for CUDA graphs, and the CPU refuses it.
            note("ignored", "capturable")
            param_group["capturable"] = False

    @wrap(*private.USE_MATH_ATTENTION)  # A choice among CUDA's kernels must not leave none.
    def keep_math_attention(original: Function, enabled: bool) -> None:
        original(True)


def _real_indices(devices: Any) -> Any:
    if devices is None:
        return None
    return [] if TARGET.row.is_host else sorted({TARGET.device(each).index for each in devices})


class _HasStarted:
    """Reversible layers and hand-written checkpoints keep the GPU's random state only if true."""

    def __bool__(self) -> bool:
        return TARGET.is_used and TARGET.redirection.is_program(sys._getframe(1))


def _patch_build_facts() -> None:
    assign(*private.CUDA_STARTED, _HasStarted())
    for owner, name, answer in (
        (torch.backends.cuda, "is_built", True),
        (torch.backends.cudnn, "is_available", True),
        (torch.backends.cudnn, "version", queries.CUDNN_VERSION),
    ):
        replace(owner, name, _for_program(getattr(owner, name), answer))

    class Version(ModuleType):
        cuda = property(
            _for_program(lambda module: vars(module)["cuda"], queries.CUDA_VERSION),
            lambda module, value: vars(module).update(cuda=value),
        )

    torch.version.__class__ = Version


def _for_program(original: Function, answer: object) -> Function:
    def for_program(*args: object) -> object:
        return answer if TARGET.redirection.is_program(sys._getframe(1)) else original(*args)

    return for_program
