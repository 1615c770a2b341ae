"""A compiled step in fp8, beside the same in bf16 and torchao by hand.

The CPU only emulates fp8, so there the case runs under `--quick` alone, as a check.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import nn

import polyaccel as pa
from benchmarks.harness import OURS, Case, Contender, Settings, Target
from benchmarks.sharding import Block

BF16, BY_HAND = "bf16", "torchao by hand"


def _build(width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _our_step(
    model: nn.Module, batch: torch.Tensor, precision: str, compile: bool
) -> Callable[[], torch.Tensor]:
    os.environ["POLYACCEL_PRECISION"] = precision
    model = pa.parallelize(model, compile=compile)
    optimizer, scaler = _adam(model), pa.LossScaler()

    def step() -> torch.Tensor:
        os.environ["POLYACCEL_PRECISION"] = precision  # The contenders take turns.
        with pa.autocast():
            loss = model(batch).square().mean()
        return scaler.step(loss, optimizer, clip=1.0).norm

    return step


def _step_by_hand(
    model: nn.Module, batch: torch.Tensor, compile: bool
) -> Callable[[], torch.Tensor]:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    ends = model[0].up, model[-1].down
    convert_to_float8_training(
        model.to(batch.device),
        module_filter_fn=lambda layer, _: layer not in ends,
        config=Float8LinearConfig(emulate=batch.is_cpu),
    )
    for block in model if compile else ():
        block.compile()
    optimizer = _adam(model)

    def step() -> torch.Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def cases(settings: Settings) -> Iterator[Case]:
    is_host = pa.set_backend("torch", settings.device).row.is_host
    if not pa.supports("fp8") or not find_spec("torchao") or (is_host and not settings.quick):
        print("fp8: the benchmark needs torchao, and a device with fp8 kernels", file=sys.stderr)
        return
    width, depth, tokens = (32, 3, 16) if settings.quick else (4096, 6, 16384)
    batch = pa.to_device(torch.randn(tokens, width, generator=torch.manual_seed(0)))
    compile = not is_host
    torch.compiler.config.recompile_limit = 32  # The contenders' blocks share one `forward`.
    steps = {
        BF16: _our_step(_build(width, depth), batch, "bf16", compile),
        OURS: _our_step(_build(width, depth), batch, "fp8", compile),
        BY_HAND: _step_by_hand(_build(width, depth), batch, compile),
    }
    norms: list[float] = []

    def check(norm: torch.Tensor) -> bool:
        norms.append(float(norm))
        return abs(norms[-1] / norms[0] - 1) < 0.05

    yield Case(
        f"a step in fp8, {depth} blocks of width {width}, {tokens} tokens",
        {name: Contender(step, check) for name, step in steps.items()},
        [Target([BY_HAND], 1 / 1.03, "within 3%"), Target([BF16], 1, "ahead of bf16")],
        wait=pa.synchronize,
    )
