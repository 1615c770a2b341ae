import re

import pytest

import polyaccel as pa
from polyaccel.base.variables import check_variables, read_switch
from polyaccel.errors import InvalidValueError
from tests.processes import ROOT


@pytest.mark.parametrize(
    ("text", "is_on"),
    [("1", True), (" True", True), ("YES", True), ("on", True), ("Off", False), ("no", False)],
)
def test_a_switch_takes_the_usual_words(text, is_on, monkeypatch):
    monkeypatch.setenv("SWITCH", text)
    assert read_switch("SWITCH", default=not is_on) is is_on


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("POLYACCEL_DEVCIE", "mean POLYACCEL_DEVICE"),
        ("POLYACCEL_DEVICES", "mean POLYACCEL_DEVICE"),
        ("polyaccel_precision", "mean POLYACCEL_PRECISION"),
        ("POLYACCEL_HOSTOPS", "mean POLYACCEL_HOST_OPS"),
        ("POLYACCEL_TRITON", "on or off"),
        ("POLYACCEL_PRECISION", "maybe is not a precision"),
        ("POLYACCEL_OFFLOAD", "mean POLYACCEL_PARALLEL=offload"),
        ("POLYACCEL_FP8", "mean POLYACCEL_PRECISION=fp8"),
        ("POLYACCEL_MIXED_PRECISION", "mean POLYACCEL_PRECISION"),
    ],
)
def test_a_mistake_is_refused_at_the_start(name, hint, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(InvalidValueError, match=hint):
        pa.set_backend("numpy")


def test_no_variable_of_ours_or_of_a_strangers_is_taken_for_a_typo(monkeypatch):
    sources = [*ROOT.glob("polyaccel/**/*.py"), *ROOT.glob("backends/**/*.py")]
    names = {n for path in sources for n in re.findall(r"\bPOLYACCEL_\w+", path.read_text())}
    assert "POLYACCEL_DEVICE" in names
    for name in (*names, "POLYACCEL_SERVICE_HOST"):
        monkeypatch.setenv(name, "bf16" if name == "POLYACCEL_PRECISION" else "1")
    check_variables()
