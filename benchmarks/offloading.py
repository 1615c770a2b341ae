"""An offloaded Llama, beside accelerate's `cpu_offload` and FSDP2's own offloading.

The CPU's figures are from simnpu. Its copies are the host's memcpy, and nothing overlaps there.
Each contender's memory is measured in a process of its own.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import polyaccel as pa
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target

ACCELERATE, FSDP = "accelerate", "FSDP2"
# accelerate leaves parameters on the meta device, so it cannot train.
PEERS = {"generating 16 tokens": (ACCELERATE, FSDP), "a training step": (FSDP,)}


def _select(settings: Settings) -> None:
    os.environ["POLYACCEL_PARALLEL"] = "offload"
    pa.set_backend("torch", "simnpu" if settings.device == "cpu" else settings.device)
    if not torch.distributed.is_initialized():
        pa.get_mesh()


def _llama(settings: Settings) -> nn.Module:
    import transformers

    width = 64 if settings.quick else 256 if settings.device == "cpu" else 2048
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=12,
        num_attention_heads=width // 64,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def _limit_device(nbytes: int | None) -> None:
    """Let this process have so much of the device, or all of it."""
    module = torch.get_device_module(pa.get_device().type)
    if hasattr(module, "settings"):
        module.settings.capacity = nbytes or 2**35
    else:
        module.set_per_process_memory_fraction(nbytes / pa.memory_stats().total if nbytes else 1.0)


def _offloaded(who: str, model: nn.Module) -> nn.Module:
    device = pa.get_device()
    if who == OURS:
        return pa.parallelize(model)
    if who == ACCELERATE:
        from accelerate import cpu_offload

        return cpu_offload(model, device)
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=pa.get_mesh()["shard"], offload_policy=CPUOffloadPolicy())
    return model


def _job(task: str, who: str, model: nn.Module) -> Callable[[], Any]:
    model = _offloaded(who, model)
    tokens = pa.to_device(torch.arange(16).view(1, 16))

    if task.startswith("generating"):
        warnings.filterwarnings("ignore", "You are calling .generate")  # It asks the peers' device.
        return lambda: model.generate(tokens, max_new_tokens=16, do_sample=False).tolist()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> list[float]:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [round(loss.item(), 3)]

    return step


class _Traffic(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls is not torch.Tensor and hasattr(cls, "to_local") for cls in types):
            return NotImplemented  # A DTensor's local ops come back here.
        result = op(*args, **(kwargs or {}))
        source = {torch.ops.aten.copy_.default: 1, torch.ops.aten._to_copy.default: 0}.get(op)
        if source is not None and {args[source].is_cpu, result.is_cpu} == {True, False}:
            self.nbytes += 0 if result.is_meta else result.nbytes
        return result


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _footprint(settings: Settings, task: str, who: str, limit: int | None) -> tuple[int, ...]:
    """The bytes that one job moves, and the most memory that the device and the host have used."""
    _select(settings)
    _job(task, who, _llama(Settings(settings.device, quick=True)))()  # Imports are not counted.
    gc.collect()
    pa.empty_cache()
    torch.get_device_module(pa.get_device().type).reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    _limit_device(limit)
    job = _job(task, who, _llama(settings))
    job()
    host, device = _status("VmHWM") - before, pa.memory_stats().peak
    if settings.device == "cpu":  # simnpu's memory is the process's too.
        host -= device
    with _Traffic() as traffic:
        job()
    return traffic.nbytes, device, host


def _in_own_process(*arguments: Any) -> tuple[int, ...]:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or glibc would keep freed tensors.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_footprint, *arguments).result()


def _footprints(name: str, found: dict[str, tuple[int, ...]]) -> Iterator[Result]:
    no_more = [Target([who for who in found if who != OURS], 1, "no more")]
    for index, what in enumerate(("bytes moved", "device memory", "host memory")):
        samples = {who: [figures[index]] for who, figures in found.items()}
        yield Result(f"{what}: {name}", samples, no_more, "bytes")


def cases(settings: Settings) -> Iterator[Case | Result]:
    _select(settings)
    size = sum(parameter.nbytes for parameter in _llama(settings).parameters())
    half, where = size // 2, f"{size / 1e6:.0f} MB offloaded"
    for task, peers in PEERS.items():
        found = {OURS: _in_own_process(settings, task, OURS, half)}
        found |= {who: _in_own_process(settings, task, who, None) for who in peers}
        yield from _footprints(f"{task}, {where}", found)
        if ACCELERATE in peers:  # polyaccel fills the room that it has, so give it the peer's.
            tight = _in_own_process(settings, task, OURS, found[ACCELERATE][1])
            beside = {OURS: tight, ACCELERATE: found[ACCELERATE]}
            yield from _footprints(f"{task}, in accelerate's memory", beside)

        pa.empty_cache()
        _limit_device(half)
        jobs = {OURS: _job(task, OURS, _llama(settings))}
        _limit_device(None)
        jobs |= {who: _job(task, who, _llama(settings)) for who in peers}
        torch.get_device_module(pa.get_device().type).reset_peak_memory_stats()
        answers: list[Any] = []

        def agrees(answer: Any, answers: list[Any] = answers) -> bool:
            answers.append(answer)
            return answer == answers[0]

        contenders = {who: Contender(job, agrees) for who, job in jobs.items()}
        targets = [Target([ACCELERATE], 1, "ahead of accelerate")] if ACCELERATE in peers else []
        yield Case(f"{task}, {where}", contenders, targets, 7, wait=pa.synchronize)
