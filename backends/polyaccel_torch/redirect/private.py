"""The private names of torch and CPython that the redirect rests on."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device

from polyaccel.plugin import errors

_torch: Any = torch

DeviceContext = _torch.utils._device.DeviceContext
default_device_factories = _torch.utils._device._device_constructors
find_script_builtin = _torch.jit._builtins._find_builtin
register_script_builtin = _torch.jit._builtins._register_builtin
all_schemas = _torch._C._jit_get_all_schemas
LAZY_PARAMETER_METHODS = _torch.nn.parameter.UninitializedTensorMixin._allowed_methods
PICKLERS = vars(ForkingPickler)["_extra_reducers"]

# What is patched, as (owner, name).
PARSE_TO = _torch._C._nn, "_parse_to"
CUDA_STARTED = torch.cuda, "_initialized"
LAZY_INIT = torch.cuda, "_lazy_init"
AUTOCAST_CAST = torch.amp.autocast_mode, "_cast"
USE_MATH_ATTENTION = _torch._C, "_set_sdp_use_math"
RESTORE_LOCATION = torch.serialization, "_get_restore_location"
REBUILD_TENSOR = _torch._utils, "_rebuild_tensor"
SCRIPT_LOCATION = _torch.jit._serialization, "validate_map_location"
STORAGE_BASE = _torch.storage._StorageBase
SHARE_STORAGE = "_share_fd_cpu_", "_share_filename_cpu_"  # UntypedStorage's
SYNC_NORM_CHECK = torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
PARALLEL_FUNCTIONS = _torch.nn.parallel._functions
OLD_FORMAT_LOAD = torch.serialization, "_legacy_load"
KERNELIZE = "_kernels_kernelize"  # transformers'
INDUCTOR = "torch._inductor"
DYNAMO_INTERPRETER = "torch._dynamo.symbolic_convert"

_IMMUTABLE = 1 << 8
_NEW_SLOT = 65


def constant_when_compiled(function: Callable[..., Any]) -> None:
    """As `torch.compiler.assume_constant_result`, which would take a second to import dynamo."""
    vars(function)["_dynamo_marked_constant"] = True


def never_compiled_alone(function: Callable[..., Any]) -> None:
    """After a graph break dynamo leaves this function, and all that it calls, to Python."""
    frames = _torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def answer_while_tracing(module: Any, answer: Callable[[Any, Any, str], Any]) -> None:
    """Have dynamo ask `answer(frame, owner, name)` for attributes, which it reads by itself.

    A tensor is given as its device. An answer is a constant, a function that gives one, or None
    for dynamo's own.
    """
    from torch._dynamo import variables

    constant: Any = variables.ConstantVariable.create
    load = module.InstructionTranslatorBase._load_attr

    def load_attribute(tracer: Any, name: str) -> None:
        owner = tracer.stack[-1]
        load(tracer, name)
        if name not in ("is_cuda", "type", "is_available", "device_count"):
            return
        if isinstance(owner, variables.TensorVariable):
            found = answer(tracer, owner.device, name) if name == "is_cuda" else None
        else:
            found = owner.is_python_constant() or None
            found = found and answer(tracer, owner.as_python_constant(), name)
        if callable(found):
            tracer.stack[-1] = variables.LambdaVariable(lambda: constant(found()))
        elif found is not None:
            tracer.stack[-1] = constant(found)

    module.InstructionTranslatorBase._load_attr = load_attribute


def untyped(storage: Any) -> Any:
    """A typed storage's bytes, without the warning that the public call gives."""
    return storage._untyped_storage


@contextmanager
def unlocked(cls: type) -> Iterator[None]:
    """Let attributes be set on a class that is written in C.

    `torch.device` can be neither subclassed nor replaced without breaking `isinstance`,
    TorchScript and pickles, so it is changed in place.
    """
    # In every CPython 3, nineteen fields of a pointer's size come before a type's flags.
    offset = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(id(cls) + offset)
    if cls.__flags__ != flags.value:  # In this order: the look-up may itself set a flag.
        raise errors.UnsupportedError("The redirect needs CPython. Use `polyaccel migrate`.")
    was_locked = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        yield
    finally:
        flags.value |= was_locked


def constructor_of(cls: type) -> Callable[[type, tuple[Any, ...], dict[str, Any]], Any]:
    """A C class's own constructor. Its `__new__` would call whatever has replaced that."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cls, _NEW_SLOT)
    return ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)(address)
