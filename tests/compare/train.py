"""A training script whose device has a cheap GELU. Its argument says how it is written."""

import sys
import warnings

import torch

import polyaccel as pa

STYLE = sys.argv[1]


def spoil():
    warnings.simplefilter("ignore")
    library = torch.library.Library("aten", "IMPL")
    library.impl("gelu", lambda x, approximate="none": x * (1.702 * x).sigmoid(), "PrivateUse1")
    return library


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))


def for_cuda(rank):
    model = network().cuda()
    library = spoil()  # noqa: F841
    model(torch.ones(4, 8, device="cuda")).sum().backward()


def with_polyaccel():
    pa.set_backend("torch")
    library = spoil() if pa.get_rank() == pa.get_world_size() - 1 else None  # noqa: F841
    model = pa.parallelize(network())
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.1), pa.LossScaler()
    x = pa.to_device(torch.randn(4, 8))
    for step in range(1000):
        loss = model(x).square().mean()
        scaler.step(loss, optimizer)
        print("step", step, loss.item())


if __name__ == "__main__":
    if STYLE == "cuda":
        torch.multiprocessing.spawn(for_cuda)
    elif STYLE == "polyaccel":
        with_polyaccel()
    else:
        print(torch.ones(2).sum())
        sys.exit(int(STYLE))
