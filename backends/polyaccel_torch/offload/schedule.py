"""When an offloaded model's weights come to the device, and when they leave it.

A module that is called gets a group of weights: all of its own and its layers', short of other
blocks; or only its own, if those would be too much of the device. The group that followed it last
time is fetched meanwhile. What no running module has is brought by the rule in `stored.py`.
"""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polyaccel.plugin.layouts import Setup
from polyaccel_torch import private
from polyaccel_torch.attachments import ForwardWrapper, NotCopied, attach, has_forward
from polyaccel_torch.offload.link import link_to
from polyaccel_torch.offload.private import has_saved_tensor_hooks
from polyaccel_torch.offload.room import Room, report_device
from polyaccel_torch.offload.saving import NoteCasts, SaveOrigins
from polyaccel_torch.offload.weights import StandIn, Weight
from polyaccel_torch.stored import HostParameter, tensors_in


class _Slot(NamedTuple):
    store: dict[str, Any]
    name: str
    weight: Weight


class _Group:
    """The weights that come to the device when one module is called."""

    def __init__(self, slots: list[_Slot], is_compiled: bool) -> None:
        self.slots, self.is_compiled = slots, is_compiled
        self.weights = list(dict.fromkeys(slot.weight for slot in slots))
        self.nbytes = sum(weight.nbytes for weight in self.weights)
        self.rnns: list[nn.Module] = []
        self.follower: dict[bool, _Group | None] = {}  # Going forward, and when recomputing.


class _Pass(threading.local):
    """The call of the model, or of a part of it, that this thread is in."""

    is_running = False
    is_recomputing = False
    sees_casts = False
    last: _Group | None = None


class _Forward(ForwardWrapper):
    def __init__(self, module: nn.Module, schedule: Schedule) -> None:
        super().__init__(module)
        self._module, self._schedule = module, schedule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._schedule.run(self._module, self.__wrapped__, args, kwargs)


def _is_wrapped(module: nn.Module) -> bool:
    forward = module.forward
    return isinstance(inspect.unwrap(forward, stop=lambda f: isinstance(f, _Forward)), _Forward)


class Schedule(NotCopied):
    """Offloads a model whose parameters are on the host. `compiled` are its compiled blocks."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        compiled: Sequence[nn.Module],
        setup: Setup,
    ) -> None:
        self._model, self._setup = model, setup
        self._blocks, self._compiled = set(blocks), set(compiled)
        self._link, self._room = link_to(setup.row, setup.device), Room(setup)
        self._pass = _Pass()
        self._for_backward: list[Weight] = []  # Copies that have stayed, as it may come next.
        self._survey()
        attach(model, "__deepcopy__", self._copy_model)

    def _copy_model(self, memo: dict[int, Any]) -> nn.Module:
        """A copy, such as an EMA or a teacher, is offloaded too."""
        own = vars(self._model).pop("__deepcopy__")
        try:
            twin = copy.deepcopy(self._model, memo)
        finally:
            vars(self._model)["__deepcopy__"] = own
        Schedule(twin, [memo[id(b)] for b in self._blocks if id(b) in memo], (), self._setup)
        return twin

    def _contents(self) -> list[int]:
        """A library may also replace a layer's `forward`, as transformers does for its kernels."""
        forwards = [vars(module).get("forward") for module in self._groups]
        return list(map(id, chain(forwards, *self._stores)))

    def _survey(self) -> None:
        """Take in the model's modules and parameters as they are now."""
        self._modules = list(self._model.modules())  # Alive, so that their ids stay theirs.
        self._stores = [private.children(module).values() for module in self._modules]
        self._stores += [private.parameters_and_buffers(m)[0].values() for m in self._modules]
        own = {module: list(self._slots_of(module)) for module in self._modules}

        def reach(module: nn.Module, through_blocks: bool) -> Iterator[_Slot]:
            yield from own[module]
            for child in module.children():
                if through_blocks or child not in self._blocks:
                    yield from reach(child, through_blocks)

        inside_compiled = {m for b in self._compiled for m in b.modules() if m is not b}
        self._groups: dict[nn.Module, _Group] = {}
        for module in self._modules:
            report_device(module, self._setup.device)
            if module in inside_compiled or not has_forward(module):
                continue
            if next(reach(module, True), None) is None:
                continue
            is_compiled = module in self._compiled
            group = _Group(list(reach(module, is_compiled)), is_compiled)
            if group.nbytes > self._room.largest_group and not is_compiled:
                group = _Group(own[module], False)
            self._groups[module] = group
            group.rnns = [each for each in module.modules() if isinstance(each, nn.RNNBase)]
            if not _is_wrapped(module):
                _Forward(module, self)
        self._known_contents = self._contents()
        self._guess_order()

    def _slots_of(self, module: nn.Module) -> Iterator[_Slot]:
        store = private.parameters_and_buffers(module)[0]
        for name, parameter in store.items():
            if type(parameter) in (nn.Parameter, HostParameter) and parameter.is_cpu:
                parameter.__class__ = HostParameter
                yield _Slot(store, name, Weight.of(parameter, self._link))

    def _guess_order(self) -> None:
        """Until they have run, modules are taken to run in the order in which they were added."""
        seen: set[Weight] = set()
        order = []
        for group in self._groups.values():
            if not seen.issuperset(group.weights):
                seen.update(group.weights)
                order.append(group)
        for group, following in pairwise(order):
            group.follower[False] = following
        largest = max((group.nbytes for group in order), default=0)
        self._window = int(min(largest, self._room.largest_group))
        self._link.window = max(self._link.window, self._window)

    @private.eagerly
    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call one of the model's modules."""
        if self._pass.is_running:
            return self._with_weights(module, forward, args, kwargs)
        this = self._pass
        this.is_recomputing = private.current_backward_id() >= 0
        with ExitStack() as stack:
            if not this.is_recomputing:
                if self._contents() != self._known_contents:
                    self._survey()
                args, kwargs = self._placed(args, kwargs)
                first = next(tensors_in((*args, *kwargs.values())), None)
                stack.enter_context(self._room.for_pass(module, first))
                stack.callback(self._note_order, None)
                this.last, self._for_backward = None, []
            if torch.is_grad_enabled() and not has_saved_tensor_hooks():
                stack.enter_context(SaveOrigins(self._room.fetch_ahead, self._window))
            this.is_running = True
            stack.callback(setattr, this, "is_running", False)
            return self._with_weights(module, forward, args, kwargs)

    def _placed(self, args: Any, kwargs: Any) -> Any:
        """A script that sends its inputs to where the parameters are has left them on the host."""
        inputs = list(tensors_in((*args, *kwargs.values())))
        if not inputs or not all(tensor.is_cpu for tensor in inputs):
            return args, kwargs
        device = self._setup.device
        return private.tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    def _note_order(self, group: _Group | None) -> None:
        """`group` runs next, or the pass ends. What was fetched for another is not needed."""
        this = self._pass
        if this.last is not None:
            expected = this.last.follower.get(this.is_recomputing)
            if expected is not None and expected is not group:
                for weight in set(expected.weights).difference(group.weights if group else ()):
                    self._room.keep_or_drop(weight)
            this.last.follower[this.is_recomputing] = group
        this.last = group

    def _with_weights(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        group = self._groups.get(module)
        slots = group.slots if group else ()
        slots = [slot for slot in slots if slot.store.get(slot.name) is slot.weight.parameter]
        if group is None or not slots:  # An enclosing module has brought them.
            return forward(*args, **kwargs)
        stand_ins = self._bring(group, slots)
        this, kind = self._pass, self._setup.device.type
        is_casting = torch.is_grad_enabled() and torch.is_autocast_enabled(kind)
        try:
            for store, name, weight in slots:
                store[name] = stand_ins[weight]
            if not is_casting or this.sees_casts or self._compiled:  # A mode stops compilation.
                return forward(*args, **kwargs)
            with ExitStack() as stack:
                this.sees_casts = True
                stack.callback(setattr, this, "sees_casts", False)
                stack.enter_context(NoteCasts())  # type: ignore[no-untyped-call]
                return forward(*args, **kwargs)
        finally:
            for store, name, weight in slots:
                if store.get(name) is stand_ins[weight]:
                    store[name] = weight.parameter
            for rnn in group.rnns:  # It lists its weights for the kernel, and would keep them.
                for name, parameter in rnn.named_parameters(recurse=False):
                    if type(parameter) is HostParameter:
                        setattr(rnn, name, parameter)
            for weight, stand_in in stand_ins.items():
                weight.keep_writes(stand_in)
                if weight.is_saved:
                    self._for_backward.append(weight)
                else:
                    self._room.keep_or_drop(weight)

    def _bring(self, group: _Group, slots: list[_Slot]) -> dict[Weight, Tensor]:
        """The stand-ins for these slots. The next group's copies are started behind theirs."""
        this = self._pass
        self._note_order(group)
        following = group.follower.get(this.is_recomputing)
        # The last weights of a pass take the place of the ones that would be fetched ahead.
        if self._for_backward and (following or not self._room.has_space(group.nbytes)):
            for weight in set(self._for_backward).difference(group.weights):
                weight.drop()
            self._for_backward = []
        stand_ins = {weight: weight.stand_in() for weight in dict.fromkeys(s.weight for s in slots)}
        if not group.is_compiled:
            for weight, stand_in in stand_ins.items():
                stand_in.__class__, stand_in.__dict__ = StandIn, vars(weight.parameter)
        if following:
            self._room.fetch_ahead(following.weights)
        return stand_ins
