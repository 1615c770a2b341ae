"""Sparse and quantised tensors and tensor subclasses, as dense tensors and plain values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from polyaccel.plugin import errors
from polyaccel.plugin.state import KIND, AnyValue, Assembly, NewTensor
from polyaccel_torch import private
from polyaccel_torch.stateful import packed
from polyaccel_torch.stored import Stored
from polyaccel_torch.tensors import PLAIN, as_tensor

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = {str(layout): layout for layout in (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)}
_SPARSE = {layout: str(layout) for layout in (torch.sparse_coo, *_COMPRESSED.values())}
_QUANTIZED = ("torch.qint8", "torch.quint8", "torch.qint32")
_TYPE = "__type__"


def _is_wrapper(cls: type) -> bool:
    """Whether it is a subclass that says which tensors hold its values, as torchao's do."""
    stand_ins = ("torch.distributed.", "torch.nested.", "torch._subclasses.")
    is_stand_in = cls.__module__.startswith(stand_ins) or issubclass(cls, Stored)
    return hasattr(cls, "__tensor_flatten__") and not is_stand_in


def kind_of(tensor: Any) -> str | None:
    """The `KIND` of the tensor's parts; None if it is dense."""
    if type(tensor) not in PLAIN:
        if isinstance(tensor, torch.ScriptObject):
            return packed.PACKED
        if _is_wrapper(type(tensor)):
            return "torch.subclass"
    if tensor.is_quantized:
        return "torch.quantized"
    return _SPARSE.get(tensor.layout)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that is saved whole or in shards, and has its shape."""
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) and not kind_of(value)


def parts(tensor: Any) -> dict[str, Any] | None:
    kind = kind_of(tensor)
    if kind is None:
        return None
    if kind == packed.PACKED:
        return packed.parts(tensor)
    if kind == "torch.subclass":
        names, attributes = tensor.__tensor_flatten__()
        return {
            KIND: kind,
            "class": f"{type(tensor).__module__}:{type(tensor).__qualname__}",
            "shape": tuple(tensor.shape),
            "stride": tuple(tensor.stride()),
            "tensors": {name: getattr(tensor, name) for name in names},
            "attributes": _plain(attributes),
        }
    tensor = tensor.detach()
    if kind == "torch.quantized":
        if str(tensor.dtype) not in _QUANTIZED:
            raise errors.InvalidTypeError(f"its dtype, {tensor.dtype}, has no portable form")
        whole = tensor.qscheme() is torch.per_tensor_affine
        return {
            KIND: kind,
            "dtype": str(tensor.dtype),
            "values": tensor.int_repr(),
            "scale": tensor.q_scale() if whole else tensor.q_per_channel_scales(),
            "zero_point": tensor.q_zero_point() if whole else tensor.q_per_channel_zero_points(),
            "axis": None if whole else tensor.q_per_channel_axis(),
        }
    if kind == "torch.sparse_coo":
        return {
            KIND: kind,
            "shape": tuple(tensor.shape),
            "indices": private.sparse_indices(tensor),
            "values": private.sparse_values(tensor),
            "coalesced": tensor.is_coalesced(),
        }
    by_rows = tensor.layout in _BY_ROWS
    return {
        KIND: kind,
        "shape": tuple(tensor.shape),
        "compressed_indices": tensor.crow_indices() if by_rows else tensor.ccol_indices(),
        "plain_indices": tensor.col_indices() if by_rows else tensor.row_indices(),
        "values": tensor.values(),
    }


def assembly(saved: Mapping[str, Any], like: Any, *, in_place: bool) -> Assembly:
    """Check the saved parts against `like`, and say how to make the tensor of them."""
    kind = saved[KIND]
    if like is not None and (own := kind_of(like)) != kind:
        raise errors.InvalidTypeError(f"it is {own or 'dense'} here, and was saved as {kind}")
    if kind == packed.PACKED:
        return packed.assembly(saved, like)
    if like is not None:
        shape = tuple(saved.get("shape", getattr(saved.get("values"), "shape", ())))
        if shape != tuple(like.shape):
            raise errors.InvalidTypeError(
                f"it has shape {tuple(like.shape)} here, and was saved with {shape}"
            )
    if kind == "torch.subclass":
        return _subclass(saved, like, in_place)
    if kind not in ("torch.quantized", "torch.sparse_coo", *_COMPRESSED):
        raise errors.InvalidTypeError(f"it was saved as {kind}. Upgrade polyaccel to load that")
    template = dict.fromkeys(saved, AnyValue(None))
    if like is not None and kind == "torch.quantized" and saved.get("dtype") != str(like.dtype):
        raise errors.InvalidTypeError(f"it is {like.dtype} here, and was {saved.get('dtype')}")
    return Assembly(template, partial(_finish, _build, like, in_place))


def _finish(build: Callable[[Any], Any], like: Any, in_place: bool, filled: Any) -> Any:
    try:
        new = build(filled)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise errors.CheckpointError(f"The saved parts make no {filled[KIND]}: {error}") from error
    if not in_place:
        return (
            new
            if like is None or new.device == like.device or like.is_meta
            else new.to(like.device)
        )
    with torch.no_grad():
        if like.layout in _COMPRESSED.values():
            like.resize_as_sparse_(new.to(like.device))
        like.copy_(new)
    return like


def _build(filled: Mapping[str, Any]) -> torch.Tensor:
    got: dict[str, Any] = {
        k: as_tensor(v) if isinstance(v, np.ndarray) else v for k, v in filled.items()
    }
    kind, values = got[KIND], got["values"]
    # torch reads where an index points, so those from a file are checked.
    if kind == "torch.sparse_coo":
        return torch.sparse_coo_tensor(
            got["indices"],
            values,
            got["shape"],
            is_coalesced=got["coalesced"],
            check_invariants=True,
        )
    if kind in _COMPRESSED:
        indices = got["compressed_indices"], got["plain_indices"]
        layout = _COMPRESSED[kind]
        return torch.sparse_compressed_tensor(
            *indices, values, got["shape"], layout=layout, check_invariants=True
        )
    if got["axis"] is None:
        return private.quantized(values, got["scale"], got["zero_point"])
    return private.quantized_by_channel(values, got["scale"], got["zero_point"], got["axis"])


def _plain(value: Any) -> Any:
    """A subclass's attributes as plain values. Of an object only the text is kept."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(child) for key, child in value.items()}
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) is torch.Size:
        return {_TYPE: "size", "value": tuple(value)}
    if type(value) in (torch.dtype, torch.device):
        return {_TYPE: type(value).__name__, "value": str(value)}
    text = repr(value)
    return {_TYPE: "object", "value": type(value).__qualname__ if " at 0x" in text else text}


def _attributes(saved: Any, own: Any, has_own: bool) -> Any:
    """The inverse of `_plain`. With the template's `own`, only floats may differ from those."""
    if isinstance(saved, dict) and _TYPE in saved:
        tag, value = saved[_TYPE], saved["value"]
        if has_own and (tag == "device" or _plain(own) == saved):
            return own
        if not has_own and tag == "size":
            return torch.Size(value)
        if not has_own and tag == "device":
            return torch.device(value)
        if not has_own and tag == "dtype":
            return getattr(torch, value.removeprefix("torch."))
        if not has_own:
            raise errors.InvalidTypeError(f"needs a tensor of its class in its place, for {value}")
    elif isinstance(saved, dict):
        if not has_own or (type(own) is dict and own.keys() == saved.keys()):
            return {k: _attributes(v, own and own[k], has_own) for k, v in saved.items()}
    elif isinstance(saved, list | tuple):
        if not has_own or (type(own) is type(saved) and len(own) == len(saved)):
            return type(saved)(_attributes(v, own and own[i], has_own) for i, v in enumerate(saved))
    elif not has_own or saved == own or type(saved) is type(own) is float:
        return saved
    theirs = saved["value"] if isinstance(saved, dict) and _TYPE in saved else saved
    raise errors.InvalidTypeError(f"it is made with {own} here, and was saved with {theirs}")


def _imported_class(name: str) -> type:
    """Nothing is imported for a name in a file."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and issubclass(found, torch.Tensor) and _is_wrapper(found)):
        raise errors.InvalidTypeError(f"was saved as a {path}. Import {module} first")
    return found


def _subclass(saved: Mapping[str, Any], like: Any, in_place: bool) -> Assembly:
    template: dict[str, Any] = dict.fromkeys(saved, AnyValue(None))
    cls: Any
    if like is None:
        cls, attributes = (
            _imported_class(saved["class"]),
            _attributes(saved["attributes"], None, False),
        )
    else:
        cls, (names, own) = type(like), like.__tensor_flatten__()
        if cls.__qualname__ != (theirs := saved["class"].partition(":")[2]):
            raise errors.InvalidTypeError(f"it is a {cls.__qualname__} here, and was a {theirs}")
        attributes = _attributes(saved["attributes"], own, True)
        inner = {name: getattr(like, name) for name in names}
        if in_place and _plain(attributes) == _plain(own):
            return Assembly(template | {"tensors": inner}, lambda _: like)
        template["tensors"] = {name: NewTensor(tensor) for name, tensor in inner.items()}

    def build(got: Mapping[str, Any]) -> Any:
        shape = torch.Size(got["shape"])
        return cls.__tensor_unflatten__(got["tensors"], attributes, shape, got["stride"])

    return Assembly(template, partial(_finish, build, like, in_place))
