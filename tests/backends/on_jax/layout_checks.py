"""Every layout on this job's four devices, against plain training on one. Prints each result.

usage: layout_checks.py FOLDER
"""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import polyaccel as pa

pa.set_backend("jax")
WORLD = pa.init_distributed()
FOLDER = Path(sys.argv[1])
LAYOUTS = ("replicate", "shard", "shard=2", "shard=2,tensor=2", "tensor=4")
PLAN = {"up.kernel": (None, "tensor"), "down.kernel": ("tensor", None)}
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(36, size=19).astype("int32"), RANDOM.normal(size=(19, 4)).astype("float32")
# With the default eps, the rounding of a gradient near 0 decides its step, and varies by CPU.
ADAM = optax.adam(1e-2, eps=1e-4)


def initial(seed=0):
    shapes = {"embed": (36, 16), "up": (16, 64), "down": (64, 4)}
    draw = np.random.default_rng(seed).normal
    return {k: {"kernel": draw(0, 0.3, s).astype("float32")} for k, s in shapes.items()}


def sample_losses(params, x, y):
    embed, up, down = (params[name]["kernel"] for name in ("embed", "up", "down"))
    return ((jnp.tanh(jax.nn.one_hot(x, 36) @ embed @ up) @ down - y) ** 2).mean(1)


def make_step(clip):
    @jax.jit
    def step(params, adam, x, y, mask):
        def loss(params):
            each = sample_losses(params, x, y)
            return each.mean(where=mask), each

        (value, each), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, adam = ADAM.update(clip(grads), adam)
        return optax.apply_updates(params, updates), adam, value, each

    return step


def plain_epochs(count):
    """The weights and the mean loss after each epoch, with no polyaccel call."""
    step = make_step(lambda grads: optax.clip_by_global_norm(0.5).update(grads, None)[0])
    params = initial()
    adam = ADAM.init(params)
    for _ in range(count):
        losses = []
        for start in range(0, len(X), 7):
            x, y = X[start : start + 7], Y[start : start + 7]
            params, adam, _, each = step(params, adam, x, y, np.ones(len(x), bool))
            losses += each.tolist()
        yield jax.device_get(params), np.mean(losses)


PLAIN = list(plain_epochs(len(LAYOUTS)))


def expect_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, wanted)


def train_epoch(params, adam, number):
    step = make_step(lambda grads: pa.clip_grad(grads, 0.5).grads)
    loader, by_sample, by_batch = pa.Loader((X, Y), 7, pad=True), pa.Mean(), pa.Mean()
    for batch in loader:
        (x, y), mask = pa.global_batch(batch)
        assert len(x.sharding.device_set) == 4
        params, adam, loss, each = step(params, adam, x, y, mask)
        by_sample.update(each, mask)
        by_batch.update(loss, loader.count)
    assert by_sample.count() == by_batch.count() == len(X)
    expect_close([by_sample.compute(), by_batch.compute()], [PLAIN[number][1]] * 2)
    expect_close(pa.full_state_dict(params), PLAIN[number][0])
    return params, adam


def share_of_one_device(tree):
    arrays = [x for x in jax.tree.leaves(tree) if x.ndim == 2]
    return sum(x.addressable_data(0).size for x in arrays) / sum(x.size for x in arrays)


def check_a_chain_of_resumes_through_every_layout():
    for number, layout in enumerate(LAYOUTS):
        os.environ["POLYACCEL_PARALLEL"] = layout
        if number == 0:
            params = pa.parallelize(initial(WORLD.rank), plan=PLAN)  # Rank 0's values win.
            state = {"params": params, "adam": pa.parallelize(ADAM.init(params))}
        else:
            shapes = jax.eval_shape(lambda: {"params": initial(), "adam": ADAM.init(initial())})
            into = pa.parallelize(shapes, plan=PLAN)
            state = pa.load_checkpoint(FOLDER / "chain", into=into, restore_rng=False)
        assert dict(pa.get_mesh().shape).keys() == {"replicate", "shard", "tensor"}
        params, adam = train_epoch(state["params"], state["adam"], number)
        share = share_of_one_device(state["params"])
        assert share == share_of_one_device(state["adam"])
        assert share == pytest.approx([1, 0.25, 0.5, 0.3276, 0.4828][number], abs=1e-3), layout
        pa.save_checkpoint(FOLDER / "chain", {"params": params, "adam": adam}, step=number)


def check_state_that_jit_replicated_is_sharded_again():
    os.environ["POLYACCEL_PARALLEL"] = "shard"
    params = pa.parallelize(initial())
    assert share_of_one_device(ADAM.init(params)) == 0.25
    assert share_of_one_device(pa.parallelize(jax.jit(ADAM.init)(params))) == 0.25


class Network(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(36, 16, rngs=rngs)
        self.up = nnx.Linear(16, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.down = nnx.Linear(64, 4, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(nnx.tanh(self.up(self.embed(x)))))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    _, grads = pa.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)


def check_an_nnx_module_with_dropout_resumes_in_another_layout():
    plain = Network(nnx.Rngs(0))
    optimizer = nnx.Optimizer(plain, ADAM, wrt=nnx.Param)
    for start in (0, 8, 0, 8):
        x, y = X[start : start + 8], Y[start : start + 8]
        optimizer.update(plain, nnx.grad(lambda m, x, y: ((m(x) - y) ** 2).mean())(plain, x, y))
    for layout, seed in (("shard=2,tensor=2", WORLD.rank), ("shard", 9)):
        os.environ["POLYACCEL_PARALLEL"] = layout
        model = Network(nnx.Rngs(seed))
        assert pa.parallelize(model, plan=PLAN) is model
        state = {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}
        assert share_of_one_device(state["optimizer"]) == share_of_one_device(model) < 0.35
        pa.load_checkpoint(FOLDER / "nnx", into=state, missing_ok=True)
        for batch in pa.Loader((X, Y), 8, drop_last=True):
            nnx_step(model, state["optimizer"], *pa.global_batch(batch))
        pa.save_checkpoint(FOLDER / "nnx", state)
    whole = pa.full_state_dict(model)
    assert whole["dropout.rngs.count"] == 4
    expect_close(whole, pa.full_state_dict(plain))
    expect_close(whole["up.kernel"], plain.up.kernel[...])


def check_a_users_own_mesh():
    for shape, kind in (
        ((2, 2), AxisType.Auto),
        ((1, 4), AxisType.Auto),
        ((4, 1), AxisType.Explicit),
    ):
        devices = np.array(jax.devices()).reshape(shape)
        mesh = Mesh(devices, ("data", "model"), axis_types=(kind,) * 2)
        columns = PartitionSpec(None, "model") if shape[1] > 1 else PartitionSpec()
        with jax.set_mesh(mesh):
            params = pa.to_device(initial(), NamedSharding(mesh, columns))
            assert share_of_one_device(params) == 1 / shape[1]
            half = pa.to_device(params, dtype="bfloat16")["up"]["kernel"]
            assert half.dtype == jnp.bfloat16
            assert half.sharding.is_equivalent_to(params["up"]["kernel"].sharding, 2)
            params, _ = train_epoch(params, ADAM.init(params), 0)
            pa.save_checkpoint(FOLDER / "own", params)
        expect_close(pa.load_checkpoint(FOLDER / "own"), PLAIN[0][0])


def check_collectives_carry_keys_under_a_mesh():
    own = {"key": jax.random.key(WORLD.rank), "number": jnp.float32(WORLD.rank + 1)}
    data = [jax.random.key_data(jax.random.key(rank)).tolist() for rank in range(WORLD.size)]
    with jax.set_mesh(pa.get_mesh()):
        sent, joined, summed = pa.broadcast(own), pa.all_gather(own), pa.all_reduce(own)
    assert jax.random.key_data(sent["key"]).tolist() == data[0]
    assert jax.random.key_data(joined["key"]).tolist() == data
    assert summed["key"] is own["key"] and summed["number"] == sum(range(WORLD.size + 1))


def check_what_cannot_work_is_refused_on_every_rank():
    os.environ["POLYACCEL_PARALLEL"] = "tensor=4"
    for plan, message in (
        (None, "nothing says how to split"),
        ({"upp.kernel": (None, "tensor")}, "names no array.*up.kernel"),
        ({"up.kernel": ("tensor",)}, "no array with 1 axes"),
        ({"up.kernel": (None, "model")}, "Use None"),
        ({"up.kernel": "colwise"}, "an entry for each axis"),
    ):
        with pytest.raises(pa.PolyaccelError, match=message):
            pa.parallelize(initial(), plan=plan)
    with pytest.raises(pa.PolyaccelError, match="of length 6, over 4 devices"):
        pa.parallelize({"w": np.ones((2, 6))}, plan={"w": (None, "tensor")})
    os.environ["POLYACCEL_PARALLEL"] = "shard"
    pa.get_mesh()
    with pytest.raises(pa.PolyaccelError, match=r"Loader\(pad=True\)"):
        pa.global_batch(np.ones(3))
    if WORLD.size > 1:
        with pytest.raises(pa.PolyaccelError, match="different models"):
            pa.parallelize({"w": np.ones((4, 4 + 4 * WORLD.rank))})


def kinds_of(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree) if leaf.ndim == 2}


def check_offloaded_trees_train_and_resume_on_the_host():
    @jax.jit
    def step(params, adam, x, y, mask):
        grads = jax.grad(lambda p: sample_losses(pa.to_device(p), x, y).mean(where=mask))(params)
        updates, adam = ADAM.update(pa.clip_grad(grads, 0.5).grads, adam)
        return optax.apply_updates(params, updates), adam

    for number, layout in enumerate(("offload", "shard,offload")):
        os.environ["POLYACCEL_PARALLEL"] = layout
        if number == 0:
            params = pa.parallelize(initial(WORLD.rank))
            state = params, pa.parallelize(ADAM.init(params))
        else:
            shapes = jax.eval_shape(lambda: (initial(), ADAM.init(initial())))
            state = pa.load_checkpoint(FOLDER / "host", into=pa.parallelize(shapes))
        assert kinds_of(state) == {"pinned_host"}
        for batch in pa.Loader((X, Y), 7, pad=True):
            (x, y), mask = pa.global_batch(batch)
            state = step(*state, x, y, mask)
        assert kinds_of(state) == {"pinned_host"}
        assert kinds_of(pa.to_device(state)) == {"device"}
        expect_close(pa.full_state_dict(state[0]), PLAIN[number][0])
        pa.save_checkpoint(FOLDER / "host", state, step=number)


def check_a_device_without_the_host_memory_kind_is_refused():
    os.environ["POLYACCEL_PARALLEL"] = "offload"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("polyaccel_jax.offload.HOST_KIND", "absent")
        with pytest.raises(pa.PolyaccelError, match=r"memory kind 'absent'.*try shard"):
            pa.parallelize(initial())


def check_an_offloaded_nnx_model_needs_no_change():
    @nnx.jit
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, pa.clip_grad(grads, 0.1).grads)

    def trained(place, x):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), jnp.tanh
        model = place(nnx.Sequential(*layers, nnx.Linear(8, 4, rngs=rngs)))
        optimizer = place(nnx.Optimizer(model, ADAM, wrt=nnx.Param))
        for _ in range(2):
            step(model, optimizer, x)
        model.layers[0].kernel[1] = model.layers[0].kernel[0] * 2
        return model, optimizer

    plain, _ = trained(lambda tree: tree, Y)
    os.environ["POLYACCEL_PARALLEL"] = "shard,offload"
    model, optimizer = trained(pa.parallelize, Y)
    assert kinds_of([nnx.state(model), nnx.state(optimizer)]) == {"pinned_host"}
    expect_close(pa.full_state_dict(model), pa.full_state_dict(plain))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        os.environ["POLYACCEL_PARALLEL"] = "replicate"
        check()
        print(f"passed {name}", flush=True)
