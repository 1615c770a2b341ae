import contextlib
import copy
import dataclasses
import math

import pytest
import torch

import polyaccel as pa
from polyaccel import errors
from polyaccel.devices import selection
from tests.tensors.gradients.kit import assert_close, compiled, f32, native


def select_row(monkeypatch, **changes):
    backend = pa.set_backend("torch", "cpu")
    row = dataclasses.replace(backend.row, **changes)
    monkeypatch.setattr(selection, "_current", dataclasses.replace(backend, row=row))


def product_dtype(precision=None):
    with pa.autocast(precision):
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


@pytest.mark.parametrize(
    ("argument", "variable", "dtype"),
    [
        (None, "", torch.float32),
        ("bf16", "", torch.bfloat16),
        ("float16", "", torch.float16),
        (None, "half", torch.float16),
        (None, "bf16-mixed", torch.bfloat16),
        ("auto", "", torch.bfloat16),
        (None, " FP16 ", torch.float16),
        ("auto", "fp32", torch.float32),
        ("fp32", "bf16", torch.float32),
    ],
)
def test_the_argument_and_the_variable_choose(monkeypatch, argument, variable, dtype):
    pa.set_backend("torch", "cpu")
    monkeypatch.setenv("POLYACCEL_PRECISION", variable)
    assert product_dtype(argument) == dtype


def test_fp32_inside_a_lower_precision():
    pa.set_backend("torch", "cpu")

    def both(x):
        with pa.autocast("bf16"):
            with pa.autocast("fp32"):
                inner = x @ x
            return inner, x @ x

    for function in (both, compiled("torch", both)):
        assert [y.dtype for y in function(torch.ones(2, 2))] == [torch.float32, torch.bfloat16]


def test_a_precision_that_the_row_lacks(monkeypatch):
    select_row(monkeypatch, lacks={"bf16"})
    assert product_dtype("auto") == torch.float16 and pa.LossScaler("auto").enabled
    monkeypatch.setenv("POLYACCEL_PRECISION", "bf16")
    for call in (pa.autocast, pa.LossScaler):
        with pytest.raises(errors.UnsupportedError, match=r"PRECISION=bf16 .* fp16, fp32"):
            call()
    select_row(monkeypatch, lacks={"autocast"})
    with pytest.raises(errors.UnsupportedError, match="no autocast"):
        pa.autocast()


@pytest.mark.parametrize(
    ("name", "way"), [("jax", "dtype="), ("tensorflow", "set_global_policy"), ("numpy", "Cast")]
)
def test_a_framework_without_autocast_names_its_own_way(name, way):
    pa.set_backend(name, "cpu")
    with pa.autocast(), pa.autocast("auto"):
        assert not pa.LossScaler("auto").enabled
    for precision in ("bf16", "fp16"):
        with pytest.raises(errors.UnsupportedError, match=f"no autocast.*{way}"):
            pa.autocast(precision)


def test_bad_settings_are_refused(monkeypatch):
    pa.set_backend("torch", "cpu")
    with pytest.raises(TypeError, match="one of the names"):
        pa.autocast(torch.float16)
    for name in ("initial_scale", "growth_interval", "growth_factor", "backoff_factor"):
        with pytest.raises(ValueError, match=name):
            pa.LossScaler(**{name: 0})
    with pytest.raises(ValueError, match="good_steps"):
        pa.LossScaler().load_state_dict({"scale": 2.0})
    monkeypatch.setenv("POLYACCEL_PRECISION", "bf61")
    with pytest.raises(ValueError, match=r"POLYACCEL_PRECISION=bf61 .* Did you mean 'bf16'"):
        pa.autocast()


def problem():
    pa.set_backend("torch", "cpu")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model, torch.randn(10, 4), torch.randn(10, 1) * 3


def mse(model, x, y):
    return torch.nn.functional.mse_loss(model(x).float(), y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


class VendorScaler(torch.amp.GradScaler):
    """Like a device that flags an overflow in a register, and leaves the gradients finite."""

    flagged = False

    def __init__(self, *, init_scale):
        super().__init__("cpu", init_scale)

    def step(self, optimizer):
        return None if self.flagged else super().step(optimizer)


@pytest.mark.parametrize("vendor", [False, True])
def test_steps_match_torchs_own_recipe_through_overflow_and_growth(monkeypatch, vendor):
    model, x, y = problem()
    reference = copy.deepcopy(model)
    if vendor:
        select_row(monkeypatch, scaler=f"{__name__}.VendorScaler")
    ours, optimizer = pa.LossScaler("fp16", initial_scale=2**19, growth_interval=3), sgd(model)
    theirs = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3)
    their_optimizer = sgd(reference)
    history = []
    for _ in range(20):
        with pa.autocast("fp16"):
            loss, their_loss = mse(model, x, y), mse(reference, x, y)
        norm, stepped = ours.step(loss, optimizer, clip=0.5)
        their_optimizer.zero_grad()
        theirs.scale(their_loss).backward()
        theirs.unscale_(their_optimizer)
        their_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        theirs.step(their_optimizer)
        theirs.update()
        assert ours.loss_scale == theirs.get_scale() and stepped == bool(their_norm.isfinite())
        assert not stepped or float(norm) == pytest.approx(float(their_norm), rel=2e-3)
        history.append((stepped, ours.loss_scale))
    assert not history[0][0] and history[-1][1] >= min(scale for _, scale in history) * 2
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()], atol=1e-3, rtol=0)


def test_an_overflow_that_only_the_vendor_sees_skips_the_step(monkeypatch):
    model, x, y = problem()
    select_row(monkeypatch, scaler=f"{__name__}.VendorScaler")
    monkeypatch.setattr(VendorScaler, "flagged", True)
    scaler = pa.LossScaler("fp16", initial_scale=8)
    norm, stepped = scaler.step(mse(model, x, y), sgd(model))
    assert norm.isfinite() and not stepped and scaler.loss_scale == 4
    select_row(monkeypatch, scaler="torch.amp.Missing")
    with pytest.raises(errors.PluginError, match=r"torch\.amp\.Missing"):
        pa.LossScaler("fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("sizes", [[10], [1, 4, 0, 5], [5, 5]])
def test_micro_batches_weigh_as_one_batch_and_are_clipped_once(precision, sizes):
    model, x, y = problem()
    reference = copy.deepcopy(model)
    scaler = pa.LossScaler(precision)
    optimizers, their_optimizer = [sgd(model[0]), sgd(model[2])], sgd(reference)
    for _ in range(2):
        *first, last = [
            (mse(model, a, b), None if sizes == [5, 5] else len(a))
            for a, b in zip(x.split(sizes), y.split(sizes), strict=True)
        ]
        for loss, weight in first:
            scaler.backward(loss, weight=weight)
        norm, stepped = scaler.step(last[0], optimizers, clip=0.5, weight=last[1])
        their_optimizer.zero_grad()
        mse(reference, x, y).backward()
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        their_optimizer.step()
        assert stepped and expected > 0.5 and model[0].weight.grad is None
        torch.testing.assert_close(norm, expected)
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])


def test_weights_are_checked_and_an_empty_batch_takes_no_step():
    model, x, y = problem()
    scaler, optimizer = pa.LossScaler("fp16"), sgd(model)
    assert not scaler.step(mse(model, x[:0], y[:0]), optimizer, weight=0).stepped
    assert scaler.loss_scale == 2**16 and not optimizer.state
    with pytest.raises(ValueError, match="cannot be -1"):
        scaler.backward(mse(model, x, y), weight=-1)
    with pytest.raises(TypeError, match="needs a torch optimizer"):
        scaler.step(mse(model, x, y), model)
    assert model[0].weight.grad is None
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        scaler.step(mse(copy.deepcopy(model), x, y), optimizer)
    scaler.backward(mse(model, x, y), weight=10)
    with pytest.raises(ValueError, match="all or for none"):
        scaler.step(mse(model, x, y), optimizer)


def test_sparse_gradients_are_unscaled():
    pa.set_backend("torch", "cpu")
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 1.0)
    norm, _ = pa.LossScaler("fp16").step(table(torch.tensor([1, 1])).sum(), optimizer)
    assert norm == 2 and table.weight.ravel().tolist() == [0, -2, 0]


def functional_step(scaler, w):
    _, grads = pa.value_and_grad(lambda w: scaler.scale(w[0] * w[0] + w[1] * w[1]))(w)
    return scaler, scaler.unscale(grads, clip=1.0)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("traced", [False, True])
def test_scale_and_unscale_on_each_framework(trainer, traced, precision):
    scaler = pa.LossScaler(precision, initial_scale=1024, growth_interval=2)
    step = functional_step
    if traced and trainer == "jax":
        step = compiled(trainer, functional_step)
    elif traced and trainer == "tensorflow":
        graph = compiled(trainer, lambda w: functional_step(scaler, w)[1])
        step = lambda scaler, w: (scaler, graph(w))  # noqa: E731
    scales = []
    for first in (3, math.inf, 3, 3, 3):
        scaler, (grads, norm, finite) = step(scaler, native(f32(first, 4)))
        assert bool(finite) == (first == 3)
        if finite:
            assert float(norm) == pytest.approx(10)
            assert_close(grads, [0.6, 0.8])
        scales.append(scaler.loss_scale)
    assert scales == ([1024, 512, 512, 1024, 1024] if scaler.enabled else [1] * 5)


def test_jax_refuses_a_scaler_that_jit_would_freeze():
    pa.set_backend("jax", "cpu")
    scaler = pa.LossScaler("fp16")
    with pytest.raises(ValueError, match="Pass the scaler in"):
        compiled("jax", lambda loss: scaler.scale(loss))(native(f32(1)))


def test_the_scale_never_reaches_zero():
    pa.set_backend("numpy", "cpu")
    scaler = pa.LossScaler("fp16")
    for _ in range(60):
        scaler.unscale([f32(math.nan)])
    assert scaler.loss_scale == 2**-24


def test_the_scaler_resumes_from_a_checkpoint(trainer, tmp_path):
    scaler = pa.LossScaler("fp16", growth_interval=2)
    for first in (math.inf, 3):
        functional_step(scaler, native(f32(first, 4)))
    pa.save_checkpoint(tmp_path / "run", {"scaler": scaler})
    for name in (trainer, "torch"):
        pa.set_backend(name, "cpu")
        fresh = pa.LossScaler("fp16", growth_interval=2)
        pa.load_checkpoint(tmp_path / "run", into={"scaler": fresh})
        assert fresh.loss_scale == 2**15
        functional_step(fresh, native(f32(3, 4)))
        assert fresh.loss_scale == 2**16


def one_weight(precision):
    pa.set_backend("torch", "cpu")
    w = torch.nn.Parameter(torch.zeros(()))
    return w, torch.optim.SGD([w], lr=1.0), pa.LossScaler(precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("as_tree", [False, True])
def test_unscale_averages_what_backward_accumulated(precision, as_tree):
    w, optimizer, scaler = one_weight(precision)
    scaler.backward(w * 2, weight=1)
    scaler.backward(w * 6, weight=3)
    assert scaler.unscale([w.grad] if as_tree else optimizer).grads[0] == 5
    optimizer.zero_grad()
    assert scaler.step(w * 3, optimizer).norm == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_mean_over_nothing_adds_nothing(precision):
    w, optimizer, scaler = one_weight(precision)
    mask = torch.zeros(3)
    scaler.backward(w * 2, weight=4)
    assert scaler.step((w * mask).sum() / mask.sum(), optimizer, weight=0) == (2, True)
    assert scaler.step(w * 3, optimizer) == (3, True)
    assert w == -5


def test_a_backward_pass_that_fails_is_not_counted():
    w, optimizer, scaler = one_weight("fp32")
    with pytest.raises(RuntimeError, match="scalar"):
        scaler.step(w * torch.ones(2), optimizer, weight=8)
    scaler.backward(w * 2)
    with pytest.raises(RuntimeError, match="scalar"):
        scaler.backward(w * torch.ones(2))
    assert scaler.step(w * 4, optimizer).norm == 3


def test_gradscalers_state_loads(tmp_path, caplog):
    w, optimizer, scaler = one_weight("fp16")
    theirs = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=100)
    theirs.scale(w * 1).backward()
    theirs.step(optimizer)
    theirs.update()
    for saved in (theirs, torch.amp.GradScaler("cpu", enabled=False)):
        torch.save({"scaler": saved.state_dict()}, tmp_path / "old.pt")
        pa.load_checkpoint(tmp_path / "old.pt", into={"scaler": scaler})
        assert scaler.state_dict() == {"scale": 512, "good_steps": 1}
    assert "growth_interval=100" in caplog.text and "growth_factor" not in caplog.text
    scaler.load_state_dict({**theirs.state_dict(), "scale": 0.0})
    assert scaler.loss_scale == 2**-24


def test_the_vendors_scaler_is_made_once_and_asked_on_a_rank_without_gradients(monkeypatch):
    model, x, y = problem()
    select_row(monkeypatch, scaler=f"{__name__}.VendorScaler")
    asked = []
    monkeypatch.setattr(VendorScaler, "flagged", property(lambda self: asked.append(self)))
    scaler, optimizer = pa.LossScaler("fp16", growth_interval=1), sgd(model)
    for _ in range(2):
        assert scaler.step(mse(model, x, y), optimizer).stepped
    assert scaler.unscale(optimizer).finite
    assert len(asked) == 3 and len(set(map(id, asked))) == 1


@pytest.mark.parametrize("in_scope", [True, False])
@pytest.mark.parametrize("traced", [True, False])
def test_an_overflow_on_one_mirrored_replica_is_skipped_by_all(traced, in_scope):
    import tensorflow as tf

    pa.set_backend("tensorflow", "cpu")
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope() if in_scope else contextlib.nullcontext():
        scaler = pa.LossScaler("fp16", initial_scale=8, growth_interval=2)

    def replica(values):
        value = values[tf.distribute.get_replica_context().replica_id_in_sync_group]
        return scaler.unscale([scaler.scale(value)])

    def step(values):
        return strategy.experimental_local_results(strategy.run(replica, (values,)))

    step = tf.function(step, autograph=False) if traced else step
    for second, scale in ((math.inf, 4), (2.0, 4), (2.0, 8)):
        results = step(tf.constant([3.0, second]))
        assert [bool(each.finite) for each in results] == [second == 2] * 2
        assert [float(each.norm) for each in results] == [3, second] and scaler.loss_scale == scale
