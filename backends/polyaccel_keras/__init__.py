"""Keras's objects, which the TensorFlow, JAX and torch backends share. This imports no Keras."""

from collections.abc import Callable
from typing import Any

from polyaccel.plugin.state import Stateful


def keras_adapter(cls: type) -> Callable[[Any], Stateful] | None:
    """How a checkpoint reads and restores an instance of `cls`, if that is one of Keras's."""
    if not any(base.__module__.startswith("keras.") for base in cls.__mro__):
        return None
    from polyaccel_keras.state import adapter

    return adapter(cls)
