"""offload_checks.py runs in a process of its own, since loading simnpu changes torch for good."""

import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, run


def run_checks(device):
    checks = Path(__file__).with_name("offload_checks.py")
    command = [sys.executable, "-m", "pytest", checks, "--tb=short", "-p", "pytest_timeout"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "OFFLOAD_FROM": device, "NVIDIA_TF32_OVERRIDE": 0}
    assert " passed" in run(command, env, cwd=ROOT).stdout


@pytest.mark.integration
def test_offloading_from_simnpu():
    run_checks("simnpu")
