"""Which of a row's devices the program's GPUs are."""

import os
from unittest import mock

import pytest

from polyaccel.errors import DeviceUnavailableError
from polyaccel.redirect import visibility
from polyaccel.redirect.journal import Journal
from polyaccel.redirect.redirection import Redirection
from polyaccel.registry import table
from polyaccel_torch import TorchDevice

OWN = "CHIP_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


@pytest.mark.parametrize(
    ("operators", "cudas", "is_new", "expected"),
    [
        (None, "2, 3", False, "2,3"),
        (None, "1,-1,2", True, "1"),
        (None, "", True, "-1"),
        ("4,5", "4,5", False, "4,5"),
        ("4,5", "1", True, "5"),
        ("4,5", "0,7,1", True, "4"),
    ],
)
def test_cudas_variable_selects_within_what_the_operator_allows(operators, cudas, is_new, expected):
    if operators:
        os.environ[OWN] = operators
    os.environ["CUDA_VISIBLE_DEVICES"] = cudas
    visibility.carry_over([OWN], is_new)
    visibility.carry_over([OWN])  # As a child does.
    assert os.environ[OWN] == expected


class FourChips(TorchDevice):
    def count(self):
        return 4


def redirection_to(device, tmp_path):
    os.environ["POLYACCEL_DEVICE"] = device
    redirection = Redirection(table.get_framework("torch"), Journal(str(tmp_path / "absent")))
    redirection.row = FourChips(kind="chip")
    return redirection


def test_a_gpu_is_the_device_of_its_number(tmp_path):
    redirection = redirection_to("chip", tmp_path)
    assert (redirection.count(), redirection.row_index(3)) == (4, 3)
    with pytest.raises(DeviceUnavailableError, match=r"indices.py:\d+: there is no cuda:4"):
        redirection.row_index(4)


def test_an_operators_index_is_the_only_gpu(tmp_path):
    redirection = redirection_to("chip:2", tmp_path)
    assert (redirection.count(), redirection.row_index(0)) == (1, 2)
