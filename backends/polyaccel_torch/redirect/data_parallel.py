"""`nn.DataParallel`. torch's own class runs; its CUDA transport is replaced by plain moves.

The replicas are called one after another, so each sees the part of the batch that it would on
CUDA, and the numbers are the same.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, assign, replace, wrap
from polyaccel_torch.redirect.queries import DeviceScope
from polyaccel_torch.redirect.target import TARGET, note, place


def _scatter(devices: Sequence[Any], sizes: Any, dim: int, tensor: torch.Tensor) -> Any:
    if len(devices) == 1:
        return (tensor.to(devices[0]),)
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    # Views would share one count of in-place changes, which autograd checks.
    return tuple(part.to(device, copy=True) for part, device in zip(parts, devices, strict=False))


def _gather(device: Any, dim: int, *tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(tensor).to(device) for tensor in tensors], dim)


def _copies(tensors: Sequence[torch.Tensor], devices: Sequence[Any], *size: int) -> Any:
    """As on CUDA, the first replica has the originals, so its running statistics are kept."""
    return [
        [tensor.to(device, copy=at > 0) for tensor in tensors] for at, device in enumerate(devices)
    ]


def _broadcast(devices: Sequence[Any], *tensors: torch.Tensor) -> Any:
    # A replica's weights must not be Parameters.
    return tuple(copy.view_as(copy) for copies in _copies(tensors, devices) for copy in copies)


_COMM: dict[str, Function] = {
    "broadcast_coalesced": _copies,
    "broadcast": lambda tensor, devices: tuple(each for (each,) in _copies([tensor], devices)),
    "reduce_add": lambda inputs, destination=None: sum(each.cuda(destination) for each in inputs),
    "scatter": lambda tensor, devices, chunk_sizes=None, dim=0, streams=None: _scatter(
        devices, chunk_sizes, dim, tensor
    ),
    "gather": lambda tensors, dim=0, destination="cuda": _gather(
        {None: "cuda", -1: "cpu"}.get(destination, destination), dim, *tensors
    ),
}


def _apply_in_turn(
    modules: Sequence[Any], inputs: Sequence[Any], kwargs_tup: Any = None, devices: Any = None
) -> list[Any]:
    kind, has_grad = TARGET.row.kind, torch.is_grad_enabled()
    cast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def call(at: int) -> Any:
        args = inputs[at] if isinstance(inputs[at], list | tuple) else (inputs[at],)
        with DeviceScope(devices[at] if devices else None):
            return modules[at](*args, **(kwargs_tup[at] if kwargs_tup else {}))

    def call_elsewhere(at: int) -> Any:
        with torch.set_grad_enabled(has_grad), torch.autocast(kind, *cast):
            return call(at)

    return _Turns(len(modules)).take(call, call_elsewhere)


class _Turns:
    """Makes calls one after another in this thread, so that random draws keep their order.

    CUDA gives each replica a thread, and those with a batch norm of their own wait for each other.
    So when all the calls under way are waiting, the next one starts in a new thread.
    """

    def __init__(self, count: int) -> None:
        self._left = iter(range(count))
        self._results: list[Future[Any]] = [Future() for _ in range(count)]
        self._threads = [threading.current_thread()]
        self._has_ended = threading.Event()

    def take(self, call: Function, call_elsewhere: Function) -> list[Any]:
        threading.Thread(target=self._watch, args=(call_elsewhere,), daemon=True).start()
        try:
            for at in self._left:
                self._results[at].set_result(call(at))
        finally:
            self._has_ended.set()
        return [result.result() for result in self._results]

    def _watch(self, call: Function) -> None:
        while not self._has_ended.wait(0.01):
            if all(map(_is_waiting, self._threads)) and (at := next(self._left, None)) is not None:
                self._threads.append(
                    threading.Thread(target=self._run, args=(call, at), daemon=True)
                )
                self._threads[-1].start()

    def _run(self, call: Function, at: int) -> None:
        try:
            self._results[at].set_result(call(at))
        except BaseException as error:
            traceback.print_exc()  # The others may wait for this one for ever, as on CUDA.
            self._results[at].set_exception(error)


def _is_waiting(thread: threading.Thread) -> bool:
    """On a queue, an event, a barrier or a condition. One that has ended counts too."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is None or frame.f_code is threading.Condition.wait.__code__


def install() -> None:
    parallel = torch.nn.parallel
    module = sys.modules[parallel.DataParallel.__module__]
    moves: dict[str, Function] = {"Scatter": _scatter, "Gather": _gather, "Broadcast": _broadcast}
    for name, apply in moves.items():
        getattr(private.PARALLEL_FUNCTIONS, name).apply = staticmethod(apply)
    for name, function in _COMM.items():
        assign(parallel.comm, name, function)
    for owner in (parallel, module, sys.modules[parallel.parallel_apply.__module__]):
        assign(owner, "parallel_apply", _apply_in_turn)

    def make(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, dim, []
        if not TARGET.count():
            return
        note("redirected", "DataParallel")
        self.device_ids = [TARGET.index_of(each) for each in device_ids or range(TARGET.count())]
        first = self.device_ids[0]
        self.output_device = first if output_device is None else TARGET.index_of(output_device)
        self.src_device_obj = place(first)
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)

    replace(parallel.DataParallel, "__init__", make)

    @wrap(parallel, "data_parallel")
    def data_parallel(
        original: Function,
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        wrapper = parallel.DataParallel(module, device_ids, output_device, dim)
        return wrapper(*args, **(module_kwargs or {}))
