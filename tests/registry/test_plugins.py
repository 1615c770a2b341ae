"""Installed plugins, good and bad, found through real entry points."""

import json
import os
import sys

import pytest

from polyaccel import errors
from polyaccel.plugin import register_device
from polyaccel.registry import table
from polyaccel_numpy import NumpyDevice
from tests.backends.installing import install
from tests.processes import python, run

ROW = "from polyaccel_numpy import NumpyDevice\nROW = NumpyDevice({})"
MODULES = {
    "good": ROW.format("kind='good', aliases=('fine',), priority=None"),
    "twin": ROW.format("kind='good', collectives='twin'"),
    "second_cpu": ROW.format("kind='cpu', collectives='second'"),
    "future": ROW.format("kind='future', api_version=99"),
    "typo": ROW.format("kind='typo', lacks={'flaot64'}"),
    "nodriver": ROW.format("kind='nodriver', requires='driver', priority=99"),
    "driver": "raise OSError('libdriver.so: [/bold] cannot open')",
    "broken": "raise ImportError('half installed')",
    "notarow": "ROW = 7",
}
POINTS = {f"numpy.{name}": f"{name}:ROW" for name in MODULES if name not in ("twin", "driver")}
POINTS["numpy.cpu"] = POINTS.pop("numpy.second_cpu")

SCRIPT = """
import json, sys
import polyaccel as pa
from polyaccel.registry import table

def attempt(device):
    try:
        return pa.set_backend("numpy", device).kind
    except pa.PolyaccelError as error:
        return f"{type(error).__name__}: {error}"

table.frameworks()
seen = {"listing imported": sorted({"torch", "jax", "tensorflow", "good"} & set(sys.modules))}
seen["good"] = attempt("good")
seen["others loaded"] = sorted({"broken", "future", "driver"} & set(sys.modules))
for device in ("fine", "broken", "future", "typo", "nodriver", "notarow", "auto"):
    seen[device] = attempt(device)
seen["engines"] = [table.get_row("numpy", kind).collectives for kind in ("cpu", "good")]
seen["errors"] = table.plugin_errors()
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    groups = {
        "polyaccel.devices": POINTS | {"nameless": "good:ROW"},
        "polyaccel.frameworks": {"halfmade": "broken:FRAMEWORK"},
    }
    install(first, MODULES, groups)
    install(second, {}, {"polyaccel.devices": {"numpy.good": "twin:ROW"}}, name="rival")
    return {"PYTHONPATH": f"{first}:{second}"}


@pytest.fixture(scope="module")
def result(environment):
    return python(SCRIPT, environment)


@pytest.fixture
def seen(result):
    return json.loads(result.stdout)


def test_a_plugin_is_loaded_only_when_it_is_needed(seen):
    assert (seen["good"], seen["fine"]) == ("good", "good")
    assert seen["listing imported"] == seen["others loaded"] == []


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        ("broken", "half installed"),
        ("future", "API version 99"),
        ("typo", "float64"),
        ("nodriver", "libdriver.so"),
        ("notarow", "got int"),
    ],
)
def test_a_bad_plugin_is_an_unavailable_row_with_its_reason(seen, device, reason):
    assert seen[device].startswith("DeviceUnavailableError")
    assert reason in seen[device]


def test_auto_passes_over_a_broken_vendor_and_says_so(seen, result):
    assert seen["auto"] == "cpu"
    assert "libdriver.so" in result.stderr


def test_a_second_row_for_a_key_is_reported_and_the_first_stays(seen):
    assert seen["engines"] == ["mpi", None]
    assert "replaces=True" in seen["errors"]["numpy.cpu"]
    assert "replaces=True" in seen["errors"]["numpy.good"]


def test_doctor_lists_every_plugin_error_as_it_was_written(environment):
    text = run([sys.executable, "-m", "polyaccel", "doctor", "--backend", "np"], environment).stdout
    errors = text.partition("Plugin errors:")[2]
    for name in ("numpy.broken", "numpy.future", "numpy.cpu", "nameless", "halfmade"):
        assert f"  {name}: " in errors
    assert "libdriver.so: [/bold] cannot open" in text


def test_a_plugin_can_replace_a_built_in_row(tmp_path):
    source = """
        from polyaccel.plugin import register_device
        from polyaccel_numpy import NumpyDevice

        def register():
            row = NumpyDevice(kind="cpu", is_host=True, lacks={"fp16"}, setup=print)
            register_device(row, replaces=True)
    """
    env = install(tmp_path, {"own": source}, {"polyaccel.devices": {"numpy.cpu": "own:register"}})
    code = (
        "import polyaccel as p; p.set_backend('np'); p.set_backend('np'); print(p.supports('fp16'))"
    )
    assert python(code, env).stdout.split() == ["0", "False"]


def test_a_vendor_that_breaks_import_torch_gets_the_way_out_and_it_works(tmp_path):
    broken = {"torch_npu": "raise ImportError('libhccl.so: cannot open shared object file')"}
    env = install(tmp_path, broken, {"torch.backends": {"torch_npu": "torch_npu:_autoload"}})
    code = (
        "import polyaccel as p; print(p.set_backend('torch').kind); p.set_backend('torch', 'npu')"
    )

    error = python(code, env, check=False).stderr.splitlines()[-1]
    assert "FrameworkUnavailableError" in error
    assert "libhccl.so" in error
    assert "set TORCH_DEVICE_BACKEND_AUTOLOAD=0" in error

    env |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "CUDA_VISIBLE_DEVICES": ""}
    mended = python(code, env, check=False)
    assert mended.stdout == "cpu\n"
    assert "torch_npu failed to import (ImportError: libhccl.so" in mended.stderr.splitlines()[-1]


def test_a_plugin_for_an_older_api_is_accepted(monkeypatch):
    monkeypatch.setattr(table, "_sections", {})
    monkeypatch.setattr(table, "API_VERSION", 2)
    row = NumpyDevice(kind="older", api_version=1)
    register_device(row)
    assert table.get_row("numpy", "older") is row
    with pytest.raises(errors.PluginError, match="Upgrade polyaccel"):
        register_device(NumpyDevice(kind="newer", api_version=3))


def test_only_the_first_copy_of_a_package_counts(tmp_path):
    sites = [tmp_path / name for name in ("new", "old")]
    for site in sites:
        install(site, {}, {"polyaccel.devices": {f"numpy.{site.name}": "vendor:ROW"}})
    script = "from polyaccel.registry import table; print(*(p.name for p in table.entry_points()))"
    names = python(script, env={"PYTHONPATH": os.pathsep.join(map(str, sites))}).stdout.split()
    assert {"numpy.new", "torch"} <= set(names) and "numpy.old" not in names
