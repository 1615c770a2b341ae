"""The rules of selection. A four-device row stands in for an accelerator."""

import dataclasses
import logging
import sys

import pytest

import polyaccel
from polyaccel import errors
from polyaccel.compat import vega
from polyaccel.devices import request, selection
from polyaccel.plugin import register_device
from polyaccel.registry import table
from polyaccel_numpy import NumpyDevice
from tests.processes import python


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Card(NumpyDevice):
    present: int = 4
    events: list = dataclasses.field(default_factory=list)

    def count(self):
        return self.present

    def native(self, index):
        return f"{self.kind} number {index}"

    def bind(self, index):
        self.events.append(("bind", index))

    def seed(self, seed):
        self.events.append(("seed", seed))


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(table, "_sections", {})
    monkeypatch.setattr(selection, "_prepared", set())


@pytest.fixture
def card():
    row = Card(kind="cuda", aliases=("gpu",), visible_devices="CARDS")
    register_device(row)
    return row


@pytest.fixture
def setenv(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def as_rank(local_rank, local_size):
    return {
        "RANK": local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }


@pytest.mark.parametrize(
    ("argument", "variables", "expected"),
    [
        ("numpy", {"POLYACCEL_BACKEND": "jax", "BACKEND_TYPE": "PYTORCH"}, "numpy"),
        (None, {"POLYACCEL_BACKEND": "jax", "BACKEND_TYPE": "PYTORCH"}, "jax"),
        (None, {"POLYACCEL_BACKEND": " ", "BACKEND_TYPE": "TENSORFLOW"}, "tensorflow"),
        (" PyTorch ", {}, "torch"),
        ("TF", {}, "tensorflow"),
        (None, {"POLYACCEL_BACKEND": " Np\n"}, "numpy"),
    ],
)
def test_the_script_chooses_the_framework(argument, variables, expected, setenv):
    setenv(**variables)
    assert polyaccel.set_backend(argument).framework == expected


def test_an_imported_framework_comes_before_an_installed_one(monkeypatch):
    for name in ("torch", "tensorflow", "jax"):
        polyaccel.set_backend(name)
    chosen = []
    for name in ("torch", "tensorflow", "jax"):
        chosen.append(request.choose_framework())
        monkeypatch.delitem(sys.modules, name)
    chosen.append(request.choose_framework())
    assert [(framework.name, why) for framework, why in chosen] == [
        ("torch", "already imported"),
        ("tensorflow", "already imported"),
        ("jax", "already imported"),
        ("torch", "installed"),
    ]


@pytest.mark.parametrize(
    ("argument", "variables", "expected"),
    [
        (None, {}, "cuda:0"),
        ("auto", {}, "cuda:0"),
        (" GPU:2 ", {}, "cuda:2"),
        ("cuda", {"POLYACCEL_DEVICE": "CPU"}, "cpu:0"),
        ("npu", {"POLYACCEL_DEVICE": "cpu"}, "cpu:0"),
        ("cpu", {"POLYACCEL_DEVICE": "auto"}, "cuda:0"),
        ("cpu", {"POLYACCEL_DEVICE": ""}, "cpu:0"),
        ("cuda:1", {"POLYACCEL_DEVICE": "gpu"}, "cuda:1"),
        ("cuda:1", {"POLYACCEL_DEVICE": "cuda:3"}, "cuda:3"),
        ("cpu", {"DEVICE_CATEGORY": "GPU"}, "cpu:0"),
        (None, {"DEVICE_CATEGORY": "CPU", "DEVICE_ID": 2}, "cpu:0"),
        (None, {"DEVICE_CATEGORY": "GPU", "DEVICE_ID": 2}, "cuda:2"),
        (None, {"DEVICE_CATEGORY": "GPU", "POLYACCEL_DEVICE": "cpu"}, "cpu:0"),
        ("cuda", as_rank(3, 4), "cuda:3"),
        ("cuda:1", as_rank(3, 4), "cuda:1"),
        ("cpu", as_rank(3, 4), "cpu:0"),
    ],
)
def test_the_operator_chooses_the_device(card, argument, variables, expected, setenv):
    setenv(**variables)
    backend = polyaccel.set_backend("numpy", argument)
    assert f"{backend.kind}:{backend.index}" == vega.get_devices() == expected
    assert polyaccel.get_backend() is backend


def test_a_rank_that_is_shown_one_device_takes_it(setenv):
    register_device(Card(kind="cuda", present=1))
    setenv(**as_rank(3, 4))
    assert polyaccel.set_backend("numpy", "cuda").index == 0


def test_an_override_is_logged_once(setenv, caplog):
    setenv(POLYACCEL_DEVICE="cpu")
    with caplog.at_level(logging.WARNING, "polyaccel"):
        for device in ("cuda", "cuda", "cpu", None, "auto"):
            assert polyaccel.set_backend("torch", device).kind == "cpu"
    assert caplog.messages == ["POLYACCEL_DEVICE=cpu overrides the script's device 'cuda'."]


@pytest.mark.parametrize(
    ("arguments", "variables", "builtin", "text"),
    [
        (["troch"], {}, ValueError, "Unknown framework 'troch'. Did you mean 'torch'"),
        (["cuda"], {}, ValueError, "A device is the second argument"),
        ([], {"POLYACCEL_BACKEND": "jaxx"}, ValueError, "mean 'jax'.*Set by POLYACCEL_BACKEND"),
        ([3], {}, TypeError, "given by name"),
        (["numpy", "cdua"], {}, ValueError, "no device called 'cdua'. Did you mean 'cuda'"),
        (["numpy"], {"POLYACCEL_DEVICE": "tpu"}, RuntimeError, "Set by POLYACCEL_DEVICE"),
        (["numpy", "cuda:-1"], {}, ValueError, "Cannot read the device 'cuda:-1'"),
        (["numpy", "cuda:0,1"], {}, ValueError, "at most one index"),
        (["numpy", 0.5], {}, TypeError, "0.5 is not a device of numpy"),
        (["numpy", "cuda:4"], {}, RuntimeError, "sees 4 cuda devices. Use an index below 4"),
        (["numpy", "cuda:5"], {"CARDS": "4,5,6,7"}, RuntimeError, "CARDS='4,5,6,7', numbered"),
        (["numpy"], {"DEVICE_CATEGORY": "GPU", "DEVICE_ID": "x"}, ValueError, "DEVICE_ID must"),
        (["numpy", "cuda"], as_rank(4, 8), RuntimeError, "Local rank 4 has no device"),
        (["numpy"], {"POLYACCEL_DEVICE": "cuda:1", **as_rank(0, 2)}, ValueError, "every rank"),
    ],
)
def test_a_failed_call_says_why_and_changes_nothing(
    card, arguments, variables, builtin, text, setenv
):
    before = polyaccel.set_backend("numpy", "cpu")
    setenv(**variables)
    with pytest.raises(builtin, match=text) as caught:
        polyaccel.set_backend(*arguments)
    assert isinstance(caught.value, polyaccel.PolyaccelError)
    assert polyaccel.get_backend() is before
    assert card.events == []


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_a_hidden_device_is_an_error_that_names_the_variable(trainer, hidden):
    if table.get_row(trainer, "cuda").why_unavailable() is None:
        pytest.skip("a process that has seen its GPU cannot hide it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        with pytest.raises(errors.DeviceUnavailableError) as caught:
            polyaccel.set_backend(trainer, "cuda")
    assert str(caught.value).startswith(f"{trainer} cannot use 'cuda': ")
    assert f"CUDA_VISIBLE_DEVICES={hidden!r} hides every device" in str(caught.value)
    assert "Available here: cpu" in str(caught.value)
    assert "POLYACCEL_DEVICE=cpu" in str(caught.value)


def test_a_vendor_package_that_is_missing_or_broken_gives_its_reason(tmp_path, monkeypatch, caplog):
    (tmp_path / "broken_vendor.py").write_text("raise OSError('libvendor.so not found')")
    monkeypatch.syspath_prepend(tmp_path)
    register_device(Card(kind="absent", requires="absent_vendor.runtime"))
    register_device(Card(kind="broken", requires="broken_vendor"))
    with pytest.raises(errors.DeviceUnavailableError, match="absent_vendor is not installed"):
        polyaccel.set_backend("numpy", "absent")
    with pytest.raises(errors.DeviceUnavailableError, match=r"OSError: libvendor\.so not found"):
        polyaccel.set_backend("numpy", "broken")
    assert polyaccel.set_backend("numpy").kind == "cpu"
    assert ["libvendor.so" in message for message in caplog.messages] == [True]


def test_a_native_device_is_accepted_and_names_its_framework(trainer):
    native = polyaccel.get_device()
    assert polyaccel.set_backend(trainer, native).device == native
    if trainer != "tensorflow":  # Its devices are strings.
        assert polyaccel.set_backend(device=native).framework == trainer


def test_use_backend_binds_nothing_and_restores_after_an_error(card):
    outer = polyaccel.set_backend("numpy", "cuda:1")
    with pytest.raises(KeyError), polyaccel.use_backend(device="cuda:2"):
        assert (polyaccel.get_device(), polyaccel.device_count()) == ("cuda number 2", 4)
        with polyaccel.use_backend("torch", "cpu") as inner:
            assert polyaccel.get_backend() is inner
        raise KeyError
    assert polyaccel.get_backend() is outer
    assert card.events == [("bind", 1)]


def test_set_up_runs_once_and_an_earlier_seed_arrives(setenv):
    calls = []
    register_device(row := Card(kind="cuda", setup=calls.append))
    setenv(POLYACCEL_BACKEND="numpy")
    polyaccel.set_seed(9)
    for _ in range(2):
        polyaccel.set_backend(device="cuda:2")
    assert calls == [2]
    assert row.events == [("seed", 9), ("bind", 2), ("bind", 2)]


def test_a_row_without_priority_is_used_only_by_name():
    register_device(Card(kind="odd", priority=None))
    assert polyaccel.set_backend("numpy").kind == "cpu"
    listed = polyaccel.available_backends()
    assert {("torch", "cpu"), ("jax", "cpu"), ("tensorflow", "cpu"), ("numpy", "cpu")} <= {*listed}
    assert ("numpy", "odd") not in listed
    assert polyaccel.set_backend("numpy", "odd").kind == "odd"
    assert ("numpy", "odd") in polyaccel.available_backends()


def test_an_unknown_capability_raises(framework):
    with pytest.raises(errors.InvalidValueError, match="Did you mean 'bf16'"):
        polyaccel.supports("bfl6")


def test_vegas_calls(card, setenv):
    setenv(BACKEND_TYPE="NUMPY", DEVICE_CATEGORY="GPU", CARDS="GPU-8f6b2c1e")
    vega.set_backend()
    assert (vega.is_gpu_device(), vega.is_cpu_device(), vega.is_npu_device()) == (1, 0, 0)
    assert vega.get_devices() == "cuda:0"
    for name, expected in (("pytorch", (1, 0, 0)), ("t", (0, 1, 0))):
        vega.set_backend(backend=name, device_category="CPU")
        assert (vega.is_torch_backend(), vega.is_tf_backend(), vega.is_ms_backend()) == expected
        assert vega.is_cpu_device()


def test_importing_and_listing_import_no_framework():
    python(
        "import sys, polyaccel\n"
        "assert 'numpy' not in sys.modules\n"
        "from polyaccel import *\n"
        "from polyaccel.registry import table\n"
        "assert len(table.frameworks()) >= 5\n"
        "assert not {'torch', 'jax', 'tensorflow', 'keras', 'mindspore', 'mpi4py'} & {*sys.modules}"
    )


def test_a_framework_that_is_missing_or_broken_gives_the_way_out(tmp_path):
    (tmp_path / "jax.py").write_text("raise RuntimeError('jaxlib is too old')")
    script = (
        "import sys, polyaccel\n"
        "sys.modules['torch'] = None\n"
        "for name in ('torch', 'jax'):\n"
        "    try: polyaccel.set_backend(name)\n"
        "    except ImportError as error: print(error)\n"
    )
    missing, broken = python(script, cwd=tmp_path).stdout.splitlines()
    assert missing == "torch is not installed. Install it with: pip install 'polyaccel[torch]'"
    assert "jax is installed but fails to import (RuntimeError: jaxlib is too old)" in broken


def test_ranks_that_cannot_follow_keep_the_earlier_selection(monkeypatch):
    def refuse(*selected):
        raise TimeoutError

    earlier = polyaccel.set_backend("numpy")
    monkeypatch.setattr("polyaccel.job.joining.follow_selection", refuse)
    with monkeypatch.context() as joined, pytest.raises(TimeoutError):
        joined.setattr("polyaccel.job.state.JOB.group", object())
        polyaccel.set_backend("torch", "cpu")
    assert polyaccel.get_backend() is earlier


def test_a_lone_process_selects_without_importing_what_joins_ranks():
    script = "import sys, polyaccel; polyaccel.set_backend('numpy'); print(*sys.modules)"
    modules = python(script).stdout.split()
    assert "polyaccel.job.state" in modules
    assert not {"polyaccel.job.monitor", "polyaccel.job.topology"} & set(modules)
