"""`polyaccel doctor` and `polyaccel table`."""

import json
import sys

import numpy as np
import pytest

from tests.backends.installing import install
from tests.processes import run

ROW = "from polyaccel_numpy import NumpyDevice\nROW = NumpyDevice(kind={0!r}, requires={0!r})"


def command(*words, env=None, **options):
    return run([sys.executable, "-m", "polyaccel", *words], env, **options)


@pytest.fixture(scope="module")
def wreck(tmp_path_factory):
    """A machine on which all but NumPy's CPU is broken, each in its own way."""
    kill = "import os, sys; print('bad driver', file=sys.stderr); os.kill(os.getpid(), 9)"
    modules = {
        "torch": kill,
        "tensorflow": "print('noise'); raise ImportError('undefined symbol')",
        "jax": "raise SystemExit(3)",
        "crasher": kill,
        "crasher_row": ROW.format("crasher"),
    }
    points = {"polyaccel.devices": {"numpy.crasher": "crasher_row:ROW"}}
    return install(tmp_path_factory.mktemp("site"), modules, points)


def test_doctor_survives_frameworks_and_vendors_that_crash(wreck):
    launcher = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
    settings = {"BACKEND_TYPE": "np", "POLYACCEL_DEVICE": "cpu", "MASTER_PORT": 1}
    report = json.loads(command("doctor", "--json", env=wreck | launcher | settings).stdout)
    found = {framework["name"]: framework for framework in report["frameworks"]}

    assert found["torch"]["error"] == "it ended the process (Killed): bad driver"
    assert "undefined symbol" in found["tensorflow"]["error"]
    assert "exit code 3" in found["jax"]["error"]
    assert found["numpy"]["version"] == np.__version__
    crasher, cpu = found["numpy"]["rows"]
    assert (crasher["available"], cpu["available"], cpu["count"]) == (False, True, 1)
    assert "bad driver" in crasher["reason"]
    assert report["selected"] == {
        "framework": "numpy",
        "framework_source": "BACKEND_TYPE",
        "kind": "cpu",
        "index": 0,
        "device_source": "POLYACCEL_DEVICE",
        "error": None,
    }
    assert [report["launcher"][key] for key in ("rank", "size", "local_rank")] == [3, 4, 1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "torch (chosen by: installed): it ended the process"),
        ({"POLYACCEL_BACKEND": "troch"}, "Did you mean 'torch'"),
        ({"POLYACCEL_BACKEND": "numpy", "POLYACCEL_DEVICE": "cpu:3"}, "sees 1 cpu device"),
    ],
)
def test_doctor_says_why_nothing_would_be_selected(wreck, settings, reason):
    text = command("doctor", env=wreck | settings).stdout
    assert reason in text.partition("Selected: nothing. ")[2].splitlines()[0]


def test_a_device_that_will_not_give_its_name_is_still_available(tmp_path):
    source = """
        import numpy
        from polyaccel_numpy import NumpyDevice

        class Shy(NumpyDevice):
            def count(self):
                return numpy.int64(2)

            def device_name(self, index):
                raise OSError("not permitted")

        ROW = Shy(kind="shy")
    """
    env = install(tmp_path, {"shy": source}, {"polyaccel.devices": {"numpy.shy": "shy:ROW"}})
    text = " ".join(command("doctor", "--backend", "numpy", env=env).stdout.split())
    assert "shy yes 2 x shy; asking its name failed (OSError: not permitted)" in text


def test_doctor_gives_up_on_a_framework_that_hangs(tmp_path):
    env = install(tmp_path, {"jax": "import time; time.sleep(200)"})
    text = command("doctor", "--backend", "jax", "--timeout", "0.5", env=env, timeout=100).stdout
    assert "no answer in 0.5 s" in text


def test_doctor_under_a_launcher_does_not_join_the_job():
    env = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
    env |= {"MASTER_PORT": 1, "POLYACCEL_TIMEOUT": 1, "JAX_PLATFORMS": "cpu"}
    text = command("doctor", "--backend", "jax", env=env).stdout
    assert "Selected: jax (chosen by: --backend) on cpu:0" in text
    assert "JAX_PLATFORMS allows only 'cpu'" in text


def test_table_prints_the_rows_and_loads_no_vendor(wreck):
    listed = json.loads(command("table", "--json", env=wreck).stdout)
    assert [(row["kind"], row["requires"]) for row in listed["rows"]] == [
        ("crasher", "crasher"),
        ("cpu", None),
    ]
    assert "bad driver" in listed["unavailable"]["torch"]

    lines = [line.split() for line in command("table", "--backend", "torch").stdout.splitlines()]
    ascend = ["torch", "npu", "ascend", "80", "torch_npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES"]
    assert ascend in [line[:7] for line in lines]
    assert ["torch", "simnpu"] in [line[:2] for line in lines]


@pytest.mark.parametrize(
    ("words", "reason"),
    [(("--backend", "jaks"), "Unknown framework"), (("--timeout", "nan"), "expected seconds")],
)
def test_a_bad_option_is_refused(words, reason):
    result = command("table", *words, check=False)
    assert result.returncode != 0
    assert reason in result.stderr


@pytest.mark.integration
@pytest.mark.parametrize(
    ("layout", "says"),
    [
        ("shard=2", "replicate=2,shard=2,tensor=1 (chosen by: POLYACCEL_PARALLEL=shard=2); this"),
        ("shard=3", "POLYACCEL_PARALLEL=shard=3 needs a multiple of 3 devices"),
    ],
)
def test_doctor_shows_the_layout_on_the_launchers_ranks(layout, says):
    job = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
    env = job | {"MASTER_PORT": 1, "POLYACCEL_PARALLEL": layout}
    shown = run([sys.executable, "-m", "polyaccel", "doctor", "--backend=numpy"], env).stdout
    assert f"Layout: {says}" in shown
