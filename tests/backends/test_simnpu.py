"""The simulated device, and the plugin that docs/plugins.md prints."""

import re
import sys
from pathlib import Path

import pytest

from tests.backends.installing import install
from tests.processes import ROOT, python, run


@pytest.mark.parametrize("files", ["simnpu_*checks.py", "gaps_checks.py"])
def test_the_device_behaves_as_an_accelerator(files):
    checks = sorted(Path(__file__).parent.glob(files))
    assert checks
    command = [sys.executable, "-m", "pytest", *checks, "--tb=short", "-p", "pytest_timeout"]
    assert " passed" in run(command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}, cwd=ROOT).stdout


def test_batch_norm_and_gathers_span_its_ranks():
    script = Path(__file__).with_name("simnpu_ranks.py")
    result = run([sys.executable, "-m", "polyaccel", "run", "-n", "2", script])
    assert result.stdout.count("checked") == 2


def test_the_core_and_the_backends_do_not_name_it():
    sources = [*ROOT.glob("polyaccel/**/*.py"), *ROOT.glob("backends/polyaccel_*/**/*.py")]
    assert sources
    assert [path for path in sources if "simnpu" in path.read_text().lower()] == []


def test_the_documented_plugin_installs_and_works_as_printed(tmp_path):
    page = (ROOT / "docs/plugins.md").read_text()
    module, project = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "toml")
    )
    assert len((module + project).splitlines()) < 30
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    (source / "polyaccel_acme.py").write_text(module)
    (source / "pyproject.toml").write_text(project)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source])
    extension = """
        from polyaccel_simnpu.extension import register
        register(kind="acme", collectives="accl", visible_devices="ACME_VISIBLE_DEVICES")
    """
    env = install(site, {"torch_acme": extension})
    code = """if True:
        import os, numpy as np, polyaccel as pa
        pa.set_backend("torch")
        clipped = pa.clip_grad(pa.to_device([np.array([3.0, 4.0])]), 1.0)
        print(clipped.grads[0].device, float(clipped.norm), pa.supports("float64"))
        os.environ["ACME_VISIBLE_DEVICES"] = "-1"
        pa.set_backend("torch")
    """
    result = python(code, env | {"POLYACCEL_DEVICE": "acme"}, check=False)
    assert result.stdout.split() == ["acme:0", "5.0", "False"], result.stderr
    assert "ACME_VISIBLE_DEVICES='-1' hides every device" in result.stderr
