"""Steps with a fused optimizer. The CPU stands in for an accelerator, and may not be read."""

import contextlib
import copy
import dataclasses
import functools
import json
import math
import pickle

import pytest
import torch

import polyaccel as pa
from polyaccel.devices import selection
from polyaccel_torch import gradients
from tests.tensors.gradients.kit import NoReading

OPTIMIZERS = {
    "AdamW": lambda parameters, **options: torch.optim.AdamW(parameters, 0.01, **options),
    "SGD": lambda parameters, **options: torch.optim.SGD(parameters, 0.1, 0.9, **options),
    "Adagrad": lambda parameters, **options: torch.optim.Adagrad(parameters, 0.1, **options),
}


@pytest.fixture(params=["host", "device"])
def unread(request, monkeypatch):
    """A region in which, on the stand-in device, reading a value fails."""
    backend = pa.set_backend("torch", "cpu")
    if request.param == "host":
        return contextlib.nullcontext
    row = dataclasses.replace(backend.row, is_host=False)
    monkeypatch.setattr(selection, "_current", dataclasses.replace(backend, row=row))
    monkeypatch.setattr(gradients, "_IS_CPU", lambda _: False)
    return NoReading


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model, copy.deepcopy(model), torch.randn(10, 4), torch.randn(10, 1) * 3


@pytest.mark.parametrize("clip", [None, 0.5, 100.0])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_steps_match_gradscalers(unread, name, precision, clip):
    model, reference, x, y = problem()
    optimizer = OPTIMIZERS[name](model.parameters(), fused=True)
    their_optimizer = OPTIMIZERS[name](reference.parameters())
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    ours = pa.LossScaler(precision, initial_scale=64, growth_interval=2)
    theirs = torch.amp.GradScaler("cpu", 64.0, growth_interval=2, enabled=ours.enabled)
    for index, overflows in enumerate([True, False, False, False, True, False]):
        factor = math.inf if overflows and ours.enabled else 1
        # SGD waits until its momentum exists.
        with unread() if name != "SGD" or index > 1 else contextlib.nullcontext():
            norm, stepped = ours.step((model(x) - y).square().mean() * factor, optimizer, clip=clip)
        their_optimizer.zero_grad()
        theirs.scale((reference(x) - y).square().mean() * factor).backward()
        theirs.unscale_(their_optimizer)
        their_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or math.inf)
        theirs.step(their_optimizer)
        theirs.update()
        assert stepped == (factor == 1) and ours.loss_scale == theirs.get_scale()
        if stepped:
            schedule.step()
            torch.testing.assert_close(norm, their_norm)
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])
    assert not hasattr(optimizer, "grad_scale") and model[0].weight.grad is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("sizes", [[10], [3, 0, 7], [0, 10]])
def test_a_tensor_as_weight_is_not_read(unread, precision, sizes):
    model, reference, x, y = problem()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    scaler = pa.LossScaler(precision, initial_scale=64, growth_interval=1)

    def step(sizes):
        for rows in torch.arange(sum(sizes)).split(sizes):
            mask = torch.isin(torch.arange(10), rows)[:, None]
            with unread(), scaler.accumulate(model, len(sizes)):
                loss = ((model(x) - y).square() * mask).sum() / mask.sum()
                result = scaler.step(loss, optimizer, clip=0.5, weight=mask.sum())
        return result

    for _ in range(2):
        norm, stepped = step(sizes)
        reference.zero_grad()
        (reference(x) - y).square().mean().backward()
        assert stepped
        torch.testing.assert_close(
            norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        )
        torch.optim.SGD(reference.parameters(), 0.1).step()
        state = scaler.state_dict()
        assert not step([0] * len(sizes)).stepped and scaler.state_dict() == state
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])


def test_stepped_reads_as_a_bool_and_the_state_still_loads(unread):
    model, _, x, _ = problem()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = pa.LossScaler("fp16", growth_interval=3)
    good, bad = (scaler.step(model(x).sum() * k, optimizer).stepped for k in (1, math.nan))
    assert (good, bad) == (True, False) and sum([good, bad, good]) == 2 and 1 - bad == 1
    assert (True & good, bad | False, good * 3, {True: "yes"}[good]) == (True, False, 3, "yes")
    assert f"{good} {bad!r}" == "True False" and pickle.loads(pickle.dumps(good)) is True
    assert json.loads(json.dumps(scaler.state_dict())) == {"scale": 2**15, "good_steps": 0}
    scaler.load_state_dict({"scale": 4.0, "good_steps": 7})
    scaler.step(model(x).sum(), optimizer)
    assert scaler.loss_scale == 8 == copy.deepcopy(scaler).loss_scale
    assert scaler.step(model(x).sum(), torch.optim.SGD(model.parameters())).stepped is True


@pytest.mark.parametrize("way", ["hook", "subclass", "decorator"])
def test_code_that_runs_before_the_kernel_sees_true_gradients(unread, way):
    w, seen = torch.nn.Parameter(torch.zeros(1)), []

    class Looking(torch.optim.Adam):
        def step(self):
            seen.append(w.grad.item())
            super().step()

    optimizer = (Looking if way == "subclass" else torch.optim.Adam)([w], fused=True)
    if way == "hook":
        optimizer.register_step_pre_hook(lambda *_: seen.append(w.grad.item()))
    if way == "decorator":
        step = optimizer.step
        optimizer.step = functools.wraps(step)(lambda: (seen.append(w.grad.item()), step()))
    pa.LossScaler("fp16").step(w.sum() * 4, optimizer, clip=1.0)
    assert seen == [1]
