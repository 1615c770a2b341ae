"""One launch for each number of ranks runs all of its checks, which are in checks.py."""

import json
import subprocess
from functools import cache
from traceback import format_exception

import pytest

from tests.processes import ROOT, launch
from tests.training.layouts import checks
from tests.training.layouts.kit import CASES

LAUNCH_LIMIT = 1500  # Seconds. The first test that asks for a launch waits for all of its checks.
pytestmark = [pytest.mark.integration, pytest.mark.timeout(LAUNCH_LIMIT + 100)]

_STARTS = ("stored", "scalars", "a_rank", "only_rank", "batch_norm_uses_the_whole_batch-")
# In a launch of their own: torch's caches take two meshes of one shape for the same mesh.
OFFLOADED = tuple(name for name in CASES[2] if "offload" in name)
ON_DEVICES = tuple(name for name in CASES[2] if name.startswith(_STARTS) and name not in OFFLOADED)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(ranks, device="cpu", only=()):
        folder = tmp_path_factory.mktemp("layouts")
        env = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "POLYACCEL_DEVICE": device}
        arguments = "polyaccel", ranks, checks.__file__, folder, *only
        try:
            job = launch(*arguments, env=env, timeout=LAUNCH_LIMIT, check=False)
        except subprocess.TimeoutExpired as error:  # Or each later test would launch it again.
            job = subprocess.CompletedProcess(error.cmd, None, "", "".join(format_exception(error)))
        paths = [folder / f"{rank}.jsonl" for rank in range(ranks)]
        reports = [path.read_text().splitlines() if path.exists() else [] for path in paths]
        return job, [{name: failure for name, failure, _ in map(json.loads, r)} for r in reports]

    return of


def assert_passed(name, job, reports):
    for rank, report in enumerate(reports):
        failure = report.get(name, f"the job ended before this check:\n{job.stderr[-6000:]}")
        assert failure is None, f"on rank {rank}: {failure}"


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in CASES for name in CASES[n]])
def test_on_the_cpu(results, ranks, name):
    assert_passed(name, *results(ranks))


@pytest.mark.parametrize("name", ON_DEVICES)
def test_on_simnpu(results, name):
    assert_passed(name, *results(2, "simnpu", ON_DEVICES))


@pytest.mark.parametrize("name", OFFLOADED)
def test_offloaded_from_simnpu(results, name):
    assert_passed(name, *results(2, "simnpu", OFFLOADED))


@pytest.mark.parametrize("ranks", CASES)
def test_the_job_ends_cleanly(results, ranks):
    job, _ = results(ranks)
    assert job.returncode == 0, job.stderr[-6000:]
