"""A whole training step: place the batch, forward, backward, clip, step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from lightning_fabric import Fabric
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook

import polyaccel
from benchmarks import fused_steps
from benchmarks.harness import OURS, Case, Contender, Result, Settings, Target

BY_HAND = "by hand"
CLIP = 0.1  # Below the gradients' norm, so that every step really scales them.
Step = Callable[[], torch.Tensor]


def _mlp(width: int = 256) -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    return model, (torch.randn(64, 64), torch.randint(10, (64,)))


def _deep_mlp() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """About as many weights, in 62 tensors."""
    layers = [layer for _ in range(15) for layer in (nn.Linear(72, 72), nn.LayerNorm(72))]
    model = nn.Sequential(*layers, nn.Linear(72, 10))
    return model, (torch.randn(64, 72), torch.randint(10, (64,)))


def _transformer() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(512, 128), *blocks, nn.Linear(128, 512), nn.Flatten(0, 1))
    return model, (torch.randint(512, (8, 32)), torch.randint(512, (8 * 32,)))


class _Gpt2(nn.Module):
    """GPT-2's size and layers, without its position table."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(50257, 768)
        nn.init.normal_(self.tokens.weight, std=0.02)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, **options)
        self.blocks = nn.TransformerEncoder(layer, blocks, nn.LayerNorm(768), False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.blocks(self.tokens(tokens), mask, is_causal=True)
        return hidden.flatten(0, 1) @ self.tokens.weight.T


def gpt2(blocks: int, length: int) -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    return _Gpt2(blocks), (torch.randint(50257, (4, length)), torch.randint(50257, (4 * length,)))


def _fused_cases(backend: polyaccel.Backend, settings: Settings) -> Iterator[Case | Result]:
    models = [("small MLP", _mlp(), 101, 10), ("small transformer", _transformer(), 101, 2)]
    precisions = ["fp32"]
    if not backend.row.is_host:
        models.append(("GPT-2", gpt2(1, 16) if settings.quick else gpt2(12, 512), 21, 2))
        precisions += filter(backend.supports, ("bf16", "fp16"))
    for name, (model, batch), rounds, calls in models:
        for precision in precisions:
            job = fused_steps.Job(model, batch, backend.device, precision)
            yield fused_steps.case(f"fused step, {name}", job, rounds, calls)
    if backend.row.is_host:
        yield from fused_steps.host_cases(101)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # Slow enough that the batch is never learnt, which would leave nothing to clip.
    return torch.optim.AdamW(model.parameters(), lr=1e-6)


def _by_hand(model: nn.Module, batch, device: torch.device) -> Step:
    optimizer = _optimizer(model.to(device))
    parameters = list(model.parameters())

    def step() -> torch.Tensor:
        inputs, labels = batch[0].to(device), batch[1].to(device)
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _polyaccel(model: nn.Module, batch, device: torch.device) -> Step:
    model = polyaccel.data_parallel(polyaccel.to_device(model))
    optimizer, scaler = _optimizer(model), polyaccel.LossScaler("fp32")

    def step() -> torch.Tensor:
        inputs, labels = polyaccel.to_device(batch)
        with polyaccel.autocast("fp32"):
            loss = cross_entropy(model(inputs), labels)
        scaler.step(loss, optimizer, clip=CLIP)
        return loss

    return step


def _accelerate(model: nn.Module, batch, device: torch.device) -> Step:
    accelerator = Accelerator(cpu=device.type == "cpu")
    model, optimizer = accelerator.prepare(model, _optimizer(model))
    parameters = list(model.parameters())

    def step() -> torch.Tensor:
        inputs, labels = send_to_device(batch, accelerator.device)
        loss = cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _fabric(model: nn.Module, batch, device: torch.device) -> Step:
    fabric = Fabric(accelerator=device.type, devices=1)
    model, optimizer = fabric.setup(model, _optimizer(model))

    def step() -> torch.Tensor:
        inputs, labels = fabric.to_device(batch)
        loss = cross_entropy(model(inputs), labels)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _norm_at_step(step: Step) -> float:
    norms = []

    def record(optimizer: torch.optim.Optimizer, *_: object) -> None:
        grads = [parameter.grad for parameter in optimizer.param_groups[0]["params"]]
        norms.append(nn.utils.get_total_norm(grads).item())

    with register_optimizer_step_pre_hook(record):
        step()
    return norms[-1]


def _contender(loop, model: nn.Module, batch, device: torch.device) -> Contender:
    mine, reference = copy.deepcopy(model), copy.deepcopy(model)
    _by_hand(reference, batch, device)()

    def check(_: object) -> None:
        # AdamW's step hides the gradients' scale, so their norm is read as the optimizer gets them.
        assert abs(_norm_at_step(loop(copy.deepcopy(model), batch, device)) / CLIP - 1) < 1e-3
        trios = zip(model.parameters(), mine.parameters(), reference.parameters(), strict=True)
        for start, actual, expected in trios:
            # The step is far smaller than the weights, so it is the step that is compared.
            error = (actual - expected).abs().mean().item()
            assert error < 0.01 * (expected.cpu() - start).abs().mean().item()

    return Contender(loop(mine, batch, device), check)


def cases(settings: Settings) -> Iterator[Case | Result]:
    backend = polyaccel.set_backend("torch", settings.device)
    polyaccel.set_seed(0)
    yield from _default_cases(backend)
    yield from _fused_cases(backend, settings)


def _default_cases(backend: polyaccel.Backend) -> Iterator[Case]:
    loops = {OURS: _polyaccel, BY_HAND: _by_hand, "accelerate": _accelerate, "Fabric": _fabric}
    targets = [
        Target([BY_HAND], 1 / 1.02, "within 2% of by hand"),
        Target(["accelerate", "Fabric"], 1, "behind neither"),
    ]
    for name, (model, batch), goals, rounds, calls in (
        ("small MLP", _mlp(), targets, 301, 10),
        ("small transformer", _transformer(), targets, 301, 2),
        ("the MLP at 10x the size", _mlp(width=896), (), 51, 2),
        ("the MLP with 10x the leaves", _deep_mlp(), (), 51, 2),
    ):
        contenders = {
            label: _contender(loop, model, batch, backend.device) for label, loop in loops.items()
        }
        yield Case(
            f"training step, {name}", contenders, goals, rounds, calls, polyaccel.synchronize
        )
