"""`parallelize` for torch, from top to bottom: check, split, wrap, shard, and give values."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Options, Setup
from polyaccel_torch import private
from polyaccel_torch.averaging import AVERAGERS, HostAverager
from polyaccel_torch.layouts import (
    additions,
    plans,
    recording,
    replicated,
    sharding,
    syncing,
    unfilled,
)
from polyaccel_torch.layouts import blocks as blocking
from polyaccel_torch.layouts.entries import Entry, Replaced, find_entries, reaches_device
from polyaccel_torch.layouts.guarded import is_plain
from polyaccel_torch.layouts.optimizers import follow_parameters
from polyaccel_torch.shards import is_dtensor

_ARRANGED = "polyaccel_arranged"


class _Design(NamedTuple):
    entries: list[Entry]
    blocks: list[nn.Module]
    plan: plans.Plan
    units: list[sharding.Unit]


def arrange(model: Any, setup: Setup, options: Options) -> None:
    """Lay `model` out in place. If it is refused, on any rank, no rank's model has changed."""
    design = _agree_on_design(model, setup, options)
    entries, layout = design.entries, setup.layout
    mesh = setup.core.get_mesh() if layout.splits_model else None
    waiting = [(entry, recording.find(entry.original)) for entry in entries if entry.is_unfilled]
    replaced: list[Replaced] = []
    # The engines work on meta parameters, so no device ever holds more than one whole tensor.
    if mesh is not None:
        for entry in entries:
            entry.empty_out()
        plans.split_layers(design.plan, entries, mesh)
        replicated.replicate_rest(model, entries, design.blocks, design.plan.summed, mesh)
    elif not waiting and not any(entry.original.is_meta for entry in entries):
        away = [p for p in model.parameters() if p.device != setup.device]
        setup.core.to_device(model)
        replaced = [Replaced(weakref.ref(p), p) for p in away]  # An optimizer's state must follow.
        entries = find_entries(model)
    for entry in entries:
        if not entry.is_parameter:
            entry.materialise(setup)
    blocking.wrap_blocks(model, design.blocks, options)
    sync = None
    if mesh is not None and design.units:
        data_axes = tuple(axis for axis in replicated.axes_in_use(mesh) if axis != "tensor")
        sync = sharding.shard(model, design.units, entries, mesh[data_axes], setup)
    replaced += filter(None, (entry.materialise(setup) for entry in entries if entry.is_parameter))
    follow_parameters(replaced)
    if waiting:
        unfilled.watch(model, waiting, setup, recording.replay)
    if sync:
        sync.start(model)
    elif setup.ranks > 1 and not layout.splits_model:
        _replicate(model, entries, setup)
    elif layout.tensor > 1:
        plans.settle_gradients(model)
    if layout.tensor > 1:
        _share_generators(setup)
    if setup.ranks > 1:
        additions.watch(model, is_split=layout.splits_model)
    vars(model)[_ARRANGED] = syncing.NotCopied()


def _replicate(model: nn.Module, entries: list[Entry], setup: Setup) -> None:
    if reaches_device(setup):
        syncing.ReplicaSync(entries, setup).start(model)
    else:
        AVERAGERS[model] = HostAverager(model)


def _share_generators(setup: Setup) -> None:
    """Ranks that compute one activation together must drop the same units from it."""
    index = setup.device.index or 0
    own = torch.get_rng_state().numpy(), setup.row.get_rng_state(index)
    host, device = setup.core.all_gather_object(own)[setup.rank - setup.rank % setup.layout.tensor]
    torch.set_rng_state(torch.tensor(host))
    setup.row.set_rng_state(index, device)


def _agree_on_design(model: Any, setup: Setup, options: Options) -> _Design:
    try:
        design = _design(model, setup, options)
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
            raise errors.DistributedError(f"parallelize was refused on rank {rank}: {refusal}")
    _, first, first_on_meta = answers[0]
    for rank, (_, theirs, _) in enumerate(answers):
        if theirs != first:
            pairs = zip([*first, "nothing"], [*theirs, "nothing"], strict=False)
            here, there = next(pair for pair in pairs if pair[0] != pair[1])
            raise errors.DistributedError(
                f"Rank 0's model has {here} where rank {rank}'s has {there}. Build the same model "
                "on every rank, and give parallelize the same arguments."
            )
    for entry, is_meta in zip(design.entries, first_on_meta, strict=True):
        entry.is_unfilled = is_meta
    return design


def _design(model: Any, setup: Setup, options: Options) -> _Design:
    _check_model(model)
    entries, layout = find_entries(model), setup.layout
    for entry in entries:
        _check_entry(entry, setup)
    blocks = blocking.find_blocks(model, options)
    plan = plans.read_plan(model, options.plan, entries, layout.tensor)
    has_units = layout.splits_model and layout.devices > layout.tensor
    units = sharding.find_units(model, blocks, entries) if has_units else []
    return _Design(entries, blocks, plan, units)


def _check_model(model: Any) -> None:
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
        if is_wrapper or module in AVERAGERS or vars(module).get(_ARRANGED):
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
    if entry.is_parameter and setup.layout.splits_model and not is_plain(tensor):
        raise errors.UnsupportedError(
            f"{entry.name} is a {type(tensor).__name__} with layout {tensor.layout}, and only "
            "ordinary dense parameters can be split. Set POLYACCEL_PARALLEL=replicate."
        )
    if tensor.is_meta and setup.rank == 0 and not entry.is_saved and not recording.find(tensor):
        raise errors.InvalidValueError(
            f"The buffer {entry.name} is on the meta device, and no checkpoint holds it, so it "
            "would never get its values. Build the model under polyaccel.empty_parameters(), "
            "which leaves buffers real."
        )
