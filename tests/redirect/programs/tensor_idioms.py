"""What CUDA programs do with tensors, precision and random draws. idioms.py runs these first."""

import copy
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from cases import KIND, is_on_device
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

HAS_FLOAT64 = KIND == "cpu"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


X = torch.linspace(-1, 1, 32).reshape(8, 4).sin()


def case_a_program_that_chose_the_cpu_stays_on_its_cpu_path():
    assert torch.cuda.is_available()
    assert torch.device("cpu").type != "cuda" and not X.is_cuda


def case_moves():
    moved = [
        X.cuda(),
        X.cuda(0),
        X.cuda(None, non_blocking=True),
        X.cuda(device=torch.device("cuda")),
        X.cuda(np.int64(0)),
        X.to("cuda"),
        X.to("cuda:0", non_blocking=True),
        X.to(0),
        X.to(device=0),
        X.to(torch.device(0)),
        X.to(torch.device("cuda", 0), torch.float32),
        X.to(torch.cuda.current_device()),
        X.cuda(X.cuda().get_device()),
        X.to(X.cuda().device.type),
        X.to(str(X.cuda().device)),
        X.type_as(X.cuda()),
        torch.autograd.Variable(X).cuda(),
    ]
    assert is_on_device(*moved)
    assert all(torch.equal(each.cpu(), X) for each in moved)
    assert X[None, None].cuda(memory_format=torch.channels_last).shape == (1, 1, 8, 4)


def case_modules():
    models = [network().cuda(), network().to("cuda"), network().to(0), network().cuda(0)]
    models += [network().to(device="cuda:0", dtype=torch.float32), copy.deepcopy(models[0])]
    for model in models:
        assert is_on_device(*model.parameters(), *model.buffers())
        assert_close(model(X.cuda()).cpu(), network()(X))
    assert is_on_device(*nn.Linear(2, 2, device="cuda").parameters())
    assert is_on_device(*nn.Linear(2, 2, device="meta").to_empty(device="cuda").parameters())
    lazy = nn.LazyLinear(3).cuda()
    assert is_on_device(lazy(X.cuda()), lazy.weight)


def case_factories():
    made = [
        torch.zeros(2, device="cuda"),
        torch.arange(3, device=0),
        torch.tensor([1.0], device=torch.device("cuda"), requires_grad=True),
        torch.as_tensor(X, device="cuda"),
        torch.asarray([1], device="cuda"),
        torch.randint(3, (2,), device="cuda"),
        torch.normal(0.0, 1.0, (2,), device="cuda"),
        torch.ones_like(X, device="cuda"),
        torch.fft.fftfreq(4, device="cuda"),
        X.new_zeros(2, device="cuda"),
        X.new_tensor([1], device="cuda"),
        X.cuda().new(2, 3).zero_(),
        X.cuda().new([1, 2]),
    ]
    assert is_on_device(*made)
    assert made[2].is_leaf and made[2].requires_grad


def case_default_device():
    with torch.device("cuda"):
        assert is_on_device(torch.ones(1), torch.tensor([1]), nn.Linear(1, 1).weight)
    torch.set_default_device("cuda")
    try:
        assert is_on_device(torch.randn(1)) and torch.get_default_device().type == "cuda"
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu


def case_tests_of_place_agree_with_is_available():
    x = X.cuda()
    assert x.is_cuda and nn.Parameter(x).is_cuda and x.get_device() == 0
    assert x.device.type == "cuda" and x.device.type == KIND
    assert (x.device.type != "cuda") is False
    assert x.device.type in ("cuda", "mps") and x.device.type in {"cuda", "mps"}
    assert x.device == torch.device("cuda:0") and torch.device("cuda:0") == x.device
    assert (x.device != torch.device("cuda", 0)) is False
    assert "cuda" in str(x.device) and str(x.device).startswith("cuda")
    assert str(x.device).split(":") == ["cuda", "0"] and str(x.device)[:4] == "cuda"
    assert str(x.device.type).lower() == "cuda" == x.type().split(".")[1]
    assert x.type() == "torch.cuda.FloatTensor" and isinstance(x, torch.cuda.FloatTensor)
    assert not isinstance(x, torch.cuda.LongTensor)
    assert not torch.empty(1, device="meta").is_cuda
    if KIND != "cpu":
        assert not X.is_cuda and X.device.type != "cuda" and X.device != torch.device("cuda:0")


def case_libraries_hear_the_truth():
    library = {"__name__": "installed", "__file__": "/lib/site-packages/installed.py"}
    heard = eval(
        "torch.cuda.is_available(), torch.cuda.device_count(), x.is_cuda, x.device.type == 'cuda'",
        {**library, "torch": torch, "x": X.cuda()},
    )
    assert heard == (False, 0, False, False)
    handed = {**library, "kind": X.cuda().device.type}
    assert eval("kind == 'cuda', kind != 'cuda', str(kind)", handed) == (False, True, KIND)


def case_legacy_types():
    made = [
        torch.cuda.FloatTensor(2, 3),
        torch.cuda.FloatTensor(np.ones((2, 3))),
        torch.cuda.FloatTensor(size=X.size()),
        torch.cuda.LongTensor([1, 2]),
        X.type(torch.cuda.HalfTensor),
        X.type("torch.cuda.LongTensor"),
        X.type(X.cuda().half().type()),
        network().type(torch.cuda.FloatTensor)[0].weight,
    ]
    assert is_on_device(*made)
    names = "float32 float32 float32 int64 float16 int64 float16 float32"
    assert [each.dtype for each in made] == [getattr(torch, name) for name in names.split()]
    assert made[0].shape == (2, 3) and made[1].sum() == 6
    assert X.cuda().type(torch.FloatTensor).is_cpu


def case_default_tensor_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        made = [torch.Tensor([1, 2]), torch.Tensor(np.ones(2)), torch.Tensor(2), torch.ones(2)]
        thread = threading.Thread(target=lambda: made.append(torch.linspace(0, 1, 3)))
        thread.start()
        thread.join()
        model = nn.Linear(2, 1)
        model(made[0]).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        assert len(made) == 5 and is_on_device(*made, model.weight, torch.normal(0, 1, (2,)))
        assert torch.normal(0, X.abs()).is_cpu and torch.ones(1, out=torch.FloatTensor(1)).is_cpu
        assert torch.from_numpy(np.ones(1)).is_cpu and torch.FloatTensor([1]).is_cpu
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.Tensor([1]).is_cpu and torch.ones(1).is_cpu


def case_float64():
    made = [
        torch.tensor([3, 2.5], dtype=torch.float64, device="cuda"),
        torch.from_numpy(np.array([3, 2.5])).cuda(),
        torch.tensor(np.array([3, 2.5]), device="cuda"),
        torch.tensor([3, 2.5]).cuda().double(),
        torch.tensor([3, 2.5]).cuda().to(torch.float64),
        torch.cuda.DoubleTensor([3, 2.5]),
        torch.as_tensor(torch.tensor([3, 2.5]).cuda(), dtype=torch.float64),
        torch.zeros(2, dtype=float, device="cuda") + torch.tensor([3, 2.5]).cuda(),
        torch.tensor([[3, 2.5]]).cuda().sum(0, dtype=torch.float64),
        torch.cumsum(torch.tensor([3, -0.5]).cuda(), 0, dtype=torch.float64),
        torch.tensor([6, 5]).cuda() * torch.tensor(np.float64(0.5)),
    ]
    assert is_on_device(*made) and all(each.tolist() == [3, 2.5] for each in made)
    assert {each.dtype for each in made} == {torch.float64 if HAS_FLOAT64 else torch.float32}
    assert made[0].cpu().double().dtype is torch.float64
    assert made[0].to("cpu", torch.float64).dtype is torch.float64


def case_training_in_float64_is_refused_where_there_is_none():
    if HAS_FLOAT64:
        assert network().double().cuda()[0].weight.dtype is torch.float64
        return
    for move in (lambda: network().double().cuda(), lambda: network().cuda().double()):
        with pytest.raises(NotImplementedError, match=r"idioms.py:\d+: A parameter in .*float64"):
            move()


def case_ops_that_need_more_than_the_devices_kernel():
    counts = torch.histc(torch.tensor([0, 2, 2]).cuda(), bins=3, min=0, max=2)
    assert is_on_device(counts) and counts.dtype is torch.int64 and counts.tolist() == [1, 0, 2]
    square = X[:4] + torch.eye(4)
    assert_close(torch.linalg.pinv(square.cuda()).cpu(), square.inverse())
    assert torch.linalg.matrix_rank(torch.ones(3, 3).cuda()).item() == 1


def case_sparse_tensors():
    old = torch.sparse.FloatTensor(torch.tensor([[0], [1]]), torch.tensor([2.0]), (1, 8))
    assert_close(torch.spmm(old.cuda(), X.cuda()).cpu(), 2 * X[1:2])
    parts = torch.tensor([[0], [1]]).cuda(), torch.tensor([2.0]).cuda(), torch.Size([1, 8])
    for made in (torch.cuda.sparse.FloatTensor(*parts), torch.sparse.FloatTensor(*parts)):
        assert is_on_device(made) and torch.equal(made.cpu().to_dense(), old.to_dense())


def case_pinned_memory():
    pinned = X.pin_memory()
    assert torch.equal(pinned, X) and pinned.data_ptr() != X.data_ptr()
    assert torch.zeros(2, pin_memory=True).is_cpu
    for workers in (0, 1):
        loader = torch.utils.data.DataLoader(X, 8, pin_memory=True, num_workers=workers)
        assert torch.equal(next(iter(loader)).cuda(non_blocking=True).cpu(), X)


def case_tensors_that_go_to_another_process():
    loader = torch.utils.data.DataLoader(
        X, 8, num_workers=1, collate_fn=lambda rows: torch.stack(rows).cuda(), timeout=60
    )
    (batch,) = loader
    assert is_on_device(batch) and torch.equal(batch.cpu(), X)
    if KIND != "cpu":
        with pytest.raises(NotImplementedError, match=r"idioms.py:\d+: Sharing a tensor"):
            ForkingPickler.dumps(nn.Parameter(batch))


def case_autocast():
    model, x = nn.Linear(4, 2).cuda(), X.cuda()
    for region, dtype in (
        (torch.autocast("cuda"), torch.float16),
        (torch.cuda.amp.autocast(), torch.float16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (torch.autocast(x.device.type), torch.float16),
        (torch.cuda.amp.autocast(False), torch.float32),
    ):
        with region:
            assert model(x).dtype is dtype
            assert torch.is_autocast_enabled() == (dtype is not torch.float32)
            assert not torch.is_autocast_enabled() or torch.get_autocast_gpu_dtype() is dtype


def case_autocast_by_its_switches():
    torch.set_autocast_gpu_dtype(torch.bfloat16)
    torch.set_autocast_enabled(True)
    try:
        assert (X.cuda() @ X.cuda().T).dtype is torch.bfloat16
        torch.set_autocast_dtype("cuda", torch.float16)
        assert (X.cuda() @ X.cuda().T).dtype is torch.float16
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (X.cuda() @ X.cuda().T).dtype is torch.float32


def case_custom_function_under_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x.T

    with torch.autocast("cuda"):
        assert Square.apply(X.cuda().half()).dtype is torch.float32


def case_loss_scaling():
    for scaler in (
        torch.cuda.amp.GradScaler(8.0),
        torch.amp.GradScaler("cuda", init_scale=8.0),
        torch.amp.GradScaler(X.cuda().device.type, init_scale=8.0),
    ):
        weight = nn.Parameter(torch.ones(1).cuda())
        optimizer = torch.optim.SGD([weight], lr=0.25)
        for factor in (float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert isinstance(scaler, torch.amp.GradScaler)
        assert (scaler.get_scale(), weight.item()) == (4.0, 0.75)


def case_training_gives_the_cpus_numbers():
    def train(device):
        model = network().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True, eps=1e-3)
        for _ in range(3):
            x = X.clone().to(device).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            optimizer.zero_grad()
            slope.square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model.cpu().state_dict()

    assert_close(train("cuda"), train("cpu"))


def case_threads_and_backward():
    made = []

    def block(x):
        made.append(torch.ones(1, device="cuda"))
        return (x * made[-1]).sin()

    x = X.clone().cuda().requires_grad_()
    x.register_hook(lambda grad: made.append(torch.zeros(1).cuda()))
    thread = threading.Thread(target=checkpoint(block, x, use_reentrant=True).sum().backward)
    thread.start()
    thread.join()
    assert len(made) == 3 and is_on_device(*made)
    assert_close(x.grad.cpu(), X.cos())


def case_random_state():
    def draw():
        return torch.rand(3, device="cuda").tolist()

    torch.cuda.manual_seed_all(5)
    first, state, states = draw(), torch.cuda.get_rng_state(), torch.cuda.get_rng_state_all()
    second = draw()
    torch.cuda.set_rng_state(state)
    assert draw() == second != first
    torch.cuda.random.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[0], device_type="cuda"):
        draw()
    with torch.random.fork_rng():
        draw()
    with torch.random.fork_rng(devices=[torch.device("cuda")]):
        draw()
    assert draw() == second
    torch.cuda.manual_seed(5)
    assert draw() == first


def case_recomputation_repeats_the_random_draws():
    for is_reentrant in (True, False):
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(nn.Dropout(), x, use_reentrant=is_reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)
    # As reversible layers do it.
    saved = get_device_states(x) if torch.cuda._initialized else ([], [])
    with torch.random.fork_rng(devices=[]):
        first = nn.Dropout()(x)
    with torch.random.fork_rng(devices=saved[0]):
        set_device_states(*saved)
        assert torch.equal(nn.Dropout()(x), first)


def case_generators():
    generators = [torch.Generator("cuda"), torch.Generator(device=torch.device("cuda:0"))]
    draws = [torch.randn(3, generator=g.manual_seed(1), device="cuda") for g in generators]
    assert is_on_device(*draws, *generators) and torch.equal(*draws)
    assert isinstance(generators[0], torch.Generator)
