"""A whole step as an expert writes it, with fused AdamW and pinned copies, in each precision."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import GradScalerKwargs, send_to_device
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy

import polyaccel as pa
from benchmarks import launches
from benchmarks.harness import OURS, Case, Contender, Result, Target

BY_HAND = "by hand"
CLIP = 0.1  # Below the gradients' norm, so that every step really scales them.
SCALE = 1024.0  # Low enough that no step overflows.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Step = Callable[[], object]


class Job(NamedTuple):
    model: nn.Module
    batch: tuple[torch.Tensor, torch.Tensor]
    device: torch.device
    precision: str
    criterion: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = cross_entropy


def _adamw(model: nn.Module, fused: bool = True) -> torch.optim.Optimizer:
    # With this eps a step follows the size of the gradients, so the check sees a wrong clip. It is
    # also too short ever to learn the batch.
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1.0, weight_decay=0, fused=fused or None)


def _by_hand(job: Job) -> Step:
    model, batch, device, precision, criterion = job
    optimizer, parameters = _adamw(model.to(device)), list(model.parameters())
    scaler = torch.amp.GradScaler(device.type, SCALE) if precision == "fp16" else None
    if device.type != "cpu":
        batch = [x.pin_memory() for x in batch]

    def step() -> None:
        optimizer.zero_grad()
        inputs, labels = (x.to(device, non_blocking=True) for x in batch)
        lower = precision in DTYPES
        with torch.autocast(device.type, DTYPES[precision]) if lower else contextlib.nullcontext():
            loss = criterion(model(inputs), labels)
        if scaler is None:
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
            scaler.step(optimizer)
            scaler.update()

    return step


def _polyaccel(job: Job) -> Step:
    model, batch, device, precision, criterion = job
    optimizer, scaler = _adamw(model.to(device)), pa.LossScaler(precision, initial_scale=SCALE)
    place = pa.to_device if pa.get_backend().row.is_host or device.type != "cpu" else tuple

    def step() -> None:
        inputs, labels = place(batch)
        with pa.autocast(precision):
            loss = criterion(model(inputs), labels)
        scaler.step(loss, optimizer, clip=CLIP)

    return step


def _accelerate(job: Job) -> Step:
    model, batch, device, precision, criterion = job
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=precision if precision in DTYPES else "no",
        kwargs_handlers=[GradScalerKwargs(init_scale=SCALE)],
    )
    model, optimizer = accelerator.prepare(model.to(device), _adamw(model))
    parameters = list(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        inputs, labels = send_to_device(batch, accelerator.device)
        accelerator.backward(criterion(model(inputs), labels))
        accelerator.clip_grad_norm_(parameters, CLIP)
        optimizer.step()

    return step


def _fabric(job: Job) -> Step:
    model, batch, device, precision, criterion = job
    options = {"precision": "bf16-mixed" if precision == "bf16" else "32-true"}
    if precision == "fp16":
        scaler = torch.amp.GradScaler(device.type, SCALE)
        options = {"plugins": MixedPrecision("16-mixed", device.type, scaler)}
    fabric = Fabric(accelerator=device.type, devices=1, **options)
    # Under fp16, Fabric refuses to clip for a fused optimizer.
    model, optimizer = fabric.setup(model.to(device), _adamw(model, fused=precision != "fp16"))

    def step() -> None:
        optimizer.zero_grad()
        inputs, labels = fabric.to_device(batch)
        fabric.backward(criterion(model(inputs), labels))
        fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
        optimizer.step()

    return step


def _as_gan(loop: Callable[[Job], Step], job: Job) -> Step:
    """A critic's step, and then a generator's, whose loss leaves gradients in the critic."""
    critic = copy.deepcopy(job.model)
    for_critic = loop(job._replace(model=critic))
    for_generator = loop(job._replace(criterion=lambda x, y: cross_entropy(critic(x), y)))
    return lambda: (for_critic(), for_generator())


def _weights(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def case(name: str, job: Job, rounds: int, calls: int, gan: bool = False) -> Case:
    loops = {OURS: _polyaccel, BY_HAND: _by_hand, "accelerate": _accelerate, "Fabric": _fabric}
    if job.device.type == "cpu" and job.precision == "fp16":
        del loops["accelerate"], loops["Fabric"]  # Neither scales a loss on the CPU.
    if gan:
        loops = {label: functools.partial(_as_gan, loop) for label, loop in loops.items()}
    AcceleratorState._reset_state(reset_partial_state=True)  # It keeps one precision for good.
    reference = copy.deepcopy(job.model)
    loops[BY_HAND](job._replace(model=reference))()
    start, expected = _weights(job.model), _weights(reference)

    def contender(loop: Callable[[Job], Step]) -> Contender:
        model = copy.deepcopy(job.model)

        def check(_: object) -> bool:
            return bool((_weights(model) - expected).norm() < 0.1 * (expected - start).norm())

        return Contender(loop(job._replace(model=model)), check)

    contenders = {label: contender(loop) for label, loop in loops.items()}
    targets = [Target([BY_HAND], 1, "ahead of by hand")]
    if "Fabric" in loops:
        targets.append(Target(["accelerate", "Fabric"], 1, "ahead of both"))
    return Case(f"{name}, {job.precision}", contenders, targets, rounds, calls, pa.synchronize)


def host_cases(rounds: int) -> Iterator[Case | Result]:
    """An accelerator's paths on a model so small that its time is nearly all the host's."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    batch = torch.randn(2, 4), torch.randint(4, (2,))
    for precision in ("fp32", "bf16", "fp16"):
        with launches.as_accelerator():
            job = Job(model, batch, torch.device("cpu"), precision)
            timed = case("host time: a fused step of 24 tiny tensors", job, rounds, 3)
            yield timed
            counts = {
                k: [launches.count(each.run).launches] for k, each in timed.contenders.items()
            }
        name = timed.name.replace("host time", "launches")
        yield Result(name, counts, timed.targets, "launches")

    del timed  # Its optimizer would be a third.
    with launches.as_accelerator():
        job = Job(model, batch, torch.device("cpu"), "fp32")
        other = _polyaccel(job._replace(model=copy.deepcopy(model)))
        other()
        yield case("host time: the same beside a second optimizer", job, rounds, 3)
        del other
        yield case("host time: a GAN's two steps", job, rounds, 2, gan=True)
