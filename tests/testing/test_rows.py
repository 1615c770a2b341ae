"""Every row that runs here passes the suite, and skips only what it should."""

import itertools
import json
import sys
from unittest import SkipTest

import pytest

from polyaccel.testing import CHECKS, Suite
from tests.processes import run
from tests.testing.skips import KERNELS, SKIPS

SUITES = {name: Suite(name, "cpu") for name in ("torch", "jax", "tensorflow", "numpy")}
SOME_KERNELS = {f"kernels.{name}" for name in ("bfloat16", "float64", "the_frameworks_own_samples")}


def cases():
    """Kernels take seconds for each dtype, so only some are run."""
    for backend, name in itertools.product(SUITES, CHECKS):
        is_long = name in KERNELS - SKIPS[backend]
        if not is_long or name in ("kernels.bfloat16", "kernels.bool"):
            yield pytest.param(backend, name, marks=[pytest.mark.integration] * is_long)


@pytest.mark.parametrize(("backend", "name"), list(cases()))
def test_the_cpu_conforms(backend, name):
    if name in SKIPS[backend]:
        with pytest.raises(SkipTest):
            SUITES[backend].check(name)
        return
    try:
        SUITES[backend].check(name)
    except SkipTest as skip:
        pytest.fail(f"skipped: {skip}")


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(set(CHECKS) - KERNELS, id="promises"),
        pytest.param(SOME_KERNELS, id="kernels", marks=pytest.mark.integration),
    ],
)
def test_simnpu_conforms(names):
    # In a process of its own, since it becomes torch's accelerator for good.
    command = ["-m", "polyaccel", "conformance", "--backend", "torch", "--device", "simnpu"]
    command += ["--json", *(f"--only={name}" for name in names)]
    settings = {
        "POLYACCEL_DEVICE": "cpu",
        "SIMNPU_ROUNDING": "own" if names == SOME_KERNELS else "",
    }
    done = run([sys.executable, *command], env=settings, check=False)
    report = json.loads(done.stdout)
    assert (report["framework"], report["kind"]) == ("torch", "simnpu")
    assert [result for result in report["results"] if result["status"] == "fail"] == []
    assert {result["name"]: result["status"] for result in report["results"]} == {
        name: "skip" if name in SKIPS["simnpu"] else "pass" for name in names
    }
    assert done.returncode == 0
