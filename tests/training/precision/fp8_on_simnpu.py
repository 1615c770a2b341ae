"""Run in a process of its own, on a simnpu with float64, in which torchao finds its scales."""

import os

import pytest
import torch

import polyaccel as pa
from tests.training.precision.fp8_kit import X, blocks, output_and_gradients

os.environ["POLYACCEL_PRECISION"] = "fp8"
row = pa.set_backend("torch", "simnpu").row
with pytest.raises(pa.errors.UnsupportedError, match=r"simnpu.* cannot compute in fp8"):
    pa.parallelize(blocks())

object.__setattr__(row, "fp8", True)  # As a vendor's row would claim it.
wanted = output_and_gradients(pa.parallelize(blocks()), pa.to_device(X))
os.environ["POLYACCEL_PARALLEL"] = "offload"
model = pa.parallelize(blocks())
got = output_and_gradients(model, pa.to_device(X))
assert all(parameter.is_cpu for parameter in model.parameters())
torch.testing.assert_close(got, wanted, atol=0, rtol=0, check_device=False)
print("right")
