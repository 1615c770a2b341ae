import argparse
import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.checkpoint.save import staging
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from polyaccel.plugin.state import State

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def on_torch(fresh_selection):
    polyaccel.set_backend("torch", "cpu")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def job(kind=optim.AdamW, width=4, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout()).to(dtype)
    optimizer = kind(model.parameters(), lr=0.01, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]),
        "scaler": torch.amp.GradScaler("cpu"),
        "generator": torch.Generator().manual_seed(int(torch.randint(99, ()))),
    }


def train(state, steps):
    for _ in range(steps):
        batch = torch.randn(5, 3, generator=state["generator"]).to(state["model"][0].weight.dtype)

        def loss(batch=batch):
            state["optimizer"].zero_grad()
            value = (state["model"](batch) - 1).square().mean()
            value.backward()
            return value

        state["optimizer"].step(loss)
        state["schedule"].step()
    return state


class Custom(optim.Optimizer):
    """It keeps float32 moments beside any parameter, and a slot of another shape."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for param in self.param_groups[0]["params"]:
            slots = self.state[param]
            slots["exp_avg"] = slots.get("exp_avg", 0.1) * 0.9 + param.grad.float()
            slots["history"] = [*slots.get("history", []), param.grad.sum()]
            param.data -= 0.01 * slots["exp_avg"] / len(slots["history"])


OPTIMIZERS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize("trained", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize(
    "options",
    [
        *({"kind": getattr(optim, name)} for name in OPTIMIZERS),
        {"amsgrad": True},
        {"fused": True},
        {"kind": optim.SGD, "momentum": 0.9},
        {"kind": optim.RMSprop, "momentum": 0.9, "centered": True},
        {"kind": optim.LBFGS, "max_iter": 2},
        {"kind": optim.NAdam, "dtype": torch.bfloat16},
        {"kind": Custom, "dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_training_resumes_bit_for_bit(tmp_path, options, trained):
    unbroken = train(job(**options), 2)
    save_checkpoint(tmp_path, unbroken)
    train(unbroken, 3)
    resumed = train(job(**options), trained)
    assert load_checkpoint(tmp_path, into=resumed) == resumed
    train(resumed, 3)
    assert_equal(resumed["model"].state_dict(), unbroken["model"].state_dict())
    assert resumed["schedule"].state_dict() == unbroken["schedule"].state_dict()
    groups = [state["optimizer"].state_dict()["param_groups"] for state in (resumed, unbroken)]
    assert groups[0] == groups[1]


def test_a_checkpoint_of_step_zero_empties_a_used_optimizer(tmp_path):
    save_checkpoint(tmp_path, job())
    assert not load_checkpoint(tmp_path, into=train(job(), 1))["optimizer"].state


def test_nothing_changes_if_an_optimizer_does_not_fit(tmp_path):
    def wrong_shape(saved):
        saved["state"][0]["exp_avg"] = torch.zeros(1, 3)

    for harm, options, message in [
        (wrong_shape, {}, r"optimizer\.state\.0\.exp_avg has shape \(4, 3\)"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), {}, r"state\.1\.exp_avg_sq"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), {}, r"\[4\] parameters.*\[3\]"),
        (lambda saved: None, {"kind": optim.SGD}, "another kind of optimizer"),
        (lambda saved: None, {"dtype": torch.bfloat16}, "exp_avg is bfloat16 here"),
    ]:
        source = train(job(), 1)
        saved = source["optimizer"].state_dict()
        harm(saved)
        save_checkpoint(tmp_path, {"model": source["model"], "optimizer": saved})
        target = job(**options)
        before = copy.deepcopy(target["model"].state_dict())
        with pytest.raises(CheckpointMismatchError, match=message):
            load_checkpoint(tmp_path, into={key: target[key] for key in ("model", "optimizer")})
        assert_equal(target["model"].state_dict(), before)
        assert not target["optimizer"].state


def test_an_optimizer_takes_slots_without_groups_if_not_strict(tmp_path):
    source, target = train(job(), 1)["optimizer"], job()["optimizer"]
    save_checkpoint(tmp_path, source)
    load_checkpoint(tmp_path, into=target, mapping={"param_groups": None}, strict=False)
    assert_equal(target.state_dict()["state"], source.state_dict()["state"])
    assert target.param_groups[0]["lr"] == 0.01 != source.param_groups[0]["lr"]


def test_slots_that_were_saved_as_one_array_are_not_tied(tmp_path):
    target = optim.Adam([nn.Parameter(torch.ones(2))])
    zeros = torch.zeros(2)
    slots = {"step": torch.tensor(0.0), "exp_avg": zeros, "exp_avg_sq": zeros}
    save_checkpoint(tmp_path, target.state_dict() | {"state": {0: slots}})
    (loaded,) = load_checkpoint(tmp_path, into=target).state.values()
    assert loaded["exp_avg"].data_ptr() != loaded["exp_avg_sq"].data_ptr()


class Holder(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.module = nn.Linear(2, 2)  # A real child with a wrapper's name.
        self.inner = wrap(nn.Linear(2, 2))


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, compiled, lambda module: compiled(nn.DataParallel(module))]
)
def test_wrappers_leave_no_trace(tmp_path, wrap):
    wrapped, plain = wrap(Holder(wrap)), Holder()
    save_checkpoint(tmp_path, wrapped)
    assert list(load_checkpoint(tmp_path)) == list(plain.state_dict())
    for target in (plain, wrap(Holder(wrap))):
        load_checkpoint(tmp_path, into=target)
        assert_equal(list(target.parameters()), list(wrapped.parameters()))


def test_a_state_dict_with_wrappers_prefixes_loads(tmp_path):
    wrapped, plain = nn.DataParallel(Holder(compiled)), Holder()
    save_checkpoint(tmp_path, wrapped.state_dict())
    load_checkpoint(tmp_path, into=plain)
    assert_equal(list(plain.parameters()), list(wrapped.parameters()))


def tied():
    model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 500, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights(tmp_path):
    source = tied()
    for state in (source, source.state_dict(), {"1.weight": source[0].weight}):
        save_checkpoint(tmp_path, state)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 220_000
        target = load_checkpoint(tmp_path, into=tied())
        assert target[0].weight is target[1].weight
        assert_equal(target[0].weight, source[0].weight)
    save_checkpoint(tmp_path, {key: torch.randn(500, 100) for key in source.state_dict()})
    with pytest.raises(CheckpointMismatchError, match=r"tied to 0\.weight"):
        load_checkpoint(tmp_path, into=target)


def test_views_and_empty_tensors_are_not_taken_for_ties(tmp_path):
    base = torch.randn(3, 3, dtype=torch.complex64)
    state = [base, base.T, base.conj(), base[0], base.conj().imag, base[:1].expand(3, 3)]
    state += [torch.zeros(0), torch.zeros(0, 2, dtype=torch.int8)]
    for blocking in (True, False):
        save_checkpoint(tmp_path, state, blocking=blocking)
        assert_equal(load_checkpoint(tmp_path, into=[torch.zeros_like(t) for t in state]), state)


def test_the_snapshot_for_devices_with_pinned_memory(tmp_path, monkeypatch):
    """Only its logic: the memory here is not pinned. tests/gpu has the real thing."""
    part = polyaccel.get_backend().impl.state
    monkeypatch.setattr(staging, "can_pin", lambda entry: entry.state is part)
    monkeypatch.setattr(staging, "_slabs", {})
    monkeypatch.setattr(part, "staging", partial(State.staging, part))
    state = [torch.randn(3, 5).bfloat16().T, nn.Parameter(torch.ones(())), torch.zeros(0)]
    waits = []
    row = type(polyaccel.get_backend().row)
    monkeypatch.setattr(row, "synchronize", lambda _, index: waits.append(index))
    save_checkpoint(tmp_path, state, blocking=False)
    assert part in staging._slabs and waits == [0]
    assert_equal(load_checkpoint(tmp_path, into=[torch.zeros_like(t) for t in state]), state)


class Particular(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.weight = nn.Parameter(torch.full((2,), float(number)))
        self.register_buffer("ids", torch.full((3,), number).expand(2, 3))
        self.notes = {"sizes": torch.ones(number)}
        self.register_load_state_dict_post_hook(lambda module, _: module.refresh())

    def refresh(self):
        self.total = self.weight.sum().item()

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_hooks_and_extra_state_are_honoured(tmp_path):
    save_checkpoint(tmp_path, Particular(3))
    target = load_checkpoint(tmp_path, into=Particular(1))
    assert_equal(target.state_dict(), Particular(3).state_dict())
    assert target.total == 6


def test_fine_tuning_with_a_new_head(tmp_path, caplog):
    source = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 9))
    target = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    head = target[1].weight.clone()
    save_checkpoint(tmp_path, {"model": source, "step": 3})
    load_checkpoint(tmp_path, into={"model": target}, mapping={"model.1": None}, strict=False)
    assert_equal([target[0].weight, target[1].weight], [source[0].weight, head])
    assert caplog.records[0].missing == ["model.1.weight", "model.1.bias"]


def test_bare_parameters_load_in_place_and_options_keep_their_types(tmp_path):
    options = argparse.Namespace(device=torch.device("cuda:1"), dtype=torch.bfloat16)
    save_checkpoint(tmp_path, [nn.Parameter(torch.ones(2)), options, torch.Size([2])])
    parameter = nn.Parameter(torch.zeros(2))
    blank = argparse.Namespace(device=torch.device("cpu"), dtype=torch.int8)
    loaded = load_checkpoint(tmp_path, into=[parameter, blank, torch.Size([0])])
    assert loaded[0] is parameter
    assert (parameter.tolist(), *loaded[1:]) == ([1, 1], options, torch.Size([2]))


def test_tensors_without_plain_values_are_refused(tmp_path):
    for value, reason in [
        (torch.eye(2).to_mkldnn(), "private layout"),
        (nn.Linear(1, 1, device="meta"), "meta device"),
        (nn.LazyLinear(1), "lazy module"),
    ]:
        with pytest.raises(InvalidTypeError, match=f"Cannot save bad.*{reason}"):
            save_checkpoint(tmp_path, {"bad": value})
    save_checkpoint(tmp_path, [torch.ones(1)])
    with pytest.raises(CheckpointMismatchError, match="meta device"):
        load_checkpoint(tmp_path, into=[nn.Parameter(torch.ones(1, device="meta"))])


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool])
def test_a_saved_tensor_can_still_grow(tmp_path, dtype, blocking):
    buffer = torch.arange(6.0).reshape(2, 3).to(dtype)
    save_checkpoint(tmp_path, buffer.T, blocking=blocking).wait()
    assert_equal(load_checkpoint(tmp_path, into=buffer.T).float(), buffer.T.float())
    assert buffer.resize_(100).shape == (100,)


def test_extra_state_that_was_none_is_restored(tmp_path):
    class Noted(nn.Module):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    save_checkpoint(tmp_path, nn.Sequential(Noted()))
    model = nn.Sequential(Noted(), Noted())
    model[0].note = model[1].note = "stale"
    load_checkpoint(tmp_path, into=model, strict=False)
    assert [module.note for module in model] == [None, "stale"]


def test_a_fresh_quantization_observer_takes_the_saved_shapes(tmp_path):
    from torch.ao.quantization import default_per_channel_weight_fake_quant as quantizer

    trained = quantizer()
    trained(torch.randn(3, 4))
    save_checkpoint(tmp_path, trained)
    assert_equal(load_checkpoint(tmp_path, into=quantizer()).state_dict(), trained.state_dict())


def test_named_parameters_in_another_order_are_refused(tmp_path):
    named = [(name, nn.Parameter(torch.ones(2))) for name in "ab"]
    save_checkpoint(tmp_path, optim.Adam(named))
    load_checkpoint(tmp_path, into=optim.Adam(named))
    with pytest.raises(CheckpointMismatchError, match="has b in the place where a was saved"):
        load_checkpoint(tmp_path, into=optim.Adam(named[::-1]))


def test_a_file_from_before_batch_norms_counted_loads_as_in_torch(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3))

    trained, ours, theirs = build(), build(), build()
    trained(torch.rand(8, 3))
    old = {key: x for key, x in trained.state_dict().items() if "num_batches" not in key}
    torch.save(old, tmp_path / "old.pth")
    theirs.load_state_dict(torch.load(tmp_path / "old.pth"))
    load_checkpoint(tmp_path / "old.pth", into=ours)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    torch.save({**old, "0.num_batches_tracked": torch.tensor(1)}, tmp_path / "partial.pth")
    with pytest.raises(CheckpointMismatchError, match=r"1\.num_batches_tracked"):
        load_checkpoint(tmp_path / "partial.pth", into=ours)
