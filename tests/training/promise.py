"""Random training runs, on however many ranks this is started with. See test_promise.py.

Usage: promise.py FOLDER PHASE. "begin" trains each run whole, and again as far as its kill point.
"finish" resumes those. Each rank writes the runs that differ from one plain process's.
"""

import contextlib
import json
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import polyaccel as pa

SEEDS, EPOCHS, WIDTH = range(24), 2, 6


class Run(NamedTuple):
    seed: int
    samples: int
    batch_size: int
    every: int
    layout: str
    loop: str
    tokens: bool
    norm: bool
    shared: bool
    frozen: bool
    kill_at: int


def draw(seed):
    rng = random.Random(seed)
    batch_size, norm = rng.randint(2, 7), rng.random() < 0.6
    last = rng.randint(2 if norm else 1, batch_size)  # Batch norm refuses one sample.
    batches = rng.randint(2, 4)
    loop = ["step", "step", "plain", "own weight"][seed // 2 % 4]
    return Run(
        seed=seed,
        samples=batch_size * (batches - 1) + last,
        batch_size=batch_size,
        every=rng.randint(1, 3) if loop == "step" else 1,
        layout=["replicate", "shard"][seed % 2],
        loop=loop,
        tokens=loop == "step" and rng.random() < 0.5,
        norm=norm,
        shared=rng.random() < 0.5,
        frozen=rng.random() < 0.5,
        kill_at=rng.randint(1, batches * EPOCHS - 1),
    )


def build(run):
    """The data, the model, and a temperature that lies outside the model."""
    x, y = torch.randn(run.samples, 4).double(), torch.randint(3, (run.samples, 2))
    y[torch.rand(y.shape) < 0.4] = -100
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    if run.shared:
        second.weight = first.weight
    norm = nn.BatchNorm1d(WIDTH, eps=0.1) if run.norm else nn.Identity()
    stem = nn.Linear(4, WIDTH).requires_grad_(not run.frozen)
    model = nn.Sequential(stem, norm, nn.Tanh(), first, nn.Tanh(), second).double()
    # A plain optimizer.step() has no hook that could average it.
    temperature = nn.Parameter(torch.ones(()).double(), requires_grad=run.loop != "plain")
    return (x, y), model, temperature


def loss_of(run, logits, y):
    if run.tokens:
        return cross_entropy(logits.reshape(-1, 3), y.flatten())
    return mse_loss(logits, (y > 0).double().repeat(1, 3))


def optimizer_of(model, temperature):
    groups = [{"params": list(model.parameters())}, {"params": [temperature]}]
    return torch.optim.SGD(groups, 0.3, momentum=0.5)


def in_one_process(run):
    """Plain torch, on the batches that a `Loader` under this seed draws."""
    pa.set_seed(run.seed)
    (x, y), model, temperature = build(run)
    order = pa.Loader(torch.arange(run.samples), run.batch_size, shuffle=True)
    epochs = [[order.gather(rows) for rows in order] for _ in range(EPOCHS)]
    optimizer = optimizer_of(model, temperature)
    for batches in epochs:
        for start in range(0, len(batches), run.every):
            group = batches[start : start + run.every]
            logits = torch.cat([model(x[rows]) for rows in group]) * temperature
            loss_of(run, logits, y[torch.cat(group)]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {**model.state_dict(), "temperature": temperature.detach()}


def on_ranks(run, folder, stop=False):
    os.environ["POLYACCEL_PARALLEL"] = run.layout
    pa.set_seed(run.seed)
    data, model, temperature = build(run)
    loader = pa.Loader(data, run.batch_size, shuffle=True)
    model = pa.parallelize(model)
    optimizer, scaler = optimizer_of(model, temperature), pa.LossScaler()
    state = {"model": model, "t": temperature, "optimizer": optimizer, "loader": loader}
    pa.resume(folder, state)
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            region = scaler.accumulate(model, run.every, last=loader.is_last)
            with region if run.every > 1 else contextlib.nullcontext():
                loss, stepped = loss_of(run, model(x) * temperature, y), True
                if run.loop == "plain":
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                elif run.loop == "own weight":
                    scaler.step(loss * loader.weight, optimizer)
                else:
                    stepped = scaler.step(loss, optimizer).stepped
            if stop and stepped and loader.step >= run.kill_at:
                return pa.save_checkpoint(folder, state, step=loader.step)
    return {**pa.full_state_dict(model), "temperature": temperature.detach()}


def main(folder, phase):
    pa.set_backend("torch", "cpu")
    rank, wrong = pa.init_distributed(timeout=120).rank, {}
    for run in map(draw, SEEDS):
        saved = folder / str(run.seed)
        assert saved.exists() == (phase == "finish")
        got, wanted = on_ranks(run, saved), in_one_process(run)
        pa.barrier()
        if phase == "begin":
            on_ranks(run, saved, stop=True)
        gap = max(float((got[key] - wanted[key]).abs().max()) for key in wanted)
        if not gap < 1e-9:
            wrong[str(run)] = gap
    (folder / f"{phase}-{rank}.json").write_text(json.dumps(wrong))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
