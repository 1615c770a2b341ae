"""torch's tensors in checkpoints, DTensors included."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import count
from math import gcd
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from polyaccel.plugin import Array, DType, errors
from polyaccel.plugin.state import (
    Assembly,
    Blank,
    Mutability,
    Read,
    Region,
    Shard,
    State,
    Stateful,
    TensorRef,
)
from polyaccel_keras import keras_adapter
from polyaccel_torch.shards import is_dtensor
from polyaccel_torch.stateful import parts
from polyaccel_torch.stateful.models import ModuleState
from polyaccel_torch.stateful.optimizers import OptimizerState, ZeroState
from polyaccel_torch.tensors import PLAIN, TENSORS, as_tensor, numpy_dtype, torch_dtype
from polyaccel_torch.upload import load_into

_QUICK_TO_COPY = 1 << 14  # In bytes. A copy of so few is quicker than an alias.
_numbers = count(1)


@cache
def _layout_number(*layout: Hashable) -> int:
    return next(_numbers)


def _own_region(tensor: Any) -> Region | None:
    """Where this rank's shard of a DTensor lies; None if it is empty."""
    if tensor.device_mesh.get_coordinate() is None or not tensor.to_local().numel():
        return None
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))


def _wrap(array: Array) -> torch.Tensor:
    """A tensor over the array's memory, which is only read if the array is read-only."""
    flags, size = array.flags, array.itemsize
    if array.nbytes <= _QUICK_TO_COPY and not flags.writeable:
        return as_tensor(array.copy())
    steps = array.strides
    if not array.size or not flags.aligned or min(steps, default=0) < 0 or gcd(*steps) % size:
        return as_tensor(np.array(array, order="C"))
    if not flags.writeable:  # torch has no read-only tensors, and would warn.
        interface = array.view(f"V{size}").__array_interface__
        interface["data"] = interface["data"][0], False
        alias = SimpleNamespace(__array_interface__=interface, owner=array)
        array = np.asarray(alias).view(array.dtype)
    return as_tensor(array)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in another storage: one that NumPy has seen can never again be resized."""
    carrier = torch.uint8 if tensor.itemsize == 1 else tensor.dtype  # DLPack may lack fp8.
    return from_dlpack(to_dlpack(tensor.detach().view(carrier))).view(tensor.dtype)


def _bytes_of(tensor: torch.Tensor) -> Array:
    return _alias(tensor.detach().view(-1).view(torch.uint8)).numpy()


def _parse_dtype(text: str) -> torch.dtype:
    dtype = getattr(torch, text.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise errors.InvalidValueError("torch has no such dtype")
    return dtype


class GeneratorState(Stateful):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state(self) -> TensorRef:
        return TensorRef(self._generator.get_state, self._generator.set_state)


class TorchState(State):
    def adapter(self, cls: type) -> Callable[[Any], Stateful] | None:
        if found := keras_adapter(cls):
            return found
        if issubclass(cls, torch.nn.Module):
            return ModuleState
        if issubclass(cls, torch.optim.Optimizer):
            spread = any(base.__name__ == "ZeroRedundancyOptimizer" for base in cls.__mro__)
            return ZeroState if spread else OptimizerState
        if all(hasattr(cls, name) for name in ("param_groups", "zero_grad", "load_state_dict")):
            return OptimizerState  # It wraps one.
        return GeneratorState if issubclass(cls, torch.Generator) else None

    def is_tensor(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor | torch.ScriptObject)

    def parser(self, cls: type) -> Callable[[str], Any] | None:
        if cls is torch.device:
            return torch.device
        return _parse_dtype if cls is torch.dtype else None

    def parts(self, tensor: Any) -> dict[str, Any] | None:
        return parts.parts(tensor)

    def assembly(self, saved: Mapping[str, Any], like: Any, *, in_place: bool) -> Assembly:
        return parts.assembly(saved, like, in_place=in_place)

    def describe(self, tensor: Any) -> tuple[DType, tuple[int, ...]]:
        if kind := parts.kind_of(tensor):
            raise errors.InvalidTypeError(f"it is {kind} here, and was not saved as that")
        if type(tensor) not in PLAIN:
            _check_subclass(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise errors.InvalidTypeError("it is nested, or in a private layout. Make it dense")
        dtype = numpy_dtype(tensor.dtype)
        if dtype is None:
            raise errors.InvalidTypeError(f"its dtype, {tensor.dtype}, has no portable form")
        return dtype, tuple(tensor.shape)

    def check_has_values(self, tensor: Any) -> None:
        if tensor.is_meta:
            raise errors.InvalidTypeError("it is on the meta device, and has no values")

    def identity(self, tensor: Any) -> Hashable:
        # Tied entries of a state_dict are different objects, and empty tensors all have address 0.
        if type(tensor) not in PLAIN or not (tensor.is_cpu or tensor.is_cuda):
            return id(tensor)
        address: int = tensor.data_ptr()
        if not address or tensor.is_conj() or tensor.is_neg():
            return id(tensor)
        layout = _layout_number(tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride())
        return layout << 64 | address  # Half the size of a pair, and there may be 100,000.

    def shards(self, tensor: Any) -> Sequence[Shard] | None:
        if not is_dtensor(tensor) or not tensor.numel():
            return None
        region = _own_region(tensor)
        if region is None:
            return []
        positions = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        if any(placement.is_replicate() and index for placement, index in positions):
            return []
        repeats = tensor.device_mesh.size() < torch.distributed.get_world_size()
        return [Shard(tuple(axis.start for axis in region), tensor.detach().to_local(), repeats)]

    def sample(self, tensor: Any, step: int) -> Array:
        return self.to_host(tensor.detach().flatten()[::step])

    def regions(self, tensor: Any) -> Sequence[Region] | None:
        if not is_dtensor(tensor):
            return None
        region = _own_region(tensor)
        return [] if region is None else [region]

    def to_host(self, tensor: Any) -> Array:
        if not tensor.numel():
            return np.empty(tensor.shape, numpy_dtype(tensor.dtype))
        if not tensor.is_cpu:  # Made contiguous on the device, the host holds only one copy.
            tensor = tensor.detach().contiguous()
        elif type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg()):
            tensor = _alias(tensor)
        return self.tensors.to_host(tensor)

    def staging(self, nbytes: int, tensor: Any) -> Array:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def snapshot(self, copies: Sequence[tuple[Any, Array]]) -> None:
        with torch.no_grad():
            for tensor, array in copies:
                if array.size:
                    # torch would apply a lazy sign on the host, before the copy has arrived.
                    _wrap(array).copy_(tensor.resolve_conj().resolve_neg(), non_blocking=True)

    def restore(self, like: Any, read: Read) -> Any:
        if not is_dtensor(like):
            values = _wrap(read())
            device = "cpu" if like.is_meta else like.device
            layout = torch.contiguous_format if like.is_meta else torch.preserve_format
            new = torch.empty_like(like, dtype=values.dtype, device=device, memory_format=layout)
            return load_into(new, values)
        region = _own_region(like)
        # An empty shard reads an empty region, to learn the dtype that the others get.
        values = _wrap(read(tuple(slice(0, 0) for _ in like.shape) if region is None else region))
        sharded: Any = torch.empty_like(like, dtype=values.dtype, requires_grad=False)
        if region is not None:
            load_into(sharded.to_local(), values)
        return sharded

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank | None:
        # A parameter on meta may yet get memory on a device, and its slots go with it.
        is_host = like.is_cpu or (like.is_meta and type(like) is torch.Tensor)
        if type(like) not in PLAIN or not (is_host and like.is_contiguous()):
            return None
        new = torch.empty_like(like, dtype=torch_dtype(dtype), device="cpu").resize_(shape)
        return Blank(_bytes_of(new), lambda: new)

    def mutability(self, tensor: Any) -> Mutability:
        if isinstance(tensor, torch.ScriptObject):
            return "immutable"
        if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            return "variable"
        is_plain = tensor.is_leaf and not tensor.is_meta and not parts.kind_of(tensor)
        return "writable" if is_plain and 0 not in tensor.stride() else "immutable"

    def fill(self, tensor: Any, read: Read) -> None:
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self.fill(tensor, read)
        if not is_dtensor(tensor):
            target = tensor.detach()
            if 0 in target.stride():  # An expanded buffer holds each value once.
                index = tuple(slice(None if step else 1) for step in target.stride())
                target[index].copy_(_wrap(read())[index])
            else:
                load_into(target, _wrap(read()))
        elif (region := _own_region(tensor)) is not None:
            load_into(tensor.detach().to_local(), _wrap(read(region)))
            torch.autograd.graph.increment_version(tensor)  # Its local part has its own count.
        return None

    def bytes_to_fill(self, tensor: Any) -> Array | None:
        if is_dtensor(tensor) and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
            tensor = tensor.detach().to_local()
        if type(tensor) not in PLAIN or not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        if tensor.is_conj() or tensor.is_neg() or tensor.is_inference() or not tensor.numel():
            return None
        torch.autograd.graph.increment_version(tensor)  # As `copy_` does, for autograd's checks.
        return _bytes_of(tensor)


def _check_subclass(tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise errors.InvalidTypeError("it belongs to a lazy module. Run one batch through it first")
    if is_dtensor(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise errors.InvalidTypeError("it is a partial sum. Redistribute it first")
        if parts.kind_of(local := tensor.detach().to_local()):
            raise errors.InvalidTypeError(
                f"its shards are {type(local).__name__}s, and only dense ones can be saved"
            )
        if not _is_one_box(tensor):
            raise errors.InvalidTypeError(
                f"with placements {tensor.placements}, a rank's shard is not one block of it. "
                "Redistribute it to Shard or Replicate first"
            )
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise errors.InvalidTypeError(
            f"it is a {type(tensor).__name__}, which keeps its values in its own way. "
            "Make an ordinary tensor of it"
        )


def _is_one_box(tensor: Any) -> bool:
    """A strided shard, as FSDP2 over tensor parallelism makes, is one if later ones complete it."""
    placements = tensor.placements
    for index, placement in enumerate(placements):
        later = 1
        for axis in range(index + 1, len(placements)):
            if getattr(placements[axis], "dim", None) == getattr(placement, "dim", -1):
                later *= tensor.device_mesh.size(axis)
        if getattr(placement, "split_factor", later) != later:
            return False
    return True


STATE = TorchState(TENSORS)
