"""Checks that the simulated device has what a real one has, and the gaps that it is asked for."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polyaccel as pa
from polyaccel_simnpu.settings import read_settings

DEVICE = "simnpu:0"


@pytest.fixture(scope="module", autouse=True)
def selected():
    pa.set_backend("torch", "simnpu")


@pytest.fixture
def change(monkeypatch):
    return lambda name, value: monkeypatch.setattr(torch.simnpu.settings, name, value)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x % 2,
        lambda x: 7 % x,
        lambda x: x.long() & 1,
        lambda x: x.long() << 2,
        lambda x: x.clone().fmod_(2.5),
        lambda x: torch.copysign(x, -1),
        lambda x: torch.xlogy(x, 2),
        lambda x: x.long() % 2.5,
        lambda x: torch.autograd.grad(x.requires_grad_().sgn().sum(), x)[0],
    ],
)
def test_an_op_with_a_number_gives_the_hosts_result(op):
    got = op(torch.arange(1.0, 6.0, device=DEVICE))
    assert str(got.device) == DEVICE
    torch.testing.assert_close(got.cpu(), op(torch.arange(1.0, 6.0)))


def test_a_generator_belongs_to_its_device():
    generator = torch.Generator(DEVICE).manual_seed(3)
    twins = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    default = torch.simnpu.get_rng_state()
    first, *others = (torch.randn(4, device=DEVICE, generator=g) for g in (generator, *twins))
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(torch.simnpu.get_rng_state(), default)
    assert (str(generator.device), str(torch.Generator().device)) == (DEVICE, "cpu")
    assert all(isinstance(g, torch.Generator) for g in (generator, torch.default_generator))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(4, device=DEVICE, generator=torch.Generator())


def test_torch_accelerator_reports_its_memory():
    accelerator = torch.accelerator
    gc.collect()
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    torch.empty(1000, device=DEVICE)
    accelerator.synchronize()
    accelerator.empty_cache()
    assert accelerator.max_memory_allocated() == before + 4000
    assert accelerator.get_memory_info() == (32 * 2**30 - before, 32 * 2**30)


def test_it_runs_out_of_memory_and_recovers(change):
    gc.collect()
    change("capacity", torch.simnpu.memory_allocated() + 6000)
    held = torch.empty(1000, device=DEVICE)
    for size in (1000, 2**50):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, device=DEVICE)
    del held
    assert torch.ones(1000, device=DEVICE).sum() == 1000


def test_an_error_in_a_backward_hook_is_raised():
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    weight.register_hook(lambda grad: {}["in the hook"])
    with pytest.raises(KeyError, match="in the hook"):
        (2 * weight).sum().backward()


def test_pinned_tensors_and_raw_storages_say_where_they_are():
    x = torch.ones(2)
    assert (x.is_pinned(), x.pin_memory().is_pinned()) == (False, True)
    storage = x.untyped_storage().to(device=torch.device(DEVICE))
    assert torch.empty(0, device=DEVICE).set_(storage).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("sparse", "make"),
    [
        (True, lambda parameters: torch.optim.SGD(parameters, 0.1)),
        (True, lambda parameters: torch.optim.SparseAdam(parameters, 0.1)),
        (False, lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True)),
    ],
)
def test_a_graph_network_trains_as_on_the_host(sparse, make):
    weights = []
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        table, edges = nn.Embedding(5, 2, sparse=sparse).to(device), torch.rand(3, 3).triu()
        optimizer, rows = make(table.parameters()), torch.tensor([0, 3, 3], device=device)
        for _ in range(2):
            torch.spmm(edges.to_sparse().to(device), table(rows)).square().sum().backward()
            optimizer.step()
        weights.append(table.weight.cpu())
    torch.testing.assert_close(*weights)


def _normed(x, w):
    mean, variance = x.new_zeros(6), x.new_ones(6)
    normed = F.batch_norm(x, mean, variance, w[0, :, 0, 0], training=True)
    return normed + (mean * variance).view(6, 1, 1)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, w: x.flatten(1) @ x.flatten(1).T,
        lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], stride=2),
        lambda x, w: F.conv2d(x, w[:, :3], groups=2),
        lambda x, w: x.sum((0, 2)),
        lambda x, w: x.cumsum(-1),
        lambda x, w: x.softmax(1),
        lambda x, w: F.layer_norm(x, (8, 8)),
        lambda x, w: F.group_norm(x, 2, w[0, :, 0, 0]),
        _normed,
        lambda x, w: x.tanh(),
    ],
)
def test_its_own_rounding_is_right_but_not_the_hosts(op, change):
    def run(device, dtype):
        torch.manual_seed(0)
        x, w = torch.randn(4, 6, 8, 8), torch.randn(4, 6, 3, 3)
        x, w = (t.to(device, dtype).requires_grad_() for t in (x, w))
        out = op(x, w)
        out.backward(torch.randn(out.shape).to(out))
        return torch.cat([t.cpu().flatten() for t in (out, x.grad, w.grad) if t is not None])

    exact, host = run("cpu", torch.float64), run("cpu", torch.float32)
    assert torch.equal(run(DEVICE, torch.float32), host)
    change("own_rounding", True)
    own = run(DEVICE, torch.float32)
    assert not torch.equal(own, host)
    assert (own - exact).abs().max() < 2e-6 * exact.abs().max()


def test_its_own_choice_among_ties_is_the_last(change):
    change("own_rounding", True)
    x = torch.tensor([1.0, 3.0, 3.0, 0.0], device=DEVICE)
    assert (x.argmax().item(), x.max(0).indices.item()) == (2, 2)
    assert x.sort().indices.tolist() == [3, 0, 2, 1]
    assert x.sort(stable=True).indices.tolist() == [3, 0, 1, 2]


def test_its_dtypes_can_be_switched(change):
    change("lacks", {"int64"})
    assert torch.ones(2, device=DEVICE).double().dtype is torch.float64
    labels, logits = torch.tensor([0, 1]), torch.eye(2)
    for overflow in (lambda: (labels << 31).to(DEVICE), lambda: labels.to(DEVICE) * 2**31):
        with pytest.raises(OverflowError, match="int64"):
            overflow()
    loss = F.cross_entropy(logits.to(DEVICE), labels.to(DEVICE, torch.int32))
    assert loss.item() == F.cross_entropy(logits, labels).item()


@pytest.mark.parametrize(("text", "size"), [("24MB", 24 * 2**20), (" 1.5 gib", 3 * 2**29)])
def test_its_capacity_is_read_as_people_write_it(text, size, monkeypatch):
    monkeypatch.setenv("SIMNPU_MEMORY", text)
    assert read_settings().capacity == size


@pytest.mark.parametrize("name", ["SIMNPU_MEMORY", "SIMNPU_LACKS", "SIMNPU_ROUNDING"])
def test_a_bad_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "plenty")
    with pytest.raises(ValueError, match=name):
        read_settings()
