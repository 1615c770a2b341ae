"""The path between torch and JAX on an accelerator, with the CPU standing in for one."""

import dataclasses

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.plugin import Placement, dtype_by_name
from polyaccel.registry.dispatch import framework_of
from polyaccel.tensors import conversion

DIRECTIONS = pytest.mark.parametrize(("source", "target"), [("torch", "jax"), ("jax", "torch")])


@pytest.fixture
def cross(monkeypatch):
    def cross(tensor, target, dtype=None):
        backend = pa.set_backend(target, "cpu")
        row = dataclasses.replace(backend.row, is_host=False)
        to = Placement(row, backend.device, dtype and dtype_by_name(dtype))
        with monkeypatch.context() as patch:
            patch.delattr(conversion, "to_host")
            result = conversion.convert(tensor, framework_of(tensor), backend.impl, to)
        assert framework_of(result) is backend.impl
        return result

    return cross


@DIRECTIONS
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bf16", "float32", "complex64"])
def test_values_cross_without_the_host(cross, source, target, dtype):
    values = np.arange(12).reshape(3, 4).astype(dtype_by_name(dtype))
    pa.set_backend(source, "cpu")
    tensor = pa.to_device(values)
    for pick in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, 1::2],
        lambda x: x[1],
        lambda x: x[:0],
    ):
        crossed = pa.to_numpy(cross(pick(tensor), target))
        assert crossed.dtype == values.dtype
        np.testing.assert_array_equal(crossed, pick(values))


def test_neither_side_sees_the_others_later_writes(cross):
    import torch

    tensor = torch.ones(64)
    array = cross(tensor, "jax")
    tensor.zero_()
    cross(array, "torch").zero_()
    assert array.tolist() == [1] * 64


def test_lazy_signs_narrowing_and_casts(cross):
    import torch

    assert cross(torch.tensor([1 + 2j]).conj().imag, "jax").tolist() == [-2]
    assert cross(torch.tensor([1 + 2j]).conj(), "jax").tolist() == [1 - 2j]
    assert cross(torch.tensor([301]), "jax").dtype == np.int32
    array = cross(torch.nn.Parameter(torch.ones(1, dtype=torch.float64)), "jax")
    assert array.dtype == np.float32
    assert cross(array, "torch", "float64").dtype == torch.float64
    with pytest.raises(errors.ConversionError, match="does not fit"):
        cross(torch.tensor([2**40]), "jax")
