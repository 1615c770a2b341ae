import os

import pytest

from polyaccel import errors
from polyaccel.compat import vega


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(vega, "_exported", {})


def exported():
    return os.environ.get("BACKEND_TYPE"), os.environ.get("DEVICE_CATEGORY")


def test_the_choice_is_exported_in_vegas_words():
    vega.set_backend("p", "cpu")
    assert exported() == ("PYTORCH", "CPU")
    vega.set_backend("numpy")
    assert exported() == ("NUMPY", "CPU")


def test_a_refused_choice_leaves_the_variables():
    vega.set_backend("pytorch", "CPU")
    with pytest.raises(errors.UnknownDeviceError):
        vega.set_backend("numpy", "NPU")
    assert exported() == ("PYTORCH", "CPU")


def test_the_operators_variable_still_decides_a_later_call():
    os.environ["BACKEND_TYPE"] = "numpy"
    for _ in range(2):
        vega.set_backend()
        assert exported() == ("NUMPY", "CPU")
