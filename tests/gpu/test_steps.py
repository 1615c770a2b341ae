"""Clipping and whole steps at real sizes, behind queued work, so that a race would show."""

import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import polyaccel as pa
from polyaccel_torch.fused import triton_clip
from tests.gpu.test_gradients import no_waiting
from tests.processes import python
from tests.tensors.gradients.kit import holding

pytestmark = pytest.mark.gpu
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize("triton", ["1", "0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", ["GPT-2", "1B", "small"])
def test_clips_at_new_addresses_behind_a_busy_stream(monkeypatch, model, dtype, triton):
    from benchmarks import clipping

    monkeypatch.setenv("POLYACCEL_TRITON", triton)
    shapes = {
        "GPT-2": clipping.gpt2_shapes(768, 50257),
        "1B": clipping.billion_shapes(),
        "small": clipping.small_shapes(1000),
    }[model]
    root = math.sqrt(sum(map(math.prod, shapes)))
    pa.grad_norm([torch.ones(1, dtype=dtype, device="cuda")])  # The kernels' check waits.
    results = []
    with torch.cuda.stream(torch.cuda.Stream()), no_waiting():
        torch.cuda._sleep(500_000_000)
        # Each call uploads a table of addresses, while the kernels of the last have yet to run.
        for value, limit in ((2, root), (1, 2 * root), (8, root)):
            grads = [torch.full(shape, value, dtype=dtype, device="cuda") for shape in shapes]
            results.append((value, grads, pa.clip_grad(holding(grads), limit).norm))
    torch.cuda.synchronize()
    for value, grads, norm in results:
        assert norm.item() == pytest.approx(value * root, rel=1e-5)
        assert max((grad - 1).abs().max().item() for grad in grads) < 1e-5
    assert not triton_clip._failed


def test_the_triton_kernels_pass_their_check():
    pytest.importorskip("triton")
    for dtype in DTYPES.values():
        grad = torch.ones(1, dtype=dtype, device="cuda")
        pa.grad_norm([grad])
        assert (grad.device, dtype) in triton_clip._passed


def test_clipping_works_beside_tritons_interpreter():
    pytest.importorskip("triton")
    code = "import torch, polyaccel as pa; print(float(pa.grad_norm([torch.ones(9).cuda()])))"
    done = python(code, {"TRITON_INTERPRET": "1"})
    assert float(done.stdout) == 3 and "TRITON_INTERPRET" in done.stderr


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1.0, weight_decay=0, **options)


def moved(model, start):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("size", ["MLP", "GPT-2"])
def test_fused_steps_never_wait_and_match_gradscaler(size, precision, captured):
    pa.set_backend("torch", "cuda")
    torch.manual_seed(0)
    if size == "GPT-2":
        model, batch = pytest.importorskip("benchmarks.training").gpt2(12, 128)
    else:
        layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
        model, batch = torch.nn.Sequential(*layers), (torch.randn(64, 64), torch.arange(64) % 10)
    x, y = (each.cuda() for each in batch)
    reference, start = copy.deepcopy(model.cuda()), moved(model, 0)
    optimizer, their_optimizer = adamw(model, fused=True, capturable=True), adamw(reference)
    ours = pa.LossScaler(precision, initial_scale=256, growth_interval=2)
    theirs = torch.amp.GradScaler("cuda", 256.0, growth_interval=2, enabled=ours.enabled)
    factor, weight = torch.ones((), device="cuda"), torch.full((), 7, device="cuda")

    def loss_of(net):
        with torch.autocast("cuda", DTYPES[precision], precision != "fp32", cache_enabled=False):
            return cross_entropy(net(x), y) * factor

    def step():
        return ours.step(loss_of(model), optimizer, clip=0.1, weight=weight)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
    factors = [1, math.inf if ours.enabled else 1, 1, 1]
    with no_waiting():
        torch.cuda._sleep(500_000_000)
        for value in factors:
            factor.fill_(value)
            if captured:
                graph.replay()
            else:
                result = step()
    for value in [1, *factors]:
        factor.fill_(value)
        their_optimizer.zero_grad()
        theirs.scale(loss_of(reference)).backward()
        theirs.unscale_(their_optimizer)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        theirs.step(their_optimizer)
        theirs.update()
    assert result.stepped and ours.loss_scale == theirs.get_scale()
    assert result.norm.item() == pytest.approx(norm.item(), rel=0.02)
    expected = moved(reference, start)
    assert (moved(model, start) - expected).norm() < 0.05 * expected.norm()
