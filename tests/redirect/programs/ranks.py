"""What CUDA programs do on two ranks. Each answer is checked against one process on the CPU."""

import os

import cases
import torch
import torch.distributed as dist
from cases import is_on_device
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK = int(os.environ["LOCAL_RANK"])
X = torch.linspace(-1, 1, 32).reshape(8, 4).sin()
OWN = slice(4 * RANK, 4 * RANK + 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def case_each_rank_has_its_gpu():
    assert torch.cuda.device_count() == 2 and torch.cuda.current_device() == RANK
    x = X.cuda()
    assert x.device == torch.device("cuda", RANK) and x.get_device() == RANK
    assert is_on_device(x, X.to(RANK), X.to(torch.device(RANK)), X.to(f"cuda:{RANK}"))
    assert dist.is_nccl_available() and dist.get_backend() == dist.Backend.NCCL


def case_collectives():
    total = torch.tensor([RANK + 1, 0.5], dtype=torch.float64, device="cuda")
    dist.barrier(device_ids=[RANK])
    dist.all_reduce(total, group=dist.new_group([0, 1], backend="nccl"))
    assert total.tolist() == [3, 1]
    for value, expected in ((float(RANK), 0.5), (5 * RANK, 2)):
        mean = torch.tensor(value).cuda()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        assert mean.item() == expected
    names, sent = [None, None], [RANK]
    dist.all_gather_object(names, f"rank {RANK}")
    dist.broadcast_object_list(sent, src=1, device=torch.device("cuda"))
    assert (names, sent) == (["rank 0", "rank 1"], [1])


def case_gloo_carries_both_kinds_of_tensor():
    group = dist.new_group(backend="gloo")
    for tensor in (torch.ones(1), torch.ones(1).cuda()):
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == 2
    assert dist.get_backend(group) == "gloo"
    dist.monitored_barrier(group)


def case_both_ranks_send_first():
    sent, received = torch.tensor([RANK]).cuda(), torch.tensor([9]).cuda()
    steps = [dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
    for work in dist.batch_isend_irecv(steps):
        work.wait()
    assert received.item() == 1 - RANK


def case_ddp_with_sync_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network()).cuda(RANK)
    model = DistributedDataParallel(model, device_ids=[RANK], output_device=RANK)
    whole = network()
    model(X[OWN]).square().mean().backward()  # DDP moves its inputs.
    whole(X).square().mean().backward()
    assert is_on_device(*model.parameters())
    assert_close(model.module[0].weight.grad.cpu(), whole[0].weight.grad)
    assert_close(model.module[1].running_var.cpu(), whole[1].running_var)


def case_compiled_ddp():
    model, whole = network()[:2].cuda(), network()[:2]
    compiled = torch.compile(DistributedDataParallel(model, [RANK]), backend="aot_eager")
    for module, x in [(compiled, X.cuda()), (whole, X)] * 2:
        module(x).sin().sum().backward()
    assert_close(model[1].weight.grad.cpu(), whole[1].weight.grad)


def case_ddp_with_unused_parameters():
    model = network()[0].cuda()
    model.unused = nn.Parameter(torch.ones(1).cuda())
    wrapped = DistributedDataParallel(model, [RANK], find_unused_parameters=True)
    wrapped(X[OWN]).sum().backward()
    assert model.unused.grad is None and model.bias.grad.tolist() == [4] * 8


def case_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, whole = network()[0], network()[0]
    fully_shard(model.cuda(), mesh=init_device_mesh("cuda", (2,)))
    model(X[OWN].cuda()).square().mean().backward()
    whole(X).square().mean().backward()
    assert is_on_device(model.weight)
    assert_close(model.weight.grad.full_tensor().cpu(), whole.weight.grad)


def case_polyaccel_joins_the_programs_group():
    import polyaccel as pa

    assert (pa.get_rank(), pa.all_reduce(torch.ones(1).cuda()).item()) == (RANK, 2)
    assert pa.get_device() == X.cuda().device


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    cases.run(globals())
    dist.destroy_process_group()
