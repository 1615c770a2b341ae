"""Running named ops on the host, in place of a device's own kernels. No other op is touched."""

from __future__ import annotations

import difflib
import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import torch

from polyaccel.plugin import errors
from polyaccel_torch.host_ops import private
from polyaccel_torch.private import tree_map_only

_HOST = torch.device("cpu")
_FORMS = ("", "_", "_backward", "_backward_data")
# Tensors get to the host and back with these.
_TRANSPORT = ("copy", "empty", "empty_like", "empty_strided", "resize", "set")
# Batch norm writes to these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")

calls: Counter[str] = Counter()
"""How often each op has run on the host in this process."""

# A kernel lasts for as long as its library is kept.
_installed: dict[tuple[Any, str], torch.library.Library] = {}


def install(kind: str, names: Iterable[str]) -> None:
    """From now on, run these ops on the host whenever their operands are on a `kind` device."""
    for op in find_overloads(names):
        if (op, kind) not in _installed:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                _installed[op, kind] = _register(op, kind)


def find_overloads(names: Iterable[str]) -> list[Any]:
    """Every overload of the named ops, of their in-place forms and of their backward ops."""
    known = defaultdict(list)
    for full_name in private.op_names():
        packet, _, overload = full_name.partition(".")
        known[packet.removeprefix("aten::")].append((packet, overload or "default"))
    found = []
    for typed in sorted(names):
        name = typed.removeprefix("torch.ops.").removeprefix("torch.").removeprefix("aten")
        name = name.lstrip(".:").partition(".")[0]
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            raise errors.InvalidValueError(
                f"torch has no op called {typed!r}. {f'Did you mean {near[0]!r}? ' if near else ''}"
                "POLYACCEL_HOST_OPS and a row's host_ops take the names in torch.ops.aten."
            )
        base = name if name.endswith("__") else name.removesuffix("_")
        ops = [_overload(*entry) for form in _FORMS for entry in known.get(base + form, ())]
        if base in _TRANSPORT or any(op.is_view for op in ops):
            raise errors.InvalidValueError(
                f"{typed!r} cannot run on the host: it only makes, views or fills the device's own "
                "memory. Take it out of POLYACCEL_HOST_OPS, or of the row's host_ops."
            )
        found += ops
    return found


def _overload(packet: str, overload: str) -> Any:
    namespace, _, name = packet.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def _register(op: Any, kind: str) -> torch.library.Library:
    library = torch.library.Library(op.namespace, "IMPL")
    key, on_host = private.key_for_device(kind), _host_kernel(op, kind)
    name, autograd_key = op.name(), f"Autograd{key}"
    # These are taken apart, or given a vendor's own gradient, before any device kernel is reached.
    is_composite = private.has_kernel(name, "CompositeImplicitAutograd")
    if is_composite or private.has_kernel(name, autograd_key):
        library.impl(op, on_host, autograd_key, allow_override=True)
    if is_composite or private.has_kernel(name, "BackendSelect"):
        library.impl(op, on_host, key, allow_override=True)
        return library
    device_key = getattr(private.DispatchKey, key)

    # This key comes just before the device's own, so it also wins over a kernel added later.
    def choose(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(private.DispatchKey.BackendSelect)
        if keys.highestPriorityTypeId() == device_key:
            return on_host(*args, **kwargs)
        return op.redispatch(keys, *_numbers_as_tensors(op, args), **kwargs)

    library.impl(op, choose, "BackendSelect", with_keyset=True)
    return library


def _numbers_as_tensors(op: Any, args: Any) -> list[Any]:
    """`x % 2` reaches a kernel as the op for two tensors, which then refuses the bare number."""
    values = list(args)
    for index, (argument, number) in enumerate(
        zip(private.schema(op).arguments, args, strict=False)
    ):
        if isinstance(number, Number) and isinstance(argument.type, torch.TensorType):
            other: Any = next((one for one in args if isinstance(one, torch.Tensor)), number)
            exact = torch.tensor(number, dtype=_dtype_of(number), device=_HOST)
            wanted = torch.result_type(other, number)  # type: ignore[call-overload]
            values[index] = exact if torch.result_type(other, exact) is wanted else exact.to(wanted)
    return values


def _dtype_of(number: object) -> torch.dtype | None:
    return {float: torch.float64, complex: torch.complex128}.get(type(number))


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `Tensor.to`, which may itself be among the ops that run on the host."""
    return torch.empty_like(tensor, device=device).copy_(tensor)


def _host_generator(generator: torch.Generator) -> torch.Generator:
    """A host generator that is seeded by a device's, which moves on."""
    digest = hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
    generator.manual_seed(int.from_bytes(digest[:7]))
    return torch.Generator(_HOST).manual_seed(int.from_bytes(digest[7:14]))


def _host_kernel(op: Any, kind: str) -> Callable[..., Any]:
    """The op, between copies to the host and back. Above autograd, gradients flow through it."""
    arguments = private.schema(op).arguments
    names = [argument.name for argument in arguments]
    written = [one.name for one in arguments if one.is_write or one.name in _STATISTICS]

    def on_host(*args: Any, **kwargs: Any) -> Any:
        calls[op.overloadpacket.__name__] += 1
        copies: dict[int, torch.Tensor] = {}
        originals: dict[int, torch.Tensor] = {}

        def lower(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                return _host_generator(value)
            if isinstance(value, torch.device):
                return _HOST
            if value.device.type == kind and id(value) not in copies:
                copies[id(value)] = copy = _copy_to(value, _HOST)
                originals[id(copy)] = value
            return copies.get(id(value), value)

        def write_back(tensor: torch.Tensor) -> None:
            if (copy := copies.get(id(tensor))) is not None:
                (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)

        def lift(result: torch.Tensor) -> torch.Tensor:
            return originals[id(result)] if id(result) in originals else _copy_to(result, home)

        lowered = (torch.Tensor, torch.device, torch.Generator)
        host_args, host_kwargs = tree_map_only(lowered, lower, (args, kwargs))
        result = op(*_numbers_as_tensors(op, host_args), **host_kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        tree_map_only(torch.Tensor, write_back, [given.get(name) for name in written])
        devices = [given.get("device"), *(tensor.device for tensor in originals.values())]
        home = next((device for device in devices if device is not None), torch.device(kind))
        return tree_map_only(torch.Tensor, lift, result)

    return on_host
