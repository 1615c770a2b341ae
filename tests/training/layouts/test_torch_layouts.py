"""One launch for each number of ranks runs all of its checks, which are in checks.py."""

import json
from functools import cache

import pytest

from tests.processes import ROOT, launch
from tests.training.layouts import checks
from tests.training.layouts.kit import CASES

pytestmark = pytest.mark.integration

ON_DEVICES = tuple(name for name in CASES[2] if name.startswith(("scalars", "a_rank", "only_rank")))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(ranks, device="cpu", only=()):
        folder = tmp_path_factory.mktemp("layouts")
        env = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "POLYACCEL_DEVICE": device}
        job = launch(
            "polyaccel", ranks, checks.__file__, folder, *only, env=env, timeout=900, check=False
        )
        reports = [(folder / f"{rank}.jsonl").read_text().splitlines() for rank in range(ranks)]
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


@pytest.mark.parametrize("ranks", CASES)
def test_the_job_ends_cleanly(results, ranks):
    job, _ = results(ranks)
    assert job.returncode == 0, job.stderr[-6000:]
