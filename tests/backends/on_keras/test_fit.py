"""Keras's `fit` on two ranks of each backend, and the example."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa
from tests.examples.running import accuracy_in
from tests.processes import ROOT, launch, run

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("fit_checks.py")
EXAMPLE = ROOT / "examples" / "train_keras.py"
CHECKS = re.findall(r"^def (check_\w+)", SCRIPT.read_text("utf-8"), re.MULTILINE)
ON_CPU = {"POLYACCEL_DEVICE": "cpu", "OMP_NUM_THREADS": 1, "POLYACCEL_TIMEOUT": 300}
JOBS = {
    "tensorflow": {},
    "torch": {},
    "jax": {"JAX_NUM_CPU_DEVICES": 2, "POLYACCEL_PARALLEL": "shard=2"},
}

KILLED_AT_STEP_53 = """
import os, runpy, signal, sys
import polyaccel as pa
asked, stop_requested = [], pa.stop_requested
def count():
    asked.append(1)
    if len(asked) > 53 and pa.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return stop_requested()
pa.stop_requested = count
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    env = ON_CPU | JOBS[request.param] | {"KERAS_BACKEND": request.param}
    folder = tmp_path_factory.mktemp("job")
    return launch("polyaccel", 2, SCRIPT, folder, env=env, timeout=800, check=False)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(job, check):
    assert job.stdout.count(f"passed {check}\n") == 2, job.stderr[-8000:]


def test_the_example_killed_on_two_ranks_resumes_to_the_weights_of_one_process(tmp_path):
    env = ON_CPU | {"KERAS_BACKEND": "torch"}
    alone = run([sys.executable, EXAMPLE, tmp_path / "alone"], env, timeout=800)
    (tmp_path / "kill.py").write_text(KILLED_AT_STEP_53)
    killed = launch(
        "polyaccel",
        2,
        tmp_path / "kill.py",
        EXAMPLE,
        tmp_path / "run",
        env=env,
        check=False,
        timeout=800,
    )
    assert killed.returncode and pa.latest_step(tmp_path / "run") == 50, killed.stderr
    resumed = launch("polyaccel", 2, EXAMPLE, tmp_path / "run", env=env, timeout=800)
    assert "Epoch 5/10" in resumed.stdout and "Epoch 4/10" not in resumed.stdout
    assert accuracy_in(resumed.stdout) == accuracy_in(alone.stdout) > 0.95
    got, wanted = (pa.load_checkpoint(tmp_path / name)["model"] for name in ("run", "alone"))
    assert len(wanted) == 4
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-5)


def test_the_example_runs_in_bf16_by_the_variable(tmp_path):
    env = ON_CPU | {"KERAS_BACKEND": "tensorflow", "POLYACCEL_PRECISION": "bf16"}
    printed = run([sys.executable, EXAMPLE, tmp_path], env, timeout=800).stdout
    assert accuracy_in(printed) > 0.95 and "(mixed_bfloat16)" in printed
