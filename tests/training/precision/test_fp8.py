import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import polyaccel as pa
from polyaccel import errors
from polyaccel.training.precision import regions
from polyaccel_torch.devices import CUDA
from polyaccel_torch.layouts import float8
from tests.processes import ROOT, launch, run
from tests.training.precision.fp8_kit import (
    TOKENS,
    Casts,
    X,
    adam,
    blocks,
    language_model,
    losses,
    output_and_gradients,
)


@pytest.fixture(autouse=True)
def precision(monkeypatch):
    """Starts as a new process does under the variable, and gives a way to set it."""
    monkeypatch.setattr(regions, "_FP8", regions._Fp8())
    monkeypatch.setattr(regions, "_heeded", {None})
    regions._region.cache_clear()
    pa.set_backend("torch", "cpu")
    monkeypatch.setenv("POLYACCEL_PRECISION", "fp8")
    return lambda name: monkeypatch.setenv("POLYACCEL_PRECISION", name)


def in_fp8(model, *inputs):
    """The names of the layers that round something to fp8 in a forward pass."""
    names, before = [], []
    for name, layer in model.named_modules():
        if not list(layer.children()):
            layer.register_forward_pre_hook(lambda *_: before.append(len(casts.shapes)))
            layer.register_forward_hook(
                lambda *_, name=name: names.extend([name] * (len(casts.shapes) > before.pop()))
            )
    with Casts() as casts, pa.autocast():
        model(*inputs)
    return list(names)


@pytest.mark.parametrize(("kind", "converted"), [("llama", 13), ("gpt2", 7)])
def test_a_language_model_learns_as_in_bf16(precision, tmp_path, kind, converted):
    model = language_model(kind)
    optimizer = adam(model)  # Made before the conversion.
    curve = losses(pa.parallelize(model), 60, optimizer)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    with Casts() as casts:
        losses(model, 1)
    assert len(casts.shapes) == 6 * converted  # Two for each of a layer's three products.
    with Casts() as casts, pa.autocast(), torch.inference_mode():
        text = model.eval().generate(TOKENS[:1, :3], max_new_tokens=6, do_sample=False)
    assert text.tolist() == TOKENS[:1].tolist() and len(casts.shapes) == 6 * 2 * converted
    pa.save_checkpoint(tmp_path / "run", {"model": model})
    pa.export_checkpoint(model, tmp_path / "model")

    precision("bf16")
    with Casts() as casts:
        losses(pa.parallelize(language_model(kind)), 1)
    reference = losses(pa.parallelize(language_model(kind)), 60)
    assert not casts.shapes and reference[-1] < reference[0] / 3
    torch.testing.assert_close(curve, reference, atol=0, rtol=0.03)

    precision("fp32")
    loaded = pa.load_checkpoint(tmp_path / "run", into={"model": language_model(kind)})["model"]
    for plain in (loaded, type(model).from_pretrained(tmp_path / "model")):
        torch.testing.assert_close(plain.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("lay_out", [pa.parallelize, pa.data_parallel])
def test_the_inner_layers_that_fit_are_converted(caplog, lay_out):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    sizes = (32, 32, 16, 24, 32)
    layers = [
        *map(nn.Linear, sizes, sizes[1:]),
        Doubled(32, 32),
        *map(nn.Linear, [32] * 2, [32] * 2),
    ]
    assert in_fp8(lay_out(nn.Sequential(*layers)), X) == ["1", "5"]
    assert caplog.text.count("The CPU emulates fp8") == 1


def test_the_numbers_are_those_of_torchao_by_hand():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def net():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).to(pa.compute_dtype())

    by_hand = convert_to_float8_training(
        net(),
        module_filter_fn=lambda _, name: name in ("1", "2"),
        config=Float8LinearConfig(emulate=True),
    )
    ours = output_and_gradients(pa.parallelize(net()))
    torch.testing.assert_close(ours, output_and_gradients(by_hand), atol=0, rtol=0)
    assert not torch.equal(ours[0], output_and_gradients(net())[0])


@pytest.mark.parametrize("tokens", [1, 21, 32])
def test_the_kernel_gets_what_cuda_demands_for_any_number_of_tokens(monkeypatch, tokens):
    """The demands are those of torch's own check of `_scaled_mm` on a GPU."""
    kernel, calls = torch._scaled_mm, []

    def as_on_cuda(a, b, **options):
        calls.append(a.shape)
        assert a.shape[1] % 16 == 0 and b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0
        assert a.stride(0) > a.stride(1) == 1 and b.stride(1) > b.stride(0) == 1
        assert torch.float8_e4m3fn in (a.dtype, b.dtype)
        return kernel(a, b, **options)

    x = torch.randn(tokens, 32)
    emulated = output_and_gradients(pa.parallelize(blocks()), x)
    monkeypatch.setattr(torch, "_scaled_mm", as_on_cuda)
    model, use = blocks(), regions.Fp8Use(lambda: None, lambda: None)
    assert float8.convert(model, CUDA, 1, use) == 2
    torch.testing.assert_close(output_and_gradients(model, x), emulated, atol=0.05, rtol=0.05)
    assert len(calls) == 6


def test_fp32_an_empty_batch_and_a_copy_are_plain():
    model, plain = pa.parallelize(blocks()), blocks()
    with Casts() as casts, pa.autocast():
        assert model(X[:0]).shape == (0, 7, 32)
        assert torch.equal(copy.deepcopy(model)(X), plain(X))
        with pa.autocast("fp32"):
            assert torch.equal(model(X), plain(X))
    assert not casts.shapes


def test_recomputation_changes_nothing():
    wanted = output_and_gradients(pa.parallelize(blocks()))
    got = output_and_gradients(pa.parallelize(blocks(), recompute=True))
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


def test_lora_trains_over_layers_in_fp8_and_merges():
    import peft

    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    model = pa.parallelize(peft.get_peft_model(language_model(), config))
    curve = losses(model, 12)
    assert curve[-3:].mean() < curve[:3].mean()
    with torch.no_grad():
        adapted = model(TOKENS[:2]).logits
        torch.testing.assert_close(
            copy.deepcopy(model).merge_and_unload()(TOKENS[:2]).logits, adapted
        )
    names = in_fp8(model, TOKENS[:2])
    assert len(names) == 13 and not any("lora" in name for name in names)


@pytest.mark.integration
def test_like_blocks_are_compiled_once_and_give_the_same_numbers(monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda fn, **_: compile_(fn, backend=counter, fullgraph=True)
    )
    torch.compiler.reset()
    got = output_and_gradients(pa.parallelize(blocks(12), compile=True, recompute=True))
    assert counter.frame_count == 3  # The first block, the last, and all those between.
    pa.LossScaler().scale(got[0].sum())  # It knows that the compiled layers used fp8.
    torch.testing.assert_close(got, output_and_gradients(pa.parallelize(blocks(12))))


@pytest.mark.integration
def test_on_two_ranks(tmp_path):
    script = ROOT / "tests/training/precision/fp8_on_ranks.py"
    done = launch("polyaccel", 2, script, tmp_path, env={"PYTHONPATH": ROOT}, timeout=280)
    assert done.stdout.count("right") == 2


def test_a_script_that_never_parallelizes_is_refused():
    for call in (pa.autocast, lambda: pa.LossScaler().scale(torch.ones(()))):
        with pytest.raises(errors.UnsupportedError, match=r"Call polyaccel.parallelize\(model\)"):
            call()


def test_the_argument_alone_is_refused(precision):
    precision("")
    pa.parallelize(blocks())
    with pytest.raises(errors.UnsupportedError, match="with POLYACCEL_PRECISION=fp8 set"):
        pa.autocast("fp8")


def test_training_outside_autocast_is_refused():
    loss = pa.parallelize(blocks())(X).sum()
    with pytest.raises(errors.UnsupportedError, match=r"inside `with polyaccel.autocast"):
        loss.backward()


def test_a_model_without_a_layer_that_fits_is_refused_unless_another_has_fp8(caplog):
    small = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3)))
    with pytest.raises(errors.UnsupportedError, match=r"multiples of 16\. Set .*=bf16"):
        pa.parallelize(small)
    pa.parallelize(blocks())
    pa.parallelize(small)
    assert "stays in bf16: no layer of this Sequential" in caplog.text


def test_a_second_derivative_is_refused():
    model, x = pa.parallelize(blocks()), X.clone().requires_grad_()
    with pa.autocast():
        total = model(x).sum()
    with pytest.raises(errors.UnsupportedError, match=r'autocast\("fp32"\)'):
        torch.autograd.grad(total, x, create_graph=True)


def test_a_missing_torchao_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(errors.FrameworkUnavailableError, match=r"polyaccel\[fp8\]"):
        pa.parallelize(blocks())


@pytest.mark.parametrize("name", ["jax", "numpy"])
def test_a_framework_without_fp8_is_refused(name):
    pa.set_backend(name, "cpu")
    assert not pa.supports("fp8")
    calls = (pa.autocast, pa.compute_dtype, pa.LossScaler)
    for call in (*calls, lambda: pa.parallelize({}), lambda: pa.data_parallel({})):
        with pytest.raises(errors.UnsupportedError, match=r"cannot compute in fp8\. Choose from"):
            call()


def test_auto_never_chooses_it(precision):
    precision("auto")
    assert pa.supports("fp8") and in_fp8(pa.parallelize(blocks()), X) == []


@pytest.mark.parametrize(
    ("capability", "chip", "has_it"),
    [
        ((8, 6), None, False),
        ((8, 9), None, True),
        ((10, 0), None, True),
        ((9, 0), "gfx90a:sramecc+:xnack-", False),
        ((9, 4), "gfx942:sramecc+:xnack-", True),
        ((11, 0), "gfx1100", False),
        ((12, 0), "gfx1201", True),
    ],
)
def test_which_gpus_have_it(monkeypatch, capability, chip, has_it):
    properties = SimpleNamespace(gcnArchName=chip)
    monkeypatch.setattr(torch.version, "hip", chip and "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert CUDA.supports("fp8", 0) is has_it


def test_doctor_says_that_the_cpu_emulates_it():
    from polyaccel.cli import doctor, survey

    row = pa.get_backend().row
    report = survey.RowReport(**survey._describe(row), **survey._probe(row))
    assert doctor._details(report).endswith("; fp8: emulated")


@pytest.mark.integration
def test_simnpu_is_refused_and_offloading_changes_nothing():
    command = [sys.executable, "-m", "tests.training.precision.fp8_on_simnpu"]
    assert "right" in run(command, {"SIMNPU_LACKS": "none"}, cwd=ROOT).stdout
