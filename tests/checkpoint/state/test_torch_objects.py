"""What an object's own state_dict and load_state_dict round-trip in torch, a checkpoint does."""

import copy
import dataclasses
import enum
import json

import pytest
import torch
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import polyaccel
from polyaccel import Trainable, load_checkpoint, save_checkpoint
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|[Ss]parse)")


@pytest.fixture(autouse=True)
def on_torch(fresh_selection):
    polyaccel.set_backend("torch", "cpu")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Growing(nn.Module):
    """Its table takes the saved size, and it gains the saved heads."""

    def __init__(self, n=1):
        super().__init__()
        self.table = nn.Parameter(torch.randn(n, 2))
        self.heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(n))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table.data = torch.empty_like(state[prefix + "table"])
        while f"{prefix}heads.{len(self.heads)}.bias" in state:
            self.heads.append(nn.Linear(2, 2))
        super()._load_from_state_dict(state, prefix, *rest)


class First(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.register_buffer(name, torch.randn(2))


class Second(First):
    """Version 1 called it `gain` or `scale`, and held half of it."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "scale"] = state.pop(prefix + "gain", state.get(prefix + "scale")) * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renaming(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({k.replace("kernel", "weight"): v for k, v in state.items()})


def named(name):
    module = nn.Module()
    module.register_buffer(name, torch.randn(2, 2))
    return module


def sparse(layout, n):
    module = nn.Linear(2, 2)
    module.register_buffer("graph", torch.randn(4, 4).triu(n).to_sparse(layout=layout))
    return module


def static_int8():
    model = nn.Sequential(quantization.QuantStub(), nn.Conv1d(2, 2, 1), nn.Linear(3, 2)).eval()
    model.qconfig = quantization.get_default_qconfig()
    model = quantization.prepare(model)
    model(torch.randn(4, 2, 3))
    return quantization.convert(model)


def dynamic_int8():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


def nested(make, wrap=lambda module: module):
    return lambda: nn.Sequential(nn.Linear(2, 2), wrap(nn.Sequential(make())), nn.BatchNorm1d(2))


MODULES = {
    "grows": (lambda: Growing(3), Growing),
    "grows within": (nested(lambda: Growing(3)), nested(Growing)),
    "grows in a wrapper": (nested(lambda: Growing(3)), nested(Growing, checkpoint_wrapper)),
    "lazy": (nested(lambda: nn.Linear(3, 2)), nested(lambda: nn.LazyLinear(2))),
    "renamed": (nested(lambda: First("gain")), nested(lambda: Second("scale"))),
    "rescaled": (nested(lambda: First("scale")), nested(lambda: Second("scale"))),
    "current": (nested(lambda: Second("scale")),) * 2,
    "override": (lambda: named("kernel"), lambda: Renaming(2, 2, bias=False)),
    "weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(4, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    ),
    "spectral norm": (nested(lambda: nn.utils.spectral_norm(nn.Linear(2, 2))),) * 2,
    "coo": (lambda: sparse(torch.sparse_coo, 0), lambda: sparse(torch.sparse_coo, 2)),
    "csr": (lambda: sparse(torch.sparse_csr, 0), lambda: sparse(torch.sparse_csr, 0)),
    "dynamic int8": (dynamic_int8,) * 2,
    "static int8": (static_int8,) * 2,
}


def comparable(module):
    return {k: v for k, v in module.state_dict().items() if not isinstance(v, torch.dtype)}


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_ends_as_its_own_load_leaves_it(tmp_path, kind):
    make_saved, make_fresh = MODULES[kind]
    saved, expected, fresh = make_saved(), make_fresh(), make_fresh()
    expected.load_state_dict(saved.state_dict())
    save_checkpoint(tmp_path, {"model": saved})
    load_checkpoint(tmp_path, into={"model": fresh})
    assert_equal(comparable(fresh), comparable(expected))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_quantised_recurrent_layer_gets_its_packed_weights(tmp_path, layer, dtype):
    def make(width=3):
        return quantization.quantize_dynamic(nn.Sequential(layer(2, width, 2)), dtype=dtype)

    saved, fresh, x = make(), make(), torch.randn(4, 1, 2)
    save_checkpoint(tmp_path, saved)
    assert not torch.equal(fresh(x)[0], saved(x)[0])
    assert torch.equal(load_checkpoint(tmp_path, into=fresh)(x)[0], saved(x)[0])
    with pytest.raises(CheckpointMismatchError, match="it packs"):
        load_checkpoint(tmp_path, into=make(4))


@pytest.mark.parametrize("kind", ["grows in a wrapper", "lazy", "renamed", "weight norm"])
def test_a_file_without_versions_goes_through_the_modules_hooks(tmp_path, kind):
    safetensors = pytest.importorskip("safetensors.torch")
    make_saved, make_fresh = MODULES[kind]
    saved, expected = dict(make_saved().state_dict()), make_fresh()
    expected.load_state_dict(saved)
    safetensors.save_file(saved, tmp_path / "m.safetensors")
    fresh = load_checkpoint(tmp_path / "m.safetensors", into=make_fresh())
    assert_equal(fresh.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda state: state.update(stray=torch.ones(1)), r"left over.*: 1\.stray"),
        (lambda state: state.pop("heads.2.weight"), r"missing.*: 1\.heads\.2\.weight"),
        (lambda state: state.update({"heads.1.bias": torch.ones(5)}), "size mismatch"),
    ],
)
def test_what_a_module_itself_refuses_changes_nothing(tmp_path, harm, message):
    state = Growing(3).state_dict()
    harm(state)
    save_checkpoint(tmp_path, [nn.Linear(2, 2), state, nn.Linear(3, 2)])
    models = [nn.Linear(2, 2), Growing(), nn.LazyLinear(2)]
    before = copy.deepcopy([model.state_dict() for model in models[:2]])
    with pytest.raises(CheckpointMismatchError, match=message):
        load_checkpoint(tmp_path, into=models)
    assert_equal([model.state_dict() for model in models[:2]], before)
    assert models[2].has_uninitialized_params()


def test_a_sparse_tensor_returns_without_a_template_and_must_have_its_shape(tmp_path):
    repeated = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 4.0], (3,))
    save_checkpoint(tmp_path, {"x": repeated})
    loaded = load_checkpoint(tmp_path, into={"x": None})["x"]
    assert (loaded.to_dense().tolist(), loaded.is_coalesced()) == ([4, 3, 0], False)
    assert load_checkpoint(tmp_path)["x"]["values"].tolist() == [1, 2, 4]
    for wrong, message in [(torch.ones(4).to_sparse(), r"shape \(4,\)"), (torch.ones(3), "dense")]:
        with pytest.raises(CheckpointMismatchError, match=message):
            load_checkpoint(tmp_path, into={"x": wrong})


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Note:
    phase: Phase
    dtype: torch.dtype
    seen: torch.Tensor


class Noting(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_extra_state_keeps_its_classes(tmp_path):
    note = Note(Phase.LATE, torch.bfloat16, torch.ones(1, 1))
    save_checkpoint(tmp_path, Noting(note))
    fresh = Noting(Note(Phase.EARLY, torch.float32, torch.zeros(2)))
    assert load_checkpoint(tmp_path, into=fresh).note == note


class Nested(optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict(), "calls": [1]}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Listed(optim.Adam):
    def state_dict(self):
        return list(super().state_dict().values())

    def load_state_dict(self, state):
        super().load_state_dict({"state": state[0], "param_groups": state[1]})


class Counting(optim.SGD):
    """It has a count that all parameters share, and a dtype and a function among its options."""

    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.9)
        self.param_groups[0] |= {"dtype": torch.float64, "decay": torch.rsqrt}

    def step(self):
        group = self.param_groups[0]
        self.state["k"] = self.state.get("k", 0) + torch.ones((), dtype=group["dtype"])
        group["lr"] = 0.1 * group["decay"](self.state["k"]).item()
        super().step()


def train(model, optimizer, steps, batch=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.eye(3) if batch is None else batch).square().sum().backward()
        optimizer.step()
    return [model, optimizer]


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("kind", [Nested, Listed, Counting])
def test_an_optimizer_with_a_layout_of_its_own_resumes(tmp_path, kind, used):
    models = nn.Linear(3, 2), nn.Linear(3, 2)
    unbroken, resumed = ([model, kind(model.parameters(), lr=0.1)] for model in models)
    save_checkpoint(tmp_path, train(*unbroken, 2))
    load_checkpoint(tmp_path, into=train(*resumed, used))
    assert_equal(*(train(*state, 2)[0].state_dict() for state in (resumed, unbroken)))


def test_sparse_momentum_and_an_optimizer_of_lazy_parameters_resume(tmp_path):
    def job():
        model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.LazyLinear(2))
        return [model, optim.SGD(model.parameters(), 0.1, momentum=0.9)]

    batch, unbroken, resumed = torch.tensor([1, 1, 3]), job(), job()
    save_checkpoint(tmp_path, train(*unbroken, 2, batch)[::-1])
    load_checkpoint(tmp_path, into=resumed[::-1])
    assert_equal(*(train(*state, 2, batch)[0].state_dict() for state in (resumed, unbroken)))


@pytest.mark.parametrize("theirs", [{}, {"fused": True}, {"foreach": True, "capturable": True}])
@pytest.mark.parametrize("ours", [{}, {"fused": True}, {"foreach": False}])
def test_an_optimizer_keeps_its_own_choice_of_kernels(tmp_path, theirs, ours):
    model, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    saved = train(model, optim.AdamW(model.parameters(), 0.1), 2)
    state = saved[1].state_dict()
    state["param_groups"][0] |= theirs | ({"lr": torch.tensor(0.1)} if len(theirs) > 1 else {})
    save_checkpoint(tmp_path, [model, state])
    optimizer = optim.AdamW(fresh.parameters(), 5.0, **ours)
    before = dict(optimizer.param_groups[0])
    load_checkpoint(tmp_path, into=[fresh, optimizer])
    assert optimizer.param_groups[0] == before | {"lr": pytest.approx(0.1)}
    torch.testing.assert_close(train(fresh, optimizer, 1)[0].weight, train(*saved, 1)[0].weight)


def test_a_learning_rate_that_is_a_tensor_is_loaded_in_place(tmp_path):
    params, rate = [nn.Parameter(torch.ones(1))], torch.tensor(1.0)
    save_checkpoint(tmp_path, optim.Adam(params, 0.25))
    optimizer = load_checkpoint(tmp_path, into=optim.Adam(params, rate, fused=True))
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.25


class Replay:
    def __init__(self, rows, pick=max):
        self.rows, self.pick = rows, pick

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        if len(state["rows"]) > 9:
            raise ValueError("too many")
        vars(self).update(state)


def test_any_object_may_have_grown_and_may_hold_functions(tmp_path):
    rows = torch.ones(5, 2, dtype=torch.float64)
    save_checkpoint(tmp_path, Replay(rows))
    loaded = load_checkpoint(tmp_path, into=Replay(torch.zeros(1, 2)))
    assert_equal(loaded.rows, rows)
    assert loaded.pick is max
    for pick, message in [(min, "is min here, and was max"), (None, "there is none here")]:
        with pytest.raises(CheckpointMismatchError, match=message):
            load_checkpoint(tmp_path, into=Replay(rows, pick))

    save_checkpoint(tmp_path, [nn.Linear(1, 1), Replay(torch.ones(10, 2))])
    model = nn.Linear(1, 1)
    before = model.weight.item()
    with pytest.raises(ValueError, match="too many"):
        load_checkpoint(tmp_path, into=[model, loaded])
    assert model.weight.item() == before


def tuned():
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3), nn.Linear(3, 1))
    return train(model, optim.SGD(model.parameters(), 0.1), 1)[0]


def test_trainable_saves_what_training_changes(tmp_path, caplog):
    saved, fresh = tuned(), tuned()
    expected = saved.state_dict() | {f"0.{k}": v.clone() for k, v in fresh[0].state_dict().items()}
    save_checkpoint(tmp_path, {"model": Trainable(saved)})
    assert list(load_checkpoint(tmp_path)["model"]) == list(expected)[2:]
    assert polyaccel.resume(tmp_path, {"model": Trainable(fresh)})
    assert_equal(fresh.state_dict(), expected)
    assert not caplog.records
    with pytest.raises(CheckpointMismatchError, match=r"missing.*model\.0\.weight"):
        load_checkpoint(tmp_path, into={"model": Trainable(fresh.requires_grad_())})
    with pytest.raises(InvalidTypeError, match="Trainable takes a model"):
        save_checkpoint(tmp_path, Trainable(saved.state_dict()))


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return [model, optim.Adam(model.parameters())]


def test_a_model_on_the_meta_device_is_given_memory(tmp_path, caplog):
    unbroken = train(*tied(), 1)
    save_checkpoint(tmp_path, unbroken[::-1])
    with torch.device("meta"):
        resumed, partial = tied(), tied()[0]
    load_checkpoint(tmp_path, into=resumed[::-1])
    assert resumed[0][0].weight is resumed[0][2].weight
    assert_equal(*(train(*state, 2)[0].state_dict() for state in (resumed, unbroken)))
    assert not caplog.records
    load_checkpoint(tmp_path, into=[None, partial], mapping={"1.2": None}, allow_missing="1.2")
    assert "2.bias stayed on the meta device" in caplog.text


class Positions(nn.Linear):
    def __init__(self, length=100_000, step=1234.5):
        super().__init__(2, 2)
        self.register_buffer("table", torch.arange(length) * step, persistent=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_non_persistent_buffers_come_back_where_they_were_lost(dtype, tmp_path):
    save_checkpoint(tmp_path, saved := Positions(3).to(dtype))
    with torch.device("meta"):
        on_meta, emptied = Positions(3).to(dtype), Positions(3).to(dtype)
    emptied.to_empty(device="cpu").table.data.fill_(7)  # Or the memory might hold an old table.
    for model in (on_meta, emptied):
        assert_equal(load_checkpoint(tmp_path, into=model).table, saved.table)
    other = Positions(3, step=2.0).to(dtype)
    for model in (other, copy.deepcopy(other)):
        assert load_checkpoint(tmp_path, into=model).table.tolist() == [0, 2, 4]


class Gain(nn.Module):
    """Version 1 stored percent."""

    _version = 2

    def __init__(self, value=0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(value))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        state[prefix + "gain"] = state[prefix + "gain"] / (100 if metadata["version"] == 1 else 1)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize(
    ("mapping", "place"),
    [
        ({"iter": "step"}, lambda gain: {"net": nn.ModuleDict({"old": gain})}),
        ({"net": "model"}, lambda gain: {"model": nn.ModuleDict({"old": gain})}),
        ({"net.old": "net.new"}, lambda gain: {"net": nn.ModuleDict({"new": gain})}),
        ({"net.old": "part"}, lambda gain: {"part": gain}),
        ({"net": "a.b"}, lambda gain: {"a": nn.ModuleDict({"b": nn.ModuleDict({"old": gain})})}),
        (
            lambda name: name.replace("old", "new"),
            lambda gain: {"net": nn.ModuleDict({"new": gain})},
        ),
    ],
)
def test_a_modules_saved_version_follows_it_through_a_mapping(tmp_path, mapping, place):
    old = type("Old", (Gain,), {"_version": 1})(50.0)
    save_checkpoint(tmp_path, {"net": nn.ModuleDict({"old": old}), "iter": 3})
    load_checkpoint(tmp_path, into=place(gain := Gain()), mapping=mapping)
    assert gain.gain.item() == 0.5


def test_large_non_persistent_buffers_are_never_left_as_garbage_in_silence(tmp_path, caplog):
    save_checkpoint(tmp_path, Positions())
    for sound in (Positions(), copy.deepcopy(Positions())):
        load_checkpoint(tmp_path, into=sound)
    assert not caplog.records
    with torch.device("meta"):
        model = Positions()
    with pytest.raises(CheckpointMismatchError, match=r"buffers, and table.*empty_parameters"):
        load_checkpoint(tmp_path, into=model)
    assert model.weight.is_meta
    model.to_empty(device="cpu").table.numpy()[:] = 7  # Or the memory might hold an old table.
    with pytest.raises(CheckpointMismatchError, match=r"buffers, and table.*to_empty"):
        load_checkpoint(tmp_path, into=model)
    load_checkpoint(tmp_path, into=model, allow_missing="table")
    assert "non-persistent buffers, such as table" in caplog.text


@dataclasses.dataclass
class Window:
    length: int


class Projector:
    def __init__(self):
        self.basis, self.phase, self.dtype = torch.randn(2), Phase.LATE, torch.bfloat16


def test_a_helper_keeps_its_functions_records_and_stateful_objects(tmp_path):
    def make(n):
        helper = Projector()
        helper.curve, helper.window = torch.cos, Window(n)
        helper.draws, helper.layer = torch.Generator().manual_seed(n), nn.Linear(1, 1)
        return Replay([helper])

    saved, fresh = make(1), make(2)
    layer = fresh.rows[0].layer
    save_checkpoint(tmp_path, saved)
    (loaded,) = load_checkpoint(tmp_path, into=fresh).rows
    assert (loaded.curve, loaded.window, loaded.layer) == (torch.cos, Window(1), layer)
    assert (loaded.draws.initial_seed(), loaded.phase) == (1, Phase.LATE)
    assert_equal([loaded.basis, layer.weight], [saved.rows[0].basis, saved.rows[0].layer.weight])


def test_only_helpers_of_the_owners_own_package_are_saved_and_made(tmp_path):
    helper = Projector()
    save_checkpoint(tmp_path, Replay([helper]))
    (loaded,) = load_checkpoint(tmp_path, into=Replay([])).rows
    assert (type(loaded), loaded.phase, loaded.dtype) == (Projector, Phase.LATE, torch.bfloat16)
    assert_equal(loaded.basis, helper.basis)
    for state in ({"bare": helper}, Replay([json.JSONEncoder()])):
        with pytest.raises(InvalidTypeError, match="hold no pickles"):
            save_checkpoint(tmp_path, state)
    forged = {"__kind__": "python.helper", "class": "json.encoder:JSONEncoder", "contents": {}}
    save_checkpoint(tmp_path, Replay([forged]))
    with pytest.raises(CheckpointMismatchError, match="does not define"):
        load_checkpoint(tmp_path, into=Replay([]))
