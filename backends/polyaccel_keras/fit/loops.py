"""The loops of `fit`, `evaluate` and `predict`, with Keras's arguments, steps and callbacks.

Keras's own loops read batches ahead, on other threads, and remember the length of an epoch. So
they can neither tell a step its share of an uneven batch nor resume in the middle of an epoch.
"""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import Any

import keras
import numpy as np

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel_keras import private
from polyaccel_keras.fit.batches import (
    Batch,
    Batches,
    count_rows,
    open_loader,
    split_validation,
    weigh_classes,
)
from polyaccel_keras.fit.callback import Checkpoint, Run
from polyaccel_keras.fit.replica import TEST, TRAIN, Logs, Replica, optimizers_of

# Every rank would write the same file.
_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


def listed(callbacks: Any) -> list[Any]:
    """Keras's `callbacks` argument as a flat list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    return list(keras.tree.flatten(callbacks or []))


def _dispatcher(replica: Replica, callbacks: list[Any], verbose: Any, **params: Any) -> Any:
    kinds, model = keras.callbacks, replica.model
    if not replica.predicts_alone and any(isinstance(c, kinds.BackupAndRestore) for c in callbacks):
        raise errors.UnsupportedError(
            "BackupAndRestore saves from one rank, which holds only a part of this sharded model. "
            "Use polyaccel_keras.Checkpoint in its place."
        )
    if not pa.is_main_process():
        callbacks = [
            _restoring_only(c, model) if isinstance(c, kinds.BackupAndRestore) else c
            for c in callbacks
            # A sharded model's `save` needs every rank, and writes on rank 0.
            if not isinstance(c, _WRITERS)
            or (isinstance(c, kinds.ModelCheckpoint) and not replica.predicts_alone)
        ]
        verbose = 0
    return kinds.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, **params
    )


def _restoring_only(backup: Any, model: Any) -> Any:
    backup.set_model(model)
    return keras.callbacks.LambdaCallback(on_train_begin=backup.on_train_begin)


def _set_mode(model: Any, is_training: bool) -> None:
    """On torch a model is a module, and the torch layers in it go by its mode."""
    if keras.backend.backend() == "torch":
        model.train(is_training)


def _check_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise errors.InvalidValueError(f"{name} must be a whole number from 1, not {value!r}.")


def _at_most(count: Any, limit: str) -> Any:
    """`count`, under a limit of `keras.config` for trial runs, such as `max_epochs`."""
    most = getattr(keras.config, limit, lambda: None)()
    return most if most and (count is None or most < count) else count


def _validated_epochs(frequency: Any, epochs: int) -> Collection[int]:
    """The epochs, from 1, after which `validation_freq` asks for a validation."""
    if isinstance(frequency, list | tuple | set | frozenset | range):
        return frequency
    _check_count("validation_freq, unless it is a list of epochs,", frequency or 0)
    return range(frequency, epochs + 1, frequency)


def _any_rank(flag: object) -> bool:
    """A callback may decide to stop by its own rank's clock."""
    return pa.all_reduce(bool(flag), "max")


def _require_compiled(model: Any, method: str) -> None:
    if not model.compiled:
        raise errors.InvalidValueError(f"Call the model's compile() before its {method}().")


def _test(replica: Replica, loader: pa.Loader, steps: int | None, events: Any) -> Logs:
    model, logs = replica.model, None
    model.stop_evaluating = False
    _set_mode(model, is_training=False)
    events.on_test_begin()
    model.reset_metrics()
    for index, batch in enumerate(Batches(loader).first(_at_most(steps, "max_steps_per_epoch"))):
        if index == 0:
            replica.prepare(batch)
        events.on_test_batch_begin(index)
        logs = replica.step(TEST, batch)
        events.on_test_batch_end(index, logs)
        if _any_rank(model.stop_evaluating):
            break
    if logs is None:
        raise errors.InvalidValueError("There is no batch to evaluate. A generator serves once.")
    logs = replica.results(logs)
    events.on_test_end(logs)
    return logs


def _train_epoch(replica: Replica, run: Run, steps: int | None, weights: Any, events: Any) -> Logs:
    model, logs = replica.model, None
    if run.batch == 0:
        model.reset_metrics()
    events.on_epoch_begin(run.epoch)
    _set_mode(model, is_training=True)
    for batch in run.batches.take(steps, run.batch) if steps else run.batches.epoch():
        events.on_train_batch_begin(run.batch)
        logs = replica.step(TRAIN, weigh_classes(batch, weights))
        run.batch, run.step = run.batch + 1, run.step + 1
        events.on_train_batch_end(run.batch - 1, logs)
        model.stop_training = _any_rank(model.stop_training or run.interrupted)
        if model.stop_training:
            break
    _set_mode(model, is_training=False)
    if run.batch == 0:
        raise errors.InvalidValueError(
            f"Epoch {run.epoch + 1} has no batch. A generator serves once: give steps_per_epoch, "
            "or data that can be iterated again."
        )
    return replica.results(logs)


def fit(
    replica: Replica,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
) -> Any:
    model = replica.model
    _require_compiled(model, "fit")
    _check_count("steps_per_epoch", steps_per_epoch)
    _check_count("validation_steps", validation_steps)
    if isinstance(shuffle, str):
        raise errors.UnsupportedError(f"shuffle={shuffle!r} is not supported. Pass True or False.")
    epochs = _at_most(epochs, "max_epochs")
    steps_per_epoch = _at_most(steps_per_epoch, "max_steps_per_epoch")
    if validation_split and validation_data is None:
        train, validation_data = split_validation((x, y, sample_weight), validation_split)
        x, y, sample_weight = train
    batches = Batches(open_loader(x, y, sample_weight, batch_size, shuffle))
    validation = None
    validated: Collection[int] = ()
    if validation_data is not None:
        validated = _validated_epochs(validation_freq, epochs)
        parts = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation = open_loader(parts[0], parts[1], parts[2], validation_batch_size or batch_size)

    # A Checkpoint goes last, to save what the others have just decided.
    savers = [c for c in listed(callbacks) if isinstance(c, Checkpoint)]
    others = [c for c in listed(callbacks) if not isinstance(c, Checkpoint)]
    if len(savers) > 1:
        raise errors.InvalidValueError("fit can resume from one Checkpoint, and was given several.")
    if not any(isinstance(callback, keras.callbacks.History) for callback in others):
        others.append(keras.callbacks.History())
    run = Run(batches, others, initial_epoch)
    if batches.loader.epoch < initial_epoch and not steps_per_epoch:
        batches.loader.set_epoch(initial_epoch)
    for saver in savers:
        saver.start(run)
    replica.prepare(batches.peek())
    steps = steps_per_epoch or batches.steps()
    events = _dispatcher(replica, [*others, *savers], verbose, epochs=epochs, steps=steps)

    model.stop_training, logs = False, {}
    events.on_train_begin()
    run.epoch = max(run.epoch, private.restored_epoch(model))
    while run.epoch < epochs and not model.stop_training:
        logs = _train_epoch(replica, run, steps_per_epoch, class_weight, events)
        if run.interrupted:
            break
        run.epoch, run.batch = run.epoch + 1, 0
        if validation is not None and run.epoch in validated:
            results = _test(replica, validation, validation_steps, events)
            logs |= {f"val_{name}": value for name, value in results.items()}
        events.on_epoch_end(run.epoch - 1, logs)
        model.stop_training = _any_rank(model.stop_training)
    batches.close()
    replica.check_alike()
    if epochs > 0 and "optimizer" in optimizers_of(model):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    events.on_train_end(logs)
    return model.history


def evaluate(
    replica: Replica,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    model = replica.model
    _require_compiled(model, "evaluate")
    _check_count("steps", steps)
    loader = open_loader(x, y, sample_weight, batch_size)
    total = steps or Batches(loader).steps()
    events = _dispatcher(replica, listed(callbacks), verbose, epochs=1, steps=total)
    logs = _test(replica, loader, steps, events)
    return logs if return_dict else private.metrics_in_order(model, logs)


def predict(
    replica: Replica,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    model = replica.model
    if replica.predicts_alone and not isinstance(x, pa.Loader):
        return keras.Model.predict(model, x, batch_size, verbose, steps, callbacks)
    batches = Batches(open_loader(x, None, None, batch_size))
    _set_mode(model, is_training=False)
    events = _dispatcher(
        replica, listed(callbacks), verbose, epochs=1, steps=steps or batches.steps()
    )
    model.stop_predicting, outputs = False, []
    events.on_predict_begin()
    for index, batch in enumerate(batches.first(steps)):
        if index == 0:
            if not model.weights:
                model(batch.data[0])
            replica.prepare(None)
        events.on_predict_batch_begin(index)
        outputs.append(replica.predict(batch))
        events.on_predict_batch_end(index, {"outputs": outputs[-1]})
        if _any_rank(model.stop_predicting):
            break
    if not outputs:
        raise errors.InvalidValueError("There is no batch to predict. A generator serves once.")
    events.on_predict_end()
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)


def _one_step(
    replica: Replica, method: Any, data: Any, class_weight: Any, return_dict: bool
) -> Any:
    """A step on a batch of which `data` is this rank's part."""
    data = pa.to_device(data)
    batch = weigh_classes(Batch(data, count_rows(data)), class_weight)
    replica.prepare(batch)
    replica.model.reset_metrics()
    logs = replica.step(method, batch)
    return logs if return_dict else private.metrics_in_order(replica.model, logs)


def train_on_batch(
    replica: Replica,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    return_dict: bool = False,
) -> Any:
    return _one_step(replica, TRAIN, (x, y, sample_weight), class_weight, return_dict)


def test_on_batch(
    replica: Replica, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
) -> Any:
    return _one_step(replica, TEST, (x, y, sample_weight), None, return_dict)
