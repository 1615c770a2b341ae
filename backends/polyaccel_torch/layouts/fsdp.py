"""What FSDP leaves undone in a backward pass, and what it would do wrong in silence."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.layouts.entries import Entry, check_still_split
from polyaccel_torch.layouts.gathering import EngineCopy, mean_in_shards, was_gathered_for_this_pass
from polyaccel_torch.layouts.shard_hooks import gather_when_read
from polyaccel_torch.layouts.syncing import Sync, accumulator_of
from polyaccel_torch.layouts.values import offloads
from polyaccel_torch.stored import HostParameter


class ShardSync(Sync):
    """Beside FSDP. `no_sync` defers only HSDP's all-reduce, so gradients always stay sharded."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        super().__init__(model, setup)
        self._entries: list[Entry] = []  # FSDP's parameters,
        self._shard_of: dict[Entry, Any] = {}  # each one's shard,
        self._whole_of: dict[Entry, Any] = {}  # the whole one that FSDP keeps,
        self._gathered: set[int] = set()  # and the ids of those.
        self._outermost: list[Entry] = []  # Those of the model's own unit.
        self._awaits_backward = False  # That unit is still gathered from an earlier forward pass.
        self._shard_accumulators: list[Any] = []
        self._direct: list[tuple[Any, Any]] = []  # Shards, with their gradients in this pass.
        self._used_directly: set[int] = set()
        self._units = 0
        self._order = 0  # A hash of the order in which the blocks ran.
        self._fills_unused = False
        self._all_reduces = True

    def watch_unit(self, module: nn.Module, entries: list[Entry]) -> None:
        """Call before `fully_shard`, whose own hook then gathers the parameters before this."""
        self._units += 1
        self._entries += entries
        if module is self._model:
            self._outermost = entries
        hook = private.eagerly(partial(self._on_unit, self._units, list(entries), list(entries)))
        module.register_forward_pre_hook(hook, prepend=True)

    def _on_unit(
        self, number: int, unseen: list[Entry], unwatched: list[Entry], *call: object
    ) -> None:
        while unseen:
            entry = unseen.pop()
            self._whole_of[entry] = entry.get()
            self._gathered.add(id(entry.get()))
        if not torch.is_grad_enabled():
            return
        self._order = (self._order * 1_000_003 + number) % 2**31
        while unwatched:
            entry = unwatched.pop()
            self._watch(id(self._shard_of[entry]), entry.get())

    def start(self, prepare_layers: Any) -> None:
        self._shard_of = {entry: entry.get() for entry in self._entries}
        self._shards = set(map(id, self._shard_of.values()))
        for shard in self._shard_of.values():
            shard.is_behind_fsdp = True
        super().start(prepare_layers)
        gather_when_read(self._model.parameters(), self._setup.core.share_to_apply)
        self._fills_unused = hasattr(self._model, "set_reduce_scatter_unused_params")  # Since 2.13.
        if self._fills_unused:
            self._model.set_reduce_scatter_unused_params(True)

    def before_forward(self) -> None:
        if private.current_backward_id() < 0:
            check_still_split(self._entries, self._is_own)
            self._put_back_copies()
        super().before_forward()

    def _is_own(self, parameter: Any) -> bool:
        return id(parameter) in self._shards or id(parameter) in self._gathered

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        if self._setup.layout.tensor > 1 or not (torch.is_grad_enabled() or self._awaits_backward):
            self._model.reshard()
            return
        # FSDP keeps the outermost unit gathered for the backward pass. The script must not see
        # those copies, since what it wrote to them would be lost. Its reads still use them.
        for entry in self._outermost:
            if (whole := entry.get()) is not (shard := self._shard_of[entry]):
                shard.engine_copy = EngineCopy(shard, whole)
                entry.set(shard)

    def _put_back_copies(self) -> None:
        """Undo `after_forward`, or have FSDP gather anew if a shard was written to since."""
        copies = {}
        for entry in self._outermost:
            if copy := vars(self._shard_of[entry]).pop("engine_copy", None):
                copies[entry] = copy
        are_current = [copy.is_current(self._shard_of[entry]) for entry, copy in copies.items()]
        self._awaits_backward = bool(copies) and all(are_current)
        if self._awaits_backward:
            for entry, copy in copies.items():
                entry.set(copy.whole)
        elif copies:
            self._model.reshard()

    def _unknown_parameters(self) -> list[nn.Parameter]:
        return [p for p in super()._unknown_parameters() if id(p) not in self._gathered]

    def _check_additions(self, new: list[nn.Parameter]) -> None:
        for parameter in new if offloads(self._setup) else ():
            if type(parameter) is nn.Parameter and parameter.is_cpu:  # As beside a host's shard.
                parameter.__class__ = HostParameter

    def _watch_new(self, parameter: nn.Parameter) -> None:
        if id(parameter) not in self._shards:
            super()._watch_new(parameter)
        elif accumulator := accumulator_of(parameter):
            self._shard_accumulators.append(accumulator)
            accumulator.register_prehook(partial(_on_shard, weakref.ref(self), id(parameter)))

    def _lost_its_hook(self, parameter: nn.Parameter) -> bool:
        return id(parameter) not in self._shards and super()._lost_its_hook(parameter)

    def on_shard_gradient(self, key: int, grad: Any) -> None:
        """A shard was read outside FSDP's hooks. Its gradient is the ranks' mean already."""
        if self._setup.core.is_share_applied() and not was_gathered_for_this_pass():
            raise errors.UnsupportedError(
                f"The loss has a term made of this rank's part of "
                f"{self._name_of(self.parameters[key])}, and was weighed by this rank's share of "
                "the batch. Use the parameter itself, without to_local."
            )
        self._begin()
        self._direct.append((self.parameters[key], grad))
        self._used_directly.add(key)

    def _reduce_left_over(self) -> None:
        """FSDP reduces the outer weights' gradients only in a pass through the model's output."""
        wholes = {e: self._whole_of[e] for e in self._outermost if e in self._whole_of}
        has_grad = [int(whole.grad is not None) for whole in wholes.values()]
        counts = self._setup.core.all_reduce(has_grad) if any(has_grad) else has_grad
        for (entry, whole), count in zip(wholes.items(), counts, strict=True):
            if count:
                shard = self._shard_of[entry]
                grad = whole.new_zeros(whole.shape) if whole.grad is None else whole.grad
                mean = mean_in_shards(grad.to(shard.dtype), shard, shard.device, weighs=False)
                self._direct.append((shard, mean))
                whole.grad = None

    def _end(self) -> None:
        self._reduce_left_over()
        # Only now, since FSDP writes to the same gradients from a stream of its own.
        while self._direct:
            shard, grad = self._direct.pop()
            grad = grad.redistribute(placements=shard.placements)
            shard.grad = grad.clone() if shard.grad is None else shard.grad.add_(grad)
        super()._end()

    def _begin(self, *grad: object) -> None:
        if torch.is_grad_enabled():
            raise errors.UnsupportedError(
                "FSDP frees a block's weights after each backward pass, so a sharded model cannot "
                "take create_graph=True, as a gradient penalty needs. Set "
                "POLYACCEL_PARALLEL=replicate."
            )
        super()._begin()
        if self._setup.layout.replicate > 1 and self._all_reduces == self._deferring:
            self._all_reduces = not self._deferring
            self._model.set_requires_all_reduce(self._all_reduces)

    def _average(self) -> set[int]:
        order, self._order = self._order, 0
        rest = [p for key, p in self.parameters.items() if key not in self._shards]
        *users, orders = self._average_here(rest, [*self._usage(), order])
        if orders != order * self._setup.ranks:
            raise errors.DistributedError(
                "The ranks ran different blocks of a sharded model, and so gathered each other's "
                "parameters. Pass parallelize only blocks that every rank runs, in one order."
            )
        counts = dict(zip(self.parameters, users, strict=True))
        for entry, shard in () if self._fills_unused else self._shard_of.items():
            if 0 < counts[id(shard)] < self._setup.ranks:
                raise errors.UnsupportedError(
                    f"Only some ranks used {entry.name}, and this torch's FSDP then mixes up the "
                    "gradients. Install torch 2.13 or later, or set POLYACCEL_PARALLEL=replicate."
                )
        unused = {key for key, count in counts.items() if not count} - self._used_directly
        self._used_directly = set()
        return unused


def _on_shard(sync: weakref.ref[ShardSync], key: int, grads: tuple[Any, ...]) -> Any:
    if (alive := sync()) and grads[0] is not None:
        alive.on_shard_gradient(key, grads[0])
        return (None,)
    return None
