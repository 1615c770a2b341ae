"""The kernel checks find wrong and missing ops, and print the line that mends the row."""

import re
import sys
from pathlib import Path

import pytest
import torch

from polyaccel_torch.compare.sample_ops import Inputs, common_ops
from tests.processes import run


def test_every_sample_is_a_call_that_torch_accepts():
    """The checks pass over a sample that the host refuses, so a mistake in one would hide."""
    for name, op in common_ops().items():
        op(
            Inputs(
                torch.int64 if "bitwise" in name else torch.float32, torch.device("cpu"), "plain"
            )
        )


@pytest.mark.integration
def test_faults_are_listed_and_the_printed_host_ops_mend_them():
    command = [sys.executable, "-m", "polyaccel", "conformance", "--backend", "torch"]
    command += ["--device", "simnpu", "--import", "broken_kernels", "--only", "kernels.float32"]
    settings = {"PYTHONPATH": Path(__file__).parent, "SIMNPU_MISSING_OPS": "roll"}
    done = run(command, settings, check=False)
    assert done.returncode == 1
    wrong = ["convolution", "cos", "erf", "silu_backward", "sin", "tanh"]
    assert dict(re.findall(r"^(\w+) is (.*) in float32$", done.stdout, re.MULTILINE)) == {
        **dict.fromkeys(wrong, "wrong"),
        "erfinv": "wrong, known",
        "roll": "missing",
    }
    right, *counts = re.search(
        r"^float32 +(\d+) +(\d+) +(\d+)$", done.stdout, re.MULTILINE
    ).groups()
    assert int(right) > 150 and counts == ["7", "1"]
    names = re.findall(r'"(\w+)"', re.search(r"host_ops=\{.*\}", done.stdout)[0])
    assert names == sorted([*wrong, "roll"])

    mended = run(command, settings | {"POLYACCEL_HOST_OPS": ",".join(names)})
    assert "erfinv is wrong, known" in mended.stdout and "host_ops" not in mended.stdout
