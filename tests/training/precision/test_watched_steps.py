"""A step skips torch's profiler range, but nothing that watches an optimizer may miss it."""

import contextlib

import pytest
import torch
from torch.optim import optimizer as all_optimizers

import polyaccel as pa

# A scheduler warns if it has seen no step.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=[False, True], ids=["plain", "fused"])
def optimizer(request):
    pa.set_backend("torch", "cpu")
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1.0, fused=request.param)


@pytest.fixture(params=[False, True], ids=["unscheduled", "scheduled"])
def step(request, optimizer):
    """Takes the weight from 0 to -1."""
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0) if request.param else None
    (weight,) = optimizer.param_groups[0]["params"]

    def run(given):
        pa.LossScaler().step(weight.sum() * 4, given, clip=1.0)
        if schedule:
            schedule.step()
        assert weight.item() == -1

    return run


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(("when", "expected"), [(None, []), ("pre", [0]), ("post", [-1])])
def test_hooks_run(optimizer, step, when, expected, is_global):
    seen, hook = [], contextlib.nullcontext()
    if when:
        owner, name = (all_optimizers, "optimizer_step") if is_global else (optimizer, "step")
        register = getattr(owner, f"register_{name}_{when}_hook")
        hook = register(lambda *_: seen.append(optimizer.param_groups[0]["params"][0].item()))
    with hook:
        step(optimizer)
    assert seen == expected


def test_the_profiler_records_the_step(optimizer, step):
    with torch.autograd.profiler.profile() as profile:
        step(optimizer)
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


def test_a_wrapper_that_lends_its_optimizers_methods(optimizer, step):
    class Lender:
        __slots__ = ("__weakref__",)

        def __getattr__(self, name):
            return getattr(optimizer, name)

    step(Lender())
