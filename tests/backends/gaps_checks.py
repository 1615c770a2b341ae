"""Checks on a device that lacks float64, int64 and some kernels. They need their own process."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polyaccel as pa
from polyaccel import errors
from polyaccel_torch import host_ops, narrowing

DEVICE = "simnpu:0"
MISSING = "roll,cumsum,remainder,gelu,gelu_backward,native_batch_norm,native_layer_norm,uniform"
ON_HOST = "roll, cumsum,remainder gelu,aten::native_batch_norm,layer_norm,uniform_,tanh,eye"
ON_HOST += ",_foreach_mul_,_to_copy,add.Tensor"


@pytest.fixture(scope="module", autouse=True)
def with_gaps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMNPU_LACKS", "float64,int64")
        patch.setenv("SIMNPU_MISSING_OPS", MISSING)
        pa.set_backend("torch", "simnpu")
        with pytest.raises(NotImplementedError, match="aten::roll"):
            torch.ones(2, device=DEVICE).roll(1)
        patch.setenv("POLYACCEL_HOST_OPS", ON_HOST)
        pa.set_backend("torch", "simnpu")


@pytest.fixture(autouse=True)
def selected():
    pa.set_backend("torch", "simnpu")


def _norm_with_statistics(x):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    return F.batch_norm(x, mean, variance, training=True) * mean


def _scaled_together(x):
    parts = [x.clone(), x.exp() + 1]
    torch._foreach_mul_(parts, 3.0)
    return torch.cat(parts)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.roll(1, 1) * x,
        lambda x: x.cumsum(1),
        lambda x: x.exp().clone().cumsum_(0),
        lambda x: torch.cumsum(x.detach(), 0, out=x.new_empty(0)) * x,
        lambda x: x % 0.3,
        lambda x: (x.half() + 0.1).float() + (x > 0).int().add(2**24 + 1).add(0.5),
        F.gelu,
        lambda x: F.layer_norm(x, (3,), x[0]),
        _norm_with_statistics,
        _scaled_together,
        lambda x: x @ torch.eye(3, device=x.device),
    ],
)
def test_a_host_op_gives_the_hosts_result_and_gradient(op):
    results = []
    for device in ("cpu", DEVICE):
        x = torch.linspace(-1, 2, 6).view(2, 3).to(device).requires_grad_()
        (y := op(x)).sin().sum().backward()
        with torch.inference_mode():
            results.append([y, x.grad, op(x.detach())])
    assert {str(tensor.device) for tensor in results[1]} == {DEVICE}
    torch.testing.assert_close([t.cpu() for t in results[1]], results[0], rtol=0, atol=0)


def test_a_host_op_beats_a_kernel_that_is_registered_later_and_is_counted():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", lambda x: x * 0, "PrivateUse1", allow_override=True)
        before = host_ops.calls.copy()
        x = torch.ones(1, device=DEVICE)
        assert x.tanh().sin().item() == torch.ones(1).tanh().sin().item()
    assert ((host_ops.calls - before)["tanh"], host_ops.calls["sin"]) == (1, 0)


def test_a_random_host_op_follows_the_generator_that_it_is_given():
    def draws():
        generator = torch.Generator(DEVICE).manual_seed(1)
        return [torch.empty(3, device=DEVICE).uniform_(generator=generator).tolist() for _ in "ab"]

    first, second = draws()
    assert first != second
    assert draws() == [first, second]


@pytest.mark.parametrize(("name", "hint"), [("cumsun", "mean 'cumsum'"), ("view", "own memory")])
@pytest.mark.parametrize("device", ["cpu", "simnpu"])
def test_a_bad_host_op_is_refused(name, hint, device, monkeypatch):
    monkeypatch.setenv("POLYACCEL_HOST_OPS", name)
    with pytest.raises(errors.InvalidValueError, match=hint):
        pa.set_backend("torch", device)
    assert str(pa.get_device()) == DEVICE


class Graph:
    def __init__(self, values):
        self.values = torch.from_numpy(values)

    def to(self, device):
        self.values = self.values.to(device)
        return self


def _buffer(values):
    holder = nn.Module()
    holder.register_buffer("table", torch.from_numpy(values))
    return holder


def _state(values):
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    optimizer.state[weight]["table"] = torch.from_numpy(values)
    return optimizer


CARRIERS = [
    (lambda values: values, lambda moved: moved),
    (torch.from_numpy, lambda moved: moved),
    (Graph, lambda moved: moved.values),
    (_buffer, lambda moved: moved.table),
    (_state, lambda moved: next(iter(moved.state.values()))["table"]),
]


@pytest.mark.parametrize(("wrap", "unwrap"), CARRIERS)
def test_every_kind_of_input_is_narrowed_if_it_fits(wrap, unwrap):
    for values, dtype in (([0.5, -2.0], torch.float32), ([2**31 - 1, -(2**31)], torch.int32)):
        tensor = unwrap(pa.to_device(wrap(np.array(values))))
        assert (str(tensor.device), tensor.dtype, tensor.tolist()) == (DEVICE, dtype, values)
    with pytest.raises(errors.ConversionError, match=rf"^batch\[1\]\.ids: .*{2**31}"):
        pa.to_device({"batch": [1, {"ids": wrap(np.array([1, 2**31]))}]})


def test_a_loader_narrows_python_numbers():
    floats, integers = next(iter(pa.Loader([(0.5, 3)] * 4, 2)))
    assert (floats.dtype, integers.dtype) == (torch.float32, torch.int32)


def test_float64_is_never_lost_in_silence(caplog):
    narrowing._announce.cache_clear()
    pa.to_device(torch.ones(1, dtype=torch.float64))
    assert "no float64" in caplog.text
    with pytest.raises(errors.ConversionError, match="does not fit"):
        pa.to_device(torch.tensor([1e300], dtype=torch.float64))
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).double())
    with pytest.raises(errors.UnsupportedError, match=r"^1\.weight: .*dtype='float32'"):
        pa.to_device(model)
    assert pa.to_device(model, dtype="float32")[1].weight.dtype is torch.float32


def test_a_model_that_does_not_fit_stays_as_it_was(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 10**5))
    model(torch.randn(3, 2)).square().mean().backward()
    parameters = list(model.parameters())
    before = copy.deepcopy([model.state_dict(), [p.grad for p in parameters]])
    monkeypatch.setattr(torch.simnpu.settings, "capacity", torch.simnpu.memory_allocated() + 10**5)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        pa.to_device(model, dtype="bf16")
    assert "2.weight" in raised.value.__notes__[0]
    after = [model.state_dict(), [p.grad for p in parameters]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@dataclass
class Tally:
    total: torch.Tensor


def test_a_function_on_the_host_may_write_to_its_arguments():
    def work(x, counts, raw, log, tally, untouched):
        x.mul_(x.exp())
        counts["seen"].add_(1)
        counts["last"] = x.detach() * 2
        raw.numpy()[0] = 7
        log.append(x.sum())
        tally.total = tally.total + 1
        return x

    results = []
    for device, function in (("cpu", work), (DEVICE, pa.run_on_host(work))):
        leaf = torch.ones(2, device=device, requires_grad=True)
        seen, raw, total = (torch.zeros(2, device=device) for _ in range(3))
        x, counts, log, tally = leaf * 1, {"seen": seen}, [], Tally(total)
        untouched = torch.full((1,), torch.nan, device=device).expand(3)
        assert function(x, counts, raw, log, tally, untouched) is x
        assert counts["seen"] is seen
        x.sum().backward()
        results.append([x, leaf.grad, seen, counts["last"], raw, log[0], tally.total])
    assert {str(tensor.device) for tensor in results[1]} == {DEVICE}
    torch.testing.assert_close([tensor.cpu() for tensor in results[1]], results[0])


class Wide(nn.Module):
    """It needs float64, and has state of every kind."""

    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.norm(self.rnn(x)[0]).double().cumprod(1).float()


class Decorated(Wide):
    forward = pa.run_on_host(Wide.forward)


def _with_bound_forward():
    layer = Wide()
    layer.forward = pa.run_on_host(layer.forward)
    return layer


@pytest.mark.parametrize("make", [lambda: pa.run_on_host(Wide()), _with_bound_forward, Decorated])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_layer_trains_on_the_host(make, clone):
    states = []
    for device, build in (("cpu", Wide), (DEVICE, make)):
        torch.manual_seed(0)
        model = pa.to_device(nn.Sequential(nn.Linear(2, 3), clone(build())), device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(2, 4, 2):
            model(x.to(device)).sin().sum().backward()
            optimizer.step()
        states.append(model.state_dict())
    assert {str(tensor.device) for tensor in states[1].values()} == {DEVICE}
    torch.testing.assert_close(*states, check_device=False, check_dtype=False)


def test_a_layer_on_the_host_follows_autocast_and_its_result_is_narrowed():
    model = pa.to_device(nn.Sequential(nn.Linear(2, 2), pa.run_on_host(nn.Linear(2, 2))))
    with torch.autocast("simnpu", torch.bfloat16):
        out = model(torch.ones(2, device=DEVICE))
    assert out.dtype is torch.bfloat16
    total = pa.run_on_host(lambda x: x.double().sum())(out)
    assert (total.dtype, total.requires_grad) == (torch.float32, True)
