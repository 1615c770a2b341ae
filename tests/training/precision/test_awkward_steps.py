"""Steps whose scaler was copied, or whose ranks do not all do the same."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import polyaccel as pa
from tests.processes import launch


@pytest.fixture
def model():
    pa.set_backend("torch", "cpu")
    return torch.nn.Linear(2, 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_scaler_goes_on_by_itself(model, clone):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scaler = pa.LossScaler("fp16", initial_scale=4, growth_interval=1)
    scaler.step(model.weight.sum(), optimizer)
    twin, its_optimizer, its_scaler = clone((model, optimizer, scaler))
    assert its_scaler.step(twin.weight.sum(), its_optimizer).stepped
    torch.testing.assert_close(twin.weight, model.weight - 0.5)
    assert (scaler.loss_scale, its_scaler.loss_scale) == (8, 16)


def test_an_evaluation_in_fp16_does_not_make_the_training_scale(model):
    """One rank may evaluate alone, and its gradients would then outweigh the others'."""
    scaler, optimizer = pa.LossScaler(), torch.optim.SGD(model.parameters(), 0.1)
    with torch.no_grad(), pa.autocast("fp16"):
        model(torch.ones(2))
    with pa.autocast():
        loss = model(torch.ones(2)).sum()
    assert scaler.step(loss, optimizer).stepped and not scaler.enabled


@pytest.mark.integration
def test_a_cross_entropy_on_two_ranks_gives_one_process_its_weights():
    script = Path(__file__).with_name("counts_on_ranks.py")
    assert launch("polyaccel", 2, script).stdout.count("all equal") == 2
