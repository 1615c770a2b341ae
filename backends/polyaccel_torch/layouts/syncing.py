"""What happens around each backward pass of a model that several ranks train.

DDP and FSDP need a gradient for every parameter on every rank. So one that a rank did not use
gets zeros there, and one that no rank used is then put back to None, as in a single process.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import AVERAGED_BY, SYNC, find_sync
from polyaccel_torch.layouts.entries import Entry, local_of


class NotCopied:
    """An attribute of a model that is None in its copies, such as an EMA, which train alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Sync(NotCopied):
    """Follows a model's backward passes. A step is those up to the first outside `no_sync`."""

    def __init__(self, entries: list[Entry], setup: Setup) -> None:
        self._entries = [entry for entry in entries if entry.is_parameter]
        self._setup = setup
        self._parameters: list[Any] = []
        self._watched: set[int] = set()
        self._deferring = False
        self._in_backward = False
        self._fired: set[int] = set()  # The parameters that got a gradient in this pass,
        self._used: set[int] = set()  # and in this step.
        self._had_none: list[bool] | None = None  # As the step began.
        self._order = 0  # A hash of the order in which the blocks ran.

    def start(self, model: nn.Module) -> None:
        self._parameters = [entry.get() for entry in self._entries]
        vars(model)[SYNC] = self
        AVERAGED_BY.update(dict.fromkeys(map(id, self._parameters), self))
        model.register_forward_hook(_after_forward)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def after_forward(self, model: Any, output: Any) -> None:
        if private.current_backward_id() < 0:  # The last pass may have ended in an exception.
            self._in_backward = False
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin)

    def _watch(self, index: int, parameter: torch.Tensor) -> None:
        self._watched.add(index)
        parameter.register_hook(partial(_on_gradient, weakref.ref(self), index))

    def on_gradient(self, index: int) -> None:
        self._begin()
        self._fired.add(index)

    def _begin(self, *grad: object) -> None:
        if not self._in_backward:
            self._in_backward, self._fired = True, set()
            if self._had_none is None:
                self._had_none = [parameter.grad is None for parameter in self._parameters]
            private.after_backward(self._end)

    def _end(self) -> None:
        self._used |= self._fired
        if self._fired and not self._deferring:
            self._reduce()
            self._restore_unused()
        if not self._used:  # Also after a pass that only took the input's gradient.
            self._had_none = None
        self._in_backward = False

    def _reduce(self) -> None:
        """Complete the averaging of the gradients."""

    def _restore_unused(self) -> None:
        counts = np.zeros(len(self._parameters) + 1, np.int64)
        counts[list(self._used)], counts[-1] = 1, self._order
        order, self._order, self._used = self._order, 0, set()
        *users, orders = self._setup.core.all_reduce(counts).tolist()
        if orders != order * self._setup.ranks:
            raise errors.DistributedError(
                "The ranks ran different blocks of a sharded model, and so gathered each other's "
                "parameters. Pass parallelize only blocks that every rank runs, in one order."
            )
        self._check_users(users)
        for parameter, count, had_none in zip(
            self._parameters, users, self._had_none or (), strict=True
        ):
            if had_none and not count and parameter.grad is not None:
                parameter.grad = None

    def _check_users(self, users: list[int]) -> None:
        """Raise if the engine cannot serve parameters that only some ranks used."""


class ReplicaSync(Sync):
    """Drives DDP's reducer from the backward pass, so that the model needs no wrapper.

    Its attributes, its keys and its other methods then stay as they are in every other layout.
    """

    def start(self, model: nn.Module) -> None:
        super().start(model)
        self._trained: list[int] = []
        self._frozen = dict(enumerate(self._parameters))
        self._follow_unfreezing(model)
        self._sparse = {
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }

    def after_forward(self, model: Any, output: Any) -> None:
        super().after_forward(model, output)
        self._follow_unfreezing(model)

    def _follow_unfreezing(self, model: nn.Module) -> None:
        """DDP averages only the parameters that were being trained when it was made."""
        thawed = [index for index, parameter in self._frozen.items() if parameter.requires_grad]
        if not thawed:
            return
        for index in thawed:
            parameter = self._frozen.pop(index)
            if index not in self._watched:
                self._watch(index, parameter)
                hook = partial(_on_stored, weakref.ref(self), index)
                parameter.register_post_accumulate_grad_hook(hook)
        self._frozen = {i: p for i, p in enumerate(self._parameters) if not p.requires_grad}
        self._trained = [i for i in range(len(self._parameters)) if i not in self._frozen]
        self._ddp = DistributedDataParallel(model, init_sync=False)
        self._ddp.broadcast_buffers = False

    def on_gradient(self, index: int) -> None:
        self._begin()

    def on_stored(self, index: int) -> None:
        """Runs just before the reducer's own hook, and not for `torch.autograd.grad`."""
        if not self._fired and not self._deferring:
            private.expect_backward(self._ddp)
        self._fired.add(index)

    def _reduce(self) -> None:
        missing = [self._parameters[index] for index in self._trained if index not in self._fired]
        frozen = [parameter for parameter in missing if not parameter.requires_grad]
        if missing:
            zeros = [torch.zeros_like(parameter.requires_grad_()) for parameter in missing]
            pairs = zip(missing, zeros, strict=True)
            torch.autograd.backward(
                missing, [z.to_sparse(1) if p in self._sparse else z for p, z in pairs]
            )
        for parameter in frozen:
            parameter.requires_grad_(False)


class ShardSync(Sync):
    """Beside FSDP. `no_sync` defers only HSDP's all-reduce, so gradients always stay sharded."""

    def __init__(self, entries: list[Entry], setup: Setup) -> None:
        super().__init__(entries, setup)
        self._indices = {entry: index for index, entry in enumerate(self._entries)}
        self._scalars = [i for i, entry in enumerate(self._entries) if not entry.get().dim()]
        self._units = 0
        self._fills_unused = False
        self._all_reduces = True

    def watch_unit(self, module: nn.Module, entries: list[Entry]) -> None:
        """Call before `fully_shard`, whose own hook then gathers the parameters before this."""
        self._units += 1
        hook = partial(self._on_unit, self._units, [self._indices[entry] for entry in entries])
        module.register_forward_pre_hook(hook, prepend=True)

    def _on_unit(self, number: int, unwatched: list[int], *call: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._order = (self._order * 1_000_003 + number) % 2**31
        for index in [i for i in unwatched if self._parameters[i].requires_grad]:
            self._watch(index, self._entries[index].get())  # FSDP keeps the gathered parameter.
            unwatched.remove(index)

    def start(self, model: Any) -> None:
        super().start(model)
        self._fills_unused = hasattr(model, "set_reduce_scatter_unused_params")  # Since 2.13.
        if self._fills_unused:
            model.set_reduce_scatter_unused_params(True)
        self._model = model

    def after_forward(self, model: Any, output: Any) -> None:
        super().after_forward(model, output)
        for index in self._scalars:
            if index not in self._watched and self._parameters[index].requires_grad:
                self._watch(index, self._parameters[index])
        if not torch.is_grad_enabled():
            model.reshard()  # FSDP keeps the outermost unit gathered for the backward pass.

    def _begin(self, *grad: object) -> None:
        super()._begin()
        if self._setup.layout.replicate > 1 and self._all_reduces == self._deferring:
            self._all_reduces = not self._deferring
            self._model.set_requires_all_reduce(self._all_reduces)

    @torch.no_grad()
    def _reduce(self) -> None:
        for parameter in (self._parameters[index] for index in self._scalars):
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(local_of(parameter.grad).div_(self._setup.ranks).view(1))

    def _check_users(self, users: list[int]) -> None:
        for index, count in enumerate(() if self._fills_unused else users):
            if 0 < count < self._setup.ranks and index not in self._scalars:
                raise errors.UnsupportedError(
                    f"Only some ranks used {self._entries[index].name}, and this torch's FSDP "
                    "then mixes up the gradients. Install torch 2.13 or later, or set "
                    "POLYACCEL_PARALLEL=replicate."
                )


@private.eagerly
def _after_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    if sync := find_sync(model):
        sync.after_forward(model, output)


# Python's collector cannot see a parameter's hooks, so they must not keep the model alive.
def _on_gradient(sync: weakref.ref[Sync], index: int, grad: object) -> None:
    if alive := sync():
        alive.on_gradient(index)


def _on_stored(sync: weakref.ref[ReplicaSync], index: int, parameter: object) -> None:
    if alive := sync():
        alive.on_stored(index)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name, None))
