import math

import numpy as np
import pytest

import polyaccel as pa
from tests.tensors.gradients.kit import assert_close, compiled, f32, host, true_clip, true_norm


def arrays(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in [(4, 6), (6,), (2, 2, 3, 4)]]


def test_jax_agrees_with_optax():
    import jax.numpy as jnp
    import optax

    grads, params = ([jnp.asarray(x) for x in arrays(seed)] for seed in (0, 1))
    for ours, theirs in [
        (pa.clip_grad(grads, 1.0), optax.clip_by_global_norm(1.0)),
        (pa.clip_grad(grads, 1.0, mode="agc", params=params), optax.adaptive_grad_clip(1.0)),
    ]:
        expected, _ = theirs.update(grads, theirs.init(params), params)
        for new, right in zip(ours.grads, expected, strict=True):
            assert_close(new, host(right))


@pytest.mark.parametrize("mode", ["norm", "tensor_norm"])
def test_a_sharded_jax_array_counts_once(mode):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()), ("d",))
    layouts = [NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["d"], [], [None, "d"])]
    grads = jax.device_put(arrays(), layouts)
    clipped, norm = pa.clip_grad(grads, 1.0, mode=mode)
    assert float(norm) == pytest.approx(true_norm(arrays()), rel=1e-6)
    for new, old, right in zip(clipped, grads, true_clip(arrays(), 1.0, mode), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        assert_close(new, right)
    assert pa.find_nonfinite([grads[0].at[3, 0].set(math.nan), grads[1]]) == ["[0]"]


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
@pytest.mark.parametrize("mode", ["norm", "value"])
def test_gradients_on_two_devices_stay_there(name, mode):
    pa.set_backend(name, "cpu")
    grads = [pa.to_device(f32(3), "cpu:0"), pa.to_device(f32(4), "cpu:1")]
    assert grads[0].device != grads[1].device
    clipped, norm = pa.clip_grad(grads, 1.0, mode=mode)
    assert float(norm) == pytest.approx(5)
    for new, old, right in zip(clipped, grads, true_clip(grads, 1.0, mode), strict=True):
        assert new.device == old.device
        assert_close(new, right)


def test_jax_integer_gradients_pass_through_and_clipping_vectorises():
    import jax
    import jax.numpy as jnp

    params = {"w": jnp.array([3.0, 4.0]), "steps": jnp.array(1)}
    grads = jax.grad(lambda p: (p["w"] ** 2).sum(), allow_int=True)(params)
    clipped, norm = pa.clip_grad(grads, 1.0)
    assert float(norm) == pytest.approx(10) and clipped["steps"].dtype == jax.dtypes.float0
    rows = jax.vmap(lambda g: pa.clip_grad(g, 1.0).grads)(jnp.array([[3e25, 4e25], [0, 0.5]]))
    assert_close(rows, [[0.6, 0.8], [0, 0.5]])


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_the_path_for_accelerators_is_right_and_has_no_branch(name, monkeypatch):
    pa.set_backend(name, "cpu")
    # A shape that no other test has compiled.
    grads = [pa.to_device(np.full(25, 1e30, np.float32))]
    step = compiled(name, lambda g: pa.clip_grad(g, 1e-20))
    if name == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
        assert "stablehlo.case" not in step.lower(grads).as_text()
    else:
        monkeypatch.setattr("polyaccel_tensorflow.gradients._on_host", lambda values: False)
        graph = step.get_concrete_function(grads).graph
        assert not {op.type for op in graph.get_operations()} & {"If", "StatelessIf"}
    clipped, norm = step(grads)
    assert float(norm) == pytest.approx(5e30)
    assert_close(clipped[0], np.full(25, 2e-21))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_agrees_with_its_own_clipping(jit_compile):
    import tensorflow as tf

    grads = [*map(tf.constant, arrays()), None]
    clipped, norm = tf.function(lambda g: pa.clip_grad(g, 1.0), jit_compile=jit_compile)(grads)
    expected, expected_norm = tf.clip_by_global_norm(grads, 1.0)
    assert float(norm) == pytest.approx(float(expected_norm), rel=1e-6) and clipped[3] is None
    for new, right in zip(clipped[:3], expected[:3], strict=True):
        assert_close(new, host(right))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("mode", ["norm", "tensor_norm", "value", "agc"])
def test_indexed_slices_with_an_index_twice(mode, traced):
    import tensorflow as tf

    table = tf.Variable(arrays()[0])

    def clip(indices):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, indices))
        grads = tape.gradient(loss, [table])
        return pa.clip_grad(grads, 0.5, mode=mode, params=[table] if mode == "agc" else None)

    if traced:
        clip = tf.function(clip, input_signature=[tf.TensorSpec([None], tf.int32)])
    (clipped,), norm = clip(tf.constant([1, 3, 1]))
    dense = f32(0, 2, 0, 1)[:, None].repeat(6, 1)
    assert isinstance(clipped, tf.IndexedSlices) and float(norm) == pytest.approx(30**0.5)
    assert_close(tf.convert_to_tensor(clipped), true_clip([dense], 0.5, mode, params=[table])[0])


def test_a_keras_model_is_differentiated_by_its_variables_and_holds_no_gradients():
    import keras
    import tensorflow as tf

    layer = keras.layers.Dense(2)
    x = tf.ones((1, 3))
    layer(x)
    weights = layer.trainable_variables
    _, grads = pa.value_and_grad(lambda _: tf.reduce_sum(layer(x)))(weights)
    assert float(pa.clip_grad(grads, 0.1, mode="agc", params=weights).norm) == pytest.approx(8**0.5)
    assert pa.all_finite(weights)
    for call in (pa.grad_norm, pa.all_finite):
        with pytest.raises(TypeError, match="Dense"):
            call(layer)


def test_autograph_still_converts_the_differentiated_function():
    import tensorflow as tf

    def loss(x):
        if x > 0:
            return x * x
        return -x

    step = tf.function(lambda x: pa.value_and_grad(loss)(x))
    assert [float(step(tf.constant(x))[1]) for x in (3.0, -3.0)] == [6, -1]


def test_a_nan_cannot_hide_in_a_sparse_or_ragged_tensor():
    import tensorflow as tf

    for tensor in tf.SparseTensor([[0]], [math.nan], [2]), tf.ragged.constant([[math.nan], []]):
        with pytest.raises(TypeError, match="Pass its values"):
            pa.all_finite({"x": tensor})
    assert pa.all_finite(tf.ragged.constant([[1], []]))
