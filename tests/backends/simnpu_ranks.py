"""torch's own synced batch norm and differentiable gather, on two simulated devices."""

import pytest
import torch
from torch import nn
from torch.distributed.nn.functional import all_gather

import polyaccel as pa

pa.set_backend("torch", "simnpu")
pa.init_distributed()
rank, device = torch.distributed.get_rank(), pa.get_device()
torch.manual_seed(0)
whole, target = torch.randn(5, 3, 2, requires_grad=True), torch.randn(5, 3, 2)
plain, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).to(device)
(wanted := plain(whole)).backward(target)

mine = slice(0, 3) if rank == 0 else slice(3, 5)
part = whole.detach()[mine].to(device).requires_grad_()
(got := synced(part)).backward(target[mine].to(device))
torch.distributed.all_reduce(synced.weight.grad)
torch.testing.assert_close(
    [t.cpu() for t in (got, part.grad, synced.weight.grad, synced.running_var)],
    [wanted[mine], whole.grad[mine], plain.weight.grad, plain.running_var],
)

x = torch.ones(2, device=device, requires_grad=True)
(torch.cat(all_gather(x)) * torch.arange(4, device=device)).sum().backward()
assert x.grad.tolist() == [[0, 2], [4, 6]][rank]

count = torch.ones(1)
with pytest.raises(RuntimeError, match="device type cpu"):
    torch.distributed.all_reduce(count)
both = torch.distributed.new_group(backend="cpu:gloo,simnpu:simccl")
torch.distributed.all_reduce(count, group=both)
assert count.item() == 2

branches = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(3)]).to(device)
branches.forward = lambda x: branches[rank](x)
wrapped = nn.parallel.DistributedDataParallel(branches, find_unused_parameters=True)
wrapped(torch.ones(1, device=device)).backward()
assert [branch.weight.grad for branch in branches] == [0.5, 0.5, None]
print("checked")
