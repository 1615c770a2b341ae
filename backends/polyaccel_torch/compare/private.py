"""The private names of torch's that compare uses."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

schema = attrgetter("_schema")
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
node_number = methodcaller("_sequence_nr")
is_zero_tensor = torch.Tensor._is_zerotensor
MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
COMPILED_CALL = "compile_wrapper"
_TRACERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process."""
    return counters["stats"]["unique_graphs"]


def is_tracing() -> bool:
    """Whether ops run on fake tensors or are being recorded, as when a DTensor works out shapes."""
    return any(map(torch._C._get_dispatch_mode, _TRACERS))


def is_composite(op: Any, kind: str) -> bool:
    """Whether torch builds the op from others on that kind of device."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    key = torch._C._dispatch_key_for_device(kind)
    return bool(has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), key))


def run_composite(op: Any, args: Any, kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@contextmanager
def honouring_sign_bits() -> Iterator[None]:
    """Beneath a dispatch mode, ops ignore that a tensor is a conjugated or negated view."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def op_infos() -> list[Any]:
    """torch's descriptions of its ops, with sample inputs. They need `expecttest` to import."""
    # The import forbids the process to set flags such as cudnn.benchmark. This block undoes that.
    with torch.backends.__allow_nonbracketed_mutation():
        module = importlib.import_module("torch.testing._internal.common_methods_invocations")
    return list(module.op_db)
