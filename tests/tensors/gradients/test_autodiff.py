import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from tests.tensors.gradients.kit import assert_close, compiled, f32, native


def loss(params, x, power=2):
    error = params["w"] * x - params["b"][0]
    return (error**power)[0] + (error**power)[1]


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_match_calculus(trainer, traced):
    params = native({"w": f32(1, 2), "b": [f32(1, 1), None], "unused": f32(5)})

    def step(params, x):
        return pa.value_and_grad(loss)(params, x, power=2)

    value, grads = (compiled(trainer, step) if traced else step)(params, native(f32(3, 4)))
    assert float(value) == 4 + 49 and grads["b"][1] is None
    assert_close(grads["w"], [12, 56])
    assert_close(grads["b"][0], [-4, -14])
    assert_close(grads["unused"], [0])


def test_aux_several_arguments_and_one_tensor_given_twice(trainer):
    def function(a, scale, b):
        return (a * a * b * scale)[0], {"double": a * 2}

    x = native(f32(3))
    (value, aux), (by_a, by_b) = pa.value_and_grad(function, (0, -1), has_aux=True)(x, 2.0, x)
    assert [float(value), *map(float, (aux["double"][0], by_a[0], by_b[0]))] == [54, 6, 36, 18]


def test_a_second_derivative(trainer):
    first = pa.value_and_grad(lambda x: x * x * x)
    slope, curve = pa.value_and_grad(lambda x: first(x)[1])(native(np.array(2, np.float32)))
    assert (float(slope), float(curve)) == (12, 12)


def test_torch_parameters_are_reached_through_their_module_and_left_alone():
    import torch

    layer = torch.nn.Linear(2, 1)
    with torch.no_grad():
        value, grads = pa.value_and_grad(lambda _: layer(torch.ones(2))[0])([*layer.parameters()])
    assert [grad.tolist() for grad in grads] == [[[1, 1]], [1]]
    assert layer.weight.grad is None and not value.requires_grad


def test_misuse_is_named(trainer):
    x = native(f32(1, 2))
    with pytest.raises(TypeError, match=r"scalar, but returned shape \(2,\)"):
        pa.value_and_grad(lambda x: x)(x)
    with pytest.raises(TypeError, match="pass has_aux=True"):
        pa.value_and_grad(lambda x: (x[0], 1))(x)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        pa.value_and_grad(lambda x: x[0], has_aux=True)(x)
    with pytest.raises(TypeError, match="differentiate by step"):
        pa.value_and_grad(loss)({"w": x, "step": native(np.arange(2, dtype=np.int32))}, x)
    with pytest.raises(ValueError, match="argnums=1"):
        pa.value_and_grad(loss, 1)(x)


def test_numpy_cannot_differentiate():
    with pytest.raises(errors.UnsupportedError, match="cannot differentiate"):
        pa.value_and_grad(np.sum)(f32(1))
