"""Networks, groups and optimizers that come and go in the middle of a run.

The losses are linear in scalars, so a step's norm is its own loss's factor, plus any leftover.
"""

import gc
from unittest.mock import Mock

import pytest
import torch

import polyaccel as pa
from polyaccel_torch.step import graphs

pytestmark = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def network():
    weight = torch.nn.Parameter(torch.zeros(()))
    return weight, torch.optim.SGD([weight], 1.0)


@pytest.fixture
def scaler(precision):
    pa.set_backend("torch", "cpu")
    return pa.LossScaler(precision, initial_scale=8)


def alone(scaler):
    a, on_a = network()
    for _ in range(3):
        scaler.step(a * 1, on_a)
    return a, on_a


def gan(scaler):
    (a, on_a), (b, on_b) = network(), network()
    for _ in range(3):
        assert scaler.step(b * 2, on_b).norm == 2
        assert scaler.step(a + b * 7, on_a).norm == 1
    assert scaler.step(b * 2, on_b).norm == 2
    return a, b, on_a, on_b


def penalty(scaler, weight):
    """A gradient penalty by torch's recipe. Its value is `weight`."""
    x = torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad(scaler.scale(weight * x), x, create_graph=True)
    return slope / scaler.loss_scale


@pytest.mark.parametrize("weight", [None, 3])
@pytest.mark.parametrize("penalised", [False, True])
def test_a_second_critic_joins_a_gan(scaler, penalised, weight):
    a, b, on_a, on_b = gan(scaler)
    late, on_late = network()
    scaler.step(a + late * 7, on_a)
    with pytest.raises(ValueError, match=r"did not use them.*zero_grad"):
        scaler.step(penalty(scaler, late) if penalised else late * 1, on_late)
    on_late.zero_grad()
    scaler.step(late * 1, on_late)
    for _ in range(3):
        assert scaler.step(a + b + late * 7, on_a, weight=weight).norm == 1
        assert scaler.step(b * 2, on_b, weight=weight).norm == 2
        loss = late + (penalty(scaler, late) if penalised else late)
        assert scaler.step(loss, on_late, weight=weight).norm == 2


def test_a_late_critic_that_is_stepped_by_hand_takes_no_scaled_leftover(scaler):
    a, _, on_a, _on_b = gan(scaler)
    late, on_late = network()
    scaler.step(a + late * 7, on_a)
    scaler.scale(late * 2).backward()
    if scaler.enabled:
        with pytest.raises(ValueError, match="did not use them"):
            scaler.unscale(on_late)
    else:  # As a plain loop without zero_grad would.
        assert scaler.unscale(on_late).norm == 9


@pytest.mark.parametrize("penalised", [False, True])
def test_a_first_critic_that_joins_late_is_refused_until_it_is_cleared(scaler, penalised):
    a, on_a = alone(scaler)
    late, on_late = network()
    scaler.step(a + late * 7, on_a)
    with pytest.raises(ValueError, match=r"did not use them.*zero_grad"):
        scaler.step(late + (penalty(scaler, late) if penalised else late), on_late)
    on_late.zero_grad()
    assert scaler.step(late * 2, on_late).norm == 2


def test_a_second_network_accumulates_by_hand_between_steps(scaler):
    (a, on_a), (b, on_b) = alone(scaler), network()
    for _ in range(4):
        scaler.step(a * 1, on_a)
        scaler.scale(b * 2).backward()
    assert scaler.unscale(on_b).norm == 8


def test_a_group_leaves_an_optimizer_and_returns(scaler):
    a, b, on_a, on_b = gan(scaler)
    extra, _ = network()
    on_b.add_param_group({"params": [extra]})
    scaler.step(b + extra, on_b)
    group = on_b.param_groups.pop()
    for _ in range(3):
        scaler.step(a + extra * 7, on_a)
        scaler.step(b * 1, on_b)
    on_b.param_groups.append(group)
    with pytest.raises(ValueError, match=r"did not use them.*zero_grad"):
        scaler.step(extra * 2, on_b)
    on_b.zero_grad()
    assert scaler.step(extra * 2, on_b).norm == 2


def test_a_plain_backward_counts_where_it_can_only_be_the_scripts_own(scaler):
    a, on_a = alone(scaler)
    (a * 2).backward()
    if scaler.enabled:  # It was not scaled.
        with pytest.raises(ValueError, match=r"scaler\.scale\(loss\)\.backward"):
            scaler.step(a * 3, on_a)
    else:
        assert scaler.step(a * 3, on_a).norm == 5


def test_only_an_optimizers_first_step_reads_the_graph(scaler, monkeypatch):
    a, b, on_a, on_b = gan(scaler)
    monkeypatch.delattr(graphs, "reach")
    assert scaler.step(a + b * 7, on_a).norm == 1 and scaler.step(b * 2, on_b).norm == 2


def test_a_new_group_takes_what_the_user_adds_by_hand(scaler):
    _, on_a = alone(scaler)
    late, _ = network()
    on_a.add_param_group({"params": [late]})
    scaler.scale(late * 2).backward()
    assert scaler.step(late * 3, on_a).norm == 5


def test_a_replaced_optimizer_takes_what_the_user_adds_by_hand(scaler):
    a, on_a = alone(scaler)
    on_a = torch.optim.SGD([a], 1.0)
    gc.collect()
    scaler.scale(a * 2).backward()
    assert scaler.step(a * 3, on_a).norm == 5


@pytest.mark.parametrize("weight", [None, 3])
def test_a_network_between_two_optimizers_loses_only_the_leftovers(scaler, weight):
    a, b, on_a, on_b = gan(scaler)
    for reaches_it in (True, False):
        on_b = torch.optim.SGD([b], 1.0)
        gc.collect()
        for _ in range(2):
            scaler.step(a * 1, on_a, weight=weight)
        if reaches_it:
            scaler.step(a + b * 7, on_a, weight=weight)
        else:
            scaler.scale(b * 3).backward()
        assert scaler.step(b * 2, on_b).norm == (2 if reaches_it else 5)


@pytest.mark.parametrize("weight", [None, 3])
def test_a_failed_pass_leaves_nothing_for_another_optimizer(scaler, weight):
    a, b, on_a, on_b = gan(scaler)
    failing = a * 1
    failing.register_hook(Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        scaler.step(failing + b * 7, on_a, weight=weight)
    assert b.grad == 7 * scaler.loss_scale
    assert scaler.step(b * 2, on_b).norm == 2
