"""MindSpore's cells, optimizers and schedulers in checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.experimental.optim import lr_scheduler

from polyaccel.plugin import DType
from polyaccel.plugin.state import Blank, Mutability, Read, State, Stateful
from polyaccel_mindspore import private
from polyaccel_mindspore.devices import CPU
from polyaccel_mindspore.tensors import OPTIMIZERS, TENSORS, target_of

_EXTRA_STATE = "_extra_state"
_SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, lr_scheduler.SequentialLR)


def _state_of(root: Any) -> dict[str, Any]:
    """`state_dict()`, with the parameters that it leaves out: those in a list or tuple.

    Some optimizers keep their rates and slots there, on themselves or in their `param_groups`.
    """
    owners = {path: vars(cell) for path, cell in root.cells_and_names()}
    for number, group in enumerate(getattr(root, "param_groups", ())):
        owners[f"param_groups.{number}"] = group
    state = dict(root.state_dict())
    known = set(map(id, state.values()))
    for path, owner in owners.items():
        for name, held in owner.items():
            for index, item in enumerate(held if isinstance(held, list | tuple) else ()):
                if isinstance(item, ms.Parameter) and id(item) not in known:
                    known.add(id(item))
                    state[f"{path}.{name}.{index}".removeprefix(".")] = item
    return state


class _Cell(Stateful):
    is_model = True

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def state(self) -> Any:
        return _state_of(self._cell)

    def frozen(self) -> list[str]:
        statistics = ("moving_mean", "moving_variance", "running_mean", "running_var")
        return [
            key
            for key, value in self.state().items()
            if not (getattr(value, "requires_grad", False) or key.endswith(statistics))
        ]

    def load(self, state: Any) -> None:
        for name, cell in self._cell.cells_and_names():
            key = f"{name}.{_EXTRA_STATE}" if name else _EXTRA_STATE
            if key in state:
                cell.set_extra_state(state[key])


class _Optimizer(Stateful):
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state(self) -> Any:
        # state_dict() has the model's weights too, which loading an optimizer must leave alone.
        weights = {id(weight) for weight in self._optimizer.parameters}
        return {k: v for k, v in _state_of(self._optimizer).items() if id(v) not in weights}


class _Scheduler(Stateful):
    """It has no `state_dict`. All that changes as it steps is held in parameters."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state(self) -> Any:
        state = {k: v for k, v in vars(self._scheduler).items() if isinstance(v, ms.Parameter)}
        for index, inner in enumerate(getattr(self._scheduler, private.INNER_SCHEDULERS, ())):
            state[f"schedulers.{index}"] = _Scheduler(inner).state()
        return state


class MindSporeState(State):
    def adapter(self, cls: type) -> Callable[[Any], Stateful] | None:
        if issubclass(cls, OPTIMIZERS):
            return _Optimizer
        if issubclass(cls, _SCHEDULERS):
            return _Scheduler
        return _Cell if issubclass(cls, ms.nn.Cell) else None

    def restore(self, like: Any, read: Read) -> Any:
        return self.tensors.from_host(read(), target_of(like))

    def allocate(self, like: Any, dtype: DType, shape: tuple[int, ...]) -> Blank | None:
        if target_of(like) != CPU.target:
            return None
        array = np.empty(shape, dtype)
        return Blank(array, lambda: self.tensors.share(array, CPU.target))

    def mutability(self, tensor: Any) -> Mutability:
        return "variable" if isinstance(tensor, ms.Parameter) else "immutable"

    def fill(self, tensor: Any, read: Read) -> None:
        values = self.restore(tensor, read)
        if isinstance(tensor, ms.Parameter):
            tensor.set_data(values)
        else:
            tensor.assign_value(values)


STATE = MindSporeState(TENSORS)
