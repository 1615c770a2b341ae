"""fp8 on the GPU's own kernels, which refuse shapes that the CPU's emulation takes."""

import pytest
import torch

import polyaccel as pa
from tests.training.precision.fp8_kit import TOKENS, blocks, language_model, losses

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def in_fp8(monkeypatch):
    pytest.importorskip("torchao")
    pa.set_backend("torch", "cuda")
    if not pa.supports("fp8"):
        pytest.skip("needs a GPU of capability 8.9 or more")
    monkeypatch.setenv("POLYACCEL_PRECISION", "fp8")


def output_and_gradients(model, x):
    with pa.autocast():
        output = model(x)
    gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    return [tensor.detach().float() for tensor in (output, *gradients)]


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"compile": True, "recompute": True}])
def test_any_number_of_tokens_gives_nearly_the_numbers_of_bf16(options):
    torch.compiler.reset()
    model, plain = pa.parallelize(blocks(), **options), blocks().cuda()
    for tokens in (32, 21, 1):
        x = torch.randn(tokens, 32, generator=torch.manual_seed(0)).cuda()
        pairs = zip(output_and_gradients(model, x), output_and_gradients(plain, x), strict=True)
        errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]
        assert all(error < 0.3 for error in errors) and errors[0] > 0


def test_the_fp8_kernel_runs():
    model, x = pa.parallelize(blocks()), torch.randn(21, 32, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output_and_gradients(model, x)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["aten::_scaled_mm"] == 6  # Two layers, of three products each.


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_learns_as_in_bf16_and_generates(monkeypatch, kind):
    pytest.importorskip("transformers")
    model = pa.parallelize(language_model(kind))
    curve = losses(model, 60)
    with pa.autocast():
        text = model.eval().generate(TOKENS[:1, :3].cuda(), max_new_tokens=6, do_sample=False)
    assert text.tolist() == TOKENS[:1].tolist()
    monkeypatch.setenv("POLYACCEL_PRECISION", "bf16")
    reference = losses(pa.parallelize(language_model(kind)), 60)
    torch.testing.assert_close(curve, reference, atol=0, rtol=0.03)
