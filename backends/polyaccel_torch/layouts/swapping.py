"""Giving a module's code another form of its DTensor parameters, while it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from polyaccel_torch import private


class Swap(NamedTuple):
    """Where a parameter is held, and what makes the tensor that takes its place."""

    store: dict[str, Any]
    name: str
    convert: Callable[[Any], Any]


class _Hooks:
    def __init__(self, swaps: list[Swap]) -> None:
        self._swaps = swaps
        self._taken: list[tuple[Swap, Any]] = []

    def before(self, *call: object) -> None:
        for swap in self._swaps:
            parameter = swap.store[swap.name]
            if isinstance(parameter, DTensor):  # Or an enclosing module has done it.
                self._taken.append((swap, parameter))
                with private.without_subclasses():
                    swap.store[swap.name] = swap.convert(parameter)

    def after(self, *call: object) -> None:
        while self._taken:
            swap, parameter = self._taken.pop()
            swap.store[swap.name] = parameter


def swap_while_running(module: nn.Module, swaps: list[Swap]) -> None:
    if swaps:
        hooks = _Hooks(swaps)
        module.register_forward_pre_hook(hooks.before)
        module.register_forward_hook(hooks.after, always_call=True)
