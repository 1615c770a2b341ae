"""Process groups and DDP: "nccl" means the row's engine."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.identity import TwoNames
from polyaccel_torch.redirect.patching import Function, assign, convert_arguments, wrap
from polyaccel_torch.redirect.target import TARGET, is_cuda_name, kind_for, note, place

_widened: WeakSet[dist.ProcessGroup] = WeakSet()
"""The groups that the program asked gloo for, and that have the row's engine too."""


def install() -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    for name, position in (("init_process_group", 0), ("new_group", 2)):
        convert_arguments(c10d, name, backend=_engine_for, device_id=_bound_device)
        _let_gloo_reach_the_device(name, position)
    convert_arguments(c10d, "barrier", device_ids=_real_ids)
    convert_arguments(c10d, "broadcast_object_list", device=place)
    _average_integers()
    for name in (
        "init_process_group",
        "new_group",
        "barrier",
        "broadcast_object_list",
        "all_reduce",
    ):
        assign(dist, name, getattr(c10d, name))
    _patch_questions()
    _patch_ddp()
    _patch_sync_batch_norm()
    TARGET.redirection.when_imported("torch.distributed.device_mesh", _patch_meshes)
    TARGET.redirection.when_imported(
        "torch.distributed.fsdp",
        lambda fsdp: convert_arguments(fsdp.FullyShardedDataParallel, "__init__", device_id=place),
    )


def _engine() -> str:
    row = TARGET.row
    if row.collectives is None or not TARGET.supports("collectives"):
        raise TARGET.redirection.refusal("A process group", "Run the program as one process.")
    return row.collectives


def _engine_for(backend: Any) -> Any:
    if not isinstance(backend, str):
        return backend
    backend = str(backend).lower()
    if "nccl" not in (part.rpartition(":")[2] for part in backend.replace(" ", "").split(",")):
        return backend
    note("redirected", f"nccl to {_engine()}")
    if "cpu:" in backend and not TARGET.row.is_host:
        return _with_host_engine()
    return _engine()


def _with_host_engine() -> str:
    return f"cpu:gloo,{TARGET.row.kind}:{_engine()}"


def _let_gloo_reach_the_device(name: str, position: int) -> None:
    """gloo, like the default backend, carries CUDA's tensors, but no other accelerator's."""

    @wrap(dist.distributed_c10d, name)
    def make_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        asked = args[position] if position < len(args) else kwargs.get("backend")
        is_wide = asked == "gloo" or (asked is None and not dist.is_initialized())
        if not (is_wide and TARGET.redirection.is_program(sys._getframe(2)) and TARGET.count()):
            return original(*args, **kwargs)
        backend = "gloo" if TARGET.row.collectives in ("gloo", None) else _with_host_engine()
        if position < len(args):
            group = original(*args[:position], backend, *args[position + 1 :], **kwargs)
        else:
            group = original(*args, **{**kwargs, "backend": backend})
        if asked == "gloo" != backend and isinstance(
            made := group or dist.group.WORLD, dist.ProcessGroup
        ):
            _widened.add(made)
        return group


def _average_integers() -> None:
    """NCCL averages them, rounding towards zero, and Lightning's logging relies on that."""

    @wrap(dist.distributed_c10d, "all_reduce")
    def all_reduce(
        original: Function,
        tensor: torch.Tensor,
        op: Any = dist.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if tensor.is_floating_point() or tensor.is_complex() or op != dist.ReduceOp.AVG:
            return original(tensor, op=op, group=group, async_op=async_op)
        work = original(tensor, group=group, async_op=async_op)
        if work is not None:
            work.wait()
        tensor.div_(dist.get_world_size(group), rounding_mode="trunc")
        return work


def _bound_device(device: Any) -> Any:
    if not is_cuda_name(device):
        return device
    TARGET.set_current(TARGET.index_of(device))
    return None


def _real_ids(devices: Any) -> Any:
    if not devices:
        return devices
    return None if TARGET.row.is_host else [TARGET.device(each).index for each in devices]


def _patch_questions() -> None:
    is_program = TARGET.redirection.is_program

    @wrap(dist, "is_nccl_available")
    def is_nccl_available(original: Function) -> Any:
        return is_program(sys._getframe(2)) or original()

    @wrap(dist, "get_backend")
    def get_backend(original: Function, group: Any = None) -> Any:
        name = original(group)
        if is_program(sys._getframe(2)) and (group or dist.group.WORLD) in _widened:
            return TwoNames(name, "gloo")
        is_stand_in = is_program(sys._getframe(2)) and name == TARGET.row.collectives
        return TwoNames(name, "nccl") if is_stand_in else name

    @wrap(dist, "monitored_barrier")
    def monitored_barrier(original: Function, group: Any = None, *args: Any, **kwargs: Any) -> None:
        if (group or dist.group.WORLD) not in _widened:
            original(group, *args, **kwargs)
            return
        note("ignored", "monitored_barrier's own timeout")  # torch takes only a group of pure gloo.
        dist.barrier(group)


def _patch_ddp() -> None:
    def real_output(device: Any) -> Any:
        return None if device is None or TARGET.row.is_host else TARGET.device(device).index

    ddp = torch.nn.parallel.DistributedDataParallel
    convert_arguments(ddp, "__init__", device_ids=_real_ids, output_device=real_output)


def _patch_sync_batch_norm() -> None:
    """torch's own refuses the CPU, and takes ops that a device need not have."""

    @wrap(*private.SYNC_NORM_CHECK)
    def check_sync_norms(original: Function, model: Any, module: Any) -> None:
        """It would only refuse the CPU."""

    @wrap(torch.nn.SyncBatchNorm, "forward")
    def forward(original: Function, layer: Any, input: torch.Tensor) -> Any:
        is_shared = layer.training and dist.is_initialized()
        if not is_shared or dist.get_world_size(layer.process_group) < dist.get_world_size():
            return original(layer, input)
        from polyaccel_torch.layouts.batch_norm import Peers, whole_batch_forward

        peers = Peers(dist.get_world_size(), through_host=_engine() == "gloo")
        plain = object.__new__(torch.nn.SyncBatchNorm)  # A subclass's own forward has run already.
        plain.__dict__ = layer.__dict__
        return whole_batch_forward(plain, peers, input)


def _patch_meshes(module: ModuleType) -> None:
    convert_arguments(module, "init_device_mesh", device_type=kind_for)
    convert_arguments(module.DeviceMesh, "__init__", device_type=kind_for)
    if hasattr(dist, "init_device_mesh"):
        assign(dist, "init_device_mesh", module.init_device_mesh)
