"""Checks of the simulated device. It stays in its process for good, so they run in their own."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polyaccel as pa

DEVICE = "simnpu:0"


@pytest.fixture(scope="module", autouse=True)
def loaded_late():
    from polyaccel_simnpu import SIMNPU

    assert pa.set_backend("torch").kind != "simnpu"
    assert not hasattr(torch, "simnpu")
    torch.ones(1, requires_grad=True).sum().backward()
    torch.manual_seed(41)
    SIMNPU.load()
    return torch.simnpu.get_rng_state()


@pytest.mark.parametrize(
    "forgetful",
    [
        lambda x: x + torch.ones(2, 2),
        lambda x: nn.Linear(2, 2)(x),
        lambda x: torch.cat([x, torch.ones(2, 2)]),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1])),
        lambda x: torch.ones(4)[x.long()],
        lambda x: torch.tensor(0.0).add_(x.sum()),
    ],
)
def test_a_cpu_operand_is_refused(forgetful):
    with pytest.raises(RuntimeError, match="device"):
        forgetful(torch.ones(2, 2, device=DEVICE))


def test_cpu_scalars_and_indices_are_taken_as_on_a_gpu():
    x = torch.arange(4.0, device=DEVICE) * torch.tensor(2.0)
    x[torch.tensor([0])] = 9
    assert x[torch.tensor([0, 3])].tolist() == [9, 6]


def test_numpy_float64_and_a_second_index_are_refused():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(TypeError, match="simnpu"):
        x.numpy()
    for widen in (x.double, lambda: torch.ones(2, dtype=torch.float64).to(DEVICE)):
        with pytest.raises(TypeError, match="float64"):
            widen()
    with pytest.raises(RuntimeError, match="only simnpu:0"):
        torch.ones(2, device="simnpu:1")


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (3, 2, 8)),
        (lambda: nn.LSTM(4, 5), (3, 2, 4)),
        (lambda: nn.GRU(4, 5), (3, 2, 4)),
    ],
)
def test_outputs_and_gradients_match_the_cpu(build, shape):
    torch.manual_seed(0)
    model, x = build(), torch.randn(shape)
    results = []
    for device in ("cpu", DEVICE):
        placed = copy.deepcopy(model).to(device)
        out = placed(x.to(device))
        out = out[0] if isinstance(out, tuple) else out
        out.sin().sum().backward()
        with torch.inference_mode():
            again = placed(x.to(device))[0]
        results.append([out, again, *(p.grad for p in placed.parameters())])
    assert all(str(tensor.device) == DEVICE for tensor in results[1])
    torch.testing.assert_close([t.cpu() for t in results[1]], results[0], atol=1e-4, rtol=1e-4)


def test_views_share_memory_and_out_arguments_grow():
    x = torch.zeros(2, 3, device=DEVICE)
    x.t()[1].add_(1)
    out = torch.empty(0, device=DEVICE)
    torch.add(x, 1, out=out)
    assert out.tolist() == [[1, 2, 1], [1, 2, 1]]
    assert torch.tensor([1 + 2j]).to(DEVICE).conj().cpu().tolist() == [1 - 2j]


def test_it_has_its_own_generator():
    def draw():
        ones = torch.ones(64, device=DEVICE)
        return F.dropout(ones).tolist(), torch.rand(3, device=DEVICE).tolist()

    torch.manual_seed(1)
    host = torch.get_rng_state()
    first = draw()
    assert torch.equal(torch.get_rng_state(), host)
    assert draw() != first
    torch.simnpu.manual_seed(1)
    assert draw() == first


def test_a_seed_set_before_it_was_loaded_reaches_it(loaded_late):
    assert torch.equal(loaded_late, torch.Generator().manual_seed(41).get_state())


def test_ops_that_name_their_generator_draw_from_its_own():
    def draw():
        torch.simnpu.manual_seed(1)
        given = torch.randperm(50, device=DEVICE, generator=None)
        return given.tolist(), torch.randperm(50, device=DEVICE).tolist()

    assert draw() == draw()


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda low, full: F.conv_transpose2d(low[None], full[None, None]), torch.bfloat16),
        (lambda low, full: F.prelu(low, full[0]), torch.bfloat16),
        (lambda low, full: torch.linalg.multi_dot([low, full]), torch.bfloat16),
        (lambda low, full: F.huber_loss(low, full), torch.float32),
        (lambda low, full: torch.cdist(low, full), torch.float32),
        (lambda low, full: low.sum(), torch.float32),
        (lambda low, full: low[0].dot(full[0]), torch.float32),
        (lambda low, full: low[0].dot(low[0]), torch.bfloat16),
    ],
)
def test_autocast_takes_mixed_operands_as_on_a_gpu(op, dtype):
    full = torch.eye(2, device=DEVICE, requires_grad=True)
    with torch.autocast("simnpu", torch.bfloat16):
        result = op(full @ full, full)
    result.sum().backward()
    assert (result.dtype, full.grad.dtype) == (dtype, torch.float32)


@torch.no_grad()
def test_a_transformer_evaluates_a_padded_batch():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(1, 3, 8)
    mask = torch.tensor([[False, False, True]])
    wanted = model(x[:, :2])
    got = model.to(DEVICE)(x.to(DEVICE), src_key_padding_mask=mask.to(DEVICE))
    torch.testing.assert_close(got[:, :2].cpu(), wanted, atol=1e-4, rtol=1e-4)


def test_everyday_calls_work():
    x = torch.arange(3.0, device=DEVICE)
    assert repr(x) == "tensor([0., 1., 2.], device='simnpu:0')"
    assert x.to("cpu", non_blocking=True).tolist() == [0, 1, 2]
    copied = copy.deepcopy(x)
    copied += 1
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file)
    assert (str(loaded.device), loaded.tolist(), copied.tolist()) == (DEVICE, [0, 1, 2], [1, 2, 3])
    assert pickle.loads(pickle.dumps(x)).tolist() == [0, 1, 2]
    [batch] = torch.utils.data.DataLoader(torch.ones(2), batch_size=2, pin_memory=True)
    assert batch.to(DEVICE, non_blocking=True).tolist() == [1, 1]


def test_the_row_counts_memory():
    pa.set_backend("torch", "simnpu")
    gc.collect()
    before = pa.memory_stats().allocated
    x = pa.to_device(np.zeros(1000, np.float32))
    views = x[1:], x.view(10, 100)
    assert pa.memory_stats().allocated == before + 4000
    del x, views
    stats = pa.memory_stats()
    assert (stats.allocated, stats.free) == (before, stats.total - before)
    assert stats.peak >= before + 4000


def test_once_loaded_it_is_still_never_chosen_by_auto():
    assert pa.set_backend("torch", "auto").kind != "simnpu"


def test_its_scaler_skips_an_overflow():
    weight = nn.Parameter(torch.ones(1, 1, device=DEVICE))
    optimizer = torch.optim.SGD([weight], lr=0.5)
    scaler = torch.simnpu.amp.GradScaler(init_scale=2.0**16)
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("simnpu", torch.float16):
            out = torch.ones(1, 1, device=DEVICE) @ weight
        assert out.dtype == torch.float16
        scaler.scale(out.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(weight.item())
    assert seen == [1.0, 0.5]


def test_a_weakly_held_parameter_moves_and_stays_itself():
    import weakref

    class Marked(nn.Parameter):
        pass

    model = nn.Linear(2, 2)
    model.bias = Marked(torch.ones(2))
    held, values = weakref.ref(model.weight), model.weight.tolist()
    pa.to_device(model, DEVICE)
    assert held() is model.weight
    assert (str(model.weight.device), model.weight.tolist()) == (DEVICE, values)
    assert (type(model.bias), str(model.bias.device)) == (Marked, DEVICE)
    model(torch.ones(2, device=DEVICE)).sum().backward()
    assert held().grad.tolist() == [[1, 1], [1, 1]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.LazyLinear(2),
        lambda: nn.GRU(2, 2),
    ],
)
def test_to_device_moves_what_module_to_moves(make):
    expected, model = make().to(DEVICE), pa.to_device(make(), DEVICE)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert ours.device == theirs.device


def test_module_to_keeps_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    model.to(DEVICE)(torch.ones(2, device=DEVICE)).sum().backward()
    assert model[0].weight is model[1].weight is weight
    assert str(weight.grad.device) == DEVICE
    assert model.cpu()[1].weight is weight


def test_a_parameter_that_would_be_replaced_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "_has_compatible_shallow_copy_type", lambda *tensors: False)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    parameters, view = list(model.parameters()), model[1].weight.T
    views = [view, model[1].weight[0]]
    for holder in (model, torch.optim.SGD(parameters)):
        with pytest.raises(pa.errors.UnsupportedError, match="Move the model first"):
            pa.to_device(holder, DEVICE)
        assert all(a is b and a.is_cpu for a, b in zip(model.parameters(), parameters, strict=True))
    assert views[0].is_cpu
