"""Checking the optimizers that a step is given, and remembering them."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet, ref

from polyaccel.errors import InvalidTypeError, UnsupportedError
from polyaccel.plugin.gradients import Tensor
from polyaccel.tensors.gradients.inputs import is_optimizer, optimizer_parameters

_CLOSURES = (
    "so it cannot go through LossScaler.step. Call optimizer.step(closure) yourself, and in the "
    "closure call optimizer.zero_grad(), scaler.backward(loss) and scaler.unscale(optimizer). "
    "Use fp32 or bf16, since such a step cannot be skipped."
)


@functools.lru_cache(maxsize=64)
def _takes_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return True
    except ValueError:  # It has no signature to read.
        pass
    return False


def _needs_closure(optimizer: Any) -> bool:
    method = getattr(optimizer.step, "__func__", None) or getattr(type(optimizer), "step", None)
    return inspect.isfunction(method) and _takes_arguments(method)


def check_step(loss: Any, optimizer: Any) -> Sequence[Any]:
    """The optimizers that `LossScaler.step` was given, if it can step them."""
    optimizers = optimizer if isinstance(optimizer, (list, tuple)) else (optimizer,)
    for each in optimizers or (optimizer,):
        if not (is_optimizer(each) and hasattr(each, "zero_grad")):
            raise InvalidTypeError(
                f"step needs a torch optimizer or a list of them, not {type(each).__name__}. A "
                "wrapper needs param_groups, step and zero_grad. In other frameworks, "
                "differentiate scaler.scale(loss) and call scaler.unscale."
            )
        if _needs_closure(each):
            raise UnsupportedError(f"{type(each).__name__}.step needs a closure, {_CLOSURES}")
    if callable(loss):
        raise UnsupportedError(f"The loss is a closure, {_CLOSURES}")
    return optimizers


def optimizers_in(given: Any) -> Sequence[Any]:
    """The optimizers that `LossScaler.unscale` was given; none for parameters or gradients."""
    items = given if isinstance(given, (list, tuple)) else (given,)
    return items if all(map(is_optimizer, items)) else ()


class _Known(threading.local):
    """The live optimizers that any scaler of this thread has served.

    They are held weakly, and their parameters not at all: torch cannot swap the contents of a
    tensor that has a weak reference, as `Module.to` may have to.

    Attributes:
        contained: The ids of those whose loss reached only the parameters of known optimizers.
        unwatched: The live trackers that have run a backward pass without seeing all it reached.
    """

    def __init__(self) -> None:
        self._refs: dict[int, ref[Any]] = {}
        self.contained: set[int] = set()
        self.unwatched: WeakSet[object] = WeakSet()

    def add(self, optimizers: Sequence[Any]) -> bool:
        """Remember them. True if one is new."""
        new = [each for each in optimizers if id(each) not in self._refs]
        for each in new:
            forget = functools.partial(_forget, self._refs, self.contained, id(each))
            with suppress(TypeError):  # A class with slots stays new.
                self._refs[id(each)] = ref(each, forget)
        return bool(new)

    def remove(self, optimizers: Sequence[Any]) -> None:
        for each in optimizers:
            _forget(self._refs, self.contained, id(each), None)

    def set_contained(self, optimizers: Sequence[Any], contained: bool) -> None:
        change = self.contained.update if contained else self.contained.difference_update
        change(self._refs.keys() & map(id, optimizers))

    def parameters(self, but: Sequence[Any] = ()) -> list[Tensor]:
        parameters: list[Tensor] = []
        for key in self._refs.keys() - map(id, but):
            if (other := self._refs.get(key)) and (optimizer := other()) is not None:
                parameters += optimizer_parameters(optimizer)
        return parameters


def _forget(refs: dict[int, Any], contained: set[int], key: int, _: object) -> None:
    refs.pop(key, None)
    contained.clear()


KNOWN = _Known()
