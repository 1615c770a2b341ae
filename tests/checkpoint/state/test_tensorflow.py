import keras
import numpy as np
import pytest
import tensorflow as tf

import polyaccel
from polyaccel import load_checkpoint, save_checkpoint
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError
from tests.checkpoint.comparing import assert_identical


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
