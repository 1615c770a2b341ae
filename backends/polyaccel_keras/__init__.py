"""Keras's objects, which the TensorFlow, JAX and torch backends share. This imports no Keras."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polyaccel.plugin.files import Layers
    from polyaccel.plugin.layouts import Options, Setup
    from polyaccel.plugin.state import Stateful
    from polyaccel_keras.fit.callback import Checkpoint
else:

    def __getattr__(name):
        if name != "Checkpoint":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from polyaccel_keras.fit import callback

        return callback.Checkpoint


__all__ = ["Checkpoint"]


def _is_from_keras(cls: type) -> bool:
    return any(base.__module__.startswith("keras.") for base in cls.__mro__)


def keras_adapter(cls: type) -> Callable[[Any], Stateful] | None:
    """How a checkpoint reads and restores an instance of `cls`, if that is one of Keras's."""
    if not _is_from_keras(cls):
        return None
    from polyaccel_keras.state import adapter

    return adapter(cls)


def keras_parallelizer(model: object) -> Callable[[Any, Setup, Options], Any] | None:
    """What `parallelize` does with `model`, if that is a Keras model."""
    if not _is_from_keras(type(model)) or not hasattr(model, "fit"):
        return None
    from polyaccel_keras.fit.entry import parallelize

    return parallelize


def keras_layers(model: object) -> Layers | None:
    """What describes the layers of `model`, if that is one of Keras's."""
    if not _is_from_keras(type(model)):
        return None
    from polyaccel_keras.layers import LAYERS

    return LAYERS


def _has_keras_3() -> bool:
    return not getattr(sys.modules.get("keras"), "__version__", "2.").startswith(("1.", "2."))


def guard_keras_loop() -> AbstractContextManager[object]:
    """Keras's share of `Parallel.guard_split_loop`."""
    if not _has_keras_3():
        return nullcontext()
    from polyaccel_keras.fit.guard import guard_split_loop

    return guard_split_loop()


def set_keras_policy() -> None:
    """If the script has imported Keras 3, set its dtype policy by `POLYACCEL_PRECISION`."""
    if os.environ.get("POLYACCEL_PRECISION") and _has_keras_3():
        from polyaccel_keras.fit.entry import follow_precision

        follow_precision()
