"""A parallel model's step and memory, beside torch's own DDP and `fully_shard`, and accelerate."""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

import polyaccel as pa
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target, measure

STEP_RANKS, MEMORY_RANKS = 2, 4
BY_HAND, REPLICATED, BOUND = "by hand", "replicated", "share + largest tensor"
PER_RANK = "per_rank_statistics"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def _build(width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4)


def _our_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], torch.Tensor]:
    optimizer, scaler = _adam(model), pa.LossScaler()
    return lambda: scaler.step(model(batch).square().mean(), optimizer, clip=1.0).norm


def _step_by_hand(model: nn.Module, batch: torch.Tensor) -> Callable[[], torch.Tensor]:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.to(batch.device), model):
        fully_shard(module, mesh=pa.get_mesh()["shard"])
    optimizer = _adam(model)

    def step() -> torch.Tensor:
        model(batch).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def _accelerates_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], torch.Tensor]:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import DistributedType

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=[Block.__name__],
        reshard_after_forward=True,
    )
    accelerator = Accelerator(cpu=batch.is_cpu, fsdp_plugin=plugin)
    if batch.is_cpu:  # It turns FSDP on only for accelerators, though its code runs on gloo.
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
    model, optimizer = accelerator.prepare(model, _adam(model))
    assert all(hasattr(block, "unshard") for block in model)

    def step() -> torch.Tensor:
        accelerator.backward(model(batch).square().mean())
        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def _time_steps(settings: Settings, folder: Path) -> list[Result]:
    width, depth, rows = (32, 2, 8) if settings.quick else (256, 6, 512)
    batch = pa.to_device(torch.randn(rows, width, generator=torch.manual_seed(pa.get_rank())))
    steps = {
        OURS: _our_step(pa.parallelize(_build(width, depth)), batch),
        BY_HAND: _step_by_hand(_build(width, depth), batch),
        "accelerate": _accelerates_step(_build(width, depth), batch),
    }
    norms: list[float] = []

    def check(norm: torch.Tensor) -> bool:
        norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
        return abs(norms[-1] / norms[0] - 1) < 1e-4

    contenders = {name: Contender(step, check, pa.barrier) for name, step in steps.items()}
    name = f"a sharded step, {depth} blocks of width {width}, {STEP_RANKS} ranks"
    targets = [Target([BY_HAND], 1 / 1.03, "within 3%")]
    return [measure(Case(name, contenders, targets, 101, wait=pa.synchronize), settings)]


def _convolutions(width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    layers = ((nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)) for _ in range(depth))
    return pa.to_device(nn.Sequential(*(nn.Sequential(*pair, nn.ReLU()) for pair in layers)))


def _plain_step(model: nn.Module, batch: torch.Tensor) -> Contender:
    optimizer = _adam(model)

    def step() -> torch.Tensor:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Contender(step, lambda loss: bool(loss.isfinite()), pa.barrier)


def _time_replicas(settings: Settings, folder: Path) -> list[Result]:
    """A plain loop's step beside DDP's, and what batch norm over the whole batch adds to one."""
    width, depth, rows = (8, 2, 4) if settings.quick else (64, 6, 16)
    batch = pa.to_device(torch.randn(8 * rows, 4 * width))
    ours, theirs = (pa.to_device(_build(4 * width, depth)) for _ in range(2))
    replicas = {OURS: pa.data_parallel(ours), "DDP": nn.parallel.DistributedDataParallel(theirs)}
    images = pa.to_device(torch.randn(rows, width, 16, 16))
    normed = {
        OURS: pa.parallelize(_convolutions(width, depth)),
        PER_RANK: pa.parallelize(_convolutions(width, depth), per_rank_statistics=True),
    }
    cases = [
        Case(
            f"a replicated step, {depth} blocks of width {4 * width}, {STEP_RANKS} ranks",
            {name: _plain_step(model, batch) for name, model in replicas.items()},
            [Target(["DDP"], 1 / 1.03, "within 3%")],
            51,
            wait=pa.synchronize,
        ),
        Case(
            f"a step with {depth} convolutions and batch norms, {STEP_RANKS} ranks",
            {name: _plain_step(model, images) for name, model in normed.items()},
            [],
            51,
            wait=pa.synchronize,
        ),
    ]
    return [measure(case, settings) for case in cases]


def _peak(work: Callable[[], object]) -> float:
    """The most memory that `work` adds on any rank: the device's, or else the process's."""
    gc.collect()
    if not pa.get_backend().row.is_host:
        torch.accelerator.reset_peak_memory_stats()
        start = torch.accelerator.memory_allocated()
        work()
        return pa.all_reduce(torch.accelerator.max_memory_allocated() - start, "max")
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
        sizes.append(process.memory_info().rss)
    finally:
        done.set()
        watcher.join()
    return pa.all_reduce(max(sizes) - sizes[0], "max")


def _empty(width: int, depth: int) -> nn.Module:
    with pa.empty_parameters():
        model = _build(width, depth)
    return pa.parallelize(model)


def _measure_memory(settings: Settings, folder: Path) -> list[Result]:
    from safetensors.torch import save_file

    width, depth = (32, 2) if settings.quick else (512, 24)
    sizes = [parameter.nbytes for parameter in _build(width, 1).parameters()]
    for name, shape in (("small", (8, 2)), ("large", (width, depth))):
        if pa.is_main_process():
            save_file(_build(*shape).state_dict(), folder / name)
    pa.barrier()

    def load(name: str, width: int, depth: int) -> nn.Module:
        return pa.load_checkpoint(folder / name, into=_empty(width, depth))

    def train(name: str, width: int, depth: int) -> None:
        step = _our_step(load(name, width, depth), pa.to_device(torch.ones(8, width)))
        assert step() > 0 and step() > 0

    peaks = {}
    for contender, layout in ((OURS, "shard"), (REPLICATED, "replicate")):
        os.environ["POLYACCEL_PARALLEL"] = layout
        train("small", 8, 2)  # So that imports are not counted.
        if contender == OURS:
            loading = _peak(lambda: load("large", width, depth))
        peaks[contender] = [_peak(lambda: train("large", width, depth))]
    total = depth * sum(sizes)
    where = f"{total / 1e6:.0f} MB of weights, {MEMORY_RANKS} ranks"
    loads = {OURS: [loading], BOUND: [total / MEMORY_RANKS + max(sizes)]}
    third = Target([REPLICATED], 1 / 0.35, "under 35%")
    return [
        Result(f"a rank's peak memory with AdamW, {where}", peaks, [third], "bytes"),
        Result(f"a rank's peak in a load, {where}", loads, [Target([BOUND], 1, "under")], "bytes"),
    ]


PARTS = {
    "step": (_time_steps, STEP_RANKS),
    "replicas": (_time_replicas, STEP_RANKS),
    "memory": (_measure_memory, MEMORY_RANKS),
}


def run_part(part: str, settings: Settings) -> list[Result]:
    backend, ranks = pa.set_backend("torch", settings.device), PARTS[part][1]
    if not backend.row.is_host and pa.device_count() < ranks:
        print(f"sharding: the {part} benchmark needs {ranks} devices", file=sys.stderr)
        return []
    env = os.environ | {"POLYACCEL_PARALLEL": "replicate" if part == "replicas" else "shard"}
    if part == "memory":  # Or glibc would keep freed tensors, and they would be counted.
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "polyaccel", "run", "-n", str(ranks), "-m", __name__]
        command = [*launcher, part, backend.kind, str(int(settings.quick)), folder]
        subprocess.run(command, check=True, env=env, cwd=Path(__file__).parent.parent)
        return pickle.loads(Path(folder, "results").read_bytes())


def cases(settings: Settings) -> Iterator[Result]:
    for part in PARTS:
        yield from run_part(part, settings)


if __name__ == "__main__":
    _, part, device, quick, folder = sys.argv
    pa.set_backend("torch", device)
    world = pa.init_distributed()
    results = PARTS[part][0](Settings(device, quick == "1"), Path(folder))
    if world.is_main:
        Path(folder, "results").write_bytes(pickle.dumps(results))
