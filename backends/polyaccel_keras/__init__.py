"""Keras's objects, which the TensorFlow, JAX and torch backends share. This imports no Keras."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from polyaccel_keras.importing import when_imported

if TYPE_CHECKING:
    from polyaccel.plugin.files import Layers
    from polyaccel.plugin.layouts import Options, Setup
    from polyaccel.plugin.state import Stateful
    from polyaccel_keras.fit.callback import Checkpoint
else:

    def __getattr__(name):
        if name != "Checkpoint":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from polyaccel_keras.fit import callback, entry

        entry.install()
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


def _attach() -> None:
    if getattr(sys.modules["keras"], "__version__", "2.").startswith(("1.", "2.")):
        return  # Another library may have imported it, and must not be disturbed.
    from polyaccel_keras.fit import entry

    entry.install()
    entry.follow_precision()


def attach_keras() -> None:
    """Let Keras take a `Loader`, and its policy from the variable: now, or once it is imported."""
    when_imported("keras", _attach)
