"""Refuses to train a model that was not parallelized on a `Loader`'s split batches.

Through a generator, `tf.data` or `train_on_batch`, Keras gets the batches and polyaccel never gets
the model. So while such a loop runs, and no model is parallelized, two of Keras's methods are
wrapped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from polyaccel.plugin import errors
from polyaccel_keras.fit.entry import has_own_distribution
from polyaccel_keras.fit.replica import REPLICA, REPLICAS

_wrappers = ExitStack()
_open_loops: list[None] = []


def _check(model: Any) -> None:
    if model is not None and REPLICA not in vars(model) and not has_own_distribution(model):
        raise errors.InvalidValueError(
            f"A Loader gives each rank a part of each batch, so each would train a {model.name} of "
            "its own. Call polyaccel.parallelize(model) first. If that is meant, pass shard=False."
        )


def _wrap(cls: type, name: str, model_of: Callable[[Any], Any]) -> None:
    original = getattr(cls, name)

    @functools.wraps(original)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check(model_of(self))
        return original(self, *args, **kwargs)

    if name in vars(cls):
        _wrappers.callback(setattr, cls, name, original)
    else:
        _wrappers.callback(delattr, cls, name)
    setattr(cls, name, checked)


@contextmanager
def guard_split_loop() -> Iterator[None]:
    if REPLICAS:
        yield
        return
    if not _open_loops:
        _wrap(keras.Model, "make_train_function", lambda model: model)
        # tf.data starts the loop only once `fit` has made its function.
        _wrap(keras.callbacks.CallbackList, "on_train_batch_end", lambda events: events.model)
    _open_loops.append(None)
    try:
        yield
    finally:
        _open_loops.pop()
        if not _open_loops:
            _wrappers.close()
