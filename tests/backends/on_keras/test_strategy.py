"""polyaccel's calls beside a user's MirroredStrategy: each works, or says what to do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import polyaccel as pa
from polyaccel.errors import UnsupportedError


@pytest.fixture
def strategy(fresh_selection):
    pa.set_backend("tensorflow", "cpu")
    return tf.distribute.MirroredStrategy(["CPU:1", "CPU:0"])


def mirrored_model(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(), "mse")
        model.optimizer.build(model.trainable_variables)
    return model


def test_a_mirrored_model_stays_mirrored_and_is_loaded_on_every_replica(strategy, tmp_path):
    model, fresh = mirrored_model(strategy), mirrored_model(strategy)
    kernel = model.weights[0].value
    assert pa.to_device(model).weights[0].value is pa.to_device(kernel) is kernel
    assert (pa.to_numpy(kernel) == pa.broadcast(kernel).numpy()).all()
    pa.save_checkpoint(tmp_path, {"model": model, "optimizer": model.optimizer})
    pa.load_checkpoint(tmp_path, into={"model": fresh, "optimizer": fresh.optimizer})
    copies = strategy.experimental_local_results(fresh.weights[0].value)
    assert [copy.numpy().tolist() for copy in copies] == [kernel.numpy().tolist()] * 2


def test_a_replica_clips_on_its_own_device(strategy):
    def replica():
        own = tf.ones(4) * float(tf.distribute.get_replica_context().replica_id_in_sync_group + 1)
        assert pa.to_device(own) is own
        return pa.clip_grad([own], 1.0).norm

    norms = strategy.experimental_local_results(strategy.run(replica))
    assert list(map(float, norms)) == [2, 4]


def test_what_would_ignore_the_other_replicas_is_refused_with_the_way_out(strategy):
    model = mirrored_model(strategy)
    spread = strategy.run(lambda: tf.ones(2))
    assert pa.to_device(spread) is spread
    for call in (pa.to_numpy, pa.Mean().update, pa.all_reduce, pa.grad_norm):
        with pytest.raises(UnsupportedError, match=r"strategy\.gather"):
            call(spread)
    with pytest.raises(UnsupportedError, match="would not see the other replicas"):
        strategy.run(lambda: pa.all_reduce(tf.ones(2)))
    with pytest.raises(UnsupportedError, match="polyaccel run"):
        pa.parallelize(model)
    with pytest.raises(ValueError, match=r"parallelize\(model\) first"):
        model.fit(pa.Loader((np.ones((4, 2)), np.ones((4, 1))), 2))
    with pytest.raises(UnsupportedError, match="outside its scope"):
        pa.to_device(model, "cpu:0")
