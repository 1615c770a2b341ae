"""The guide's backend for MLX, built as a wheel of its own and found through its entry point."""

import re
import sys

import pytest

from tests.processes import ROOT, python, run

GUIDE = ROOT / "docs" / "new-framework.md"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    run([sys.executable, "-m", "pip", "install", *options, ROOT / "examples" / "polyaccel-mlx"])
    return {"PYTHONPATH": site}


def test_it_passes_the_checks_of_the_parts_that_it_has_and_skips_the_rest(installed):
    code = """
from polyaccel.testing import Suite
for result in Suite("mlx", "cpu").run():
    print(result.status, result.name, result.reason)
"""
    lines = python(code, installed).stdout.splitlines()
    assert [line for line in lines if line.startswith("fail")] == []
    passed = {line.split()[1].partition(".")[0] for line in lines if line.startswith("pass")}
    assert {"placement", "seeding", "checkpoints"} <= passed
    assert any(line.startswith("skip") and "no gradients part" in line for line in lines)


def test_the_guides_script_resumes_bit_for_bit(installed, tmp_path):
    script = re.search(r"^```py\n(# train\.py.*?)^```$", GUIDE.read_text("utf-8"), re.S | re.M)[1]

    def train(folder, epochs):
        (tmp_path / folder).mkdir(exist_ok=True)
        code = script.replace("EPOCHS = 20", f"EPOCHS = {epochs}")
        return python(code, installed, cwd=tmp_path / folder).stdout.splitlines()

    whole = train("whole", 20)
    assert float(whole[-1].split()[-1]) < 0.2 * float(whole[0].split()[-1])
    assert train("broken", 7) + train("broken", 20) == whole


def test_the_guide_quotes_the_backend_as_it_is():
    quoted = re.findall(
        r"^```py\n# (polyaccel_mlx/\S+)\n(.*?)^```$", GUIDE.read_text(), re.S | re.M
    )
    assert len(quoted) >= 3
    for name, code in quoted:
        assert code in (ROOT / "examples" / "polyaccel-mlx" / name).read_text("utf-8"), name
