"""Finds the module and the source line that an op belongs to.

They are read from the stack, since hooks on modules would change what torch.compile traces. A
backward op has no stack of its own, so each autograd node is labelled as its forward op makes it.
"""

from __future__ import annotations

import inspect
from collections import deque
from types import CodeType, FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from polyaccel_torch.compare import private

_NODES = 2**17  # More nodes than this in one graph, and the earliest lose their place.
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Place(NamedTuple):
    """As the fields of the same names in a report."""

    model: str
    module: str
    where: str
    backward: bool


def _is_the_programs(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "torch" or package.startswith("polyaccel"):
        return False
    is_generated = frame.f_code.co_filename.startswith(("<eval_with_key", "<frozen"))
    return not is_generated and package not in ("contextlib", "functools", "typing")


class Places:
    """The places of one thread's ops.

    Attributes:
        saw_compiled: An op was called from within a compiled function.
    """

    def __init__(self) -> None:
        self.saw_compiled = False
        self._names: WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = WeakKeyDictionary()
        self._programs: dict[CodeType, bool] = {}
        self._places: dict[Place, Place] = {}
        self._nodes: deque[Place] = deque(maxlen=_NODES)
        self._next_node = private.next_node_number()

    def current(self) -> Place:
        """The place of the op that is being dispatched."""
        node = private.running_node()
        place = self._from_stack(in_backward=node is not None)
        # Within backward, a module runs only to recompute its forward pass.
        if node is not None and not place.model:
            age = self._next_node - private.node_number(node)
            if 0 < age <= len(self._nodes):
                place = self._nodes[-age]
            else:  # Such as the node that adds to a parameter's gradient.
                place = self._from_stack(in_backward=False)
            place = place._replace(backward=True)
        place = self._places.setdefault(place, place)
        made = private.next_node_number()
        self._nodes.extend([place] * (made - self._next_node))
        self._next_node = made
        return place

    def _from_stack(self, in_backward: bool) -> Place:
        where, modules = "", []
        frame: FrameType | None = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code is private.MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif in_backward and code is private.BACKWARD_CALL:
                break  # What lies beyond called backward, and has no part in this op.
            elif code.co_name == private.COMPILED_CALL:
                self.saw_compiled = True
            elif not where:
                if code not in self._programs:
                    self._programs[code] = _is_the_programs(frame)
                if self._programs[code]:
                    where = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return Place(*self._name(modules), where, False)

    def _name(self, modules: list[torch.nn.Module]) -> tuple[str, str]:
        """The model's class and the innermost module's path, given those that run, inmost first."""
        while modules and type(modules[-1]).__name__ in _WRAPPERS:
            modules.pop()
        if modules and modules[-1] not in self._names:
            model = type(modules[-1]).__name__
            for path, module in modules[-1].named_modules():
                parts = (part for part in path.split(".") if part not in _WRAPPED)
                self._names[module] = model, ".".join(parts)
        return next((self._names[each] for each in modules if each in self._names), ("", ""))
