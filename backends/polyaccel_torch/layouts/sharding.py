"""FSDP2 and HSDP: dividing a model into units that are gathered together, and sharding them."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Container
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import has_forward
from polyaccel_torch.layouts.entries import Entry
from polyaccel_torch.layouts.fsdp import ShardSync
from polyaccel_torch.layouts.parts import allow_calls_of_parts
from polyaccel_torch.layouts.values import offloads

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Unit(NamedTuple):
    """A module, and the parameters that are gathered when it runs."""

    module: nn.Module
    entries: list[Entry]


def gathered_dtype(setup: Setup) -> torch.dtype | None:
    """The job's precision, if that has 16 bits."""
    return _DTYPES.get(setup.core.compute_precision())


def mark_whole(entries: list[Entry], split: Container[nn.Module], rounds: bool) -> None:
    """Choose the parameters that FSDP leaves alone. It cannot shard a scalar.

    If gathering `rounds` to 16 bits, the vectors of a layer without a matrix are left too, such as
    a norm's gain or a table of frequencies. They are small, and autocast does not round them.
    """
    parameters = [entry for entry in entries if entry.is_parameter]
    with_matrix = {m for entry in parameters if entry.original.dim() > 1 for m, _ in entry.slots}
    for entry in parameters:
        is_alone = not any(m in with_matrix or m in split for m, _ in entry.slots)
        entry.stays_whole = not entry.original.dim() or (rounds and is_alone)


def split_large(module: nn.Module, blocks: Container[nn.Module], limit: float) -> list[nn.Module]:
    """The blocks inside `module`, and the layers of whatever has more than `limit` bytes.

    Members of a list or a dict, such as experts, stay together: a rank may run only some of them.
    """

    def outside_blocks(module: nn.Module) -> int:
        own = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
        return own + sum(outside_blocks(c) for c in module.children() if c not in blocks)

    is_split = has_forward(module) and outside_blocks(module) > limit
    found = []
    for child in module.children():
        if child in blocks or (is_split and has_forward(child)):
            found.append(child)
        is_optional = not has_forward(module) and child not in blocks
        found += split_large(child, blocks, math.inf if is_optional else limit)
    return list(dict.fromkeys(found))


def find_units(model: nn.Module, blocks: list[nn.Module], entries: list[Entry]) -> list[Unit]:
    """The units, inner ones first and the model last."""
    if not has_forward(model):
        raise errors.InvalidValueError(
            f"A {type(model).__name__} has no forward, and a sharded model gathers its parameters "
            "when it is called. Call parallelize on each model inside it."
        )
    left = dict.fromkeys(e for e in entries if e.is_parameter and not e.stays_whole)
    held: dict[nn.Module, list[Entry]] = {}
    for entry in left:
        for module, _ in entry.slots:
            held.setdefault(module, []).append(entry)
    parents: dict[nn.Module, set[nn.Module]] = {}
    for module in model.modules():
        for child in module.children():
            parents.setdefault(child, set()).add(module)
    units = []
    for block in [*reversed(blocks), model]:
        inside = dict.fromkeys(block.modules())
        own = list(dict.fromkeys(e for module in inside for e in held.get(module, ()) if e in left))
        owners = {module for entry in own for module, _ in entry.slots}
        users = owners.union(*(parents[module] for module in owners if module is not block))
        # A block that shares a weight or a layer with the rest is gathered with what encloses it.
        if block is model or (own and users <= inside.keys()):
            _check_unit(own)
            units.append(Unit(block, own))
            for entry in own:
                del left[entry]
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise errors.UnsupportedError(
                f"{path} has sparse gradients, which cannot be sharded. Make it with sparse=False, "
                "or set POLYACCEL_PARALLEL=replicate."
            )
    return units


def _check_unit(entries: list[Entry]) -> None:
    trained = {entry.original.dtype: entry for entry in entries if entry.original.requires_grad}
    if len(trained) > 1:
        first, second, *_ = (entry.describe() for entry in trained.values())
        raise errors.UnsupportedError(
            f"{first} and {second} are sharded together, so they must be trained in one dtype. "
            "Cast one, freeze one, or name their layers in blocks."
        )


def shard(
    model: nn.Module, units: list[Unit], entries: list[Entry], mesh: Any, setup: Setup
) -> ShardSync:
    """Shard each unit over the data axes, `mesh`. Start the result once parameters have memory."""
    sync, dtype = ShardSync(model, setup), gathered_dtype(setup)
    whole = {entry.get() for entry in entries if entry.stays_whole}
    # Inputs keep their dtype: 16 bits cannot tell timestep 998 from 999.
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    # FSDP would pin the whole shard and its gradients. Unpinned, the driver stages each copy.
    offload = CPUOffloadPolicy(pin_memory=False) if offloads(setup) else OffloadPolicy()
    for unit in units:
        sync.watch_unit(unit.module, unit.entries)
        unit.module.register_forward_hook(_own_memory)
        fully_shard(
            unit.module, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=whole
        )
        if dtype:
            _run_under_autocast(unit.module, setup.device.type, dtype)
    allow_calls_of_parts(model, [unit.module for unit in units[:-1]])
    if len(units) > 1:  # The model's own unit stays gathered, so it needs no hook on its output.
        name = re.escape(type(model).__name__)
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")
    return sync


def spare_memory(units: list[Unit], limit: float) -> None:
    """Where a unit has more than `limit` bytes, the backward pass gathers none ahead."""
    if any(sum(entry.get().nbytes for entry in unit.entries) > limit for unit in units):
        for module in (unit.module for unit in units):
            module.set_modules_to_backward_prefetch([module])  # type: ignore[operator]


def _run_under_autocast(module: nn.Module, kind: str, dtype: torch.dtype) -> None:
    """Weights of 16 bits meet inputs of 32, also where the script has no autocast of its own."""
    regions: list[ExitStack] = []

    def enter(*call: object) -> None:
        regions.append(ExitStack())
        if not torch.is_autocast_enabled(kind):
            regions[-1].enter_context(torch.autocast(kind, dtype))

    def leave(*call: object) -> None:
        if regions:
            regions.pop().close()

    module.register_forward_pre_hook(private.eagerly(enter))
    module.register_forward_hook(private.eagerly(leave), always_call=True)


def _own_memory(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place op on a view, as `ReLU(inplace=True)` after `Linear`, drops FSDP's hook."""
    if isinstance(output, torch.Tensor) and output.requires_grad and private.is_view(output):
        return output.clone()
    return output
