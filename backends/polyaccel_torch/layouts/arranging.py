"""`parallelize` for torch, from top to bottom: check, split, wrap, shard, and give values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Options, Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import NotCopied, attach, attaching_additions, find_sync
from polyaccel_torch.collectives import COLLECTIVES
from polyaccel_torch.layouts import blocks as blocking
from polyaccel_torch.layouts import ddp, plans, recording, replicated, sharding
from polyaccel_torch.layouts.batch_norm import Peers, prepare_batch_norms
from polyaccel_torch.layouts.entries import Entry, find_entries
from polyaccel_torch.layouts.guarded import is_plain
from polyaccel_torch.layouts.parts import guard_save_pretrained
from polyaccel_torch.layouts.shard_hooks import gather_when_read
from polyaccel_torch.layouts.syncing import SameBatchSync, Sync
from polyaccel_torch.layouts.unfilled import UnfilledParameters
from polyaccel_torch.layouts.values import broadcast_in_place, offloads, reaches_device
from polyaccel_torch.layouts.wrappers import from_outside_in
from polyaccel_torch.modules import drop_foreign_kernels
from polyaccel_torch.narrowing import narrowed_dtype
from polyaccel_torch.offload.room import capacity_of, largest_group, report_device
from polyaccel_torch.offload.schedule import Schedule
from polyaccel_torch.shards import is_dtensor

_ARRANGED = "polyaccel_arranged"
_Check = Callable[[Any, Setup], None]


class _Design(NamedTuple):
    entries: list[Entry]
    blocks: list[nn.Module]
    plan: plans.Plan
    units: list[sharding.Unit]
    largest_group: float


def arrange(model: Any, setup: Setup, options: Options) -> None:
    """Lay `model` out in place. If it is refused, on any rank, no rank's model has changed."""
    design = _agree_on_design(model, setup, options, _check_for_parallelize)
    entries, layout, is_offloaded = design.entries, setup.layout, offloads(setup)
    drop_foreign_kernels(model, setup.device)
    mesh = setup.core.get_mesh() if layout.splits_model else None
    waiting = [(entry, recording.find(entry.original)) for entry in entries if entry.is_unfilled]
    if mesh is not None:
        _put_on_mesh(model, design, mesh)
    elif not (is_offloaded or waiting) and not any(entry.original.is_meta for entry in entries):
        setup.core.to_device(model)
        entries = find_entries(model)
    for entry in entries:
        if not entry.is_parameter:
            entry.materialise(setup)
    prepare_layers = _batch_norm_preparer(model, setup, options)
    prepare_layers()
    is_scheduled = is_offloaded and mesh is None
    if not is_scheduled:
        blocking.wrap_blocks(model, design.blocks, options, setup.row.compiler)
    sync: Sync | None = None
    if mesh is not None and design.units:
        sync = _shard(model, design, mesh, setup)
    elif layout.tensor > 1:
        split = [e for e in entries if e.is_parameter and e.slots[0][0] in design.plan.styles]
        sync = SameBatchSync(model, setup, split)
    elif setup.ranks > 1:
        for_ddp = {"broadcast_buffers": False} | (_on_the_host() if is_offloaded else {})
        sync = _replica_sync(model, setup, for_ddp)
    for entry in entries:
        if entry.is_parameter:
            entry.materialise(setup)
    if waiting:
        UnfilledParameters(model, waiting, setup, recording.replay)
    if is_scheduled:
        _schedule(model, design.blocks, options, setup)
    if sync:
        sync.start(prepare_layers)
    if layout.tensor > 1:
        if not design.units:
            plans.give_bare_dtensors(design.plan)
            gather_when_read(model.parameters(), setup.core.share_to_apply)
        _share_generators(setup)
    attach(model, _ARRANGED, NotCopied())


def replicate(model: Any, setup: Setup, options: Options, for_ddp: Mapping[str, Any]) -> None:
    """`data_parallel`: `arrange` for a model that is placed already, and may be compiled."""
    ddp.check_options(for_ddp)
    for entry in _agree_on_design(model, setup, options, _check_for_data_parallel).entries:
        broadcast_in_place(entry.original, setup)
    prepare_layers = _batch_norm_preparer(model, setup, options)
    prepare_layers()
    _replica_sync(model, setup, for_ddp).start(prepare_layers)
    attach(model, _ARRANGED, NotCopied())


def _put_on_mesh(model: nn.Module, design: _Design, mesh: Any) -> None:
    """The engines work on meta parameters, so no device ever holds more than one whole tensor."""
    for entry in design.entries:
        entry.empty_out()
    with attaching_additions(model) if design.units else nullcontext():
        plans.split_layers(design.plan, design.entries, mesh)
        replicated.replicate_rest(model, design.entries, design.blocks, design.plan.summed, mesh)
    guard_save_pretrained(model)


def _shard(model: nn.Module, design: _Design, mesh: Any, setup: Setup) -> Sync:
    data_axes = tuple(axis for axis in replicated.axes_in_use(mesh) if axis != "tensor")
    for module in model.modules() if offloads(setup) else ():
        report_device(module, setup.device)
    with attaching_additions(model):  # A copy has no engine, and gathers each weight at its use.
        sync = sharding.shard(model, design.units, design.entries, mesh[data_axes], setup)
    sharding.spare_memory(design.units, design.largest_group)
    return sync


def _schedule(model: nn.Module, blocks: list[nn.Module], options: Options, setup: Setup) -> None:
    """A block's weights come outside its compiled code, and again when it is recomputed."""
    compiler = setup.row.compiler
    blocking.wrap_blocks(model, blocks, options._replace(recompute=False), compiler)
    compiled = (blocking.outermost_of(blocks) or [model]) if options.compile else []
    Schedule(model, blocks, compiled, setup)
    blocking.wrap_blocks(model, blocks, options._replace(compile=False), compiler)


def _on_the_host() -> dict[str, Any]:
    """DDP's options for offloaded gradients, of which it then keeps no second copy."""
    group = dist.new_group(backend="gloo")
    COLLECTIVES.share_timeout([group])
    return {"process_group": group, "gradient_as_bucket_view": True}


def _replica_sync(model: nn.Module, setup: Setup, for_ddp: Mapping[str, Any]) -> Sync:
    has_engine = reaches_device(setup) or offloads(setup)
    return ddp.ReplicaSync(model, setup, for_ddp) if has_engine else Sync(model, setup)


def _batch_norm_preparer(model: nn.Module, setup: Setup, options: Options) -> Callable[[], None]:
    peers = Peers(
        ranks=setup.ranks if setup.ranks > setup.layout.tensor else 1,
        is_counted=setup.ranks == setup.layout.tensor or setup.rank % setup.layout.tensor == 0,
        through_host=not reaches_device(setup),
        current_batch=setup.core.current_batch,
        has_padded=setup.core.has_padded,
        share_to_apply=setup.core.share_to_apply,
    )
    per_rank, recompute = options.per_rank_statistics, options.recompute
    return partial(prepare_batch_norms, model, peers, per_rank=per_rank, recompute=recompute)


def _share_generators(setup: Setup) -> None:
    """Ranks that compute one activation together must drop the same units from it."""
    index = setup.device.index or 0
    own = torch.get_rng_state().numpy(), setup.row.get_rng_state(index)
    first = setup.rank - setup.rank % setup.layout.tensor
    host, device = setup.core.all_gather_object(own)[first]
    torch.set_rng_state(torch.tensor(host))
    setup.row.set_rng_state(index, device)


def _agree_on_design(model: Any, setup: Setup, options: Options, check: _Check) -> _Design:
    capacity = min(setup.core.all_gather_object(capacity_of(setup))) if offloads(setup) else inf
    try:
        check(model, setup)
        design = _design(model, setup, options, capacity)
    except errors.PolyaccelError as error:
        setup.core.all_gather_object((str(error), [], []))
        raise
    paths = {module: path for path, module in model.named_modules()}
    described = [entry.describe() for entry in design.entries]
    described += [f"{paths[block]} as a block" for block in design.blocks]
    described += [f"{paths[layer]} as {style}" for layer, style in design.plan.styles.items()]
    on_meta = [entry.original.is_meta for entry in design.entries]
    answers = setup.core.all_gather_object((None, described, on_meta))
    for rank, (refusal, _, _) in enumerate(answers):
        if refusal:
            raise errors.DistributedError(f"The model was refused on rank {rank}: {refusal}")
    _, first, first_on_meta = answers[0]
    for rank, (_, theirs, _) in enumerate(answers):
        if theirs != first:
            pairs = zip([*first, "nothing"], [*theirs, "nothing"], strict=False)
            here, there = next(pair for pair in pairs if pair[0] != pair[1])
            raise errors.DistributedError(
                f"Rank 0's model has {here} where rank {rank}'s has {there}. Build the same model "
                "on every rank, and pass the same arguments."
            )
    for entry, is_meta in zip(design.entries, first_on_meta, strict=True):
        entry.is_unfilled = is_meta
    return design


def _design(model: Any, setup: Setup, options: Options, capacity: float) -> _Design:
    entries, layout = find_entries(model), setup.layout
    for entry in entries:
        _check_entry(entry, setup)
    if options.compile and not setup.row.supports("compile", setup.device.index or 0):
        raise errors.UnsupportedError(
            f"torch.compile has no backend for {setup.row.kind!r}. Leave out compile=True."
        )
    blocks = blocking.find_blocks(model, options)
    plan = plans.read_plan(model, options.plan, entries, layout.tensor)
    has_units = layout.splits_model and layout.devices > layout.tensor
    rounds = has_units and sharding.gathered_dtype(setup) is not None
    sharding.mark_whole(entries, plan.styles, rounds)
    gathered = blocks
    if has_units and offloads(setup):
        gathered = sharding.split_large(model, set(blocks), largest_group(capacity))
    units = sharding.find_units(model, gathered, entries) if has_units else []
    return _Design(entries, blocks, plan, units, largest_group(capacity))


def _check_for_data_parallel(model: Any, setup: Setup) -> None:
    if not isinstance(model, nn.Module):
        raise errors.InvalidTypeError(
            f"data_parallel takes a torch.nn.Module, not a {type(model).__name__}. For loose "
            'tensors, apply all_reduce(grads, "mean") in the training step.'
        )
    for layer in from_outside_in(model):
        if isinstance(layer, DistributedDataParallel) or find_sync(layer):
            raise errors.InvalidValueError(
                "This model averages its gradients already. Call data_parallel once."
            )
    places = {parameter.device for parameter in model.parameters()}
    if elsewhere := [str(place) for place in places if place.type != setup.device.type]:
        raise errors.InvalidValueError(
            f"The model is on {min(elsewhere)}, but this rank trains on {setup.device}. Call "
            "data_parallel(to_device(model))."
        )


def _check_for_parallelize(model: Any, setup: Setup) -> None:
    if not isinstance(model, nn.Module):
        raise errors.InvalidTypeError(
            f"parallelize takes a torch.nn.Module, not a {type(model).__name__}. Pass the model "
            "alone, and make the optimizer from it afterwards."
        )
    if private.is_compiled(model):
        raise errors.InvalidValueError(
            "This model is compiled already. Pass the plain model, with compile=True."
        )
    for module in model.modules():
        is_wrapper = isinstance(module, DistributedDataParallel | DataParallel)
        if is_wrapper or vars(module).get(_ARRANGED):
            raise errors.InvalidValueError(
                "This model, or a part of it, is laid out already. Call parallelize once, on the "
                "plain model, in place of data_parallel."
            )


def _check_entry(entry: Entry, setup: Setup) -> None:
    tensor = entry.original
    if nn.parameter.is_lazy(tensor):
        raise errors.InvalidValueError(
            f"{entry.name} belongs to a lazy module, and has no shape yet. Run one batch through "
            "the model before parallelize."
        )
    if is_dtensor(tensor):
        raise errors.InvalidValueError(
            f"{entry.name} is sharded already. Use either parallelize, or torch's own calls on "
            "get_mesh()."
        )
    is_moved = setup.layout.splits_model or offloads(setup)
    if entry.is_parameter and is_moved and not is_plain(tensor):
        raise errors.UnsupportedError(
            f"{entry.name} is a {type(tensor).__name__} with layout {tensor.layout}, and only "
            "ordinary dense parameters can be split or offloaded. Set POLYACCEL_PARALLEL=replicate."
        )
    is_too_wide = tensor.dtype is not narrowed_dtype(tensor.dtype, setup.row)
    if is_moved and is_too_wide and tensor.is_floating_point():
        raise errors.UnsupportedError(
            f"{entry.name} is of {tensor.dtype}, which {setup.row.kind} does not have. Call the "
            "model's float() before parallelize."
        )
    if tensor.is_meta and setup.rank == 0 and not entry.is_saved and not recording.find(tensor):
        raise errors.InvalidValueError(
            f"The buffer {entry.name} is on the meta device, and no checkpoint holds it, so it "
            "would never get its values. Build the model under polyaccel.empty_parameters(), "
            "which leaves buffers real."
        )
