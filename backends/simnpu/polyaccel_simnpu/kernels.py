"""The device's kernels: each runs torch's CPU kernel on aliases of its operands."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import torch

from polyaccel_simnpu.generators import is_on_device
from polyaccel_simnpu.memory import CPU, CPU_KERNEL, SPARSE_KERNEL, Memory
from polyaccel_simnpu.rounding import with_own_rounding

aten = torch.ops.aten
_borrowing = threading.RLock()

# torch builds these from other ops that have no CPU kernel to borrow, or that pin memory.
_COMPOSED = ("aten::copy_", "aten::_to_copy", "aten::convolution", "aten::convolution_backward")
# These only put a sparse tensor together, or take it apart, wherever its parts are.
_SPARSE_STRUCTURE = """
    _coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _values dense_dim indices is_coalesced sparse_dim
    values
"""
# The host wants these arguments in int64. A device without it takes int32.
_INDICES = ("index", "target")
# The operands that a real device also takes from the host.
_HOST_OPERANDS = {
    "aten::copy_": ("self", "src"),
    "aten::_to_copy": ("self",),
    "aten::index": ("indices",),
    "aten::_index_put_impl_": ("indices",),
}


def overload_of(name: str) -> Any:
    """The op called `name`, such as "aten::add.Tensor"."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


class _Call:
    """One call of an op: takes its operands to the host, and its results back."""

    def __init__(self, op: Any, memory: Memory) -> None:
        self.op = op
        self.memory = memory
        self.operands: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lower(self, value: Any, least_refused: float) -> Any:
        if isinstance(value, torch.Tensor):
            host = value
            if self.memory.holds(value):
                host = self.memory.alias(value)
            elif value.dim() >= least_refused:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {self.memory.device} and {value.device}! (in {self.op})"
                )
            self.operands.append((value, host))
            return host
        if isinstance(value, list | tuple):
            return [self.lower(item, least_refused) for item in value]
        if isinstance(value, torch.device) and value.type == self.memory.device.type:
            if value.index:
                raise RuntimeError(f"Invalid device {value}: there is only {self.memory.device}.")
            return CPU
        return value

    def lift(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            for operand, host in self.operands:
                if host is value:
                    return operand
            if value.dtype is torch.float64 and self._is_widened_by_scalar():
                warnings.warn(
                    f"{self.memory.device.type} has no float64, so {self.op} with a float64 scalar "
                    "from the host gives float32.",
                    stacklevel=4,
                )
                value = value.float()
            return self.memory.adopt(value)
        if isinstance(value, list | tuple):
            return type(value)(self.lift(item) for item in value)
        return value

    def _is_widened_by_scalar(self) -> bool:
        """A chip takes a host scalar as a plain number, whatever its dtype."""
        lacks = "float64" in self.memory.settings.lacks and torch.Tag.pointwise in self.op.tags
        return lacks and any(
            operand is host and host.dtype is torch.float64 for operand, host in self.operands
        )

    def follow_resizes(self) -> None:
        for operand, host in self.operands:
            if operand is not host and (operand.is_sparse or _layout(operand) != _layout(host)):
                self.memory.follow(operand, host)


def _least_refused(schema: Any, argument: Any) -> float:
    """The fewest dimensions at which a host tensor is refused as this argument."""
    if argument.name in _HOST_OPERANDS.get(schema.name, ()):
        return math.inf
    # A host scalar can be read, but not written.
    return 0 if argument.alias_info and argument.alias_info.is_write else 1


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _with_generator(op: Any, default: torch.Generator, /, *args: Any, **kwargs: Any) -> Any:
    """Run a random op on the generator that it was given, or else on the device's."""
    for given in (*args, *kwargs.values()):
        if isinstance(given, torch.Generator):
            if not is_on_device(given):
                raise RuntimeError(
                    f"Expected a '{default.device.type}' device type for generator but found 'cpu'"
                )
            return op(*args, **kwargs)
    if "generator" in [argument.name for argument in op._schema.arguments[len(args) :]]:
        return op(*args, **{**kwargs, "generator": default})
    # Some ops, such as dropout, can only draw from the host's generator.
    with _borrowing:
        saved = torch.get_rng_state()
        torch.set_rng_state(default.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            default.set_state(torch.get_rng_state())
            torch.set_rng_state(saved)


def _kernel(op: Any, compute: Callable[..., Any], memory: Memory) -> Callable[..., Any]:
    """A kernel for the device, from `compute`, which does the op's work on host tensors."""
    schema = op._schema
    limits = {argument.name: _least_refused(schema, argument) for argument in schema.arguments}
    tensor_slots = [i for i, one in enumerate(schema.arguments) if str(one.type) == "Tensor"]
    leaves_unset = "empty" in schema.name or "resize" in schema.name
    is_transfer = schema.name == "aten::_to_copy"

    def run(*args: Any, **kwargs: Any) -> Any:
        call = _Call(op, memory)
        host_args = [*map(call.lower, args, limits.values())]
        host_kwargs = {name: call.lower(value, limits[name]) for name, value in kwargs.items()}
        if "int64" in memory.settings.lacks:
            named = zip(limits, host_args, strict=False)
            host_args = [_as_index(value) if name in _INDICES else value for name, value in named]
        # `x % 2` arrives as the op for two tensors, with a number for one of them.
        has_number = any(isinstance(v, Number) for i, v in enumerate(args) if i in tensor_slots)
        try:
            result = (op.overloadpacket if has_number else compute)(*host_args, **host_kwargs)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(f"{memory.device.type} out of memory. {error}") from None
        if "int64" in memory.settings.lacks and not leaves_unset:
            _check_32_bits(result, memory.device)
        if schema.is_mutable:
            call.follow_resizes()
        leaves = is_transfer and kwargs.get("device", memory.device).type != memory.device.type
        return result if leaves else call.lift(result)

    return run


def _check_32_bits(result: Any, device: torch.device) -> None:
    """torch needs int64 tensors itself, so a chip without int64 keeps them in 32 bits.

    A real one drops the other bits in silence.
    """
    is_long = getattr(result, "dtype", None) is torch.int64 and not result.is_sparse
    if is_long and not result.is_meta and not torch.equal(result, result.int().long()):
        raise OverflowError(f"{device.type} has no int64, and a value does not fit in 32 bits.")


def _as_index(value: Any) -> Any:
    return value.long() if getattr(value, "dtype", None) is torch.int32 else value


def _no_kernel(op: Any, kind: str, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"Could not run '{op.name()}' with arguments from the '{kind}' backend: it has no kernel."
    )


def _is_composite(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def _ops_with_kernels(key: str, *others: str) -> list[Any]:
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key(key), *others}
    return [overload_of(n) for n in names if n.startswith("aten::") and not _is_composite(n)]


def overloads_of(names: frozenset[str]) -> set[Any]:
    """Every overload of the named ops, and of their in-place forms."""
    ops: set[Any] = set()
    for name in names:
        found = {
            full
            for full in torch._C._dispatch_get_all_op_names()
            if full.partition(".")[0] in (f"aten::{name}", f"aten::{name}_")
            and not _is_composite(full)
        }
        if not found:
            raise ValueError(
                f"SIMNPU_MISSING_OPS names {name!r}, which is no op of torch.ops.aten with a "
                "kernel of its own. Name one such as roll, cumsum or native_layer_norm."
            )
        ops.update(map(overload_of, found))
    return ops


def register_kernels(
    memory: Memory, generator: torch.Generator, missing: set[Any]
) -> torch.library.Library:
    """Register every kernel. They last for as long as the returned library is kept."""
    library = torch.library.Library("aten", "IMPL")
    for op in {*_ops_with_kernels("CPU", *_COMPOSED), *missing}:
        if op in missing:
            kernel: Callable[..., Any] = partial(_no_kernel, op, memory.device.type)
        elif op.is_view or op._schema.name in ("aten::set_", "aten::is_set_to"):
            # These never touch the values, and their results must share the device's storage.
            kernel = partial(op.redispatch, CPU_KERNEL)
        elif op is aten.histc.default:  # Unlike the host's, a device's takes integers.
            kernel = _kernel(op, lambda x, *a, **k: aten.histc(x.double(), *a, **k).to(x), memory)
        elif torch.Tag.nondeterministic_seeded in op.tags:
            kernel = _kernel(op, partial(_with_generator, op, generator), memory)
        else:
            kernel = _kernel(op, with_own_rounding(op, memory.settings), memory)
        library.impl(op, kernel, "PrivateUse1")
    for op in _ops_with_kernels("SparseCPU", "aten::_to_copy"):
        if op.overloadpacket.__name__ in _SPARSE_STRUCTURE.split():
            kernel = partial(op.redispatch, SPARSE_KERNEL)
        else:
            kernel = _kernel(op, op, memory)
        library.impl(op, kernel, "SparsePrivateUse1")
    return library
