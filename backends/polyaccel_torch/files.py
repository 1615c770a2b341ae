"""Writes plain torch files, and fits other tools' checkpoints to torch's objects."""

from __future__ import annotations

import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch

from polyaccel.plugin import Array, DType, errors
from polyaccel.plugin.files import Conversion, FileContext, Files, ModelFolder, SavedTensor
from polyaccel.plugin.state import KIND, Stateful
from polyaccel_keras.files import keras_conversion
from polyaccel_torch.huggingface import dispatch
from polyaccel_torch.stateful.names import unwrapped
from polyaccel_torch.stateful.parts import assembly
from polyaccel_torch.tensors import torch_dtype

# With tensors and containers, all that `torch.load` accepts by default.
_SAFE = (type(None), bool, int, float, complex, str, bytes, bytearray)
_INTEGER_BITS = 2039  # A longer one takes a pickle opcode that it does not accept.


class TorchFiles(Files):
    def write(self, file: BinaryIO, tree: object) -> None:
        _write_file(file, tree)

    def convert(
        self, owner: Any, adapter: Stateful, saved: Any, context: FileContext
    ) -> Conversion | None:
        if found := keras_conversion(owner, saved, context):
            return found
        if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
            return None
        if isinstance(owner, torch.optim.Optimizer):
            return _by_position(owner, saved, context)
        if not isinstance(owner, torch.nn.Module):
            return None
        model = unwrapped(owner)
        if not dispatch.is_supported(model):
            return None
        saved = {adapter.rename(key): value for key, value in saved.items()}
        return dispatch.convert(model, adapter.state(), saved, context)

    def model_folder(
        self, model: Any, tensors: Mapping[str, SavedTensor], dtype: DType | None
    ) -> ModelFolder | None:
        model = unwrapped(model)
        return dispatch.folder(model, tensors, dtype) if dispatch.is_supported(model) else None


FILES = TorchFiles()


def _by_position(optimizer: Any, saved: dict[str, Any], context: FileContext) -> Conversion | None:
    """`torch.distributed.checkpoint` and FSDP key an optimizer's state by parameter names."""
    groups = saved.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    names = [name for group in groups for name in group.get("params", ())]
    state = saved.get("state", {})  # An empty dict is not saved.
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in names):
        return Conversion(saved | {"state": state})
    order = {name: i for i, name in enumerate(_own_order(optimizer, names, context.peers()))}
    numbered = [g | {"params": sorted(order[name] for name in g.get("params", ()))} for g in groups]
    positions = [index for group in numbered for index in group["params"]]
    if positions != sorted(positions):
        raise errors.CheckpointMismatchError(
            "its groups hold other parameters than those that were saved. Make the groups as "
            "the old script did"
        )
    slots = {order.get(name, name): values for name, values in state.items()}
    return Conversion(saved | {"state": slots, "param_groups": numbered})


def _own_order(optimizer: Any, names: list[str], peers: Sequence[Any]) -> list[str]:
    """The names in the order of the optimizer's parameters, if a model beside it can tell."""
    for peer in peers:
        if isinstance(peer, torch.nn.Module):
            known = {id(p): name for name, p in unwrapped(peer).named_parameters()}
            own = [known.get(id(p), "") for g in optimizer.param_groups for p in g["params"]]
            if sorted(own) == sorted(names):
                return own
    return names


def _write_file(file: BinaryIO, tree: object) -> None:
    """Save a tree of arrays and plain values so that `torch.load(weights_only=True)` reads it.

    A value that torch would refuse, such as a path or a date, is saved as its text.
    """
    tensors: dict[int, torch.Tensor] = {}

    def convert(node: object) -> object:
        if isinstance(node, np.ndarray):
            if node.dtype.kind in "USMm":
                return convert(list(node) if node.ndim else node[()])
            if id(node) not in tensors:  # Tied arrays share a storage, and are written once.
                tensors[id(node)] = _wrap(node)
            return tensors[id(node)]
        if isinstance(node, dict):
            items = dict(zip(_keys(node), map(convert, node.values()), strict=True))
            if str(node.get(KIND)).startswith(("torch.sparse", "torch.quantized")):
                whole: Any = items
                return assembly(whole, None, in_place=False).build(whole)
            return type(node)(items) if type(node) in (OrderedDict, Counter) else items
        if isinstance(node, tuple):
            return tuple(map(convert, node))
        if isinstance(node, set | frozenset):
            return set(_keys(node))
        if isinstance(node, list | deque):
            return list(map(convert, node))
        # Pickle spells empty bytes as a call, which torch allows only for a bytearray.
        return bytearray() if isinstance(node, bytes | bytearray) and not node else _plain(node)

    try:
        torch.save(convert(tree), file)
    except RuntimeError as error:
        # After a failed write, torch tries to close the archive, and that error hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
        return hex(value)
    return value if type(value) in _SAFE and value != b"" else str(value)


def _keys(values: Collection[object]) -> list[object]:
    keys = list(map(_plain, values))
    if len(set(keys)) < len(values):
        key, _ = Counter(keys).most_common(1)[0]
        raise errors.CheckpointError(
            f"Two keys would both become {key!r} in a torch file. Choose a part without them."
        )
    return keys


def _wrap(array: Array) -> torch.Tensor:
    """A tensor over the array's own memory, which may be a mapped file larger than RAM."""
    dtype = torch_dtype(array.dtype)
    if dtype is None:
        raise errors.UnsupportedError(f"torch has no dtype for {array.dtype}.")
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(data).view(dtype).reshape(array.shape)
