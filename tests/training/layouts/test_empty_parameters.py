"""A model built without memory gets the values that its own code would have given it."""

import copy

import pytest
import torch
from torch import nn

import polyaccel as pa
from polyaccel.errors import InvalidValueError


@pytest.fixture(autouse=True)
def on_torch():
    pa.set_backend("torch", "cpu")


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, padding_idx=1)
        self.first, self.second, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 5)
        self.head.weight = self.table.weight
        nn.init.trunc_normal_(self.first.weight, std=1.5)
        nn.init.orthogonal_(self.second.weight)
        self.first.bias.data = torch.tensor([1.0, 2.0, 3.0])
        self.second.bias.data.mul_(0.5).add_(self.first.bias.data)
        gain = nn.Parameter(torch.arange(3.0).exp())
        self.gain = self.same_gain = gain
        nn.init.normal_(gain[1:])
        self.register_buffer("start", self.first.weight.detach().sum(0))


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4).T * 0.02)
        self.other = nn.Parameter(torch.rand(4, generator=torch.Generator().manual_seed(1)))


class Seeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        with torch.random.fork_rng():
            torch.manual_seed(0)  # As the test's own seed.
            self.second = nn.Linear(3, 3)
        self.third = nn.Linear(3, 3)
        torch.manual_seed(1)
        nn.init.trunc_normal_(self.first.weight)
        nn.init.normal_(self.first.bias)


MODELS = {
    "seeded": Seeded,
    "custom": Custom,
    "drawn": Drawn,
    "cast": lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).bfloat16(),
    "cloned": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2
    ),
    "recurrent": lambda: nn.LSTM(2, 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_values_equal_those_of_a_model_built_as_usual(name):
    torch.manual_seed(0)
    wanted = MODELS[name]().state_dict()
    torch.manual_seed(0)
    with pa.empty_parameters():
        model = MODELS[name]()
    assert all(parameter.is_meta for parameter in model.parameters())
    twin = copy.deepcopy(pa.parallelize(model))
    torch.testing.assert_close(twin.state_dict(), wanted, atol=0, rtol=0)
    torch.testing.assert_close(pa.full_state_dict(model), dict(wanted), atol=0, rtol=0)


def test_only_what_nothing_filled_is_initialised_and_two_models_differ():
    weights = []
    for _ in range(2):
        with pa.empty_parameters():
            model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        pa.parallelize(model)[0].load_state_dict({"weight": torch.eye(64), "bias": torch.zeros(64)})
        assert model(torch.ones(64)).isfinite().all()
        assert torch.equal(model[0].weight, torch.eye(64))
        assert model[1].weight.std().item() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)
        weights.append(model[1].weight)
    assert not torch.equal(*weights)


def test_a_parameter_from_outside_keeps_its_values():
    outside = nn.Linear(2, 2)
    with pa.empty_parameters():
        model = nn.Linear(2, 2)
        model.weight = outside.weight
    assert model.bias.is_meta
    assert not outside.weight.is_meta
    assert not nn.Linear(2, 2).weight.is_meta


@pytest.mark.parametrize("fault", ["never initialised", "initialised outside", "cast outside"])
def test_values_that_are_unknown_are_refused(fault):
    with pa.empty_parameters():
        model = nn.Linear(2, 2)
        if fault == "never initialised":
            model.weight = nn.Parameter(torch.empty(2, 2))
    if fault == "initialised outside":
        nn.init.zeros_(model.weight)
    pa.parallelize(model.half() if fault == "cast outside" else model)
    with pytest.raises(InvalidValueError, match=r"^weight.* no values"):
        model(torch.ones(2))


WRITES = {
    "in place": nn.init.zeros_,
    "through data": lambda weight: weight.data.normal_(),
    "skipped on meta": nn.init.trunc_normal_,
    "both": lambda weight: nn.init.orthogonal_(weight.data),
}


@pytest.mark.parametrize("write", WRITES)
def test_no_write_after_the_block_is_lost_silently(write):
    with pa.empty_parameters():
        model = nn.Sequential(nn.Linear(2, 2))
        model.append(copy.deepcopy(model[0]))
    copy.deepcopy(model), repr(model[0].bias), model.state_dict(), model.float()  # Only reads.
    for layer in model:
        WRITES[write](layer.weight)
    with pytest.raises(InvalidValueError, match=r"^0.weight, 1.weight have no values"):
        pa.parallelize(model)(torch.ones(2))


def test_a_parameter_that_was_filled_in_part_is_refused():
    with pa.empty_parameters():
        model = nn.Embedding(3, 2)
    pa.parallelize(model).weight.data[1].zero_()
    with pytest.raises(InvalidValueError, match="filled only in part"):
        model(torch.tensor([1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scales", [False, True])
def test_scaling_a_parameter_that_has_no_values_yet_is_refused(scales, dtype):
    with pa.empty_parameters():
        model = nn.Linear(2, 2, dtype=dtype)
    pa.parallelize(model)
    if scales:
        model.bias.data.mul_(0.1)
        with pytest.raises(InvalidValueError, match="bias was changed while it had no values"):
            model(torch.ones(2, dtype=dtype))
    else:
        assert model(torch.ones(2, dtype=dtype)).isfinite().all()


def test_a_model_that_is_loaded_without_parallelize_has_ordinary_parameters(tmp_path):
    saved = nn.Linear(2, 2)
    pa.save_checkpoint(tmp_path, {"model": saved})
    with pa.empty_parameters():
        model = nn.Linear(2, 2)
    pa.load_checkpoint(tmp_path, into={"model": model})
    assert torch.equal(model.weight.data, saved.weight)
    assert type(model.weight) is nn.Parameter


def test_an_optimizer_that_was_made_of_empty_parameters_trains_the_model():
    with pa.empty_parameters():
        model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    pa.parallelize(model)(torch.ones(1)).backward()
    before = model.bias.item()
    optimizer.step()
    assert model.bias.item() == pytest.approx(before - 1)
