"""Keras's methods on this job's ranks, against Keras's own in one process. Prints each result.

usage: fit_checks.py FOLDER [PART_OF_A_CHECKS_NAME ...]
"""

import contextlib
import functools
import logging
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa

BACKEND = os.environ["KERAS_BACKEND"]
pa.set_backend(BACKEND)
WORLD = pa.init_distributed()

import keras  # noqa: E402
from keras import ops  # noqa: E402

from polyaccel_keras import Checkpoint  # noqa: E402

FOLDER = Path(sys.argv[1])
RANDOM = np.random.default_rng(0)
# In batches of 8, the last has one sample: a rank of two gets none.
X, Y = (
    RANDOM.normal(size=(25, 4)).astype("float32"),
    RANDOM.integers(2, size=(25, 1)).astype("float32"),
)


def make(seed=0, *layers, optimizer=None):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(8, "tanh", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), hidden, *layers, keras.layers.Dense(1, "sigmoid")])
    optimizer = optimizer or keras.optimizers.SGD(0.3, momentum=0.9, global_clipnorm=0.5)
    model.compile(
        optimizer, "binary_crossentropy", metrics=["mae", keras.metrics.TruePositives(name="hits")]
    )
    return model


def expect_close(got, wanted, tolerance=1e-5):
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=0), got, wanted
    )


def weights(model):
    return list(pa.full_state_dict([weight.value for weight in model.weights]))


def check_a_model_that_was_not_parallelized_trains_on_whole_batches_or_not_at_all():
    """It comes first, while no model is parallelized."""
    model, methods = (
        alone(make()),
        (dict(vars(keras.Model)), dict(vars(keras.callbacks.CallbackList))),
    )

    def batches():
        yield from pa.Loader((X[:24], Y[:24]), 4)

    def by_hand(data):
        for x, y in data:
            model.train_on_batch(x, y)

    fit = functools.partial(model.fit, shuffle=False, verbose=0)
    advice = r"parallelize\(model\) first"
    with pytest.raises(ValueError, match=advice):
        fit(pa.Loader((X, Y), 8))
    for call in fit, by_hand:
        with contextlib.closing(batches()) as data, pytest.raises(pa.PolyaccelError, match=advice):
            call(data)
    assert methods == (vars(keras.Model), vars(keras.callbacks.CallbackList))
    fit(X, Y, 8)
    first, model = model.get_weights(), alone(make())
    by_hand(pa.Loader((X, Y), 8, shard=False))
    expect_close(pa.all_gather_object(model.get_weights()), [first] * WORLD.size)
    if BACKEND == "tensorflow":
        tf = sys.modules["tensorflow"]
        shapes = tf.TensorSpec((None, 4)), tf.TensorSpec((None, 1))
        with contextlib.closing(batches()) as data:
            stream = tf.data.Dataset.from_generator(lambda: data, output_signature=shapes)
            with pytest.raises(pa.PolyaccelError, match=advice):
                model.fit(stream, shuffle=False, verbose=0)


def check_fit_evaluate_and_predict_equal_those_of_one_process():
    plain = make()
    vars(plain)["ddp_model"] = False  # On torch, Keras would average over the ranks.
    options = {"epochs": 2, "verbose": 0, "class_weight": {0: 1.0, 1: 2.0}}
    wanted = plain.fit(X, Y, 8, shuffle=False, validation_data=(X[:11], Y[:11]), **options).history
    if BACKEND == "torch":  # It also sums each metric over the ranks.
        wanted |= {key: [n / WORLD.size for n in wanted[key]] for key in ("hits", "val_hits")}
    model = pa.parallelize(make(WORLD.rank))
    validation = pa.Loader((X[:11], Y[:11]), 8, pad=True)
    got = model.fit(pa.Loader((X, Y), 8), validation_data=validation, **options).history
    expect_close(got, wanted)
    expect_close(weights(model), plain.get_weights())
    last = [wanted[f"val_{name}"][-1] for name in ("loss", "mae", "hits")]
    expect_close(model.evaluate(X[:11], Y[:11], 8, verbose=0), last)
    expect_close(model.predict(pa.Loader(X, 8), verbose=0), plain.predict_on_batch(X))


def check_ranks_with_data_of_their_own_train_one_model():
    own = slice(WORLD.rank, 24, WORLD.size)
    shared, model = pa.parallelize(make()), pa.parallelize(make())
    shared.fit(((X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)), steps_per_epoch=3, verbose=0)
    with pytest.raises(pa.PolyaccelError, match=r"different arrays.*presharded=True"):
        model.fit(X[own], Y[own], 8 // WORLD.size)
    model.fit(pa.Loader((X[own], Y[own]), 8 // WORLD.size, presharded=True), verbose=0)
    expect_close(weights(model), weights(shared))


class Rows(keras.utils.PyDataset):
    """Batches of 8. `seen` holds the first row of each that was read."""

    def __init__(self, reshuffles=False):
        super().__init__()
        self.order, self.seen, self.reshuffles = np.arange(len(X)), [], reshuffles

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        self.seen.append(rows[0])
        return X[rows], Y[rows]

    def on_epoch_end(self):
        if self.reshuffles:
            np.random.shuffle(self.order)


def native_data(shuffle=False):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(X, Y, strict=True)), 8, shuffle=shuffle)


def check_other_kinds_of_data_train_as_arrays_do():
    model = pa.parallelize(make(optimizer="sgd"))
    start, ends = weights(model), []
    for data in pa.Loader((X, Y), 8), Rows(), native_data():
        model.set_weights(start)
        history = model.fit(data, epochs=2, shuffle=False, validation_data=data, verbose=0).history
        ends.append((history, weights(model)))
    expect_close(ends[1:], [ends[0]] * 2)

    rows, orders = Rows(), set()
    for _ in range(4):
        model.fit(rows, verbose=0)
        assert sorted(rows.seen[-4:]) == [0, 8, 16, 24]
        orders.add(tuple(rows.seen[-4:]))
    assert len(orders) > 1, "shuffle=True had no effect, or each fit repeats the last one's order"

    keras.utils.set_random_seed(WORLD.rank)  # A shuffling DataLoader is still one set of data.
    hits = model.evaluate(native_data(shuffle=True), verbose=0)[-1]
    assert hits == model.evaluate(X, Y, 8, verbose=0)[-1] > 0


def check_a_pydataset_that_shuffles_itself_resumes():
    def fit(folder, epochs):
        model, saver = pa.parallelize(make()), Checkpoint(FOLDER / folder)
        model.fit(Rows(reshuffles=True), epochs=epochs, callbacks=[saver], verbose=0)
        return weights(model)

    fit("halves", 2)
    expect_close(fit("halves", 3), fit("at once", 3), 0)


class Jittered:
    """Samples with noise from a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(WORLD.rank)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.rng.random(4, "float32"), Y[index]

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


def check_a_dataset_with_a_state_of_its_own_resumes():
    def fit(folder, epochs):
        model, saver = pa.parallelize(make()), Checkpoint(FOLDER / "jittered" / folder)
        model.fit(pa.Loader(Jittered(), 8), epochs=epochs, callbacks=[saver], verbose=0)
        return weights(model)

    fit("halves", 1)
    expect_close(fit("halves", 2), fit("at once", 2), 0)


def check_each_rank_draws_a_dropout_mask_of_its_own():
    ones = np.ones((WORLD.size, 256), "float32")
    for seed in None, 1:
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((256,)), keras.layers.Dropout(0.5, seed=seed), dense])
        model.compile(keras.optimizers.SGD(1.0), "mae")
        pa.parallelize(model).fit(ones, ones[:, :1], verbose=0)
        # A weight has moved by the number of samples whose mask kept its input.
        assert len(np.unique(weights(model)[0])) == WORLD.size + 1


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x)


def check_a_model_that_fit_builds_starts_alike_on_every_rank():
    keras.utils.set_random_seed(WORLD.rank)
    model = Unbuilt()
    model.compile("sgd", "mse")
    history = pa.parallelize(model).fit(X, Y, 8, epochs=2, validation_split=0.2, verbose=0).history
    assert history["loss"][1] < history["loss"][0] and len(history["val_loss"]) == 2
    expect_close(pa.all_gather_object(weights(model)), [weights(model)] * WORLD.size, 0)


class SignalAt(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.left = step

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left == 0 and WORLD.rank == WORLD.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.at = epoch

    def on_test_begin(self, logs=None):
        if len(self.model.history.epoch) == self.at:
            raise InterruptedError


def train(folder, *callbacks, seed=0, every=None):
    layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)
    model = pa.parallelize(make(seed, *layers, optimizer=keras.optimizers.Adam(0.01)))
    saver = Checkpoint(FOLDER / folder, every=every, keep=2)
    # It lowers the rate in the third epoch only if it remembers the first two.
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=9)
    loader = pa.Loader((X, Y), 8, shuffle=True)
    callbacks = [saver, plateau, *callbacks]
    history = model.fit(
        loader, epochs=4, validation_data=(X[:8], Y[:8]), callbacks=callbacks, verbose=0
    )
    return saver, history.history, weights(model)


def check_the_callback_resumes_bit_for_bit_after_a_crash_and_after_a_signal():
    _, history, final = train("whole")
    assert history["learning_rate"][3] < history["learning_rate"][2]
    expect_close(pa.all_gather_object(final), [final] * WORLD.size, 0)
    assert len(list((FOLDER / "whole").glob("step-*"))) == 2
    with pytest.raises(InterruptedError):
        train("broken", Crash(1), every=4)  # Saved after the last step of an epoch.
    saver, _, _ = train("broken", SignalAt(2), seed=1)
    assert (saver.resumed_step, saver.interrupted) == (8, True)
    pytest.MonkeyPatch().setattr(pa, "stop_requested", lambda: False)  # As in a new process.
    saver, resumed, last = train("broken", seed=2)
    assert (saver.resumed_step, saver.interrupted) == (10, False)
    expect_close((resumed, last), (history, final), 0)


def check_the_variable_sets_the_policy_and_fp16_skips_an_overflow_on_every_rank():
    os.environ["POLYACCEL_PRECISION"] = "fp16"
    try:
        pa.set_backend(BACKEND)
        model = pa.parallelize(make())
    finally:
        del os.environ["POLYACCEL_PRECISION"]
        keras.config.set_dtype_policy("float32")
    assert model.layers[0].compute_dtype == "float16" and model.weights[0].dtype == "float32"
    before, huge = weights(model), X[:8].copy()
    huge[-1, 0] = 1e9
    model.fit(huge, Y[:8], 8, shuffle=False, verbose=0)
    expect_close(weights(model), before, 0)
    assert float(keras.ops.convert_to_numpy(model.optimizer.dynamic_scale)) == 2**14
    model.fit(X[:8], Y[:8], 8, verbose=0)
    assert np.abs(weights(model)[0] - before[0]).max() > 1e-3


def alone(model):
    """On torch, Keras would average the gradients and sum the metrics over the ranks."""
    if BACKEND == "torch":
        vars(model)["ddp_model"] = False
        vars(model)["get_metrics_result"] = lambda: {
            name: value
            for metric in model.metrics
            for result in [metric.result()]
            for name, value in (
                result if isinstance(result, dict) else {metric.name: result}
            ).items()
        }
    return model


def expect_as_in_one_process(build, *data, plain=None, **options):
    models = alone((plain or build)()), pa.parallelize(build())
    options = {"batch_size": 8, "shuffle": False, "verbose": 0} | options
    wanted, got = (model.fit(*data, **options).history for model in models)
    expect_close(got, wanted, 5e-5)
    expect_close(weights(models[1]), models[0].get_weights(), 5e-5)


class WorstError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros", name="worst")

    def update_state(self, true, guess, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(true - guess))))

    def result(self):
        return self.worst.value


def overlap(true, guess):
    return 1 - ops.sum(true * guess) / (ops.sum(true) + ops.sum(guess))


def check_batch_statistics_and_what_mixes_samples_see_the_whole_batch():
    def build(synchronized=BACKEND == "tensorflow"):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((4,))
        hidden = keras.layers.Dense(8, "tanh")(keras.layers.BatchNormalization()(inputs))
        hidden = keras.layers.BatchNormalization(synchronized=synchronized)(hidden)
        model = keras.Model(
            inputs, [keras.layers.Dense(1, "sigmoid", name=n)(hidden) for n in "ab"]
        )
        losses = [overlap, keras.losses.MeanSquaredError(reduction="sum")]
        model.compile(keras.optimizers.SGD(0.05), losses, metrics=[[WorstError()], [overlap]])
        return model

    for rows, size in (25, 8), (12, 5):  # A filler, and then uneven parts.
        data = X[:rows], (Y[:rows], 1 - Y[:rows])
        expect_as_in_one_process(build, *data, plain=lambda: build(False), batch_size=size)


def check_masked_steps_count_as_in_one_process():
    tokens = RANDOM.integers(1, 5, (9, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (9, 1)))

    def build():
        keras.utils.set_random_seed(0)
        embedding = keras.layers.Embedding(5, 4, mask_zero=True)
        layers = embedding, keras.layers.BatchNormalization(), keras.layers.Dense(5)
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1)
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
        return model

    expect_as_in_one_process(build, tokens, np.roll(tokens, 1), batch_size=4)


class OwnStep(keras.Sequential):
    """It keeps its loss and its metric as attributes, and calls the loss on twice the rows."""

    def __init__(self):
        super().__init__([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
        self.own_loss, self.tracker = keras.losses.Dice(), keras.metrics.Mean(name="dice")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        x, y = (ops.concatenate([part, 1 - part]) for part in data[:2])
        if BACKEND == "torch":
            self.zero_grad()
            (loss := self.own_loss(y, self(x))).backward()
            grads = [weight.value.grad for weight in self.weights]
        else:
            with sys.modules["tensorflow"].GradientTape() as tape:
                loss = self.own_loss(y, self(x))
            grads = tape.gradient(loss, self.weights)
        self.optimizer.apply(grads, self.weights)
        self.tracker.update_state(ops.mean(x**2))
        return {"dice": self.tracker.result()}


def check_a_custom_step_and_its_own_loss_and_metric():
    def build():
        keras.utils.set_random_seed(0)
        model = OwnStep()
        model.compile("sgd", "mse")
        return model

    if BACKEND != "jax":  # Its step is one program, whatever it does.
        expect_as_in_one_process(build, X[:11], Y[:11], batch_size=5)


def check_keras_own_savers_write_once_and_per_rank_statistics_differ():
    if BACKEND == "jax":
        return  # It is sharded here, and its statistics are always the whole batch's.
    whole, own = (
        pa.parallelize(make(0, keras.layers.BatchNormalization()), per_rank_statistics=switch)
        for switch in (False, True)
    )
    kinds, path = keras.callbacks, FOLDER / "saved.keras"
    savers = [kinds.ModelCheckpoint(path), kinds.BackupAndRestore(str(FOLDER / "backup"))]
    whole.fit(X, Y, 8, shuffle=False, callbacks=savers, verbose=0)
    own.fit(X, Y, 8, shuffle=False, verbose=0)
    expect_close(keras.saving.load_model(path).get_weights(), weights(whole), 0)
    expect_close(pa.all_gather_object(weights(own)), [weights(own)] * WORLD.size, 0)
    assert np.abs(own.get_weights()[0] - whole.get_weights()[0]).max() > 1e-3


def check_keras_own_savers_hold_the_whole_of_a_sharded_model():
    if BACKEND != "jax":
        return
    kinds, files = keras.callbacks, (FOLDER / "sharded.keras", FOLDER / "{epoch}.weights.h5")

    def build():
        return make(0, keras.layers.Dense(512), keras.layers.Dense(512), optimizer="adam")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POLYACCEL_PARALLEL", "shard")
        model = pa.parallelize(build())
        callbacks = [
            kinds.ModelCheckpoint(files[0]),
            kinds.ModelCheckpoint(files[1], save_weights_only=True),
            kinds.EarlyStopping("loss", patience=9, min_delta=9, restore_best_weights=True),
        ]
        model.fit(X[:16], Y[:16], 8, epochs=2, callbacks=callbacks, verbose=0)
        assert not all(slot.value.is_fully_replicated for slot in model.optimizer.variables)
        slots = pa.full_state_dict([variable.value for variable in model.optimizer.variables])
    first, last = build(), keras.saving.load_model(files[0])
    expect_close([slot.numpy() for slot in last.optimizer.variables], slots, 0)
    first.load_weights(FOLDER / "1.weights.h5")
    expect_close(model.get_weights(), first.get_weights(), 0)
    first.load_weights(FOLDER / "2.weights.h5")
    expect_close(last.get_weights(), first.get_weights(), 0)


class Doubling(keras.Sequential):
    def fit(self, x, y, **options):
        return super().fit(2 * x, y, **options)


def check_arguments_and_an_overridden_fit_mean_what_they_do_in_keras():
    def build():
        keras.utils.set_random_seed(0)
        model = Doubling([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    options = {"steps_per_epoch": 3, "validation_steps": 2, "validation_freq": [1, 3]}
    with warnings.catch_warnings(action="ignore"):  # The second epoch has one step.
        expect_as_in_one_process(build, X, Y, epochs=3, validation_data=(X, Y), **options)
    model = pa.parallelize(build())
    with pytest.raises(pa.PolyaccelError, match="validation_freq"):
        model.fit(X, Y, validation_data=(X, Y), validation_freq=0.5)
    assert type(model) is Doubling


def check_a_step_that_is_not_finite_is_skipped_and_a_run_of_them_raises():
    spoilt = X[:16].copy()
    spoilt[7, 0] = np.nan
    model, clean = (pa.parallelize(make(0, keras.layers.BatchNormalization())) for _ in "ab")
    for one in model, clean:  # torch's cross-entropy itself refuses a NaN.
        one.compile(keras.optimizers.Adam(), "mse")
    model.fit(spoilt, Y[:16], 8, shuffle=False, verbose=0)
    clean.fit(X[8:16], Y[8:16], 8, shuffle=False, verbose=0)
    expect_close(weights(model), weights(clean), 0)
    with pytest.raises(pa.PolyaccelError, match="in a row were not finite"):
        model.fit(spoilt[:8], Y[:8], 8, epochs=100, verbose=0)


class Remembers(keras.layers.Layer):
    def build(self, shape):
        self.last = self.add_weight((), "zeros", trainable=False, name="last")

    def call(self, x):
        self.last.assign(keras.ops.mean(x))
        return x


def check_what_would_go_wrong_is_said():
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("polyaccel").addHandler(handler)
    model = make()
    vars(model)["ddp_model"] = False
    with pytest.raises(pa.PolyaccelError, match=r"parallelize\(model\) first"):
        model.fit(X, Y, callbacks=[Checkpoint(FOLDER / "unused")], verbose=0)
    assert not [finder for finder in sys.meta_path if "polyaccel" in type(finder).__module__]
    assert keras.Model.fit.__module__.startswith("keras.")
    if BACKEND == "jax":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("POLYACCEL_PARALLEL", "shard")
            saver = keras.callbacks.BackupAndRestore(str(FOLDER / "unused"))
            with pytest.raises(pa.PolyaccelError, match="BackupAndRestore saves from one rank"):
                pa.parallelize(make()).fit(X, Y, callbacks=[saver])
    else:
        with pytest.raises(pa.PolyaccelError, match=r"different values of .*/last"):
            pa.parallelize(make(0, Remembers())).fit(pa.Loader((X, Y), 8), verbose=0)
    with pytest.raises(pa.PolyaccelError, match="RematScope"):
        pa.parallelize(model, recompute=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POLYACCEL_PRECISION", "bf16")
        pa.parallelize(model)
        assert "has no effect" in said[-1]
        if BACKEND != "jax":
            patch.setenv("POLYACCEL_PARALLEL", "shard")
            with pytest.raises(pa.PolyaccelError, match="replicate"):
                pa.parallelize(make())


for name, check in list(globals().items()):
    if name.startswith("check_") and any(word in name for word in sys.argv[2:] or [""]):
        check()
        print(f"passed {name}", flush=True)
