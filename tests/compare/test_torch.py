"""`pa.compare` on a simulated device whose kernels are spoiled, or right in their own way."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.processes import run

HERE = Path(__file__).parent
CHECKS = re.findall(r"^def (check_\w+)", (HERE / "on_simnpu.py").read_text("utf-8"), re.MULTILINE)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reproducers")
    return json.loads(run([sys.executable, HERE / "on_simnpu.py", folder]).stdout)


@pytest.mark.parametrize("check", CHECKS)
def test_on_simnpu(failures, check):
    assert failures[check] is None, failures[check]


@pytest.mark.integration
def test_real_models_raise_no_alarm_and_train_as_they_do_unwatched():
    precisions = ("float32", "bfloat16", "autocast-float16")
    found = json.loads(run([sys.executable, HERE / "models.py", *precisions]).stdout)
    assert len(found) == 15
    for name, outcome in found.items():
        assert outcome["differences"] == [], name
        assert outcome["is_unchanged"], name
        assert outcome["compared"] > 100 and outcome["worst"][0] > 0, name
        assert set(outcome["skipped"]) <= {"random"}, name
