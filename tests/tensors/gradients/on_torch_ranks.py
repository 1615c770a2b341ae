"""Run on two ranks. Each check compares with a one-process answer, and is reported by name."""

import copy
import dataclasses
import itertools
import math
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import polyaccel as pa
from benchmarks.launches import as_accelerator
from polyaccel.devices import selection
from tests.tensors.gradients import kit
from tests.tensors.gradients.kit import holding, true_clip, true_norm

pa.set_backend("torch", "cpu")
rank = pa.init_distributed(timeout=120).rank
mesh = init_device_mesh("cpu", (2,))


def problem():
    torch.manual_seed(0)
    # Odd sizes: the shards are uneven, and one rank's share of the last layer is empty.
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    return model, copy.deepcopy(model), torch.randn(20, 4), torch.randn(20, 1) * 3


def mse(model, x, y):
    return torch.nn.functional.mse_loss(model(x), y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def large_batch_step(model, x, y, optimizer=None):
    model.zero_grad()
    mse(model, x, y).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    assert norm > 0.5
    (optimizer or sgd(model)).step()
    return norm


def accumulation():
    for precision in ("fp32", "fp16"):
        model, reference, x, y = problem()
        model, scaler = pa.data_parallel(model), pa.LossScaler(precision)
        for sizes in ([[1, 5, 2, 4], [3, 0, 4, 1]], [[15], [5]], [[20], [0]], [[6], [9, 5]]):
            start = rank * sum(sizes[0])
            *first, last = torch.arange(start, start + sum(sizes[rank])).split(sizes[rank])
            for rows in first:
                with pa.no_sync(model):
                    scaler.backward(mse(model, x[rows], y[rows]), weight=len(rows))
            loss = mse(model, x[last], y[last])
            norm, stepped = scaler.step(loss, sgd(model), clip=0.5, weight=len(last))
            assert stepped
            assert_close(norm, large_batch_step(reference, x, y))
            assert_close([*model.parameters()], [*reference.parameters()])


def accumulate_in_layouts():
    """Fused steps that never read, as on an accelerator, with a weight that one rank has read."""
    backend = pa.get_backend()
    device = dataclasses.replace(backend, row=dataclasses.replace(backend.row, is_host=False))
    wraps = {
        "ddp": pa.data_parallel,
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    }
    for (name, wrap), way in itertools.product(wraps.items(), ("region", "no_sync", "sync")):
        model, reference, x, y = problem()
        model = wrap(model)
        with mock.patch.object(selection, "_current", device):
            scaler = pa.LossScaler("fp16", initial_scale=64)
        # With this eps, the size of the gradients shows in the step.
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1, fused=True)
        theirs = torch.optim.AdamW(reference.parameters(), 0.1, eps=1)
        for factor in (1, math.inf if rank else 1, 1):
            parts = torch.arange(8).split([3, 0, 5]) if rank else torch.arange(8, 20).split(4)
            for rows in parts:
                weight = torch.tensor(len(rows)) if rank else len(rows)
                last = rows is parts[-1]
                region = pa.no_sync(model, way == "no_sync" and not last)
                with scaler.accumulate(model, 3) if way == "region" else region:
                    loss = mse(model, x[rows], y[rows]) * factor
                    if way == "region" or last:
                        result = scaler.step(loss, optimizer, clip=0.5, weight=weight, model=model)
                    else:
                        scaler.backward(loss, weight=weight)
            assert result.stepped == pa.all_reduce(factor == 1, "min"), (name, way)
            if result.stepped:
                assert_close(result.norm, large_batch_step(reference, x, y, theirs))
        assert scaler.loss_scale == 32
        assert_close(model(x), reference(x))


def sharded_gan():
    (g, their_g, x, _), (d, their_d, _, _) = problem(), problem()
    scaler, optimizers = pa.LossScaler(), [sgd(fully_shard(net, mesh=mesh)) for net in (d, g)]
    for _ in range(2):
        for turn, theirs in enumerate((their_d, their_g)):

            def loss(g, d, turn=turn):
                fake = g(x).expand(-1, 4)
                return d(fake).mean() if turn else d(fake.detach() + x).square().mean()

            scaler.step(loss(g, d), optimizers[turn])
            theirs.zero_grad()
            loss(their_g, their_d).backward()
            sgd(theirs).step()
    assert_close([g(x), d(x)], [their_g(x), their_d(x)])


def overflow():
    # No DDP here, which would spread the infinity by itself.
    model, before, x, y = problem()
    scaler = pa.LossScaler("fp16", average=False)
    norm, stepped = scaler.step(mse(model, x, y) * (math.inf if rank else 1), sgd(model))
    assert bool(norm.isfinite()) == (rank == 0) and not stepped and scaler.loss_scale == 2**15
    assert_close([*model.parameters()], [*before.parameters()], rtol=0, atol=0)
    assert scaler.step(mse(model, x, y), sgd(model)).stepped
    assert not scaler.unscale([torch.tensor([1.0 if rank else math.nan])]).finite
    assert scaler.loss_scale == 2**14


def fsdp2():
    cases = [("norm", 2), ("norm", 1), ("norm", 3), ("norm", math.inf)]
    for mode, p in [*cases, ("tensor_norm", 2), ("value", 2), ("agc", 2)]:
        model, reference, x, y = problem()
        fully_shard(model, mesh=mesh)
        mse(model, x[rank::2], y[rank::2]).backward()
        mse(reference, x, y).backward()
        grads, norm = pa.clip_grad(model, 0.1, mode=mode, norm_type=p)
        expected, expected_norm = pa.clip_grad(reference, 0.1, mode=mode, norm_type=p)
        assert type(norm) is torch.Tensor
        assert_close(norm, expected_norm)
        assert_close([each.grad.full_tensor() for each in model.parameters()], expected)
    if rank:
        grads[0].to_local()[0, 0] = math.nan
    assert not pa.all_finite(model) and pa.find_nonfinite(model) == ["0.weight"]

    model, reference, x, y = problem()
    fully_shard(model, mesh=mesh)
    optimizer = sgd(model)
    still = torch.optim.SGD(model.parameters(), 0)
    mask = torch.full((20, 1), float(rank))  # Rank 0's mean is over nothing.
    loss = ((model(x) - y).square() * mask).sum() / mask.sum()
    masked, _ = pa.LossScaler().step(loss, still, weight=20 * rank)
    loss = mse(model, x[rank::2], y[rank::2])
    norm, _ = pa.LossScaler("fp16").step(loss, optimizer, clip=0.5)
    assert_close(masked, norm)
    assert_close(norm, large_batch_step(reference, x, y))
    assert_close([each.full_tensor() for each in model.parameters()], [*reference.parameters()])


def dtensor():
    for size, dtype in ((1.0, torch.float32), (1e25, torch.float32), (1e200, torch.float64)):
        torch.manual_seed(0)
        base = torch.randn(3, 5, dtype=torch.float64)
        whole = (base * size).to(dtype)
        grads = [
            distribute_tensor(whole, mesh, [Shard(1)]),
            distribute_tensor(whole, mesh, [Replicate()]),
            DTensor.from_local(whole * (0.25 + 0.5 * rank), mesh, [Partial()]),
            whole,
        ]
        clipped, norm = pa.clip_grad(grads, 1.0)
        assert_close(norm, (2 * base.norm() * size).to(dtype))
        assert clipped[0].placements == (Shard(1),)
        for each in (*(grad.full_tensor() for grad in clipped[:3]), clipped[3]):
            assert_close(each, (base / base.norm() / 2).to(dtype))


def several_meshes():
    """Gradients split alike, and on two meshes beside a plain one, with and without float64.

    With `lacks` None they take the CPU's own path.
    """
    torch.manual_seed(0)
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("outer", "inner"))
    alike = [(mesh, [Shard(0)]), (mesh, [Shard(1)])]
    mixed = [*alike, (grid, [Shard(0), Shard(1)]), (grid["inner"], [Replicate()]), None]
    on_rank_0 = [alike[0]] * 2
    cases = itertools.product(
        (alike, mixed, on_rank_0), (None, (), ("float64",)), (1, 2, math.inf), (1e-30, 10, 1e25)
    )
    for layouts, lacks, p, size in cases:
        wholes = [torch.randn(1, 5) * size for _ in layouts]
        wholes[1] = wholes[1].bfloat16()
        grads = [
            distribute_tensor(whole.clone(), *layout) if layout else whole.clone()
            for whole, layout in zip(wholes, layouts, strict=True)
        ]
        with nullcontext() if lacks is None else as_accelerator(lacks=lacks, amp_kernels=not lacks):
            norm = pa.clip_grad(holding(grads), 1.0, norm_type=p).norm
        assert math.isclose(norm, true_norm(wholes, p), rel_tol=1e-5)
        for grad, right in zip(grads, true_clip(wholes, 1.0, p=p), strict=True):
            kit.assert_close(grad.full_tensor() if isinstance(grad, DTensor) else grad, right)


def own_clip():
    model, reference, x, y = problem()
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    optimizer = sgd(model)
    loss = mse(model, x[rank::2], y[rank::2])
    norm, _ = pa.LossScaler("fp16").step(loss, optimizer, clip=0.5, model=model)
    assert_close(norm, large_batch_step(reference, x, y))
    mse(model, x[rank::2], y[rank::2]).backward()
    assert_close(pa.clip_grad(model, 0.5).norm, large_batch_step(reference, x, y))
    assert_close(pa.grad_norm(model), torch.tensor(0.5))


for check in (
    accumulation,
    overflow,
    fsdp2,
    dtensor,
    own_clip,
    accumulate_in_layouts,
    sharded_gan,
    several_meshes,
):
    check()
    Path(sys.argv[1], f"{check.__name__}.{rank}").touch()
