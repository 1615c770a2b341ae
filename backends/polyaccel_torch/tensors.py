"""torch's tensors: recognising, converting and moving them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from polyaccel.plugin import Array, DType, Node, Placement, Tensors, dtype_by_name, errors
from polyaccel.plugin.tensors import Shortcuts
from polyaccel_torch import private, upload
from polyaccel_torch.host_scope import host_scope
from polyaccel_torch.modules import call_own_to, move_model, move_optimizer
from polyaccel_torch.narrowing import narrow, narrow_data, narrowed_dtype
from polyaccel_torch.stored import HostParameter, HostTensor

PLAIN = (torch.Tensor, torch.nn.Parameter, HostParameter, HostTensor)
_DLPACK_KINDS = ("cuda", "cpu")
_DLPACK_ALIGNMENT = 64
_WHOLE_BYTES = (torch.bool, torch.int8, torch.uint8)


@cache
def numpy_dtype(native: torch.dtype) -> DType | None:
    """The neutral dtype for one of torch's; None for the quantized and the packed ones."""
    if native.itemsize == 1 and not native.is_floating_point and native not in _WHOLE_BYTES:
        return None
    name = str(native).removeprefix("torch.")
    try:
        return dtype_by_name(name)
    except errors.InvalidValueError:
        return None


@cache
def torch_dtype(dtype: DType) -> torch.dtype | None:
    native = getattr(torch, dtype.name, None)
    return native if isinstance(native, torch.dtype) and numpy_dtype(native) is not None else None


@cache
def _carrier(dtype: DType) -> DType:
    """bf16 and fp8 cross between torch and NumPy only as integers of the same size."""
    # By name, since `ulonglong` equals uint64, and yet torch refuses it.
    return np.dtype(dtype.name if dtype.type.__module__ == "numpy" else f"i{dtype.itemsize}")


def _as_array(tensor: torch.Tensor, dtype: DType) -> Array:
    if dtype.type.__module__ == "numpy":
        return tensor.numpy()
    return tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(dtype)


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor over the memory of a writable array of a dtype that torch has."""
    carrier, native = _carrier(array.dtype), torch_dtype(array.dtype)
    tensor = torch.from_numpy(array if array.dtype is carrier else array.view(carrier))
    return tensor if native is None or native is tensor.dtype else tensor.view(native)


def _can_wrap(array: Array) -> bool:
    return (
        array.flags.writeable
        and array.flags.aligned
        and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    )


def _fitted(tensor: torch.Tensor, to: Placement) -> torch.Tensor:
    """The tensor, where it is, in a dtype that the device has."""
    if not to.lacks or tensor.device == to.device:
        return tensor
    index = to.device.index or 0
    if to.dtype is not None and tensor.is_floating_point():
        is_held = narrowed_dtype(tensor.dtype, to.row, index) is tensor.dtype
        return tensor if is_held else tensor.to(torch_dtype(to.dtype))
    # A result of run_on_host has had its float64 arithmetic.
    return (narrow if to.keep_graph else narrow_data)(tensor, to.row, index)


def _placed(tensor: torch.Tensor, to: Placement, copy: bool = False) -> torch.Tensor:
    dtype = torch_dtype(to.dtype) if to.dtype is not None and tensor.is_floating_point() else None
    fitted = _fitted(tensor, to)
    if copy:
        return fitted.to(to.device, dtype, to.non_blocking, copy=True)
    return fitted.to(to.device, dtype, to.non_blocking)  # A quantised weight's takes no `copy`.


def _upload_what_fits(tensors: Sequence[torch.Tensor], to: Placement) -> list[torch.Tensor]:
    index = to.device.index or 0
    fitting = [one for one in tensors if narrowed_dtype(one.dtype, to.row, index) is one.dtype]
    sent = dict(zip(map(id, fitting), upload.upload(fitting, to.device), strict=True))
    return [sent.get(id(tensor), tensor) for tensor in tensors]


def _wait_for(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _split_packed(packed: PackedSequence) -> Node:
    # torch requires `batch_sizes` to stay a CPU tensor, so it is not a leaf.
    names = ("data", "sorted_indices", "unsorted_indices")
    return Node(
        names,
        [getattr(packed, name) for name in names],
        lambda new: tuple.__new__(type(packed), (new[0], packed.batch_sizes, new[1], new[2])),
    )


def _split_registered(value: Any) -> Node:
    definition = private.PYTREE_NODES[type(value)]
    children, context = definition.flatten_fn(value)
    keys: Any = range(len(children))
    if definition.flatten_with_keys_fn is not None:
        entries = [entry for entry, _ in definition.flatten_with_keys_fn(value)[0]]
        keys = [getattr(e, "name", getattr(e, "key", i)) for i, e in enumerate(entries)]
    return Node(keys, children, lambda new: definition.unflatten_fn(new, context))


class TorchTensors(Tensors):
    def is_tensor(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def is_module(self, cls: type) -> bool:
        return issubclass(cls, torch.nn.Module | torch.optim.Optimizer)

    def splitter(self, cls: type) -> Callable[[Any], Node] | None:
        if issubclass(cls, PackedSequence):
            return _split_packed
        if cls is torch.Size:  # Its registration turns it into a tuple.
            return lambda size: Node(range(len(size)), size, torch.Size)
        # The core opens the standard containers itself, and keeps their attributes.
        if cls in private.PYTREE_NODES and cls.__module__ not in ("builtins", "collections"):
            return _split_registered
        return None

    def dtype_of(self, tensor: Any) -> DType | None:
        return numpy_dtype(tensor.dtype)

    def parse_dtype(self, dtype: object) -> DType | None:
        return numpy_dtype(dtype) if isinstance(dtype, torch.dtype) else None

    def default_float(self) -> DType:
        return dtype_by_name(str(torch.get_default_dtype()).removeprefix("torch."))

    def storable(self, dtype: DType) -> DType | None:
        return None if torch_dtype(dtype) is None else dtype

    def device_of(self, tensor: Any) -> tuple[str, int]:
        device = tensor.device
        return device.type, device.index or 0

    def is_traced(self, tensor: Any) -> bool:
        return torch.compiler.is_compiling()

    def to_host(self, tensor: Any) -> Array:
        dtype = numpy_dtype(tensor.dtype)
        if dtype is None or tensor.is_meta or tensor.is_nested:
            what = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.dtype
            raise errors.ConversionError(
                f"A {what} tensor has no NumPy form. Make an ordinary dense tensor of it first."
            )
        if type(tensor) is not torch.Tensor and hasattr(tensor, "full_tensor"):
            raise errors.ConversionError(
                "A DTensor is spread over the ranks. Call its full_tensor() on every rank, or "
                "its to_local() for this rank's shard."
            )
        if type(tensor) in PLAIN and tensor.layout is torch.strided and _carrier(dtype) is dtype:
            array: Array = tensor.numpy(force=True)  # The steps below, in one call.
            return array
        host = tensor.detach().cpu()
        if host.layout is not torch.strided:
            host = host.to_dense()
        return _as_array(host.resolve_conj().resolve_neg(), dtype)

    def view(self, tensor: Any) -> Array | None:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided
        return self.to_host(tensor) if is_plain and not tensor.is_conj() | tensor.is_neg() else None

    def from_host(self, array: Array, device: Any) -> Any:
        if device.type == "cpu" or not _can_wrap(array):
            array = np.array(array, order="C")
        return as_tensor(array).to(device)

    def share(self, array: Array, device: Any) -> Any | None:
        return as_tensor(array) if _can_wrap(array) else None

    def lend(self, tensor: Any, dtype: DType) -> Any | None:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if type(tensor) not in PLAIN or not is_dense:
            return None
        if tensor.device.type not in _DLPACK_KINDS:
            return None
        # torch exports only from its current GPU, and the borrower may know no other.
        if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
            return None
        lent = tensor.detach().resolve_conj().resolve_neg().to(torch_dtype(dtype)).contiguous()
        if lent.data_ptr() % _DLPACK_ALIGNMENT:
            lent = lent.clone()
        _wait_for(lent)
        return lent

    def copy_lent(self, lent: Any, device: Any) -> Any | None:
        if device.type not in _DLPACK_KINDS:
            return None
        borrowed = torch.utils.dlpack.from_dlpack(lent)
        copied = borrowed.to(device, copy=True)
        _wait_for(copied)
        return copied

    def shortcuts(self, to: Placement) -> Shortcuts:
        if to.row.is_host:
            return Shortcuts(attrgetter("is_cpu"))
        device = to.device
        send = (
            partial(_upload_what_fits, to=to) if to.lacks else partial(upload.upload, device=device)
        )
        can_stage = to.non_blocking and to.row.supports("pinned_memory", device.index or 0)
        return Shortcuts(lambda tensor: tensor.device == device, send if can_stage else None)

    def move(self, tensor: Any, to: Placement) -> Any:
        if to.dtype is None and to.copy is None and type(tensor) is torch.Tensor and not to.lacks:
            return tensor.to(to.device, None, to.non_blocking)
        is_cast = to.dtype is not None and tensor.dtype.is_floating_point
        dtype = torch_dtype(to.dtype) if is_cast else tensor.dtype
        if tensor.device == to.device and dtype is tensor.dtype and not to.copy:
            return tensor
        to.allow_copy(f"turn {tensor.dtype} on {tensor.device} into {dtype} on {to.device}")
        moved = _placed(tensor, to, copy=bool(to.copy))
        if to.keep_graph or not isinstance(tensor, torch.nn.Parameter):
            return moved
        parameter = private.make_subclass(type(tensor), moved.detach(), tensor.requires_grad)
        vars(parameter).update(vars(tensor))
        if tensor.grad is not None:
            parameter.grad = _placed(tensor.grad, to, copy=True)
        return parameter

    def move_module(self, module: Any, to: Placement) -> None:
        move = move_model if isinstance(module, torch.nn.Module) else move_optimizer
        move(module, to.device, lambda tensor: _placed(tensor, replace(to, non_blocking=False)))

    host_scope = staticmethod(host_scope)

    def move_other(self, value: Any, to: Placement) -> Any:
        if to.dtype is None and not to.lacks:
            return value.to(to.device)
        dtype = None if to.dtype is None else torch_dtype(to.dtype)
        return call_own_to(value, to.device, dtype, lambda tensor: _fitted(tensor, to))


TENSORS = TorchTensors()
