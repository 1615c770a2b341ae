"""Run in a process of its own: a device without float64, whose values the host must not read."""

import math

import numpy as np
import torch

import polyaccel as pa
from tests.tensors.gradients.kit import NoReading, assert_close, true_clip, true_norm

device = pa.set_backend("torch", "simnpu").device
assert not pa.supports("float64")
torch.manual_seed(0)

for size in (1e-30, 1.0, 1e30):
    arrays = [torch.randn(3, 4) * size, (torch.randn(5) * size).bfloat16(), torch.zeros(0)]
    for mode, p in [("norm", 2), ("norm", 3), ("tensor_norm", 1), ("value", math.inf), ("agc", 2)]:
        parameters = [torch.nn.Parameter(torch.ones_like(x).to(device)) for x in arrays]
        for parameter, x in zip(parameters, arrays, strict=True):
            parameter.grad = x.to(device)
        with NoReading():
            grads, norm = pa.clip_grad(parameters, 0.5, mode=mode, norm_type=p)
            finite = pa.all_finite(parameters)
        assert finite and norm.device == device
        np.testing.assert_allclose(float(norm), true_norm(arrays, p), rtol=1e-5)
        for new, right in zip(grads, true_clip(arrays, 0.5, mode, p, parameters, 0), strict=True):
            assert_close(new, right)

for shapes in ([(1024, 1536)] * 2, [(64, 64)] * 1500):
    parameters = [torch.nn.Parameter(torch.empty(shape, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    size = sum(parameter.numel() for parameter in parameters)
    torch.simnpu.reset_peak_memory_stats()
    np.testing.assert_allclose(float(pa.clip_grad(parameters, 1.0).norm), size**0.5, rtol=1e-5)
    memory = pa.memory_stats()
    assert memory.peak - memory.allocated < size, "a quarter of the gradients' bytes"

mixed = [torch.tensor([3.0]).to(device), torch.tensor([4.0], dtype=torch.float64)]
clipped, norm = pa.clip_grad(mixed, 1.0)
assert norm == 5 and [x.device for x in clipped] == [x.device for x in mixed]
assert_close(clipped[0], [0.6])

for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
    model = pa.to_device(torch.nn.Linear(4, 1))
    x = pa.to_device(torch.randn(16, 4))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.2), pa.LossScaler(precision)
    for _ in range(40):
        with pa.autocast(precision):
            output = model(x)
        loss = (output.float() - x[:, :1]).square().mean()
        scaler.step(loss, optimizer, clip=1.0)
    assert output.dtype == dtype and loss < 1e-2, loss
print("right")
