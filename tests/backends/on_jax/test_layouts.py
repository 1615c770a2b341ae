"""JAX's layouts on four devices: in one process, and in two."""

import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa
from tests.examples.running import STEPS, run_example
from tests.processes import launcher_command, run

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("layout_checks.py")
CHECKS = re.findall(r"^def (check_\w+)", SCRIPT.read_text("utf-8"), re.MULTILINE)


@pytest.fixture(scope="module", params=[1, 2], ids=["1x4", "2x2"])
def job(request, tmp_path_factory):
    ranks = request.param
    command = [sys.executable] if ranks == 1 else launcher_command("polyaccel", ranks)
    env = {"JAX_NUM_CPU_DEVICES": 4 // ranks, "POLYACCEL_DEVICE": "cpu", "POLYACCEL_TIMEOUT": 200}
    done = run([*command, SCRIPT, tmp_path_factory.mktemp("job")], env, timeout=800, check=False)
    return ranks, done.stdout, done.stderr


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(job, check):
    ranks, printed, errors = job
    assert printed.count(f"passed {check}\n") == ranks, errors[-8000:]


def test_the_example_stops_in_one_layout_resumes_in_another_and_exports(tmp_path):
    whole = run_example("train_jax", tmp_path / "whole")
    sharded = {"JAX_NUM_CPU_DEVICES": 2, "POLYACCEL_PARALLEL": "shard"}
    first = run_example(
        "train_jax",
        tmp_path / "run",
        ranks=2,
        launcher="polyaccel",
        stop_at=5,
        by=signal.SIGTERM.name,
        **sharded,
    )
    split = {"JAX_NUM_CPU_DEVICES": 2, "POLYACCEL_PARALLEL": "tensor=2"}
    second = run_example("train_jax", tmp_path / "run", **split)
    assert first.exit_code == 0
    assert [*first.losses, *second.losses] == list(range(1, STEPS + 1))
    # The eleventh batch is padded, and padding moves the rows that dropout draws for.
    early = list((first.losses | second.losses).values())[:10]
    np.testing.assert_allclose(early, list(whole.losses.values())[:10], atol=1e-5)
    assert second.accuracy > 0.95
    exported, saved = (pa.load_checkpoint(tmp_path / name) for name in ("run.safetensors", "run"))
    np.testing.assert_array_equal(exported["hidden.kernel"], saved["model"]["hidden.kernel"])
