"""Run with Triton on the path. `interpret` runs the kernels on the CPU; `compile` builds them."""

import logging
import math
import sys
from unittest import mock

import numpy as np
import torch

import polyaccel as pa
from polyaccel_torch import fused, gradients
from polyaccel_torch.fused import triton_clip, triton_kernels
from tests.tensors.gradients.kit import assert_same_bits, holding, true_clip, true_norm, wide

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check(grads, limit):
    before, versions = [x.clone() for x in grads], [x._version for x in grads]
    np.testing.assert_allclose(pa.grad_norm(grads), np.float32(true_norm(before)), rtol=1e-6)
    norm = pa.clip_grad(holding(grads), limit).norm
    np.testing.assert_allclose(norm, np.float32(true_norm(before)), rtol=1e-6)
    for new, old, right in zip(grads, before, true_clip(before, limit), strict=True):
        info = torch.finfo(new.dtype)
        # The interpreter truncates to bfloat16, where a GPU rounds.
        np.testing.assert_allclose(wide(new), right, rtol=max(info.eps, 1e-6), atol=info.tiny)
        if not norm > limit:
            assert_same_bits(new, old)
    assert all(x._version > version for x, version in zip(grads, versions, strict=True))


def right_values():
    for dtype in DTYPES:
        for size in (1e-4, 200.0) if dtype is torch.float16 else (1e-30, 1.0, 1e25):
            for skip in (0, 1):
                sizes = (0, 1, 2048, 2**15 + 2051)
                check([(torch.randn(n + skip) * size).to(dtype)[skip:] for n in sizes], 1.0)
    check([torch.randn(70).to(dtype) for dtype in (*DTYPES, *DTYPES)], 0.5)
    check([torch.full((9,), 3e38)], 1e-3)
    check([torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)], 1.0)
    neighbours = torch.ones(30)
    check([neighbours[10:20]], 1.0)
    assert (neighbours[:10] == 1).all() and (neighbours[20:] == 1).all()
    for bad in (math.nan, math.inf):
        grads = [torch.full((3,), 9.0), torch.tensor([1, bad])]
        before = [x.clone() for x in grads]
        assert not pa.clip_grad(holding(grads), 1.0).norm.isfinite()
        for new, old in zip(grads, before, strict=True):
            assert_same_bits(new, old)


def fallback(**patch):
    triton_clip._passed.clear()
    logger = logging.getLogger("polyaccel")
    with (
        mock.patch.multiple(triton_kernels, **patch),
        mock.patch.object(logger, "warning") as warning,
    ):
        for _ in range(2):
            check([torch.randn(50)], 1.0)
    assert warning.call_count == 1
    triton_clip._failed.clear()


def a_devices_addresses_stay_from_the_interpreter():
    """It runs on the host, where a GPU's address is a segmentation fault."""
    pa.set_backend("torch", "simnpu")
    with (
        mock.patch.object(triton_clip, "_clip") as launch,
        mock.patch.object(logging.getLogger("polyaccel"), "warning") as warning,
    ):
        for _ in range(2):
            grad = pa.to_device(torch.tensor([3.0, 4.0]))
            assert triton_clip.clip_with_triton([grad], {grad.dtype}, 1.0, None) is None
            assert grad.tolist() == [3, 4]
    assert not launch.called
    assert warning.call_count == 1 and "TRITON_INTERPRET" in str(warning.call_args)
    triton_clip._failed.clear()


def interpret():
    a_devices_addresses_stay_from_the_interpreter()
    row = pa.set_backend("torch", "cpu").row
    object.__setattr__(row, "triton", True)
    gradients._IS_CPU = lambda _: False
    with mock.patch.object(fused, "clip_on_device", side_effect=AssertionError("not Triton")):
        right_values()
    check([torch.randn(6, 6)[:, ::2]], 1.0)  # Its gaps leave it to torch.
    fallback(clip=None)
    fallback(DTYPES={torch.float32: triton_kernels.DTYPES[torch.float16]})


def compile_for_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    assert not triton_kernels.is_interpreted()
    tables = {"addresses": "*i64", "chunks": "*i64"}
    signatures = {
        triton_kernels.sum_squares: {**tables, "sums": "*fp64"},
        triton_kernels.clip: {**tables, "total": "*fp64", "norm_out": "*fp32", "limit": "fp32"},
    }
    for kernel, signature in signatures.items():
        for dtype, aligned in zip((*DTYPES, torch.float32), (True, True, True, False), strict=True):
            dtype = triton_kernels.DTYPES[dtype]
            constants = {"DTYPE": dtype, "ALIGNED": aligned, "BLOCK": triton_clip.BLOCK}
            types = signature | dict.fromkeys(constants, "constexpr")
            built = triton.compile(
                triton.compiler.ASTSource(kernel, types, constants),
                target=GPUTarget("cuda", 90, 32),
                options=triton_clip.OPTIONS,
            )
            assert built.asm["cubin"] and ("ld.global.v4" in built.asm["ptx"]) == aligned


torch.manual_seed(0)
{"interpret": interpret, "compile": compile_for_an_h100}[sys.argv[1]]()
print("right")
