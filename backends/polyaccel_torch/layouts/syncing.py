"""Gives a model that several ranks train the gradients that one process would compute.

Each gradient is multiplied by its rank's share of the batch, and then averaged. An engine, DDP or
FSDP, averages while the backward pass runs. What no engine has is averaged when the pass ends.
A parameter that no rank used keeps `grad=None`.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from polyaccel.plugin import errors
from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import (
    AVERAGED_BY,
    SYNC,
    NotCopied,
    attach,
    attach_hook,
    find_sync,
)
from polyaccel_torch.averaging import average_gradients
from polyaccel_torch.layouts.batch_norm import uses_whole_batch
from polyaccel_torch.layouts.entries import Entry, check_still_split
from polyaccel_torch.layouts.values import broadcast_in_place, can_be_nan
from polyaccel_torch.shards import is_dtensor
from polyaccel_torch.tensors import PLAIN


class Sync(NotCopied):
    """Follows a model's backward passes. A step is those up to the first outside `no_sync`.

    This class has no engine. It serves devices whose tensors none carries, such as mps and xla:
    DDP cannot serve there even with a hook, as it sends its bookkeeping from the model's device.

    Attributes:
        parameters: Those that it follows, by id, in an order that the ranks share.
    """

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        self.parameters: dict[int, Any] = {}
        self._model: Any = model
        self._setup = setup
        self._accumulators: dict[int, Node] = {}  # They keep their hooks only while they live.
        self._others: list[Sync] = []  # Those of other models, that average a shared parameter.
        self._deferring = False
        self._share = 1.0
        self._in_backward = False
        self._fired: set[int] = set()  # The parameters that got a gradient in this pass,
        self._used: set[int] = set()  # and in this step.
        self._had_none: set[int] | None = None  # Those without one when the step began.

    def start(self, prepare_layers: Callable[[], None]) -> None:
        """Begin. `prepare_layers` is called again whenever the model has gained layers."""
        model, self._prepare_layers = self._model, prepare_layers
        self._follow(self._unknown_parameters())
        attach(model, SYNC, self)
        attach_hook(model, model.register_forward_pre_hook(_before_forward, prepend=True))
        attach_hook(model, model.register_forward_hook(_after_forward))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def before_forward(self) -> None:
        """Take in the layers that were added since the last call, with rank 0's values."""
        self._setup.core.start_noise()
        if not torch.is_grad_enabled():
            self._setup.core.note_evaluation()
        if not torch.is_grad_enabled() or private.current_backward_id() >= 0:
            return
        self._in_backward = False  # The last pass may have ended in an exception.
        if any(map(self._lost_its_hook, islice(self.parameters.values(), 1))):
            for parameter in filter(self._lost_its_hook, self.parameters.values()):
                self._watch_new(parameter)
        if self._contents() != self._known_contents:
            new = self._unknown_parameters()
            self._check_additions(new)
            for parameter in new:
                if id(parameter) not in AVERAGED_BY:
                    broadcast_in_place(parameter, self._setup)
            self._prepare_layers()
            self._follow(new)

    def after_forward(self, output: Any) -> None:
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin)

    def _contents(self) -> list[int]:
        """The ids of all modules and parameters. It is much faster than a walk of the model."""
        return list(map(id, chain.from_iterable(self._stores)))

    def _unknown_parameters(self) -> list[nn.Parameter]:
        # functional_call puts other kinds of tensor in the model for a while.
        found = (p for p in self._model.parameters() if isinstance(p, nn.Parameter))
        unknown = [parameter for parameter in found if id(parameter) not in self.parameters]
        # A copy of a sharded part, added later, averages its own gradients as it gathers.
        return [p for p in unknown if not (self.parameters and is_dtensor(p))]

    def _check_additions(self, new: list[nn.Parameter]) -> None:
        """Raise if parameters cannot join the model now."""

    def _follow(self, new: list[nn.Parameter]) -> None:
        for parameter in new:
            if (owner := AVERAGED_BY.setdefault(id(parameter), self)) is not self:
                self._others.append(owner)
                continue
            self.parameters[id(parameter)] = parameter
            self._watch_new(parameter)
        self._modules = list(self._model.modules())  # Alive, so that their ids stay theirs.
        self._stores = [private.children(module).values() for module in self._modules]
        self._stores += [private.parameters_and_buffers(m)[0].values() for m in self._modules]
        self._known_contents = self._contents()

    def _watch_new(self, parameter: nn.Parameter) -> None:
        self._watch(id(parameter), parameter)

    def _watch(self, key: int, tensor: torch.Tensor) -> None:
        """Hear of each gradient that is stored in `tensor`; `torch.autograd.grad` stores none."""
        if accumulator := accumulator_of(tensor):
            self._accumulators[key] = accumulator
            accumulator.register_prehook(partial(_on_gradient, weakref.ref(self), key))

    def on_gradient(self, key: int, grad: torch.Tensor | None) -> torch.Tensor | None:
        """The gradient to store, if it is not `grad`."""
        self._begin()
        if not self._fired:
            self._share = self._setup.core.share_to_apply()
            if self._share != 1 and torch.is_grad_enabled():
                self._refuse_graph_through_batch_norm()
            self._on_first_gradient()
        self._fired.add(key)
        if self._share == 1 or grad is None:
            return None
        return grad * self._share if self._share else torch.zeros_like(grad)

    def _refuse_graph_through_batch_norm(self) -> None:
        """Batch norm takes a pass that makes a graph for a penalty's, which has no share."""
        if any(map(uses_whole_batch, self._modules)):
            raise errors.UnsupportedError(
                "backward(create_graph=True) cannot weigh the ranks' unequal parts of a batch "
                "through batch norm. Call it on loss * loader.weight."
            )

    def _on_first_gradient(self) -> None:
        """Prepare the engine for a pass that stores gradients."""

    def _begin(self, *grad: object) -> None:
        if not self._in_backward:
            self._in_backward, self._fired = True, set()
            if self._had_none is None:
                self._had_none = {key for key, p in self.parameters.items() if p.grad is None}
            # Queued again when its turn comes, so that it follows the engine's own callback.
            private.after_backward(partial(private.after_backward, self._end))

    def _end(self) -> None:
        try:
            self._check_nothing_was_missed()
            self._used |= self._fired
            if self._fired and not self._deferring:
                unused, self._used = self._average(), set()
                for key in unused & (self._had_none or set()):
                    self.parameters[key].grad = None
            if not self._used:  # Also after a pass that only took the input's gradient.
                self._had_none = None
        finally:
            self._in_backward = False

    def _check_nothing_was_missed(self) -> None:
        suspects = [self.parameters[key] for key in self._accumulators.keys() - self._fired]
        missed = [p for p in suspects if p.requires_grad and self._lost_its_hook(p)]
        if self._contents() != self._known_contents:
            missed += [p for p in self._unknown_parameters() if id(p) not in AVERAGED_BY]
        if missed := [parameter for parameter in missed if parameter.grad is not None]:
            raise errors.InvalidValueError(
                f"{self._name_of(missed[0])} was added, moved or cast after parallelize, and its "
                "gradient has not been averaged. Make such changes before parallelize or "
                "data_parallel."
            )

    def _lost_its_hook(self, parameter: nn.Parameter) -> bool:
        """`Module.to` gives a parameter a new accumulator, which no engine has hooked."""
        hooked = self._accumulators.get(id(parameter))
        return hooked is not None and accumulator_of(parameter) is not hooked

    def _name_of(self, parameter: nn.Parameter) -> str:
        names = (name for name, each in self._model.named_parameters() if each is parameter)
        return next(names, "A parameter")

    def _average(self) -> set[int]:
        """Complete the averaging. Returns the parameters that no rank used in this step."""
        users = self._average_here(self.parameters.values(), self._usage())
        return {key for key, count in zip(self.parameters, users, strict=True) if not count}

    def _usage(self) -> list[int]:
        return [int(key in self._used) for key in self.parameters]

    def _average_here(self, parameters: Iterable[Any], counts: list[int]) -> list[int]:
        return average_gradients(parameters, self._setup.ranks, self._setup.core.all_reduce, counts)


class SameBatchSync(Sync):
    """For ranks that all work on one batch, under tensor parallelism: nothing is averaged."""

    def __init__(self, model: nn.Module, setup: Setup, split: list[Entry]) -> None:
        super().__init__(model, setup)
        self._split = split

    def before_forward(self) -> None:
        check_still_split(self._split, is_dtensor)
        super().before_forward()

    def _watch_new(self, parameter: nn.Parameter) -> None:
        pass

    def after_forward(self, output: Any) -> None:
        pass


def accumulator_of(parameter: torch.Tensor) -> Node | None:
    """The node that stores a parameter's gradients. A frozen one has it for when it thaws."""
    if parameter.requires_grad:
        return get_gradient_edge(parameter).node
    is_ordinary = type(parameter) in PLAIN or is_dtensor(parameter)
    if not is_ordinary or parameter.is_inference() or not can_be_nan(parameter):
        return None
    try:
        return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(False)


def _is_traced() -> bool:
    """Whether the call runs on stand-ins, which store no gradient."""
    return bool(torch.compiler.is_exporting() or private.in_functorch_transform())


@private.eagerly
def _before_forward(model: nn.Module, inputs: Any) -> None:
    if not _is_traced() and (sync := find_sync(model)):
        sync.before_forward()


@private.eagerly
def _after_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    if not _is_traced() and (sync := find_sync(model)):
        sync.after_forward(output)


# Python's collector cannot see a node's hooks, so they must not keep the model alive.
def _on_gradient(sync: weakref.ref[Sync], key: int, grads: tuple[Any, ...]) -> Any:
    alive = sync()
    changed = alive.on_gradient(key, grads[0]) if alive else None
    return None if changed is None else (changed,)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name, None))
