"""The loads of a job that has just started. Files go under TMPDIR, and are read from the cache."""

from __future__ import annotations

import ctypes
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import polyaccel
from benchmarks.checkpoints import Job, model_of, sums
from benchmarks.clipping import gpt2_shapes
from benchmarks.harness import OURS, Case, Contender, Settings, Target

_M_MMAP_THRESHOLD = -3


def allocate_as_a_new_process() -> None:
    """Keep glibc's first setting, under which a freed tensor's pages go back to the system.

    Otherwise a contender may be handed the pages that the one before it paid for.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def loading_anew(job: Job, rounds: int) -> Iterator[Case]:
    """Into host memory that the load itself allocates."""
    job.clear()
    job.save(OURS)
    job.save("safetensors")
    ours, theirs = job.root / OURS, job.root / "safetensors"
    readers = {
        # `load_file` alone maps the file, and reads nothing.
        "safetensors, cloned": lambda: {
            name: tensor.clone() for name, tensor in safetensors.torch.load_file(theirs).items()
        },
        "safetensors, pread": lambda: safetensors.torch.load_file(theirs, backend="pread"),
    }
    goals = [Target(list(readers), 1, "behind none")]

    def is_right(tree: dict[str, torch.Tensor]) -> bool:
        return sums(tree[name] for name in job.state) == job.sums

    template = {name: tensor.to("meta") for name, tensor in job.state.items()}
    trees = {OURS: lambda: polyaccel.load_checkpoint(ours, into=template), **readers}
    contenders = {how: Contender(read, is_right) for how, read in trees.items()}
    yield Case(f"load of a new tree, {job.label}", contenders, goals, rounds)

    unfilled = []

    def build() -> None:
        with polyaccel.empty_parameters():
            unfilled.append(model_of(job.shapes, torch.empty))

    def fill(how: str) -> torch.nn.Module:
        model = unfilled.pop()
        if how == OURS:
            polyaccel.load_checkpoint(ours, into=model)
        else:
            model.load_state_dict(readers[how](), assign=True)
        return model

    contenders = {
        how: Contender(partial(fill, how), lambda model: is_right(model.state_dict()), build)
        for how in trees
    }
    yield Case(f"load under `empty_parameters`, {job.label}", contenders, goals, rounds)


def resuming(job: Job) -> Case:
    """A model and Adam's slots, into the optimizer of a job that has just started."""
    params = list(job.model.parameters())
    state = {"model": job.model, "optimizer": torch.optim.Adam(params)}
    for index, param in enumerate(params):
        slots = {"step": torch.tensor(float(index)), "exp_avg": -param, "exp_avg_sq": 2 * param}
        state["optimizer"].state[param] = slots

    def values() -> list[torch.Tensor]:
        slots = [state["optimizer"].state[param] for param in params]
        steps = torch.stack([each["step"] for each in slots])
        moments = [torch.cat([each[name] for each in slots]) for name in ("exp_avg", "exp_avg_sq")]
        return [torch.cat(params), steps, *moments]

    expected = values()
    job.clear()
    polyaccel.save_checkpoint(job.root / OURS, state)
    torch.save({key: part.state_dict() for key, part in state.items()}, job.root / "torch.save")

    def restart() -> None:
        job.wipe()
        state["optimizer"] = torch.optim.Adam(params)

    def by_torch() -> None:
        for key, saved in torch.load(job.root / "torch.save").items():
            state[key].load_state_dict(saved)

    peer = "torch.load and load_state_dict"
    contenders = {
        how: Contender(run, lambda _: all(map(torch.equal, values(), expected)), restart)
        for how, run in ((OURS, lambda: polyaccel.resume(job.root / OURS, state)), (peer, by_torch))
    }
    name = f"resume, {4 * len(params):,} small tensors with Adam's slots"
    goals = [Target([peer], 1, "under the peer's")]
    return Case(name, contenders, goals, 1, wait=polyaccel.synchronize, warms_up=False)


def cases(settings: Settings) -> Iterator[Case]:
    allocate_as_a_new_process()
    polyaccel.set_backend("torch", settings.device)
    with tempfile.TemporaryDirectory(prefix="polyaccel-bench-") as folder:
        root = Path(folder) / "files"
        shapes = gpt2_shapes(96, 6282) if settings.quick else gpt2_shapes(768, 50257)
        yield from loading_anew(Job(root, shapes), 9)
        # Each parameter has three slots. torch takes minutes for 100,000 parameters, since it
        # searches the list of them for each slot.
        yield resuming(Job(root, [(125,)] * (250 if settings.quick else 25_000)))
