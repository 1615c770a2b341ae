"""The loops of `fit`, `evaluate` and `predict`, with Keras's arguments, steps and callbacks.

Keras's own loops read batches ahead, on other threads, and remember the length of an epoch. So
they can neither tell a step its share of an uneven batch nor resume in the middle of an epoch.
"""

from __future__ import annotations

from itertools import islice
from typing import Any

import keras
import numpy as np

import polyaccel as pa
from polyaccel.plugin import errors
from polyaccel_keras import private
from polyaccel_keras.fit.batches import Batches, open_loader, split_validation, weigh_classes
from polyaccel_keras.fit.callback import Checkpoint, Run
from polyaccel_keras.fit.replica import TEST, TRAIN, Logs, Replica, optimizers_of

# Every rank would write the same file.
_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


def listed(callbacks: Any) -> list[Any]:
    """Keras's `callbacks` argument as a flat list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    return list(keras.tree.flatten(callbacks or []))


def _dispatcher(model: Any, callbacks: list[Any], verbose: Any, **params: Any) -> Any:
    if not pa.is_main_process():
        callbacks, verbose = [c for c in callbacks if not isinstance(c, _WRITERS)], 0
    return keras.callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, **params
    )


def _any_rank(flag: object) -> bool:
    """A callback may decide to stop by its own rank's clock."""
    return pa.all_reduce(bool(flag), "max")


def _require_compiled(model: Any, method: str) -> None:
    if not model.compiled:
        raise errors.InvalidValueError(f"Call the model's compile() before its {method}().")


def _test(replica: Replica, loader: pa.Loader, steps: int | None, events: Any) -> Logs:
    model, logs = replica.model, None
    model.stop_evaluating = False
    events.on_test_begin()
    model.reset_metrics()
    for index, batch in enumerate(islice(Batches(loader).epoch(), steps)):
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
    for batch in run.batches.take(steps - run.batch) if steps else run.batches.epoch():
        events.on_train_batch_begin(run.batch)
        logs = replica.step(TRAIN, weigh_classes(batch, weights))
        run.batch, run.step = run.batch + 1, run.step + 1
        events.on_train_batch_end(run.batch - 1, logs)
        model.stop_training = _any_rank(model.stop_training or run.interrupted)
        if model.stop_training:
            break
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
    validation_freq: int | list[int] = 1,
) -> Any:
    model = replica.model
    _require_compiled(model, "fit")
    if validation_split and validation_data is None:
        train, validation_data = split_validation((x, y, sample_weight), validation_split)
        x, y, sample_weight = train
    batches = Batches(open_loader(x, y, sample_weight, batch_size, shuffle))
    validation = None
    if validation_data is not None:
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
    events = _dispatcher(model, [*others, *savers], verbose, epochs=epochs, steps=steps)

    model.stop_training, logs = False, {}
    events.on_train_begin()
    run.epoch = max(run.epoch, private.restored_epoch(model))
    while run.epoch < epochs and not model.stop_training:
        logs = _train_epoch(replica, run, steps_per_epoch, class_weight, events)
        if run.interrupted:
            break
        run.epoch, run.batch = run.epoch + 1, 0
        listed_epochs = isinstance(validation_freq, list) and run.epoch in validation_freq
        periodic = isinstance(validation_freq, int) and run.epoch % validation_freq == 0
        if validation is not None and (listed_epochs or periodic):
            results = _test(replica, validation, validation_steps, events)
            logs |= {f"val_{name}": value for name, value in results.items()}
        events.on_epoch_end(run.epoch - 1, logs)
        model.stop_training = _any_rank(model.stop_training)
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
    loader = open_loader(x, y, sample_weight, batch_size)
    total = steps or Batches(loader).steps()
    events = _dispatcher(model, listed(callbacks), verbose, epochs=1, steps=total)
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
    model, batches = replica.model, Batches(open_loader(x, None, None, batch_size))
    events = _dispatcher(
        model, listed(callbacks), verbose, epochs=1, steps=steps or batches.steps()
    )
    model.stop_predicting, outputs = False, []
    events.on_predict_begin()
    for index, batch in enumerate(islice(batches.epoch(), steps)):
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
