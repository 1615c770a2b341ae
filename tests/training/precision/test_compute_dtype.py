import numpy as np
import pytest
import torch

import polyaccel as pa
from polyaccel.training.precision import regions


@pytest.mark.parametrize(
    ("variable", "name"),
    [("", "float32"), ("bf16", "bfloat16"), (" FP16", "float16"), ("auto", "bfloat16")],
)
def test_the_variable_chooses_the_frameworks_own_dtype(monkeypatch, framework, variable, name):
    monkeypatch.setenv("POLYACCEL_PRECISION", variable)
    wanted = pa.to_device(np.ones(2, np.float32), dtype=name).dtype
    assert pa.compute_dtype() == wanted and type(pa.compute_dtype()) is type(wanted)
    assert pa.compute_dtype("fp32") == pa.to_device(np.ones(2, np.float32)).dtype


@pytest.mark.parametrize(
    ("variable", "call", "warnings"),
    [
        ("bf16", lambda: None, 1),
        ("bf16", lambda: pa.autocast("fp32"), 1),
        ("bf16", lambda: pa.autocast("bf16"), 0),
        ("auto", pa.autocast, 0),
        ("fp16", pa.compute_dtype, 0),
        ("fp32", lambda: None, 0),
    ],
)
def test_a_variable_that_nothing_follows_is_reported(monkeypatch, caplog, variable, call, warnings):
    pa.set_backend("torch", "cpu")
    monkeypatch.setattr(regions, "_heeded", {None})
    monkeypatch.setenv("POLYACCEL_PRECISION", variable)
    scaler = pa.LossScaler()
    for _ in range(2):
        call()
        scaler.scale(torch.ones(()))
    assert caplog.text.count(f"POLYACCEL_PRECISION={variable} has no effect") == warnings


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_running_out_of_memory_in_a_region_gets_advice(precision):
    pa.set_backend("torch", "cpu")
    with pytest.raises(torch.OutOfMemoryError, match="What would help"), pa.autocast(precision):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    assert not torch.is_autocast_enabled("cpu")
