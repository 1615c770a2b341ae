"""Other libraries' optimizers and wrappers step as in a plain loop."""

import copy

import pytest
import torch

import polyaccel as pa

pytestmark = pytest.mark.integration


def adam(parameters):
    return torch.optim.Adam(parameters, 0.1, eps=1.0, fused=True)


def lookahead(parameters):
    from pytorch_optimizer import Lookahead

    return Lookahead(adam(parameters), k=2)


def schedule_free(parameters):
    from schedulefree import ScheduleFreeWrapper

    optimizer = ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.1, fused=True))
    optimizer.train()
    return optimizer


def accelerated(parameters):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(adam(parameters))


def mmengine(parameters):
    from mmengine.optim import OptimWrapper

    return OptimWrapper(adam([{"params": [each]} for each in parameters]))


@pytest.fixture
def models():
    from accelerate.state import AcceleratorState

    pa.set_backend("torch", "cpu")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    yield model, copy.deepcopy(model)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [lookahead, schedule_free, accelerated, mmengine])
def test_a_wrapper_steps_on_the_clipped_mean(models, make, precision):
    model, reference = models
    ours, theirs, scaler = *(make(each.parameters()) for each in models), pa.LossScaler(precision)
    for x in torch.randn(4, 5, 4):
        for rows in x.split(3):
            with scaler.accumulate(model, 2):
                scaler.step(model(rows).square().mean(), ours, clip=0.3, weight=len(rows))
        theirs.zero_grad()
        reference(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        theirs.step()
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sams_two_passes_go_through_unscale(models, precision):
    from pytorch_optimizer import SAM

    model, reference = models
    ours, theirs = (SAM(each.parameters(), torch.optim.SGD, lr=0.1) for each in models)
    scaler = pa.LossScaler(precision)
    for x in torch.randn(3, 5, 4):
        for half in (SAM.first_step, SAM.second_step):
            scaler.backward(model(x).square().mean())
            assert scaler.unscale(ours).finite
            reference(x).square().mean().backward()
            half(ours, zero_grad=True)
            half(theirs, zero_grad=True)
    torch.testing.assert_close([*model.parameters()], [*reference.parameters()])
