import contextlib
import math
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import polyaccel as pa
from polyaccel import errors
from tests.tensors.gradients.kit import (
    BF16,
    assert_close,
    assert_same_bits,
    compiled,
    f32,
    host,
    native,
    true_clip,
    true_norm,
    wide,
)

MODES = ("norm", "tensor_norm", "value", "agc")
Pair = namedtuple("Pair", "left right")


def with_float64(framework):
    if framework != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64(True)


def check(framework, arrays, limit, mode="norm", p=2.0, clip=pa.clip_grad):
    params = [np.ones(x.shape, np.float32) * 3 for x in arrays] if mode == "agc" else None
    grads = native(arrays)
    clipped, norm = clip(grads, limit, mode=mode, norm_type=p, params=native(params))

    double = any(x.dtype == np.float64 for x in arrays)
    assert host(norm).dtype == (np.float64 if double else np.float32)
    assert float(norm) == pytest.approx(true_norm(arrays, p), rel=1e-5, abs=0)
    expected = true_clip(arrays, limit, mode, p, params, 0 if framework == "torch" else -1)
    for old, given_, new, right in zip(arrays, grads, clipped, expected, strict=True):
        assert_same_bits(given_, old)
        assert (host(new).dtype, host(new).shape) == (old.dtype, old.shape)
        assert_close(new, right)


@st.composite
def gradients(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shared = draw(st.none() | st.integers(-30, 30))
    arrays = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.sampled_from([(5,), (3, 4), (2, 3, 700), (), (0, 2)]))
        dtype = np.dtype(draw(st.sampled_from([np.float32, np.float16, BF16, np.float64])))
        exponent = draw(st.integers(-30, 30)) if shared is None else shared
        if dtype == np.float16:
            exponent = min(max(exponent, -4), 4)
        arrays.append(np.asarray(rng.uniform(-6, 6, shape) * 10.0**exponent).astype(dtype))
    return arrays


def test_random_gradients_match_float64(framework):
    # JAX compiles each example.
    @settings(
        max_examples=25 if framework == "jax" else 150,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        gradients(),
        st.sampled_from([1.0, 1e-30, 1e-3, 1e4, 1e30, 0.0]),
        st.sampled_from(MODES),
        st.sampled_from([2.0, 1.0, 3.5, math.inf]),
    )
    def holds(arrays, limit, mode, p):
        check(framework, arrays, limit, mode, p)

    with with_float64(framework):
        holds()


@pytest.mark.parametrize(
    "arrays",
    [
        pytest.param([np.full(16, 100, np.float16)], id="fp16 of norm 400"),
        pytest.param([np.full(16, 30_000, np.float16)], id="fp16 of norm 120,000"),
        pytest.param([np.full(2**20, 60_000, np.float16)], id="a factor too small for fp16"),
        pytest.param([f32(1e25, -1e25)], id="1e25"),
        pytest.param([f32(1e-30, -1e-30)], id="1e-30"),
        pytest.param([np.full(16, 100, np.float16), f32(3, 4)], id="fp16 beside fp32"),
        pytest.param([np.full(20_000_003, 0.7, np.float32)], id="20 million equal values"),
        pytest.param([np.array([3 + 4e25j, 1e25j], np.complex64), f32(3, 4)], id="complex"),
        pytest.param([f32(), f32(0, 0)], id="empty and zero"),
    ],
)
def test_where_the_frameworks_own_clipping_goes_wrong(framework, arrays):
    if arrays[0].size < 2**21:
        check(framework, arrays, 1.0)
    else:
        exact = float(arrays[0][0]) * arrays[0].size ** 0.5
        assert float(pa.grad_norm(native(arrays))) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 3.0])
def test_equal_values_do_not_drift_in_a_running_sum(framework, p):
    size = 3 * 2**14
    for value in np.random.default_rng(0).random(6, np.float32) + np.float32(0.5):
        for dtype in (np.float32, np.complex64):
            (grad,) = native([np.full(2 * size, value, dtype)])
            for half in (grad[:size], grad[::2]):
                exact = float(value) * size ** (1 / p)
                assert float(pa.grad_norm([half], p)) == pytest.approx(exact, rel=1e-5)


def test_float64_of_any_size(framework):
    with with_float64(framework):
        check(framework, [np.array([3e200, 4e200])], 1.0)
        check(framework, [np.array([3e-200, 4e-200])], 1e-201)


def test_finite_gradients_are_clipped_even_if_their_norm_is_past_float32(framework):
    grads = native([f32(3e38, 3e38, 3e38, -3e38)])
    clipped, norm = pa.clip_grad(grads, 1.0, nonfinite="raise")
    assert float(norm) == math.inf
    assert_close(clipped[0], [0.5, 0.5, 0.5, -0.5])
    assert pa.all_finite(grads)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_under_the_threshold_keep_every_bit(framework, mode):
    arrays = [f32(0.1, -0.0, 1e-42), np.array([0.3, 6e-8], np.float16)]
    params = native([f32(1, 1, 1), f32(1, 1)]) if mode == "agc" else None
    clipped, _ = pa.clip_grad(native(arrays), 1.0, mode=mode, params=params)
    for new, old in zip(clipped, arrays, strict=True):
        assert_same_bits(new, old)


def test_value_mode_limits_a_complex_magnitude(framework):
    grads = native(np.array([3 + 4j, 0.1j, 0], np.complex64))
    assert_close(pa.clip_grad(grads, 1.0, mode="value").grads, [0.6 + 0.8j, 0.1j, 0])


def test_the_tree_and_its_nones_survive(framework):
    grads = native({"a": Pair(f32(3), None), "b": OrderedDict(c=(f32(4),))})
    clipped, norm = pa.clip_grad(grads, 1)
    assert float(norm) == pytest.approx(5)
    assert type(clipped["a"]) is Pair and clipped["a"].right is None
    assert type(clipped["b"]) is OrderedDict
    assert_close(clipped["b"]["c"][0], [0.8])
    assert pa.clip_grad({"a": None}, 1.0) == ({"a": None}, 0)
    assert float(pa.grad_norm(x for x in native([f32(3), f32(4)]))) == pytest.approx(5)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize(("mode", "p"), [("norm", 2), ("norm", math.inf), ("value", 2)])
def test_a_nonfinite_gradient_is_kept_zeroed_or_raised(framework, bad, mode, p):
    arrays = {"good": f32(30, 40), "bad": np.ones(5000, np.float32)}
    arrays["bad"][777] = bad
    grads = native(arrays)

    kept, norm = pa.clip_grad(grads, 1.0, mode=mode, norm_type=p)
    np.testing.assert_equal(float(norm), abs(bad))
    np.testing.assert_equal(pa.to_numpy(kept), arrays)

    zeroed, norm = pa.clip_grad(grads, 1.0, mode=mode, norm_type=p, nonfinite="zero")
    assert not math.isfinite(float(norm))
    assert [wide(x).any() for x in zeroed.values()] == [False, False]

    with pytest.raises(errors.NonFiniteError, match=r"in bad\."):
        pa.clip_grad(grads, 1.0, mode=mode, norm_type=p, nonfinite="raise")


def test_finite_checks_name_the_leaves(framework):
    good = {"x": native([f32(1), np.arange(3, dtype=np.int32), f32()]), "name": "run", "lr": 0.1}
    assert pa.all_finite(good) and pa.find_nonfinite(good) == []
    assert pa.all_finite({}) and not pa.all_finite({**good, "loss": math.nan})
    assert not pa.all_finite([good, f32(math.inf)])
    bad = {
        "loss": math.inf,
        "layers": native([f32(1), np.array([1, math.nan], BF16)]),
        "z": native(np.array([complex(0, math.inf)], np.complex64)),
    }
    assert not pa.all_finite(bad["layers"])
    assert pa.find_nonfinite(bad) == ["loss", "layers[1]", "z"]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"threshold": -1.0}, ValueError, "0 or more"),
        ({"threshold": math.nan}, ValueError, "0 or more"),
        ({"threshold": "1"}, TypeError, "number or a scalar"),
        ({"threshold": None}, TypeError, "number or a scalar"),
        ({"mode": "nrom"}, ValueError, "Did you mean 'norm'"),
        ({"nonfinite": "zeros"}, ValueError, "Did you mean 'zero'"),
        ({"norm_type": 0}, ValueError, "positive"),
        ({"mode": "agc"}, ValueError, "Pass params"),
        ({"mode": "agc", "params": {"v": f32(1)}}, ValueError, "no tensor .* w"),
        ({"mode": "agc", "params": {"w": f32(1, 2)}}, ValueError, r"has \(2,\)"),
        ({"params": {"w": f32(1)}}, ValueError, "agc' only"),
        ({"grads": {"w": np.arange(2)}}, TypeError, "w .* not a gradient"),
        ({"grads": [1.0]}, TypeError, "not a gradient"),
        ({"grads": iter(())}, ValueError, "used up"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, text):
    with pytest.raises(error, match=text) as caught:
        pa.clip_grad(**{"grads": {"w": f32(1)}, "threshold": 1.0, **arguments})
    assert isinstance(caught.value, pa.PolyaccelError)


def test_frameworks_cannot_be_mixed_and_a_tensor_threshold_is_checked(trainer):
    with pytest.raises(TypeError, match="different frameworks"):
        pa.clip_grad([native(f32(1)), f32(1)], 1.0)
    with pytest.raises(ValueError, match="0 or more"):
        pa.clip_grad(native([f32(1)]), native(np.array(-1, np.float32)))


@pytest.mark.parametrize("mode", MODES)
def test_compiled_clipping_matches_float64(trainer, mode):
    step = compiled(trainer, lambda g, w: pa.clip_grad(g, 0.5, mode=mode, params=w))
    rng = np.random.default_rng(0)
    for size in (1.0, 1e25, 1e-30):
        arrays = [(rng.normal(size=(3, 4)) * size).astype(np.float32), np.zeros(2, np.float16)]
        check(trainer, arrays, 0.5, mode, clip=lambda g, _, params, **__: step(g, params))


def test_compiled_checks_and_a_traced_threshold(trainer):
    def function(grads, limit):
        clipped = pa.clip_grad(grads, limit, nonfinite="zero")
        return clipped.grads, clipped.norm, pa.grad_norm(grads, 1), pa.all_finite(grads)

    step = compiled(trainer, function)

    def call(values, limit):
        grads, *scalars = step(*native(({"w": f32(*values)}, np.array(limit, np.float32))))
        return [*host(grads["w"]), *map(float, scalars)]

    np.testing.assert_allclose(call((3, 4), 1), [0.6, 0.8, 5, 7, 1], rtol=1e-6)
    np.testing.assert_allclose(call((3e30, 4e30), 1e-30), [6e-31, 8e-31, 5e30, 7e30, 1], rtol=1e-6)
    np.testing.assert_equal(call((3, math.inf), 1), [0, 0, math.inf, math.inf, 0])
    np.testing.assert_allclose(call((3, 4), -1), [3, 4, math.nan, 7, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "reads", [lambda g: pa.clip_grad(g, 1.0, nonfinite="raise"), lambda g: pa.find_nonfinite(g)]
)
def test_what_reads_values_is_refused_while_tracing(trainer, reads):
    # torch wraps the error in one of its own.
    with pytest.raises((errors.UnsupportedError, RuntimeError), match="compiler is tracing"):
        compiled(trainer, reads)(native([f32(1)]))


def test_eight_bit_gradients_are_measured_wide():
    grads = [np.full(16, 100, ml_dtypes.float8_e5m2)]
    assert float(pa.grad_norm(grads)) == 4 * float(grads[0][0])
