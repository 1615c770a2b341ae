"""Runs the CUDA programs in programs/, each in one process or one pair of ranks.

A program holds many cases, which check their own answers. Each case is a test here.
"""

import functools
import json
import re
import sys
from pathlib import Path

import pytest

from tests.processes import launcher_command, run

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {"HF_HUB_OFFLINE": 1, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
slow = pytest.mark.integration


def cases_of(program):
    return re.findall(r"^def (case_\w+)", (PROGRAMS / f"{program}.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def run_program(program, device, ranks=1, chosen=()):
        folder = tmp_path_factory.mktemp(program)
        start = launcher_command("torchrun", ranks) if ranks > 1 else [sys.executable]
        command = [*start, "-m", "polyaccel.redirect", PROGRAMS / f"{program}.py", folder, *chosen]
        done = run(command, {**OFFLINE, "POLYACCEL_DEVICE": device}, cwd=folder, check=False)
        assert done.stderr.count(f'polyaccel: "cuda" was {device}.') == 1, done.stderr[-4000:]
        return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]

    return run_program


def assert_passed(reports, case):
    for report in reports:
        assert report[case] is None, report[case]


@pytest.mark.parametrize("case", cases_of("tensor_idioms") + cases_of("idioms"))
@pytest.mark.parametrize("device", ["simnpu", pytest.param("cpu", marks=slow)])
def test_an_idiom(outcomes, device, case):
    assert_passed(outcomes("idioms", device), case)


@slow
@pytest.mark.parametrize("case", cases_of("ranks"))
@pytest.mark.parametrize("device", ["simnpu", "cpu"])
def test_an_idiom_on_two_ranks(outcomes, device, case):
    assert_passed(outcomes("ranks", device, 2), case)


@slow
@pytest.mark.parametrize("case", cases_of("libraries"))
@pytest.mark.parametrize("device", ["simnpu", "cpu"])
def test_a_library_goes_to_the_device(outcomes, device, case):
    assert_passed(outcomes("libraries", device), case)


ON_RANKS = ("case_trainer_in_bf16_resumes_exactly", "case_accelerate")


@slow
@pytest.mark.parametrize("case", ON_RANKS)
def test_a_library_trains_one_model_on_two_ranks(outcomes, case):
    assert_passed(outcomes("libraries", "simnpu", 2, ON_RANKS), case)
