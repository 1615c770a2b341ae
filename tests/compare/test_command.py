"""`polyaccel compare`, from the finding to the cure."""

import json
import sys
from pathlib import Path

import pytest

from polyaccel.cli import main
from tests.processes import run

SCRIPT = Path(__file__).parent / "train.py"


def compare(folder, *words, env=None):
    command = [sys.executable, "-m", "polyaccel", "compare", "--json", "report.json", *words]
    done = run(command, env, cwd=folder, check=False)
    assert (folder / "report.json").exists(), done.stderr
    return done, json.loads((folder / "report.json").read_text("utf-8"))


def line_of(text):
    lines = SCRIPT.read_text("utf-8").splitlines()
    return f"{SCRIPT}:{next(i for i, line in enumerate(lines, 1) if text in line)}"


def losses(done):
    return [line for line in done.stdout.splitlines() if line.startswith("step ")]


def test_a_wrong_kernel_is_named(tmp_path):
    options = ("--device", "simnpu", "--steps", "2", "--html", "report.html")
    done, report = compare(tmp_path, *options, SCRIPT, "polyaccel")
    assert done.returncode == 1 and len(losses(done)) == 2
    (found,) = report["differences"]
    assert (found["op"], found["module"], found["where"]) == ("gelu", "1", line_of("loss = "))
    assert Path(found["reproducer"]).is_relative_to(tmp_path / "polyaccel-compare")
    assert done.stdout.splitlines()[-1].strip() == report["cure"] == "POLYACCEL_HOST_OPS=gelu"
    assert "gelu differs" in done.stderr
    assert "1: gelu" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.integration
def test_the_cure_gives_the_hosts_losses(tmp_path):
    words = ("--steps", "3", SCRIPT, "polyaccel")
    wrong, report = compare(tmp_path, "--device", "simnpu", *words)
    assert run([sys.executable, report["differences"][0]["reproducer"]]).stdout.endswith("right\n")
    cure = dict([report["cure"].split("=")])
    mended, report = compare(tmp_path, "--device", "simnpu", *words, env=cure)
    assert (mended.returncode, report["differences"]) == (0, [])
    on_host, _ = compare(tmp_path, "--device", "cpu", *words)
    assert losses(mended) == losses(on_host) != losses(wrong)


@pytest.mark.integration
@pytest.mark.parametrize("layout", ["replicate", "shard"])
def test_a_fault_on_one_of_two_ranks(tmp_path, layout):
    options = ("--device", "simnpu", "-n", "2", "--parallel", layout, "--steps", "2")
    done, report = compare(tmp_path, *options, SCRIPT, "polyaccel")
    assert done.returncode == 1 and "the script failed" not in done.stderr, done.stderr
    found = [(each["op"], each["module"], each["ranks"]) for each in report["differences"]]
    assert found == [("gelu", "1", [1])]
    assert {each["reason"] for each in report["not_compared"]} <= {"collective"}
    assert report["ops"]["gelu_backward"] >= 4


@pytest.mark.integration
def test_a_redirected_program_that_spawns_its_ranks(tmp_path):
    done, report = compare(tmp_path, "--device", "simnpu", "--redirect", SCRIPT, "cuda")
    assert done.returncode == 1 and "the script failed" not in done.stderr, done.stderr
    found = [(each["op"], each["where"]) for each in report["differences"]]
    assert found == [("gelu", line_of('device="cuda"'))]


@pytest.mark.integration
@pytest.mark.parametrize(("code", "status", "message"), [(0, 2, "--redirect"), (7, 7, "failed")])
def test_a_script_that_fails_or_leaves_the_device_idle_is_no_pass(tmp_path, code, status, message):
    done, report = compare(tmp_path, "--device", "simnpu", SCRIPT, code)
    assert (done.returncode, report["compared"]) == (status, 0)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "0", SCRIPT], "at least 1"),
        (["--json", "no/such/folder/report.json", SCRIPT], "Cannot write --json"),
        (["--html", "absent.py", "x"], "would overwrite"),
        (["no_such_script.py"], "There is no script"),
    ],
)
def test_bad_options_run_nothing(capsys, words, message):
    words = [str(word) for word in words]
    assert main(["compare", *words]) == 1
    assert message in capsys.readouterr().err
