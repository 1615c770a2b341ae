"""polyaccel's calls amid JAX's own habits: meshes, `shard_map`, keys, NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import polyaccel as pa
from tests.backends.installing import install
from tests.processes import launch, run

ROWS = np.arange(8, dtype="float32").reshape(4, 2)


@pytest.fixture(autouse=True)
def on_jax(fresh_selection):
    pa.set_backend("jax", "cpu")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return Mesh(np.array(jax.devices()), ("data",), axis_types=(request.param,))


def test_to_device_takes_a_sharding_and_keeps_it_unless_given_a_device(mesh):
    rows = NamedSharding(mesh, PartitionSpec("data"))
    for source in (ROWS, jnp.asarray(ROWS)):
        spread = pa.to_device(source, rows)
        assert [shard.data.tolist() for shard in spread.addressable_shards] == [
            ROWS[:2].tolist(),
            ROWS[2:].tolist(),
        ]
    assert pa.to_device(spread) is pa.to_device(spread, rows) is spread
    for changed in (pa.to_device(spread, dtype="float16"), pa.to_device(spread, copy=True)):
        assert changed is not spread and changed.sharding.is_equivalent_to(rows, 2)
    assert pa.to_device(spread, "cpu:1").devices() == {jax.devices()[1]}
    for misfit in (ROWS[:3], ROWS[0, 0]):
        with pytest.raises(pa.errors.InvalidValueError, match="cannot take the sharding"):
            pa.to_device(np.asarray(misfit), rows)


def test_calls_work_under_set_mesh_on_arrays_from_inside_and_outside_it(mesh, tmp_path):
    pa.set_seed(0)
    first_key, outside = pa.next_key(), pa.to_device(ROWS)
    with jax.set_mesh(mesh):
        pa.set_seed(0)
        key = pa.next_key()
        inside = jax.device_put(ROWS, PartitionSpec("data"))
        assert (pa.to_device(ROWS) + inside).tolist() == (2 * ROWS).tolist()
        for array in (outside, inside):
            tree = {"w": array, "key": key}
            norm = np.linalg.norm(ROWS)
            clipped = pa.clip_grad(tree, 1.0)
            np.testing.assert_allclose(clipped.grads["w"], ROWS / norm, rtol=1e-5)
            assert float(pa.grad_norm(tree)) == pytest.approx(norm) and pa.all_finite(tree)
            assert not pa.find_nonfinite(tree)
            assert (
                pa.LossScaler("fp16", initial_scale=2).unscale(tree).grads["w"].tolist()
                == (ROWS / 2).tolist()
            )
            for call in (pa.all_reduce, pa.broadcast, pa.all_gather, pa.to_numpy, pa.unwrap):
                assert call(tree)["w"].tolist() == ROWS.tolist()
            assert pa.to_device(tree, dtype="float16", copy=True)["w"].dtype == jnp.float16
            assert pa.run_on_host(lambda x: x + 1)(array).tolist() == (ROWS + 1).tolist()
            pa.save_checkpoint(tmp_path, tree)
            loaded = pa.load_checkpoint(tmp_path, into=tree)
            assert loaded["w"].sharding == array.sharding and loaded["w"].tolist() == ROWS.tolist()
            mean = pa.Mean()
            for batch in pa.Loader(array, 3, pad=True):
                rows, mask = pa.global_batch(batch)
                assert rows.addressable_data(0).shape == (2, 2)
                mean.update(rows * 2, mask)
            assert (mean.compute(), mean.count()) == (7, 8)
    assert key == first_key == loaded["key"]


def test_clipping_inside_shard_map_sees_each_devices_own_part(mesh):
    spec = PartitionSpec("data")

    def clip(part):
        return pa.clip_grad(part, 1.0).grads * pa.all_finite(part)

    mapped = jax.jit(jax.shard_map(clip, mesh=mesh, in_specs=spec, out_specs=spec))
    wanted = [part / np.linalg.norm(part) for part in (ROWS[:2], ROWS[2:])]
    got = mapped(pa.to_device(ROWS, NamedSharding(mesh, spec)))
    np.testing.assert_allclose(got, np.concatenate(wanted), rtol=1e-5)


class Stack(eqx.Module):
    layers: list
    calls: jax.Array

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack(seed):
    mlp = eqx.nn.MLP(2, 2, 4, 1, activation=jax.nn.gelu, key=jax.random.key(seed))
    return Stack([mlp, jax.nn.relu, jnp.tanh, lambda x: x + 1], jnp.int32(seed))


def test_an_equinox_model_keeps_its_functions_and_integers(tmp_path):
    model, fresh = stack(1), stack(2)
    pa.save_checkpoint(tmp_path, {"model": model})
    loaded = pa.load_checkpoint(tmp_path, into={"model": fresh})["model"]
    assert loaded.layers[1:] == fresh.layers[1:] and loaded.calls == 1
    for copy in (loaded, pa.to_device(model), pa.broadcast(model), pa.parallelize(model)):
        np.testing.assert_allclose(copy(ROWS[1]), model(ROWS[1]), rtol=1e-6)

    def loss(model):
        return model(ROWS[1]).sum()

    assert eqx.tree_equal(pa.value_and_grad(loss)(model), eqx.filter_value_and_grad(loss)(model))


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Linear(2, 3, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.5, rngs=rngs),
        )


def test_an_nnx_model_is_differentiated_by_its_params_and_keeps_what_the_call_changed():
    def loss(model, x):
        return model.layers(x).var(), x.sum()

    ours, theirs = Network(nnx.Rngs(0)), Network(nnx.Rngs(0))
    got = nnx.jit(pa.value_and_grad(loss, has_aux=True))(ours, ROWS)
    wanted = nnx.jit(nnx.value_and_grad(loss, has_aux=True))(theirs, ROWS)
    assert ours.layers.layers[3].rngs.count[...] == 1 and ours.layers.layers[1].mean[...].any()
    pairs = (jax.tree.leaves(pa.to_numpy(side)) for side in ((got, ours), (wanted, theirs)))
    for one, other in zip(*pairs, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6)


def test_a_key_beside_parameters_has_no_gradient():
    _, grads = pa.value_and_grad(lambda p: p["w"].sum())(
        {"w": jnp.ones(2), "key": jax.random.key(0)}
    )
    assert grads["key"] is None and grads["w"].tolist() == [1, 1]


# A client of the CPU under another name. JAX's own joins the cluster, as only one client may.
VENDOR = {
    "acme_pjrt": """
        from jax.extend.backend import register_backend_factory
        from MAKER import make_cpu_client
        register_backend_factory("acme", make_cpu_client, priority=-10)
    """,
    "acme_row": """
        from polyaccel_jax import JaxDevice
        ROW = JaxDevice(kind="acme", requires="acme_pjrt", collectives="xla", shareable=True)
    """,
    "script": """
        import polyaccel as pa
        pa.init_distributed()
        print("selected", pa.get_backend().kind)
    """,
}


@pytest.mark.integration
@pytest.mark.parametrize("maker", ["jaxlib.xla_client", "jax._src.xla_bridge"])
def test_what_a_row_requires_is_imported_before_jax_starts(tmp_path, maker):
    modules = {name: text.replace("MAKER", maker) for name, text in VENDOR.items()}
    env = install(tmp_path, modules, {"polyaccel.devices": {"jax.acme": "acme_row:ROW"}})
    env["POLYACCEL_BACKEND"] = "jax"
    assert "selected acme" in run(["python", tmp_path / "script.py"], env).stdout
    assert (
        launch("polyaccel", 2, tmp_path / "script.py", env=env).stdout.count("selected acme") == 2
    )
