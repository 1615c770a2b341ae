import importlib.util
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import polyaccel as pa
from polyaccel import errors
from polyaccel_torch import fused, gradients
from tests.tensors.gradients.kit import (
    NoReading,
    assert_close,
    assert_same_bits,
    compiled,
    true_clip,
    true_norm,
)


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(12, 4)
    )
    model(torch.randn(5, 2, 3, 3)).square().sum().backward()
    return model


def grads_of(model):
    return [parameter.grad for parameter in model.parameters()]


HOLDERS = {
    "module": lambda m: m,
    "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.1),
    "generator": lambda m: m.parameters(),
    "listed twice": lambda m: [*m.parameters(), *m.parameters()],
    "dict": lambda m: dict(m.named_parameters()),
    "dict values": lambda m: dict(m.named_parameters()).values(),
    "modules": lambda m: (m[0], m[2], m),
}


@pytest.mark.parametrize("p", [2.0, 1.0, 3.0, math.inf])
@pytest.mark.parametrize("holder", HOLDERS)
def test_parameters_are_clipped_in_place_as_torch_does(holder, p):
    model, reference = trained(), trained()
    before = grads_of(model)
    grads, norm = pa.clip_grad(HOLDERS[holder](model), 0.5, norm_type=p)
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5, p)
    assert expected > 0.5
    torch.testing.assert_close(norm, expected)
    torch.testing.assert_close(before, grads_of(reference))
    assert [id(grad) for grad in grads] == [id(grad) for grad in before]


def test_agc_agrees_with_timm():
    # timm's own __init__ needs torchvision.
    path = Path(importlib.util.find_spec("timm").origin).parent / "utils" / "agc.py"
    spec = importlib.util.spec_from_file_location("agc", path)
    agc = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(agc)
    model, reference = trained(), trained()
    # Between the units' own ratios, so that only some are clipped.
    weight = model[2].weight
    limit = float((weight.grad.norm(dim=1) / weight.detach().norm(dim=1)).mean())
    pa.clip_grad(model, limit, mode="agc")
    agc.adaptive_clip_grad(reference.parameters(), limit)
    torch.testing.assert_close(grads_of(model), grads_of(reference))
    changed = (model[2].weight.grad != trained()[2].weight.grad).any(1)
    assert changed.any() and not changed.all()


def test_value_mode_agrees_with_torch():
    model, reference = trained(), trained()
    pa.clip_grad(model, 0.3, mode="value")
    torch.nn.utils.clip_grad_value_(reference.parameters(), 0.3)
    torch.testing.assert_close(grads_of(model), grads_of(reference), rtol=0, atol=0)


def test_half_gradients_are_scaled_in_place_by_a_wide_factor():
    parameters = [torch.nn.Parameter(torch.zeros(n).half()) for n in (2**20, ())]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 60_000)
    pa.clip_grad(parameters, 1.0)
    assert [float(parameter.grad.max()) for parameter in parameters] == [2**-10] * 2


def test_parameters_without_gradients():
    model = trained()
    model[0].weight.grad = None
    grads, norm = pa.clip_grad(model, math.inf)
    assert grads[0] is None and float(norm) == pytest.approx(true_norm(grads[1:]))
    model.zero_grad()
    assert pa.clip_grad(model, 1.0) == ([None] * 4, torch.tensor(0.0))


def test_what_would_be_a_silent_no_op_is_an_error():
    model = trained()
    used = model.parameters()
    list(used)
    with pytest.raises(ValueError, match="used up"):
        pa.clip_grad(used, 1.0)
    with pytest.raises(TypeError, match=r"holds its gradients, but \[1\]"):
        pa.clip_grad([model[0].weight, torch.ones(2)], 1.0)
    plain = torch.ones(2, requires_grad=True)
    plain.sum().backward()
    with pytest.raises(TypeError, match="no Parameter"):
        pa.clip_grad([plain], 1.0)
    pa.clip_grad(torch.optim.SGD([plain], 0.1), 1.0)
    assert_close(plain.grad, [0.5**0.5] * 2)


def test_the_bad_layer_is_named():
    model = trained()
    assert pa.all_finite(model)
    model[2].bias.grad[1] = math.nan
    assert not pa.all_finite(model)
    assert pa.find_nonfinite({"net": model}) == ["net.2.bias"]
    assert pa.find_nonfinite(model.parameters()) == ["[3]"]
    assert pa.find_nonfinite(torch.optim.SGD(model.named_parameters(), 0.1)) == ["2.bias"]
    with pytest.raises(errors.NonFiniteError, match=r"in 2\.bias"):
        pa.clip_grad(model, 1.0, nonfinite="raise")
    pa.clip_grad(model, 1.0, nonfinite="zero")
    assert not any(grad.any() for grad in grads_of(model))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("mode", ["norm", "tensor_norm", "value", "agc"])
def test_sparse_gradients_with_an_index_twice(mode):
    table = torch.nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1, 1, 3])).sum().backward()
    dense = table.weight.grad.to_dense()
    (expected,) = true_clip([dense], 0.5, mode, params=[table.weight], unit_axis=0)
    params = table.weight.detach() if mode == "agc" else None
    for sparse in (table.weight.grad, dense.to_sparse_csr()):
        clipped, _ = pa.clip_grad(sparse, 0.5, mode=mode, params=params)
        assert clipped.layout == sparse.layout
        assert_close(clipped.to_dense(), expected)
        assert_same_bits(sparse.to_dense(), dense)
    assert float(pa.clip_grad(table, 0.5, mode=mode).norm) == pytest.approx(15**0.5)
    assert table.weight.grad.is_sparse
    assert_close(table.weight.grad.to_dense(), expected)


def test_an_optimizer_with_its_own_clip_is_asked():
    class Sharded(torch.optim.SGD):
        def clip_grad_norm(self, limit):
            self.limit = limit
            return 7.0

    model = trained()
    optimizer = Sharded(model.parameters(), 0.1)
    assert pa.clip_grad(optimizer, 0.5).norm == 7 and optimizer.limit == 0.5
    torch.testing.assert_close(grads_of(model), grads_of(trained()))
    with pytest.raises(errors.UnsupportedError, match="mode='norm'"):
        pa.clip_grad(optimizer, 0.5, mode="value")
    with pytest.raises(TypeError, match="Pass it alone"):
        pa.clip_grad([optimizer, model], 0.5)


def test_a_compiled_threshold_can_change():
    clip = compiled("torch", lambda g, limit: pa.clip_grad(g, limit).grads)
    for limit in (1.0, 2.0, 2.5):
        assert_close(clip(torch.tensor([3.0, 4.0]), limit), [0.6 * limit, 0.8 * limit])


def test_clipping_can_be_differentiated_and_vectorised():
    x = torch.tensor([3.0, 4.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pa.clip_grad([x * 1], 1.0).grads[0], x)
    rows = torch.func.vmap(lambda g: pa.clip_grad(g, 1.0).grads)(torch.tensor([[3, 4], [0, 0.5]]))
    assert_close(rows, [[0.6, 0.8], [0, 0.5]])


@pytest.mark.parametrize("holder", ["module", "optimizer"])
def test_compiled_clipping_in_place(holder):
    model, reference = trained(), trained()
    given = HOLDERS[holder](model)
    norm = compiled("torch", lambda: pa.clip_grad(given, 0.5).norm)()
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5))
    torch.testing.assert_close(grads_of(model), grads_of(reference))


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.parametrize("p", [1.0, 2.0, math.inf])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e25, math.nan])
def test_the_accelerators_kernels_read_no_value(size, p, has_float64, in_place):
    torch.manual_seed(0)
    values = [torch.randn(40, 50) * size, torch.zeros(0), (torch.randn(7) * size).bfloat16()]
    if size == 1:
        values += [torch.full((2**16,), 60_000).half(), torch.tensor(9.0).half()]
    before = [x.clone() for x in values]
    dtypes = {x.dtype for x in values}
    with NoReading():
        clipped, norm = fused.clip_on_device(values, dtypes, 1.0, p, in_place, has_float64, None)
    np.testing.assert_allclose(float(norm), true_norm(before, p), rtol=1e-5)
    for new, expected in zip(clipped, true_clip(before, 1.0, p=p), strict=True):
        assert_close(new, expected)
    torch.testing.assert_close(values, clipped if in_place else before, equal_nan=True)


def test_a_factor_below_float32_does_not_zero_an_accelerators_gradients(monkeypatch):
    monkeypatch.setattr(gradients, "_IS_CPU", lambda _: False)
    grads = [torch.full((2**10,), 1e30)]
    for limit in (1e-20, 1e-9, 1e-3, 1.0):
        assert true_norm(pa.clip_grad(grads, limit).grads) == pytest.approx(limit, rel=1e-5, abs=0)


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0])
def test_values_that_a_running_sum_would_drop_are_counted(p):
    for width in (64, 128, 2048):
        grad = torch.full((64, width), 5.9e-8 ** (1 / p))
        grad[:, : 8 if p == 2 else 1] = 1
        assert float(pa.grad_norm([grad], p)) == pytest.approx(true_norm([grad], p), rel=1e-5)


@pytest.mark.parametrize("size", [2**18, 2**18 + 1024, 2**18 + 2047, 3**13])
def test_each_element_of_a_large_gradient_counts_once(size):
    torch.manual_seed(0)
    grad = torch.randn(size + 3)[3:]
    grad[[0, size // 4, size // 2, -1025, -1]] = torch.tensor([1.0, 2, 3, 4, 5]) * 300
    lopsided = torch.full((size // 256, 256), 5.9e-8**0.5)
    lopsided[:, :8] = 1
    for grads in ([grad], [lopsided], [grad, lopsided, lopsided.t(), torch.ones(5).double()]):
        assert float(pa.grad_norm(grads)) == pytest.approx(true_norm(grads, 2), rel=1e-5)
    grad[size // 3] = math.nan
    assert pa.grad_norm([grad]).isnan()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_is_measured_wide():
    grad = torch.full((8192,), 0.7 + 0.3j).to(torch.complex32)
    exact = true_norm([grad.to(torch.complex64)])
    assert float(pa.grad_norm([grad])) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("p", [1.0, 2.0, math.inf])
def test_many_tensors_of_repeated_and_odd_shapes(p):
    torch.manual_seed(0)
    shapes = [(30, 40)] * 70 + [(), (0, 3)] * 10 + [(n,) for n in range(1, 9000, 700)]
    grads = [torch.randn(shape) for shape in [*shapes, (3, 20_001)]]
    grads += [torch.randn(300, 200).t(), torch.randn(30, 40).half(), torch.randn(5) * 1j]
    clipped, norm = pa.clip_grad(grads, 1.0, norm_type=p)
    assert float(norm) == pytest.approx(true_norm(grads, p), rel=1e-6)
    for new, expected in zip(clipped, true_clip(grads, 1.0, p=p), strict=True):
        assert_close(new, expected)
    assert pa.grad_norm([torch.zeros(0)], p) == 0


def test_a_norm_type_that_would_overflow_is_refused():
    with pytest.raises(ValueError, match=r"from 0\.5 up"):
        pa.clip_grad([torch.ones(10_000)], 1.0, norm_type=0.1, nonfinite="zero")
    assert pa.grad_norm([torch.ones(10_000)], 0.5).item() == pytest.approx(1e8, rel=1e-5)


def test_a_mappings_values_are_clipped():
    w = torch.nn.Parameter(torch.zeros(()))
    w.grad = torch.tensor(4.0)
    assert pa.clip_grad({"w": w}.values(), 1.0).norm == 4
    assert pa.clip_grad({"w": w.grad}.values(), 0.5).grads == [0.5]


def test_fp8_gradients_are_clipped_beside_wider_ones():
    narrow = torch.full((3,), 4.0).to(torch.float8_e4m3fn)
    grads, norm = pa.clip_grad([narrow, torch.full((1,), 4.0)], 1.0)
    assert (norm.item(), grads[0].dtype) == (8, torch.float8_e4m3fn)
    assert [grad.float().tolist() for grad in grads] == [[0.5] * 3, [0.5]]
