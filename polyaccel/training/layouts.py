"""One model over many devices, in the layout that the operator chose."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from polyaccel.base.memory import explain_out_of_memory
from polyaccel.devices.seeding import split_noise_by_rank, start_noise
from polyaccel.devices.selection import Backend, get_backend
from polyaccel.distributed.collectives import all_gather_object, all_reduce, broadcast
from polyaccel.distributed.join import active_group, join_alone
from polyaccel.errors import DistributedError, InvalidTypeError, UnsupportedError
from polyaccel.job import current_batch
from polyaccel.job.calls import public_call
from polyaccel.job.group import get_world
from polyaccel.job.layout import CHOICE, VARIABLE, find_layout
from polyaccel.job.state import JOB, Group
from polyaccel.plugin.layouts import CoreCalls, Layout, Options, Setup
from polyaccel.registry.dispatch import framework_of, owner_of
from polyaccel.tensors.placement import to_device, to_numpy
from polyaccel.training.precision.regions import apply_fp8, compute_precision, resolve
from polyaccel.tree import map_once

T = TypeVar("T")


class _Mesh(NamedTuple):
    native: Any
    group: Group | None


_meshes: dict[tuple[Backend, Layout], _Mesh] = {}


@public_call
def parallelize(
    model: T,
    *,
    blocks: Any = None,
    plan: Any = None,
    recompute: bool = False,
    compile: bool = False,
    per_rank_statistics: bool = False,
) -> T:
    """Place a model and lay it out as `POLYACCEL_PARALLEL` says, from rank 0's values.

    All ranks call. Use the model that is returned, and make the optimizer from it.

    Args:
        model: A torch module on the host, on the device or built under `empty_parameters`; a
            JAX tree or NNX module; or a compiled Keras model.
        blocks: The modules that are gathered, recomputed and compiled one at a time (torch), as
            classes, class names, patterns of paths or the modules themselves. The default is
            the model's `_no_split_modules`, or else the members of its outermost `ModuleList`
            or `Sequential`.
        plan: How tensor parallelism splits each layer: patterns of names, each with a style
            (torch) or with axes (JAX). The default is the model's `tp_plan`.
        recompute: Keep only each block's input, and compute the rest again in the backward pass.
        compile: Compile each block.
        per_rank_statistics: Batch norm uses only this rank's rows (torch). It saves two
            collectives for each such layer, but the result depends on the number of ranks.

    Raises:
        InvalidValueError, UnsupportedError: The layout, the plan or the model cannot work.
    """
    backend = get_backend()
    owner = owner_of(model)
    if owner not in (None, backend.impl):
        raise InvalidTypeError(
            f"This {type(model).__name__} belongs to {owner.name}, but {backend.framework} is "
            f"selected. Call set_backend({owner.name!r}) first."
        )
    options = Options(blocks, plan, recompute, compile, per_rank_statistics)
    for name in ("recompute", "compile", "per_rank_statistics"):
        if not isinstance(switch := getattr(options, name), bool):
            raise InvalidTypeError(f"{name} must be True or False, not {switch!r}.")
    setup = agree_on_setup(backend)
    if setup.offload and not (backend.impl.layouts.can_offload or backend.row.is_host):
        raise UnsupportedError(
            f"A {backend.framework} model cannot be offloaded. Take offload out of {VARIABLE}."
        )
    apply_fp8(model, setup.layout.tensor)
    try:
        laid_out: T = backend.impl.layouts.parallelize(model, setup, options)
    except Exception as error:
        explain_out_of_memory(error)
        raise
    split_noise_by_rank()
    return laid_out


def get_mesh() -> Any:
    """The framework's own mesh of all devices, with the axes "replicate", "shard" and "tensor".

    The first call makes it, so all ranks make that call.
    """
    backend = get_backend()
    mesh = _made_mesh(backend)
    if mesh is None:
        join_alone()
        setup = agree_on_setup(backend)
        mesh = backend.impl.layouts.mesh(setup)
        _meshes[backend, setup.layout] = _Mesh(mesh, JOB.group)
    CHOICE.mesh_row = backend.row
    return mesh


def current_mesh() -> Any | None:
    """The mesh of the selected device and layout, if `get_mesh` has made it."""
    return _made_mesh(get_backend()) if CHOICE.mesh_row else None


def empty_parameters() -> AbstractContextManager[object]:
    """A region in which torch's new parameters take no memory, while buffers keep their values.

    Build a model in it, call `parallelize`, and then `load_checkpoint`.
    """
    return get_backend().impl.layouts.empty_parameters()


@public_call
def full_state_dict(model: Any) -> Any:
    """A copy of a model's state, with whole tensors on the host, in any layout. All ranks call.

    Each rank gets all of it. To write a model that the host cannot hold, use `export_checkpoint`.
    """
    part = (owner_of(model) or get_backend().impl).layouts
    return map_once(whole, part.state_dict(model))


def whole(leaf: Any) -> Any:
    """A host copy of all of a tensor. If it is sharded, all ranks call."""
    framework = framework_of(leaf)
    copy = framework.layouts.whole(leaf) if framework else None
    return to_numpy(leaf) if copy is None else copy


def _layout(backend: Backend) -> Layout:
    return find_layout(backend.impl, backend.row, backend.index, get_world().size)


def _made_mesh(backend: Backend) -> Any | None:
    mesh = _meshes.get((backend, _layout(backend)))
    return mesh.native if mesh and mesh.group is JOB.group else None


def agree_on_setup(backend: Backend) -> Setup:
    """Where a model is to be laid out. All ranks call."""
    active_group()
    world, layout = get_world(), _layout(backend)
    offload = CHOICE.request().offload
    terms = [f"{axis}={degree}" for axis, degree in layout._asdict().items()]
    layouts = all_gather_object(",".join(terms + ["offload"] * offload))
    for rank, theirs in enumerate(layouts):
        if theirs != layouts[0]:
            raise DistributedError(
                f"Rank 0 has the layout {layouts[0]}, but rank {rank} has {theirs}. Give every "
                f"rank the same {VARIABLE}, and the same number of devices."
            )
    return Setup(
        layout=layout,
        offload=offload,
        row=backend.row,
        device=backend.device,
        rank=world.rank,
        ranks=world.size,
        precision=resolve(backend, None),
        core=CoreCalls(
            to_device,
            broadcast,
            all_reduce,
            all_gather_object,
            get_mesh,
            partial(compute_precision, backend),
            current_batch.get,
            current_batch.share_to_apply,
            current_batch.is_share_applied,
            current_batch.has_padded,
            start_noise,
            current_batch.note_evaluation,
        ),
    )
