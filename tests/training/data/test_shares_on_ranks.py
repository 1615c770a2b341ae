"""Gathered losses, dropped samples and noise on real ranks."""

import numpy as np
import pytest

import polyaccel as pa
from tests.processes import launch
from tests.training.data import loops_script, run_checks
from tests.training.data import shares_script as script

GATHERS = script.CHECKS[:2]


@pytest.mark.parametrize(
    ("device", "size"),
    [("cpu", 2), *(pytest.param(d, 3, marks=pytest.mark.integration) for d in ("cpu", "simnpu"))],
)
def test_ranks_do_what_one_process_does(device, size):
    job = launch("polyaccel", size, run_checks.__file__, "shares_script", device)
    assert job.stdout.count("passed") == len(script.CHECKS)


@pytest.mark.integration
def test_loops_as_people_write_them_train_what_plain_torch_does():
    job = launch("polyaccel", 3, run_checks.__file__, "loops_script", "cpu")
    assert job.stdout.count("passed") == len(loops_script.CHECKS)


@pytest.mark.parametrize("check", GATHERS)
def test_one_rank_gathers_as_several_do(check):
    pa.set_backend("torch", "cpu")
    check()


def test_a_gather_under_jax_grad_is_refused():
    import jax

    pa.set_backend("jax", "cpu")
    loader = pa.Loader(np.ones(2), 2)
    for batch in loader:
        for gather in (pa.all_gather, loader.gather):
            with pytest.raises(pa.errors.UnsupportedError, match="cannot be traced"):
                jax.grad(lambda x, gather=gather: gather(x).sum())(batch)
