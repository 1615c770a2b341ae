"""The packed weights of torch's quantised recurrent layers, which are objects of its C++ core."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from polyaccel.plugin import errors
from polyaccel.plugin.state import KIND, AnyValue, Assembly
from polyaccel_torch.tensors import as_tensor

PACKED = "torch.packed"
# A file's state is given only to these, which check it and do nothing but pack weights.
_CLASSES = (
    "__torch__.torch.classes.rnn.CellParamsBase",
    "__torch__.torch.classes.quantized.LinearPackedParamsBase",
)


def parts(packed: Any) -> dict[str, Any]:
    try:
        state, name = packed.__getstate__()
    except RuntimeError as error:
        raise errors.InvalidTypeError("it is a TorchScript object with no state") from error
    if name not in _CLASSES:
        raise errors.InvalidTypeError(f"it is a {name}, which has no portable form")
    return {KIND: PACKED, "class": name, "state": state}


def assembly(saved: Mapping[str, Any], like: Any) -> Assembly:
    if saved.get("class") not in _CLASSES:
        raise errors.InvalidTypeError(f"it was saved as a {saved.get('class')}, which is not read")

    def build(filled: Mapping[str, Any]) -> Any:
        new: Any = torch.ScriptObject.__new__(torch.ScriptObject)
        try:
            new.__setstate__((_with_tensors(filled["state"]), filled["class"]))
        except (RuntimeError, LookupError, TypeError) as error:
            raise errors.CheckpointError(f"The saved parts make no {PACKED}: {error}") from error
        return new

    # torch would take weights of any shape, and fail only when they are used.
    if like is not None and (own := _shapes(like)) != (theirs := _shapes(saved)):
        raise errors.InvalidTypeError(f"it packs {own} here, and was saved with {theirs}")
    return Assembly(dict.fromkeys(saved, AnyValue(None)), build)


def _with_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_tensors, value))
    return as_tensor(value) if isinstance(value, np.ndarray) else value


def _shapes(value: Any) -> list[tuple[int, ...]]:
    """Those of the weights in a packed object, or in its saved parts."""
    if isinstance(value, torch.ScriptObject):
        value = parts(value)
    if isinstance(value, Mapping):
        value = value.get("state", value.get("values"))
    if isinstance(value, list | tuple):
        return [shape for child in value for shape in _shapes(child)]
    return [tuple(value.shape)] if hasattr(value, "shape") else []
