"""FSDP2 and HSDP: dividing a model into units that are gathered together, and sharding them."""

from __future__ import annotations

import re
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.layouts.blocks import has_forward
from polyaccel_torch.layouts.entries import Entry
from polyaccel_torch.layouts.syncing import ShardSync

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Unit(NamedTuple):
    """A module, and the parameters that are gathered when it runs."""

    module: nn.Module
    entries: list[Entry]


def find_units(model: nn.Module, blocks: list[nn.Module], entries: list[Entry]) -> list[Unit]:
    """The units, inner ones first and the model last."""
    if not has_forward(model):
        raise errors.InvalidValueError(
            f"A {type(model).__name__} has no forward, and a sharded model gathers its parameters "
            "when it is called. Call parallelize on each model inside it."
        )
    left = dict.fromkeys(e for e in entries if e.is_parameter and e.original.dim())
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
    sync = ShardSync(entries, setup)
    scalars = {entry.get() for entry in entries if entry.is_parameter and not entry.get().dim()}
    policy = _policy(model, setup)
    for unit in units:
        sync.watch_unit(unit.module, unit.entries)
        unit.module.register_forward_hook(_own_memory)
        fully_shard(unit.module, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    if len(units) > 1:  # The model's own unit stays gathered, so it needs no hook on its output.
        name = re.escape(type(model).__name__)
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")
    return sync


def _policy(model: nn.Module, setup: Setup) -> MixedPrecisionPolicy:
    """Gather in the job's precision, and sum gradients in float32."""
    # BatchNorm refuses 16-bit weights beside its float32 statistics.
    has_statistics = any(getattr(m, "track_running_stats", False) for m in model.modules())
    dtype = None if has_statistics else _DTYPES.get(setup.core.compute_precision())
    return MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype and torch.float32)


def _own_memory(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place op on a view, as `ReLU(inplace=True)` after `Linear`, drops FSDP's hook."""
    if isinstance(output, torch.Tensor) and output.requires_grad and private.is_view(output):
        return output.clone()
    return output
