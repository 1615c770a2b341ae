"""From torch to Flax and Keras: training goes on as it would have in torch."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import polyaccel as pa
from polyaccel.errors import CheckpointMismatchError, InvalidValueError

RANDOM = np.random.default_rng(0)
# No token twice: on TensorFlow, Keras's Adam squares a repeated row's gradients before adding them.
TOKENS = RANDOM.permutation(120).reshape(6, 4, 5)
TARGETS = RANDOM.normal(size=(6, 2)).astype("float32")


class Source(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(120, 3)
        self.up = nn.ConvTranspose2d(3, 4, 2)
        self.depthwise = nn.Conv2d(4, 8, 2, groups=4)
        self.conv = nn.Conv2d(8, 3, (2, 3), bias=False)
        self.batch = nn.BatchNorm2d(3)
        self.flat = nn.LayerNorm(27)
        self.hidden = nn.Linear(27, 6)
        self.out = nn.Linear(6, 2)

    def forward(self, x):
        x = self.depthwise(self.up(self.embed(x).permute(0, 3, 1, 2)).tanh()).tanh()
        return self.out(self.hidden(self.flat(self.batch(self.conv(x)).flatten(1))).tanh())


def torch_step(model, optimizer):
    loss = nn.functional.mse_loss(model(torch.tensor(TOKENS)), torch.tensor(TARGETS))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def nnx_twin():
    import optax
    from flax import nnx

    class Twin(nnx.Module):
        def __init__(self, rngs):
            # Under the same names, so the order is free.
            self.out = nnx.Linear(6, 2, rngs=rngs)
            self.embed = nnx.Embed(120, 3, rngs=rngs)
            self.up = nnx.ConvTranspose(3, 4, (2, 2), padding="VALID", rngs=rngs)
            self.depthwise = nnx.Conv(
                4, 8, (2, 2), padding="VALID", feature_group_count=4, rngs=rngs
            )
            self.conv = nnx.Conv(8, 3, (2, 3), padding="VALID", use_bias=False, rngs=rngs)
            self.batch = nnx.BatchNorm(3, rngs=rngs)
            self.flat = nnx.LayerNorm(27, epsilon=1e-5, rngs=rngs)
            self.dropout = nnx.Dropout(0.0, rngs=rngs)
            self.hidden = nnx.Linear(27, 6, rngs=rngs)

        def __call__(self, x):
            x = self.batch(self.conv(nnx.tanh(self.depthwise(nnx.tanh(self.up(self.embed(x)))))))
            return self.out(nnx.tanh(self.hidden(self.flat(x.reshape(len(x), -1)))))

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: ((m(TOKENS) - TARGETS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = nnx.jit(lambda: Twin(nnx.Rngs(0)))()
    state = {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)}
    return state, lambda state: step(**state), lambda state: model.batch.var[...]


def linen_twin():
    import jax
    import optax
    from flax import linen

    class Twin(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.tanh(linen.ConvTranspose(4, (2, 2), padding="VALID")(linen.Embed(120, 3)(x)))
            x = linen.tanh(linen.Conv(8, (2, 2), padding="VALID", feature_group_count=4)(x))
            x = linen.BatchNorm(False)(linen.Conv(3, (2, 3), padding="VALID", use_bias=False)(x))
            x = linen.Dense(6)(linen.LayerNorm(1e-5)(x.reshape(len(x), -1)))
            return linen.Dense(2)(linen.tanh(x))

    adam, variables = optax.adam(3e-3), Twin().init(jax.random.key(0), TOKENS)

    @jax.jit
    def update(variables, slots):
        def loss(params):
            outputs, _ = Twin().apply(variables | {"params": params}, TOKENS, mutable=True)
            return ((outputs - TARGETS) ** 2).mean()

        value, grads = jax.value_and_grad(loss)(variables["params"])
        updates, slots = adam.update(grads, slots)
        return (
            value,
            variables | {"params": optax.apply_updates(variables["params"], updates)},
            slots,
        )

    def step(state):
        loss, state["model"], state["optimizer"] = update(state["model"], state["optimizer"])
        return loss

    state = {"model": variables, "optimizer": adam.init(variables["params"])}
    return state, step, lambda state: state["model"]["batch_stats"]["BatchNorm_0"]["var"]


def keras_twin():
    import keras
    from keras import layers

    model = keras.Sequential(
        [
            keras.Input((4, 5), dtype="int64"),
            layers.Embedding(120, 3),
            layers.Conv2DTranspose(4, 2, activation="tanh"),
            layers.DepthwiseConv2D(2, depth_multiplier=2, activation="tanh"),
            layers.Conv2D(3, (2, 3), use_bias=False),
            batch := layers.BatchNormalization(epsilon=1e-5),
            layers.Flatten(),
            layers.LayerNormalization(epsilon=1e-5),
            layers.Dense(6, "tanh"),
            layers.Dropout(0.0),
            layers.Dense(2),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3, epsilon=1e-9), "mse", run_eagerly=True)
    state = {"model": model, "optimizer": model.optimizer}
    return (
        state,
        lambda _: model.train_on_batch(TOKENS, TARGETS),
        lambda _: batch.moving_variance.numpy(),
    )


@pytest.mark.integration
@pytest.mark.parametrize("twin", [nnx_twin, linen_twin, keras_twin])
def test_the_next_steps_losses_agree_with_torchs(twin, tmp_path):
    torch.manual_seed(0)
    model = Source()
    groups = [{"params": list(model.parameters())[5:]}, {"params": list(model.parameters())[:5]}]
    source = {"model": model, "optimizer": torch.optim.Adam(groups, 3e-3)}
    for _ in range(3):
        torch_step(**source)
    torch.save(
        {name: part.state_dict() for name, part in source.items()} | {"epoch": 3},
        tmp_path / "old.pt",
    )
    target, step, variance = twin()
    mapping = pa.pair_models(source, target)
    state = pa.load_checkpoint(tmp_path / "old.pt", into=target | {"epoch": 0}, mapping=mapping)
    assert state.pop("epoch") == 3
    np.testing.assert_array_equal(variance(state), model.batch.running_var)
    wanted = [torch_step(**source) for _ in range(4)]
    np.testing.assert_allclose([step(state) for _ in wanted], wanted, atol=1e-5, rtol=0)
    assert min(a - b for a, b in itertools.pairwise(wanted)) > 1e-3


def dense(inputs, outputs):
    return {"kernel": np.zeros((inputs, outputs), "float32"), "bias": np.zeros(outputs, "float32")}


@pytest.fixture
def on_jax(fresh_selection):
    pa.set_backend("jax", "cpu")


def test_rules_pair_other_layers_and_flattened_overrides_the_guess(on_jax, tmp_path):
    source = nn.Sequential(nn.Conv1d(1, 2, 1), nn.PReLU(2), nn.Linear(4, 1))
    nn.init.normal_(source[1].weight)
    conv = {"kernel": np.zeros((1, 1, 2), "float32"), "bias": np.zeros(2, "float32")}
    target = pa.to_device({"a": conv, "b": {"slope": np.zeros((1, 2))}, "c": dense(4, 1)})
    pa.save_checkpoint(tmp_path, source)
    with pytest.raises(InvalidValueError, match=r"Cannot pair 1 \(other.*rules="):
        pa.pair_models(source, target)
    rules, weight = (
        {"1.weight": ("b.slope", lambda slope: slope[None])},
        source[2].weight[0].tolist(),
    )
    for flattened, order in ((None, [0, 2, 1, 3]), ([], [0, 1, 2, 3])):
        mapping = pa.pair_models(source, target, rules=rules, flattened=flattened)
        loaded = pa.load_checkpoint(tmp_path, into=target, mapping=mapping)
        assert loaded["b"]["slope"].tolist() == [source[1].weight.tolist()]
        assert loaded["c"]["kernel"][:, 0].tolist() == [weight[i] for i in order]


@pytest.mark.parametrize(
    ("sources", "targets", "order"),
    [
        ("query key out_proj", "key query out", [1, 0, 2]),
        ("blocks.0.q blocks.0.k blocks.1.q blocks.1.k", "h.0.k h.0.q h.1.k h.1.q", [1, 0, 3, 2]),
        ("net.encoder.fc net.decoder.fc", "decoder.fc encoder.fc", [1, 0]),
        ("fc1 fc2 fc3", "fc2 fc1 head", [1, 0, 2]),
        ("fc1 fc2 fc3", "fc0 fc1 fc2", [0, 1, 2]),
        ("layers.0 layers.2 layers.4", "layers.0 layers.1 layers.2", [0, 1, 2]),
    ],
)
def test_layers_are_paired_by_name_before_order(on_jax, tmp_path, sources, targets, order):
    source = nn.Module()
    for number, name in enumerate(sources.split()):
        *above, last = name.split(".")
        parent = source
        for part in above:
            parent.add_module(part, parent := getattr(parent, part, nn.Module()))
        parent.add_module(last, nn.Linear(1, 1))
        getattr(parent, last).bias.data.fill_(number)
    target = {name: pa.to_device(dense(1, 1)) for name in targets.split()}
    pa.save_checkpoint(tmp_path, source)
    loaded = pa.load_checkpoint(tmp_path, into=target, mapping=pa.pair_models(source, target))
    assert [loaded[name]["bias"].item() for name in targets.split()] == order


def test_a_twin_whose_norm_has_another_epsilon_is_refused(on_jax):
    from flax import nnx

    with pytest.raises(InvalidValueError, match="epsilon=1e-05"):
        pa.pair_models(nn.LayerNorm(2), nnx.LayerNorm(2, rngs=nnx.Rngs(0)))


def test_models_and_files_that_do_not_pair_are_refused(on_jax, tmp_path):
    source = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    for target, message in (
        ({"a": dense(2, 3)}, "2 layers to pair, and the target has 1"),
        ({"a": dense(3, 1), "b": dense(2, 3)}, r"0.weight has shape \(3, 2\)"),
    ):
        with pytest.raises(InvalidValueError, match=message):
            pa.pair_models(source, pa.to_device(target))
    target = pa.to_device({"a": dense(2, 3), "b": dense(3, 1)})
    pa.save_checkpoint(tmp_path, {"net": source})
    with pytest.raises(CheckpointMismatchError, match="under the same keys"):
        pa.load_checkpoint(tmp_path, into=target, mapping=pa.pair_models(source, target))


@pytest.mark.parametrize("named", [False, True])
def test_a_rule_carries_a_function_and_finds_a_slot_by_its_parameters_name(named, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 3))
    optimizer = torch.optim.Adam(
        reversed(list(model.named_parameters())) if named else model.parameters()
    )
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    pa.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer, "epoch": 2})
    mapping = {
        "optimizer.state.1.weight.exp_avg": ("moment", lambda moment: -moment.T.astype("float64")),
        "optimizer": None,
        "model.1.bias": lambda bias: bias[1:],
        "epoch": lambda epoch: epoch + 1,
    }
    loaded = pa.load_checkpoint(tmp_path, mapping=mapping)
    assert loaded["moment"].dtype == "float64" and loaded["epoch"] == 3
    assert loaded["moment"].tolist() == (-optimizer.state[model[1].weight]["exp_avg"].T).tolist()
    assert loaded["model"]["1.bias"].tolist() == model[1].bias[1:].tolist()
    with pytest.raises(CheckpointMismatchError, match=r"failed on model.1.bias, of shape \(3,\)"):
        pa.load_checkpoint(tmp_path, mapping={"model.1.bias": lambda bias: bias.reshape(2)})
