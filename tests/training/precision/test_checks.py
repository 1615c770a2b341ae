"""What the step checks and does by itself."""

import contextlib
import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

import polyaccel as pa
from benchmarks.launches import as_accelerator
from polyaccel import errors
from tests.tensors.gradients.kit import NoReading


@pytest.fixture
def model():
    pa.set_backend("torch", "cpu")
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_step_that_is_not_finite_changes_nothing(model, caplog, bad, fused, precision):
    reference, x = copy.deepcopy(model), torch.randn(5, 4)
    ours = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    theirs, scaler = torch.optim.AdamW(reference.parameters(), 0.1), pa.LossScaler(precision)
    for factor in (1, bad, 1):
        assert scaler.step(model(x).square().mean() * factor, ours).stepped == (factor == 1)
    for _ in range(2):
        theirs.zero_grad()
        reference(x).square().mean().backward()
        theirs.step()
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])
    assert "Step 2 was skipped" in caplog.text


@pytest.mark.parametrize(("precision", "longest"), [("fp32", 16), ("fp16", 32)])
def test_a_run_of_such_steps_raises(model, precision, longest):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), pa.LossScaler(precision)
    for factor in [math.nan] * (longest - 1) + [1] + [math.nan] * (longest - 1):
        scaler.step(model.weight.sum() * factor, optimizer)
    with pytest.raises(errors.NonFiniteError, match=f"{longest} steps in a row"):
        scaler.step(model.weight.sum() * math.nan, optimizer)
    assert model.weight.isfinite().all() and model.weight.grad is None


@pytest.mark.parametrize("amp_kernels", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_on_an_accelerator_the_check_never_waits(model, caplog, fused, amp_kernels):
    before, x = model.weight.detach().clone(), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=fused)
    with as_accelerator(amp_kernels=amp_kernels):
        scaler = pa.LossScaler()
        with NoReading():
            steps = [scaler.step(model(x).sum() * k, optimizer) for k in (1, math.nan, 1)]
        assert [step.stepped for step in steps] == [True, False, True]
        torch.testing.assert_close(model.weight, before - 2)
        scaler.state_dict()
        assert "Step 2 was skipped" in caplog.text
        with pytest.raises(errors.NonFiniteError), NoReading():
            for _ in range(32):
                scaler.step(model(x).sum() * math.inf, optimizer, clip=1.0)
    torch.testing.assert_close(model.weight, before - 2)


@pytest.mark.parametrize("made_first", [True, False])
def test_the_scaler_follows_autocast_into_fp16(model, made_first):
    scaler, optimizer = pa.LossScaler(), torch.optim.SGD(model.parameters(), 0.1)
    with pa.autocast("fp16"):
        loss = model(torch.ones(1, 4)).float().sum() * 2.0**-30  # Its gradient is 0 in fp16.
    norm = (scaler if made_first else pa.LossScaler()).step(loss, optimizer).norm
    assert norm == pytest.approx(15**0.5 * 2.0**-30)
    later = pa.LossScaler()
    later.step(model(torch.ones(1, 4)).sum(), optimizer)
    assert not later.enabled


def test_fp16_parameters_are_refused_unless_frozen(model):
    frozen = torch.nn.Parameter(torch.ones(1).half(), requires_grad=False)
    optimizer, scaler = torch.optim.SGD([*model.parameters(), frozen], 0.1), pa.LossScaler("fp16")
    assert scaler.step(model.weight.sum() * frozen.sum() / 64, optimizer).stepped
    model.half()
    with pytest.raises(errors.UnsupportedError, match="float32"):
        scaler.step(model.weight.sum(), optimizer)
    with pytest.raises(errors.UnsupportedError, match="float32"):
        scaler.unscale(optimizer)


def test_a_region_around_the_whole_loop_sees_each_steps_weights(model):
    def outputs(net, around):
        optimizer, scaler, seen = torch.optim.SGD(net.parameters(), 0.25), pa.LossScaler(), []
        with around:
            for _ in range(3):
                with pa.autocast("bf16"):
                    seen.append(net(torch.ones(4)).sum())
                scaler.step(seen[-1], optimizer)
        return torch.stack(seen).tolist()

    plain = outputs(copy.deepcopy(model), contextlib.nullcontext())
    assert outputs(model, pa.autocast("bf16")) == plain and len(set(plain)) == 3


LOSSES = {
    "samples": lambda out, y: mse_loss(out, torch.ones_like(out)),
    "tokens": lambda out, y: cross_entropy(out.flatten(0, 1), y.flatten()),
    "classes second": lambda out, y: cross_entropy(out.transpose(1, 2), y).double(),
    "smoothed": lambda out, y: cross_entropy(out.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "smoothed, classes second": lambda out, y: cross_entropy(out.mT, y, label_smoothing=0.1),
    "class weights": lambda out, y: cross_entropy(out.mT, y, torch.tensor([1.0, 2, 5])),
}


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_micro_batches_of_a_loader_weigh_by_their_size(model, name, on_accelerator):
    x, y = torch.randn(11, 6, 4), torch.randint(3, (11, 6))
    y[:3, 1:], y[4:8] = -100, -100
    reference, loss_of = copy.deepcopy(model), LOSSES[name]
    loss_of(reference(x), y).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()
    with as_accelerator() if on_accelerator else contextlib.nullcontext():
        scaler = pa.LossScaler()
    loader, optimizer = pa.Loader((x, y), 4), torch.optim.SGD(model.parameters(), 1.0)
    for inputs, labels in loader:
        with scaler.accumulate(model, 5, last=loader.is_last):
            scaler.step(loss_of(model(inputs), labels), optimizer)
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])


def test_a_loader_is_not_saved_past_a_micro_batch_that_waits(model, tmp_path):
    loader, optimizer = pa.Loader(torch.ones(8, 4), 2), torch.optim.SGD(model.parameters(), 0.1)
    scaler, saved = pa.LossScaler(), []
    for x in loader:
        with scaler.accumulate(model, 2):
            scaler.step(model(x).mean(), optimizer)
        try:
            pa.save_checkpoint(tmp_path, {"model": model, "loader": loader}, step=loader.step)
            saved.append(loader.step)
        except errors.PolyaccelError as error:
            assert "micro-batch" in str(error)
    assert saved == [2, 4]
