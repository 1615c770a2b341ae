"""`pa.compare` follows a JAX function into each of its primitives."""

import runpy
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import polyaccel as pa
from polyaccel.errors import UnsupportedError

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)

# It doubles. Its float32 kernel is 1% off, as a device's might be.
spoiled = Primitive("spoiled")
spoiled.def_abstract_eval(lambda x: x)
spoiled.def_impl(jax.jit(spoiled.bind))
mlir.register_lowering(
    spoiled, mlir.lower_fun(lambda x: x * (2.02 if x.dtype == np.float32 else 2), False)
)
ad.deflinear2(spoiled, lambda grad, x: [spoiled.bind(grad)])


@pytest.fixture(autouse=True)
def reproducers_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pa.set_backend("jax", "cpu")


def layer(x):
    with jax.named_scope("Net"), jax.named_scope("act"):
        return spoiled.bind(jnp.tanh(x))


LINE = f"{__file__}:{layer.__code__.co_firstlineno + 2}"
WRAPPED = {
    "jit": jax.jit(layer),
    "scan": lambda x: lax.scan(lambda c, row: (c + layer(row), c), x[0], x, reverse=True),
    "cond": lambda x: lax.cond(jnp.sum(x) < 9, layer, jnp.cos, x),
    "while": lambda x: lax.while_loop(lambda y: y.max() > 1.95, layer, x * 2),
    "checkpoint": jax.checkpoint(lambda x: jax.nn.relu(layer(x))),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrong_primitive_is_found_inside(name):
    report = pa.compare(WRAPPED[name], X)
    (found,) = report.differences
    assert (found.op, found.model, found.module, found.where) == ("spoiled", "Net", "act", LINE)
    assert report.ops["tanh"] == found.calls
    assert report.cure is None
    expected = jax.tree.leaves(WRAPPED[name](X))
    for got, wanted in zip(jax.tree.leaves(report.result), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_a_gradient_has_its_forward_line_and_a_reproducer(request):
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))  # It switches that on.
    report = pa.compare(jax.jit(jax.grad(lambda x: layer(x).sum())), X)
    places = [(each.direction, each.where) for each in report.differences]
    assert places == [("forward", LINE), ("backward", LINE)]
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(report.differences[0].reproducer)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_step_raises_no_alarm(dtype):
    def loss(weights, ids, key):
        hidden = weights[ids] * jax.random.bernoulli(key, 0.9, (3, 4))
        return -jax.nn.log_softmax(jax.nn.gelu(hidden) @ weights.T)[:, 0].mean()

    step = jax.jit(jax.value_and_grad(loss))
    report = pa.compare(step, jnp.asarray(X, dtype), np.array([0, 2, 2]), jax.random.key(0))
    assert not report.differences, report
    assert {"dot_general", "scatter-add", "reduce_max"} <= set(report.ops)
    assert set(report.skipped_by_reason()) == {"random"}


def test_a_block_is_refused_with_the_way_out():
    with pytest.raises(UnsupportedError, match=r"pa.compare\(fn, \*args\)"), pa.compare():
        pass


def test_a_config_among_the_arguments_is_not_read():
    from omegaconf import OmegaConf

    config = OmegaConf.create({"gain": 2.0, "unset": "???"})
    report = pa.compare(lambda x, config: x * config.gain, jnp.ones(2), config)
    assert report.compared and report.result.tolist() == [2, 2]
