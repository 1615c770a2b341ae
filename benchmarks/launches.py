"""What a step asks of an accelerator's host, measured on the CPU: its time, and its launches."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

import polyaccel as pa
from polyaccel.devices import selection
from polyaccel_torch import gradients
from polyaccel_torch.fused import triton_clip

# These only allocate, or mark a range for the profiler.
_NO_KERNEL = ("empty", "new_empty", "_record_function", "lift_fresh")


class _Counter(TorchDispatchMode):
    """Counts operations that run a kernel or wait. A multi-tensor one counts once."""

    def __init__(self, unfused: tuple[str, ...]) -> None:
        super().__init__()
        self.unfused = unfused
        self.launches = self.waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name.startswith("_local_scalar_dense"):
            self.waits += 1
        elif name in self.unfused:
            self.launches += len(args[0])
        elif not (func.is_view or name.startswith(_NO_KERNEL)):
            self.launches += 1
        return func(*args, **(kwargs or {}))


def count(call: Callable[[], Any], unfused: tuple[str, ...] = ()) -> _Counter:
    """`unfused` names the multi-tensor operations that the device runs one tensor at a time."""
    with _Counter(unfused) as counter:
        call()
    return counter


@contextlib.contextmanager
def as_accelerator(**fields: Any) -> Iterator[None]:
    """Send the CPU's tensors down an accelerator's paths, with these fields in the row."""
    backend = pa.set_backend("torch", "cpu")
    row = dataclasses.replace(backend.row, is_host=False, **fields)
    with (
        mock.patch.object(selection, "_current", dataclasses.replace(backend, row=row)),
        mock.patch.object(gradients, "_IS_CPU", lambda _: False),
        mock.patch("polyaccel.registry.table.get_row", lambda *_: row),
    ):
        yield


@contextlib.contextmanager
def triton_without_kernels() -> Iterator[list[object]]:
    """Run all of the Triton path but its kernels, whose grids are listed instead."""
    launched: list[object] = []

    class Kernel:
        def __getitem__(self, grid: object) -> Callable[..., None]:
            return lambda *_, **__: launched.append(grid)

    kernels = SimpleNamespace(DTYPES=defaultdict(int), sum_squares=Kernel(), clip=Kernel())
    stubs = {"_kernels": lambda: kernels, "_is_installed": lambda: True}
    with mock.patch.multiple(triton_clip, _is_trusted=lambda *_: True, **stubs):
        yield launched
