"""Every row that runs here passes the suite, and skips only what it should."""

import json
import sys
from unittest import SkipTest

import pytest

from polyaccel.testing import CHECKS, Suite
from tests.processes import run
from tests.testing.skips import SKIPS

SUITES = {name: Suite(name, "cpu") for name in ("torch", "jax", "tensorflow", "numpy")}


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("backend", SUITES)
def test_the_cpu_conforms(backend, name):
    if name in SKIPS[backend]:
        with pytest.raises(SkipTest):
            SUITES[backend].check(name)
        return
    try:
        SUITES[backend].check(name)
    except SkipTest as skip:
        pytest.fail(f"skipped: {skip}")


def test_simnpu_conforms():
    # In a process of its own, since it becomes torch's accelerator for good.
    command = ["-m", "polyaccel", "conformance", "--backend", "torch", "--device", "simnpu"]
    done = run([sys.executable, *command, "--json"], env={"POLYACCEL_DEVICE": "cpu"}, check=False)
    report = json.loads(done.stdout)
    assert (report["framework"], report["kind"]) == ("torch", "simnpu")
    assert [result for result in report["results"] if result["status"] == "fail"] == []
    assert {result["name"]: result["status"] for result in report["results"]} == {
        name: "skip" if name in SKIPS["simnpu"] else "pass" for name in CHECKS
    }
    assert done.returncode == 0
