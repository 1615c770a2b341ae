"""The suite's command line and its Python interface."""

import ctypes
import json
import os
import runpy
import shutil
import sys
import zipfile
from dataclasses import replace
from unittest import SkipTest

import pytest

import polyaccel as pa
from polyaccel.cli import main
from polyaccel.errors import InvalidValueError
from polyaccel.plugin import CAPABILITIES
from polyaccel.testing import CHECKS, Suite, launch, suite
from tests.processes import ROOT, python, run


def conformance(capsys, *options):
    code = main(["conformance", "--backend", "numpy", *options])
    return code, *capsys.readouterr()


def test_the_table_has_a_line_for_each_check_and_a_total(capsys):
    code, out, _ = conformance(capsys, "--only", "seeding", "--only", "device.claims_streams")
    first, *lines, last = out.splitlines()
    assert code == 0
    assert first == "Checking numpy on cpu:0"
    assert [line.split(maxsplit=2) for line in lines] == [
        *(["pass", name] for name in CHECKS if name.startswith("seeding.")),
        ["skip", "device.claims_streams", "the row does not claim streams"],
    ]
    assert last == "numpy on cpu:0: 4 passed, 0 failed, 1 skipped"


def test_a_failure_exits_with_1_and_is_shown_as_it_was_raised(capsys, monkeypatch):
    def refuse(count, device):
        raise OSError("driver [/bold] :smile:\nis gone")

    monkeypatch.setattr(pa.set_backend("numpy").impl.probes, "uniform", refuse)
    code, out, _ = conformance(capsys, "--only", "seeding", "--traceback")
    assert code == 1
    assert "OSError: driver [/bold] :smile: is gone" in out
    assert "in refuse" in out
    assert "0 passed, 4 failed" in out


def test_what_a_vendor_prints_stays_out_of_the_json(capfd, monkeypatch):
    def chatter(count, device):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        raise SkipTest

    monkeypatch.setattr(pa.set_backend("numpy").impl.probes, "uniform", chatter)
    _, out, err = conformance(capfd, "--only", "seeding", "--json")
    assert len(json.loads(out)["results"]) == 4
    assert "from Python" in err and "from C" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "seedng"], "Did you mean 'seeding'"),
        (["--device", "cuda"], "cuda"),
        (["--import", "no_such_plugin"], "Cannot import 'no_such_plugin'"),
        (["--timeout", "nan"], "timeout must be a positive number"),
    ],
)
def test_bad_options_are_errors_and_run_nothing(capsys, options, message):
    code, out, err = conformance(capsys, *options)
    assert (code, out) == (1, "")
    assert message in err


def test_check_speaks_as_a_test_does(monkeypatch):
    numpy = Suite("numpy")
    with pytest.raises(SkipTest, match="does not claim streams"):
        numpy.check("device.claims_streams")
    with pytest.raises(InvalidValueError, match="no check 'seeding'"):
        numpy.check("seeding")
    monkeypatch.setattr(numpy.select().impl.probes, "uniform", lambda count, device: 1 / 0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        numpy.check("seeding.seeds_and_draws_differ")


def test_the_operators_variables_neither_sway_it_nor_are_lost(monkeypatch):
    settings = {"POLYACCEL_DEVICE": "cuda", "POLYACCEL_PRECISION": "bf16"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    Suite("numpy", "cpu").check("precision.auto_takes_the_best_precision")
    assert {name: os.environ[name] for name in settings} == settings


def test_one_unshareable_accelerator_skips_the_two_rank_checks(monkeypatch):
    backend = pa.set_backend("numpy")
    lone = replace(backend, row=replace(backend.row, is_host=False))
    monkeypatch.setattr(Suite, "select", lambda self: lone)
    assert {(r.status, r.reason) for r in Suite().run(["ranks"])} == {
        ("skip", "it needs two devices")
    }


def test_every_capability_has_a_check():
    checks = [*suite._LOCAL.values(), *launch.RANK_CHECKS]
    assert {need for check in checks for need in check.needs} | {"collectives"} == CAPABILITIES
    assert len(checks) == len(set(CHECKS))


def test_it_imports_no_framework_and_no_pytest():
    loaded = python("import sys, polyaccel.testing; print(*sys.modules)").stdout.split()
    assert not {"torch", "jax", "tensorflow", "mindspore", "pytest"} & set(loaded)


def test_gpu_check_fails_clearly_without_a_gpu(tmp_path):
    command = [shutil.which("make"), "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}"]
    done = run(command, env={"PATH": tmp_path}, check=False)
    assert done.returncode != 0
    assert "gpu-check: no NVIDIA GPU" in done.stderr


def test_gpu_check_replaces_a_dependency_that_is_too_old(tmp_path, monkeypatch):
    def wheel(folder, name, version, *lines):
        (tmp_path / folder).mkdir(exist_ok=True)
        text = "\n".join([f"Name: {name}", f"Version: {version}", *lines])
        with zipfile.ZipFile(tmp_path / folder / f"{name}-{version}-any.whl", "w") as archive:
            archive.writestr(f"{name}-{version}.dist-info/METADATA", text)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "pyproject.toml").touch()
    prepare = runpy.run_path(str(ROOT / "mk/gpu_check.py"))["prepare"]
    wheel("dist", "polyaccel", "1", "Requires-Dist: ml-dtypes>=90", "Requires-Dist: numpy>=1.26")
    with pytest.raises(SystemExit, match="no ml_dtypes that is new enough"):
        prepare()
    for name in ("ml_dtypes", "numpy", "pluggy"):
        wheel("dist/gpu-wheels", name, "100.0rc1")
    prepare()
    unpacked = {path.name.partition("-")[0] for path in tmp_path.glob("build/*/*.dist-info")}
    assert unpacked == {"polyaccel", "ml_dtypes", "pluggy"}
