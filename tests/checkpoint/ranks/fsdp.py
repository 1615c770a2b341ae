"""FSDP2 and DTensor: two ranks save, and any other number loads."""

import torch
from cases import FOLDER, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.save import writing

polyaccel.set_backend("torch", "cpu")
WORLD = polyaccel.init_distributed()
MESH = init_device_mesh("cpu", (WORLD.size,))
GRID = torch.arange(35.0).reshape(5, 7)
writing._VISIBLE_WITHIN = 0.1


def job(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))  # Uneven and empty shards.
    fully_shard(model[0], mesh=MESH)
    fully_shard(model, mesh=MESH)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.eye(3)).square().mean().backward()
    state["optimizer"].step()
    return [param.full_tensor().tolist() for param in state["model"].parameters()]


def saved(path):
    state = job(0)
    before = step(state)
    save_checkpoint(path, state, blocking=False)
    return [before, step(state)]


def resumed(path):
    return step(load_checkpoint(FOLDER / "saved", into=job(1)))


def grids(path):
    if WORLD.size == 2:
        placed = [distribute_tensor(GRID, MESH, [p]) for p in (Shard(1), Replicate(), Shard(0))]
        save_checkpoint(path, placed)
    blanks = [distribute_tensor(GRID * 0, MESH, [p]) for p in (Shard(0), Shard(1), Replicate())]
    loaded = load_checkpoint(path, into=blanks)
    assert [t.placements for t in loaded] == [t.placements for t in blanks]
    blank = distribute_tensor(GRID.T * 0, MESH, [Shard(0)])
    mapping = {"0": ("t", (1, 0))}
    turned = load_checkpoint(path, into={"t": blank}, mapping=mapping)["t"].full_tensor().T
    return [torch.equal(t, GRID) for t in (*(t.full_tensor() for t in loaded), turned)]


def apart(path):
    save_checkpoint(path / f"host{WORLD.rank}", job(0))


def partial_sum(path):
    save_checkpoint(path, {"sum": DTensor.from_local(GRID, MESH, [Partial()])})


def wrapped(path):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    save_checkpoint(path, model)
    load_checkpoint(path, into=model)
    return list(load_checkpoint(path))


run(*[saved, apart, partial_sum, wrapped] * (WORLD.size == 2), resumed, grids)
