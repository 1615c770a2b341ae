import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint, to_numpy
from polyaccel.errors import InvalidTypeError
from tests.checkpoint.comparing import assert_identical


@pytest.fixture(autouse=True)
def on_jax(fresh_selection):
    polyaccel.set_backend("jax", "cpu")


def assert_same_leaves(actual, expected):
    assert_identical(to_numpy(jax.tree.leaves(actual)), to_numpy(jax.tree.leaves(expected)))


def test_a_flax_train_state_resumes_with_its_keys(tmp_path):
    rule = optax.chain(optax.clip(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 9)))

    def fresh(seed):
        state = TrainState.create(apply_fn=print, params={"w": jnp.full(3, 1.0 + seed)}, tx=rule)
        return {"train": state, "keys": jax.random.split(jax.random.key(seed, impl="rbg"))}

    @jax.jit
    def step(train, key):
        return train.apply_gradients(grads={"w": jax.random.normal(key, (3,))})

    state = fresh(0)
    state["train"] = step(state["train"], polyaccel.next_key())
    save_checkpoint(tmp_path, state)
    expected = step(state["train"], polyaccel.next_key())
    for template in (fresh(1), jax.eval_shape(lambda: fresh(1))):
        loaded = load_checkpoint(tmp_path, into=template)
        assert jax.tree.structure(loaded) == jax.tree.structure(state)
        assert (loaded["keys"] == state["keys"]).all()
        assert_same_leaves(step(loaded["train"], polyaccel.next_key()), expected)


def test_a_step_that_became_an_array_resumes_beside_replicated_weights(tmp_path):
    everywhere = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec())
    params = {"w": jax.device_put(np.ones(3, "f4"), everywhere)}
    fresh = TrainState.create(apply_fn=print, params=params, tx=optax.sgd(0.25))
    step = jax.jit(lambda train: train.apply_gradients(grads={"w": jnp.ones(3)}))
    save_checkpoint(tmp_path, step(fresh))
    resumed = step(load_checkpoint(tmp_path, into=fresh))
    assert (resumed.step, resumed.params["w"].tolist()) == (2, [0.5] * 3)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.scale = jnp.full(2, 1.0 + seed)

    def __call__(self, x):
        return self.layers[1](self.layers[0](x)) * self.scale


def test_nnx_objects_resume_in_place(tmp_path):
    rule = optax.adam(0.1)

    def fresh(seed):
        model = Net(seed)
        return model, nnx.Optimizer(model, rule, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(jnp.ones((8, 2))) ** 2).sum())(model))

    unbroken, resumed = fresh(0), fresh(1)
    step(*unbroken)
    save_checkpoint(tmp_path, unbroken)
    step(*unbroken)
    load_checkpoint(tmp_path, into=resumed)
    step(*resumed)
    assert_same_leaves(nnx.state(resumed), nnx.state(unbroken))

    save_checkpoint(tmp_path, nnx.state(unbroken[0]))
    assert_same_leaves(load_checkpoint(tmp_path, into=nnx.state(Net(2))), nnx.state(unbroken[0]))
    assert_same_leaves(nnx.state(load_checkpoint(tmp_path, into=Net(3))), nnx.state(unbroken[0]))


def test_an_array_takes_its_templates_sharding(tmp_path):
    mesh = Mesh(jax.devices(), ("x",))
    rows, columns = (NamedSharding(mesh, PartitionSpec(*p)) for p in (("x", None), (None, "x")))
    values = np.arange(8, dtype="f4").reshape(2, 4)
    keys = jax.device_put(jax.random.split(jax.random.key(0)), NamedSharding(mesh, jax.P("x")))
    save_checkpoint(tmp_path, [jax.device_put(values, rows), keys])
    abstract = jax.ShapeDtypeStruct((2, 4), "f4", sharding=columns)
    for template in (jax.device_put(values * 0, columns), abstract):
        loaded, new_keys = load_checkpoint(tmp_path, into=[template, keys])
        assert (loaded.sharding, new_keys.sharding) == (columns, keys.sharding)
        assert_identical(to_numpy(loaded), values)
        assert (new_keys == keys).all()
    # An array that was free to join a sharded one still is.
    free = load_checkpoint(tmp_path, into=[jnp.zeros((2, 4))])[0]
    assert (free + loaded).sum() == 2 * values.sum()


def test_donation_after_a_background_save_is_safe_and_before_one_is_refused(tmp_path):
    array = jnp.ones(1000)
    handle = save_checkpoint(tmp_path, {"w": array}, blocking=False)
    jax.jit(lambda x: x * 2, donate_argnums=0)(array).block_until_ready()
    handle.wait()
    assert load_checkpoint(tmp_path)["w"].sum() == 1000
    with pytest.raises(InvalidTypeError, match=r"Cannot save w: .*donated"):
        save_checkpoint(tmp_path, {"w": array})
    with pytest.raises(InvalidTypeError, match="outside the compiled function"):
        jax.jit(lambda x: save_checkpoint(tmp_path, x))(1.0)
