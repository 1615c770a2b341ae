"""Four ranks: models that their users shard, ZeRO, and state that differs between the ranks."""

import itertools
import logging
from logging.handlers import BufferingHandler

import torch
from cases import run
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import polyaccel
from polyaccel import PerRank, load_checkpoint, save_checkpoint
from polyaccel.checkpoint.format import reader
from polyaccel.job import group
from polyaccel.job.topology import Topology

polyaccel.set_backend("torch", "cpu")
RANK = polyaccel.init_distributed().rank
LINE = init_device_mesh("cpu", (4,))
GRID = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
LOG = BufferingHandler(1000)
logging.getLogger("polyaccel").addHandler(LOG)


def warnings():
    messages = [record.getMessage() for record in LOG.buffer]
    LOG.flush()
    return messages


def job(layout, seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5), nn.LayerNorm(5))
    if "tensor" in layout:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, GRID["tensor"], plan)
    if mesh := {"fsdp": LINE, "hsdp": GRID, "fsdp x tensor": GRID["data"]}.get(layout):
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return {"optimizer": optimizer, "model": model}


def step(state):
    state["optimizer"].zero_grad()
    (state["model"](torch.eye(3)) - torch.arange(5)).square().mean().backward()
    state["optimizer"].step()
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in state["model"].parameters()]
    return torch.cat([param.detach().flatten() for param in whole])


def chain(path):
    """For each layout, how far it is from unbroken training a step after it resumed."""
    unbroken, errors = job("plain", 0), {}
    step(unbroken)
    save_checkpoint(path, unbroken, step=0)
    layouts = ["fsdp x tensor", "zero", "hsdp", "tensor", "zero", "fsdp", "fsdp x tensor", "plain"]
    for number, layout in enumerate(layouts, 1):
        state = job(layout, number, "meta" if number > 5 else "cpu")
        polyaccel.resume(path, state)
        errors[f"{number} {layout}"] = (step(state) - step(unbroken)).abs().max().item()
        save_checkpoint(path, state, step=number, blocking=number < 5).wait()
    return [errors, warnings()]


def own_shards(path):
    """The bytes that are verified, of 4096, when a model on meta loads with a cast."""
    save_checkpoint(path, fully_shard(nn.Linear(32, 32, bias=False), mesh=LINE))
    model = fully_shard(nn.Linear(32, 32, bias=False, device="meta").double(), mesh=LINE)
    blocks, original = [], reader._Piece.blocks
    reader._Piece.blocks = lambda piece, *a: blocks.append(piece) or original(piece, *a)
    load_checkpoint(path, into=model, cast=True, restore_rng=False)
    reader._Piece.blocks = original
    return sum(piece.nbytes for piece in blocks if piece.shape[1:] == (32,))


def differing(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300))
    model(torch.full((2, 300), float(RANK)))
    state = {"model": model, "step": 3, "own": PerRank(RANK), "stream": {"file": "a", "at": 0}}
    seen = []
    for change in range(4):
        if change == 1:
            state["stream"]["at"] = RANK // 3
        if change == 3:
            model[0].weight.data += 1e-6 * RANK
        save_checkpoint(path, state)
        seen.append(warnings())
    local = torch.full((1,), float(RANK))
    try:
        save_checkpoint(path, {"norm": DTensor.from_local(local, GRID["data"], [Shard(0)])})
    except polyaccel.errors.CheckpointError as error:
        seen.append([str(error)])
    weights = model[0].weight.clone()
    model[0].reset_parameters()
    polyaccel.resume(path, state)
    return [*seen, torch.equal(model[0].weight, weights)]


def random_state(path):
    """Saved by four data ranks, and loaded by two pairs that each share a batch."""
    results, topology = [], group.get_topology
    for per_rank in (False, True):
        polyaccel.set_seed(1, per_rank=per_rank)
        torch.rand(1 + RANK)
        save_checkpoint(path, {"step": 1})
        group.get_topology = lambda: Topology(RANK // 2, 2)
        polyaccel.set_seed(1, per_rank=per_rank)
        load_checkpoint(path, into={"step": 0})
        group.get_topology = topology
        results.append([torch.rand(()).item(), len(warnings())])
    return results


def zero_alone(path):
    """The refusal after a joint save, and the slots that are saved once the script gathers them."""
    state, refusal = job("zero", 0), None
    step(state)
    save_checkpoint(path / "joint", state)
    if RANK == 0:
        try:
            save_checkpoint(path / "alone", state, alone=True)
        except TypeError as error:
            refusal = str(error)
    step(state)
    state["optimizer"].consolidate_state_dict()
    if RANK == 0:
        save_checkpoint(path / "alone", state, alone=True)
        slots = load_checkpoint(path / "alone", alone=True)["optimizer"]["state"]
        return [refusal, [float(each["step"]) for each in slots.values()]]
    return None


def large_shards(path):
    """Whether each loads exactly. A shard of whole rows is read straight from the file."""
    torch.manual_seed(0)
    wholes = {"uneven": torch.rand(101, 300), "3 rows": torch.rand(3, 9000)}
    save_checkpoint(path / "own", wholes)
    if RANK == 0:
        save_file(wholes, path / "other.safetensors")
    polyaccel.barrier()
    layouts = [(LINE, [Shard(0)]), (LINE, [Shard(1)]), (GRID, [Shard(0), Shard(1)])]
    results = []
    for name, layout in itertools.product(("own", "other.safetensors"), layouts):
        state = {key: distribute_tensor(whole * 0, *layout) for key, whole in wholes.items()}
        state = {key: nn.Parameter(tensor) for key, tensor in state.items()}
        load_checkpoint(path / name, into=state)
        results += [torch.equal(state[key].full_tensor(), wholes[key]) for key in wholes]
    return results


run(zero_alone, chain, own_shards, large_shards, differing, random_state)
