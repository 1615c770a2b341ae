"""The device's collectives: gloo underneath, but for device tensors only, as NCCL and HCCL are."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from polyaccel_simnpu.memory import Memory
from polyaccel_simnpu.pinning import serve_pinned_allocations

# Each method of a process group, with gloo's name for it.
_COLLECTIVES = {
    **{
        name: name
        for name in (
            *("_allgather_base", "_reduce_scatter_base", "allgather", "allreduce"),
            *("allreduce_coalesced", "alltoall_base", "broadcast", "gather", "recv", "reduce"),
            *("reduce_scatter", "scatter", "send"),
        )
    },
    "all_to_all_single": "alltoall_base",
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
}
# DTensor's collectives reach a Python group only through these, which take lists of tensors.
_COALESCED = {
    "allgather_into_tensor_coalesced": "_allgather_base",
    "reduce_scatter_tensor_coalesced": "_reduce_scatter_base",
}


def _finished(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future)


def register_collectives(name: str, memory: Memory) -> None:
    """Make `name` a backend of `torch.distributed`."""

    def on_host(group: Any, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [on_host(group, item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if not memory.holds(value):
            # A group written in Python also stands in for the gloo of "cpu:gloo,simnpu:simccl".
            if "cpu:gloo" in dist.get_backend_config(group):
                return value
            raise RuntimeError(f"No backend type associated with device type {value.device.type}")
        if not value.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        return memory.alias(value)

    class Group(dist.ProcessGroup):
        def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
            super().__init__(rank, size)  # type: ignore[call-arg]
            self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
            serve_pinned_allocations()

        def getBackendName(self) -> str:
            return name

        # torch keeps a group's name in its C++ backends, of which this group has none.
        def setGroupName(self, group_name: str) -> None:
            self._name = group_name

        def getGroupName(self) -> str:
            return self._name

        def set_timeout(self, timeout: timedelta) -> None:
            self.gloo.set_timeout(timeout)

        def barrier(self, *args: Any, **kwargs: Any) -> Any:
            self.gloo.barrier().wait()
            return _finished([])

        def alltoall(self, outputs: Any, inputs: Any, *options: Any) -> Any:
            """gloo exchanges one buffer, so the tensors are joined."""
            targets, sources = on_host(self, outputs), on_host(self, inputs)
            sizes = [[tensor.numel() for tensor in side] for side in (targets, sources)]
            sent = torch.cat([tensor.view(-1) for tensor in sources])
            received = sent.new_empty(sum(sizes[0]))
            self.gloo.alltoall_base(received, sent, *sizes, *options).wait()
            for target, part in zip(targets, received.split(sizes[0]), strict=True):
                target.view(-1).copy_(part)
            return _finished(outputs)

        @property
        def _device_types(self) -> list[torch.device]:
            # While it makes a group, torch 2.16 takes any device for a C++ backend to record.
            is_made = self in dist.distributed_c10d._world.pg_map
            return [torch.device(memory.device.type)] if is_made else []

    def collective(in_gloo: str) -> Callable[..., Any]:
        def run(self: Group, *args: Any, **kwargs: Any) -> Any:
            operands = on_host(self, args)
            if in_gloo in _COALESCED.values():  # Unlike NCCL, gloo minds these buffers' shapes.
                operands[:2] = [tensor.view(-1) for tensor in operands[:2]]
            work = getattr(self.gloo, in_gloo)(*operands, **kwargs)
            if in_gloo in ("send", "recv"):  # Two ranks may each start by sending.
                return work
            work.wait()
            return _finished(args[0])

        return run

    def coalesced(in_gloo: str) -> Callable[..., Any]:
        def run(self: Group, outputs: Any, inputs: Any, *options: Any) -> Any:
            for pair in zip(outputs, inputs, strict=True):
                getattr(self.gloo, in_gloo)(*on_host(self, pair), *options).wait()
            return _finished(outputs)

        return run

    for method, in_gloo in _COALESCED.items():
        setattr(Group, method, coalesced(in_gloo))
    for method, in_gloo in _COLLECTIVES.items():
        setattr(Group, method, collective(in_gloo))
    dist.Backend.register_backend(name, Group, devices=[memory.device.type])
