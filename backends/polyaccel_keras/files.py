"""Tells whether a load is of one of Keras's files into one of its objects. Imports no Keras."""

from __future__ import annotations

from typing import Any

from polyaccel.plugin.files import Conversion, FileContext


def is_keras(value: object) -> bool:
    return any(base.__module__.startswith("keras.") for base in type(value).__mro__)


def keras_conversion(owner: Any, saved: Any, context: FileContext) -> Conversion | None:
    if context.format != "Keras" or not isinstance(saved, dict) or not is_keras(owner):
        return None
    from polyaccel_keras.weight_files import convert

    return convert(owner, saved, context)
