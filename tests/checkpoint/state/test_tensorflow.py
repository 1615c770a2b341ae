from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from tests.checkpoint.comparing import assert_identical
from tests.processes import python


@pytest.fixture(autouse=True)
def on_tensorflow(fresh_selection):
    polyaccel.set_backend("tensorflow", "cpu")


def net(width=4, built=True):
    layers = [keras.layers.Dense(width), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((3,))] * built + [*layers, keras.layers.Dropout(0.5)])


def step(model, optimizer, metric):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(np.eye(3, dtype="f4"), training=True) - 1) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    metric.update_state(loss)


def values(objects):
    return [variable.numpy() for owner in objects for variable in owner.variables]


@pytest.mark.parametrize("wrap", [lambda o: o, keras.optimizers.LossScaleOptimizer])
def test_keras_resumes_bit_for_bit_with_a_fresh_optimizer(tmp_path, wrap):
    unbroken, resumed = (
        (net(), wrap(keras.optimizers.Adam(0.1)), keras.metrics.Mean()) for _ in range(2)
    )
    step(*unbroken)
    save_checkpoint(tmp_path, unbroken)
    step(*unbroken)
    load_checkpoint(tmp_path, into=resumed)
    step(*resumed)
    assert_identical(values(resumed), values(unbroken))


def test_what_is_not_built_gets_the_way_out(tmp_path):
    model, optimizer = net(), keras.optimizers.SGD(momentum=0.9)
    optimizer.build(model.trainable_variables)
    save_checkpoint(tmp_path, {"model": model, "twin": net(), "optimizer": optimizer})
    assert list(load_checkpoint(tmp_path)["model"])[:2] == ["0.kernel", "1.bias"]
    fresh = keras.optimizers.SGD(momentum=0.9)
    for template, message in [
        ({"model": net(built=False)}, "no weights yet"),
        ({"optimizer": fresh}, "none of the models"),
        ({"model": net(), "twin": net(), "optimizer": fresh}, "2 of the models"),
        ({"model": net(5)}, r"model\.0\.kernel has shape \(3, 5\)"),
    ]:
        with pytest.raises(CheckpointMismatchError, match=message):
            load_checkpoint(tmp_path, into=template)
    assert not fresh.built


class Module(tf.Module):
    def __init__(self, seed):
        self.parts = [tf.Variable([float(seed)]), {"count": tf.Variable(seed)}]
        self.dense = keras.layers.Dense(2)
        self.dense.build((1,))
        self.rng = tf.random.Generator.from_seed(seed)

    def __call__(self):
        noise = self.rng.normal((2,)) * float(self.parts[1]["count"])
        return (self.dense(self.parts[0][None]) + noise).numpy()


def test_modules_and_bare_variables_load_in_place(tmp_path):
    def make(seed):
        return [Module(seed), tf.Variable(seed), keras.Variable(np.full(2, seed, "f4")), tf.int8]

    saved, fresh = make(1), make(2)
    saved[3] = tf.bfloat16
    save_checkpoint(tmp_path, saved)
    assert load_checkpoint(tmp_path, into=fresh)[3] is tf.bfloat16
    assert_identical(fresh[0](), saved[0]())
    assert (fresh[1].numpy(), fresh[2].numpy().tolist()) == (1, [1, 1])


def test_strings_and_ragged_tensors_are_refused(tmp_path):
    for value in (tf.constant("a"), tf.ragged.constant([[1], []])):
        with pytest.raises(InvalidTypeError, match="Cannot save bad"):
            save_checkpoint(tmp_path, {"bad": value})


class Shifting(keras.layers.Layer):
    """It keeps a number and a file beside a variable, and derives a value from them."""

    def __init__(self, n):
        super().__init__()
        self.scale = self.add_weight((), keras.initializers.Constant(n))
        self.shift, self.words = n, "word " * n
        self.finalize_state()

    def finalize_state(self):
        self.total = self.shift + len(self.words) + float(self.scale.numpy())

    def call(self, x):
        return x * self.scale + self.total

    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.scale.assign(store["0"])
        self.shift = int(store["shift"][...])

    def save_assets(self, folder):
        Path(folder, "words.txt").write_text(self.words)

    def load_assets(self, folder):
        self.words = Path(folder, "words.txt").read_text()


NUMBERS, TEXTS = np.array([[10.0], [20.0], [60.0]], "f4"), np.array([["a b"], ["b"], ["c c b"]])


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda _: keras.layers.Normalization(), NUMBERS),
        (lambda _: keras.layers.Discretization(num_bins=3), NUMBERS),
        (lambda _: keras.layers.IntegerLookup(), NUMBERS.astype("i8")),
        (lambda _: keras.layers.StringLookup(), TEXTS),
        (lambda _: keras.layers.TextVectorization(output_mode="tf_idf"), TEXTS),
        (Shifting, NUMBERS),
    ],
)
def test_what_a_keras_layer_keeps_beside_its_variables_returns(tmp_path, caplog, make, data):
    trained, fresh = tf.Module(), tf.Module()
    trained.layer, fresh.layer = make(3), make(1)
    fresh.layer.build(data.shape)
    save_checkpoint(tmp_path, fresh)  # Before `adapt`.
    load_checkpoint(tmp_path, into=fresh)
    if hasattr(trained.layer, "adapt"):
        trained.layer.adapt(data)
    expected = trained.layer(data)
    save_checkpoint(tmp_path, trained)
    np.testing.assert_array_equal(load_checkpoint(tmp_path, into=fresh).layer(data), expected)
    assert not [record for record in caplog.records if record.name == "polyaccel"]


def test_a_checkpoint_without_a_layers_own_state_loads_with_a_warning(tmp_path, caplog):
    save_checkpoint(tmp_path, {"0.variable": np.float32(5)})
    layer = load_checkpoint(tmp_path, into=Shifting(1))
    assert layer.total == 1 + 5 + 5
    assert "lacks what these layers keep" in caplog.text


def test_only_what_keras_trains_is_saved(tmp_path):
    trained, fresh = net(), net()
    trained.layers[0].trainable = fresh.layers[0].trainable = False
    kernel = fresh.layers[0].kernel.numpy()
    step(trained, keras.optimizers.SGD(), keras.metrics.Mean())
    save_checkpoint(tmp_path, polyaccel.Trainable(trained))
    load_checkpoint(tmp_path, into=polyaccel.Trainable(fresh))
    assert_identical(values(fresh.layers[1:]), values(trained.layers[1:]))
    assert_identical(fresh.layers[0].kernel.numpy(), kernel)


@pytest.mark.integration
def test_a_fresh_optimizer_is_built_under_its_strategy(tmp_path):
    python(f"""
import keras, tensorflow as tf, polyaccel as pa
two = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
pa.set_backend("tensorflow", "cpu")
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    models = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]) for _ in range(2)]
    saved, fresh = ({{"model": model, "adam": keras.optimizers.Adam()}} for model in models)
    saved["adam"].build(models[0].trainable_variables)
    saved["adam"].variables[2].assign([[3.0], [4.0]])
pa.save_checkpoint({str(tmp_path)!r}, saved)
pa.resume({str(tmp_path)!r}, fresh)
assert [v.numpy().tolist() for v in fresh["adam"].variables[2].value.values] == [[[3], [4]]] * 2
""")
