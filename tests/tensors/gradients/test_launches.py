"""An accelerator's paths, on the CPU: their values, and how many kernels they launch."""

import math

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import polyaccel as pa
from benchmarks.launches import as_accelerator, count, triton_without_kernels
from polyaccel_torch import private
from polyaccel_torch.fused import device, triton_clip
from tests.tensors.gradients.kit import (
    assert_close,
    assert_same_bits,
    holding,
    true_clip,
    true_norm,
)

ROWS = {"cuda": {}, "ascend": {"amp_kernels": False, "lacks": {"float64"}}}
UNFUSED = {"cuda": (), "ascend": ("_foreach_mul_.Tensor",)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("joined", [0, 2**21])
def test_a_clip_launches_no_more_than_torchs(monkeypatch, joined, row, dtype):
    monkeypatch.setattr(device, "_JOINED", joined)
    torch.manual_seed(0)
    grads = [torch.randn(shape).to(dtype) for shape in [(3, 4), (5,)] * 40 + [(2**17,), (0,)]]
    before, parameters = [x.clone() for x in grads], holding(grads)
    with as_accelerator(**ROWS[row]):
        ours = count(lambda: pa.clip_grad(parameters, 100.0), UNFUSED[row])
    for new, right in zip(grads, true_clip(before, 100.0), strict=True):
        assert_close(new, right)
    clip = torch.nn.utils.clip_grad_norm_
    theirs = count(lambda: clip(parameters, 1.0, foreach=True), UNFUSED[row])
    assert ours.launches <= theirs.launches and not ours.waits


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("row", ROWS)
def test_a_kept_nan_keeps_its_bits(row, in_place):
    # Multiplying a signalling NaN by 1 changes it on a CPU, as any NaN on a GPU.
    signalling = torch.tensor([0x7FA00001, 0x40400000], dtype=torch.int32).view(torch.float32)
    for p in (2.0, math.inf):
        grads = [torch.tensor([3.0, 4.0]), signalling.clone()]
        with as_accelerator(**ROWS[row]):
            kept, norm = pa.clip_grad(holding(grads) if in_place else grads, 1.0, norm_type=p)
        assert norm.isnan() and kept[0].tolist() == [3, 4]
        assert_same_bits(kept[1], signalling)
    assert signalling.mul(1).view(torch.int32)[0] != 0x7FA00001


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("row", ROWS)
def test_16_bits_are_rounded_once_and_keep_a_nan(monkeypatch, row, in_place, dtype):
    monkeypatch.setattr(device, "_BUCKET", 200)
    monkeypatch.setattr(device, "_SMALL", 200)
    torch.manual_seed(0)
    whole = torch.randn(2, 3, 4, 10).to(dtype)
    for odd in (whole, whole.to(memory_format=torch.channels_last), whole.clone()[..., ::2]):
        grads = [odd, torch.randn(()).to(dtype), torch.randn(70).to(dtype), torch.randn(3)]
        expected = true_clip([x.clone() for x in grads], 1.0)
        with as_accelerator(**ROWS[row]):
            clipped = pa.clip_grad(holding(grads) if in_place else grads, 1.0).grads
        for new, right in zip(clipped[:3], expected, strict=False):
            assert torch.equal(new, torch.tensor(right).to(dtype))
    nan = torch.tensor([0x7FC1, 0x7D81, 0x4040], dtype=torch.int16).view(dtype)
    with as_accelerator(**ROWS[row]):
        kept = pa.clip_grad(holding([nan.clone()]) if in_place else [nan.clone()], 1.0).grads
    assert_same_bits(kept[0], nan)


@pytest.mark.parametrize("row", ROWS)
def test_a_limit_of_zero_and_gradients_that_are_all_empty(row):
    with as_accelerator(**ROWS[row]):
        assert pa.clip_grad(holding([torch.zeros(0)]), 1.0).norm == 0
        for value in (0.0, 2.0):
            assert not pa.clip_grad(holding([torch.full((2,), value)]), 0.0).grads[0].any()


def test_triton_is_not_given_the_address_of_a_tensor_without_memory():
    x = torch.ones(3, requires_grad=True)
    zeros = torch.autograd.grad(x.sgn().sum(), x)[0]
    wrapped = TwoTensor(torch.ones(3), torch.ones(3))[1:]
    with triton_without_kernels() as launched:
        for grad in (zeros, wrapped, torch.ones(3)):
            assert not launched
            triton_clip.clip_with_triton([grad], {grad.dtype}, 1.0, None)
        assert launched


def test_without_float64_no_norm_is_taken_tensor_by_tensor(monkeypatch):
    monkeypatch.delattr(private, "foreach_norm")
    grads = [torch.full((3,), 1e30), torch.full((4,), 1e-30).bfloat16()]
    with as_accelerator(**ROWS["ascend"]):
        np.testing.assert_allclose(pa.grad_norm(grads), true_norm(grads), rtol=1e-5)


@pytest.mark.parametrize("size", [0.0, 1e-36, 1e-20, 1e-11, 1.0, 1e18, 1e25, 3e37])
def test_jax_on_an_accelerator_needs_no_maximum_and_no_branch(monkeypatch, size):
    import jax

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    grads = [np.linspace(-size, size, n, dtype=np.float32) for n in (2, 1002)]
    limit = float(true_norm(grads)) / 4 if size < 1 else 1e-20
    clip = jax.jit(lambda grads: pa.clip_grad(grads, limit))
    program = str(jax.make_jaxpr(clip)(grads))
    assert "reduce_max" not in program and "cond[" not in program
    clipped, norm = clip(grads)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(norm, np.float32(true_norm(grads)), rtol=1e-5)
    for new, right in zip(clipped, true_clip(grads, limit), strict=True):
        assert_close(new, right)
