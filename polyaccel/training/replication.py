"""A whole copy of one model on each rank."""

from __future__ import annotations

from typing import Any, TypeVar

from polyaccel.base.log import warn_once
from polyaccel.devices.seeding import split_noise_by_rank
from polyaccel.devices.selection import Backend, current, get_backend
from polyaccel.distributed.collectives import broadcast
from polyaccel.distributed.join import active_group
from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.job.calls import public_call
from polyaccel.job.group import get_world_size
from polyaccel.job.layout import CHOICE, VARIABLE
from polyaccel.plugin.layouts import Options
from polyaccel.plugin.parallel import GlobalArrays
from polyaccel.registry.dispatch import framework_of, owner_of
from polyaccel.tensors.placement import to_device
from polyaccel.training.layouts import agree_on_setup
from polyaccel.training.models import device_ids_for, unwrap
from polyaccel.training.precision.regions import apply_fp8
from polyaccel.tree import map_leaves

T = TypeVar("T")


@public_call
def data_parallel(model: T, *, per_rank_statistics: bool = False, **options: Any) -> T:
    """Make a model train as one across the ranks, from rank 0's weights. All ranks call.

    On one rank the model is returned as it is. On any number, `POLYACCEL_PRECISION=fp8` converts
    its layers, as `parallelize` does.

    Args:
        model: For torch, a module on this rank's device. It is replicated in place, as by
            `parallelize`, and averages its gradients during `backward`. For JAX, a tree of
            parameters or optimizer state: it is replicated, ready for a `jit` step over a
            `global_batch`.
        per_rank_statistics: As for `parallelize`.
        **options: Those of `DistributedDataParallel`, such as `bucket_cap_mb`.

    Raises:
        UnsupportedError: The framework's gradients are averaged by your own `all_reduce`, or
            the layout splits the model, which takes `parallelize`.
    """
    group = active_group()
    _check_serves_layout(model)
    apply_fp8(model)
    if group is None:
        return model
    backend = get_backend()
    owner = owner_of(model) or backend.impl
    arrays = owner.parallel.global_arrays
    if arrays is None:
        setup, chosen = agree_on_setup(backend), Options(per_rank_statistics=per_rank_statistics)
        replicated: T = owner.layouts.replicate(model, setup, chosen, options)
    elif given := [*options, *["per_rank_statistics"] * per_rank_statistics]:
        raise InvalidValueError(
            f"data_parallel takes no options on {owner.name}, and got {', '.join(given)}."
        )
    else:
        replicated = _replicate_tree(model, backend, arrays)
    split_noise_by_rank()
    return replicated


def _replicate_tree(model: T, backend: Backend, arrays: GlobalArrays) -> T:
    devices = device_ids_for(backend, arrays, ())
    placed = to_device(broadcast(unwrap(model)))
    replicated: T = map_leaves(
        lambda leaf: arrays.replicate(leaf, devices) if framework_of(leaf) else leaf, placed
    )
    return replicated


def _check_serves_layout(model: object) -> None:
    """Raise if the layout splits the model, and warn if one device a rank leaves others idle."""
    request, ranks = CHOICE.request(), get_world_size()
    backend = get_backend() if request.source else current()
    if backend is None or owner_of(model) not in (None, backend.impl):
        return
    devices = backend.impl.layouts.devices_per_rank(backend.row)
    if request.fit(ranks, devices).splits_model:
        raise UnsupportedError(
            f"{request.source} splits the model over the devices, but data_parallel gives each "
            f"a whole copy. Call parallelize(model) in its place, or set {VARIABLE}=replicate."
        )
    if request.offload and not backend.row.is_host:
        raise UnsupportedError(
            f"{request.source} keeps the model on the host, but data_parallel takes one that is "
            "on the device. Call parallelize(model) in its place, without to_device."
        )
    if devices > 1:
        way_out = "Call parallelize(model), which uses them all"
    elif ranks == 1 and not backend.row.is_host and (devices := backend.row.count()) > 1:
        way_out = f"Start a rank for each with `polyaccel run -n {devices}`, or hide the others"
    else:
        return
    warn_once(
        f"data_parallel trains on 1 of this process's {devices} {backend.kind} devices. {way_out}."
    )
