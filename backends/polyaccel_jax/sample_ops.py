"""JAX's common primitives, called as a program would, for the conformance suite's kernel checks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_OF_ANY_VALUE = """
    abs neg sign exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc logistic ceil floor
    round square is_finite bitwise_not cumsum cumprod cummax cummin cumlogsumexp sort
"""
_OF_POSITIVES = "log log1p sqrt rsqrt cbrt lgamma digamma"
_OF_FRACTIONS = "asin acos atanh erf_inv"
_OF_TWO = "add sub mul max min atan2 eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
_REDUCTIONS = "sum prod max min argmax argmin all any"
# Each primitive is compiled for each dtype and shape, so those that training seldom uses get fewer.
_OF_ANY_DTYPE = "eq ne select_n convert_element_type concatenate pad dynamic_slice gather scatter"
_BITWISE = "bitwise_not bitwise_and bitwise_or bitwise_xor all any"
_ARITHMETIC = "abs neg add sub mul dot_general cumsum sum scatter-add"
_BY_KIND = {
    "b": _BITWISE,
    "i": f"{_BITWISE} {_ARITHMETIC} div rem max min lt le gt ge argmax sort top_k iota",
    "c": f"{_ARITHMETIC} exp",
}
_ROWS = np.array([2, 0, 2, 1])


def _image(x: Any) -> Any:
    return x.reshape(len(x), 2, 6, 3)


def _pool(x: Any, start: float, combine: Any) -> Any:
    return lax.reduce_window(_image(x), start, combine, (1, 1, 2, 2), (1, 1, 2, 1), "SAME")


def _ops() -> dict[str, Callable[[Any, Any], Any]]:
    """Each takes two arrays of 36 columns."""

    def family(names: str, call: Callable[..., Any], home: Any = lax) -> dict[str, Any]:
        return {name: partial(call, getattr(home, name)) for name in names.split()}

    reductions = family(_REDUCTIONS, lambda f, x, y: f(x, 1), jnp)
    return {
        **family(_OF_ANY_VALUE, lambda f, x, y: f(x)),
        **family(_OF_POSITIVES, lambda f, x, y: f(abs(x) + 0.1)),
        **family(_OF_FRACTIONS, lambda f, x, y: f(jnp.tanh(x) * 0.9)),
        **family(_OF_TWO, lambda f, x, y: f(x, y)),
        **family("div rem pow", lambda f, x, y: f(abs(x) + 1, abs(y) % 2 + 1)),
        **{f"{name} of a dimension": op for name, op in reductions.items()},
        "integer_pow": lambda x, y: x**3,
        "broadcast": lambda x, y: x * y[:, :1],
        "select_n": lambda x, y: jnp.where(x > y, x, y),
        "clamp": lambda x, y: lax.clamp(-abs(y), x, abs(y)),
        "convert_element_type": lambda x, y: (x.astype("float32"), x.astype(bool)),
        "dot_general": lambda x, y: x @ y.T,
        "conv_general_dilated": lambda x, y: lax.conv(
            _image(x), _image(y)[:, :, :3], (1, 1), "SAME"
        ),
        "reduce_window_max": lambda x, y: _pool(x, -np.inf, lax.max),
        "reduce_window_sum": lambda x, y: _pool(x, 0.0, lax.add),
        "concatenate": lambda x, y: jnp.concatenate([x, y], 1),
        "pad": lambda x, y: jnp.pad(x.T[::-1, 1:], 2),
        "dynamic_slice": lambda x, y: lax.dynamic_slice_in_dim(x, jnp.array(3), 5, 1),
        "gather": lambda x, y: x[:, _ROWS],
        "scatter": lambda x, y: x.at[:, _ROWS[:2]].set(y[:, :2]),
        "scatter-add": lambda x, y: x.at[:, _ROWS].add(y[:, :4]),
        "top_k": lambda x, y: lax.top_k(x, 4),
        "iota": lambda x, y: jnp.arange(36, dtype=x.dtype),
        "softmax": lambda x, y: jax.nn.softmax(x),
    }


def _forward_and_backward(op: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    x, y = jnp.asarray(x), jnp.asarray(y)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return op(x, y)

    def floats(x: Any, y: Any) -> tuple[Any, Any]:
        outputs = jax.tree.leaves(op(x, y))
        return [each for each in outputs if jnp.issubdtype(each.dtype, jnp.inexact)], outputs

    outputs, pull_back, everything = jax.vjp(floats, x, y, has_aux=True)
    random = np.random.default_rng(1)
    grads = [random.normal(size=each.shape).astype(each.dtype) for each in outputs]
    return everything, pull_back(grads)


def samples(dtype: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each op that takes `dtype`: on plain values, on large ones, and in float32 on none."""
    kind = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    values: Any = np.random.default_rng(0).normal(size=(2, 5, 36))
    if not jnp.issubdtype(kind, jnp.inexact):
        values = values > 0 if kind == np.bool_ else np.round(values * 4).astype(np.int64)
    variants = [each.astype(kind) for each in (values, values * 30, values[:, :0])]
    variants = variants if dtype == "float32" else variants[:2]
    chosen = f"{_OF_ANY_DTYPE} {_BY_KIND.get(kind.kind)}".split()
    for (name, op), inputs in itertools.product(_ops().items(), variants):
        if kind.kind in _BY_KIND and name.split()[0] not in chosen:
            continue
        sample = partial(_forward_and_backward, op, *inputs)
        try:
            jax.eval_shape(sample)
        except (TypeError, ValueError, NotImplementedError, OverflowError):
            continue  # JAX itself refuses that dtype or shape, on any device.
        yield name, sample
