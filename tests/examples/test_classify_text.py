"""The text classifier that keeps its own DataLoader."""

import re
import sys

import pytest

from tests.processes import ROOT, launch, run

pytestmark = pytest.mark.integration

SCRIPT = ROOT / "examples" / "classify_text.py"


def numbers(output):
    return [float(number) for number in re.findall(r"(?:loss|accuracy:) ([\d.]+)", output)]


def test_two_ranks_learn_what_one_process_does_and_resume_from_it(tmp_path):
    alone = numbers(run([sys.executable, SCRIPT, tmp_path / "one"]).stdout)
    assert len(alone) == 7 and alone[-1] > 0.8
    two = launch("polyaccel", 2, SCRIPT, tmp_path / "two").stdout
    assert numbers(two) == pytest.approx(alone, abs=5e-3)
    resumed = run([sys.executable, SCRIPT, tmp_path / "two"]).stdout
    assert "resumed at step" in resumed
    assert numbers(resumed) == pytest.approx(alone[-2:], abs=5e-3)
