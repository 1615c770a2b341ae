"""What `parallelize` keeps on a model. A copy or a pickle of the model has none of it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

SYNC = "polyaccel_sync"
UNFILLED = "polyaccel_unfilled"

# What averages each parameter, by the parameter's id. It keeps the parameter alive.
AVERAGED_BY: WeakValueDictionary[int, Any] = WeakValueDictionary()


class NotCopied:
    """An attribute that is None in a copy, even if the module's class copies its `__dict__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


class ForwardWrapper:
    """Stands in for a module's `forward`. No wrapper module is added, so no name changes."""

    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__: Callable[..., Any] = module.forward
        attach(module, "forward", self)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)


class _PlainState:
    """A module's `__getstate__`, which gives the module as it was before anything was attached."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.earlier_values: dict[str, Any] = {}
        self.hook_ids: set[int] = set()

    def __call__(self) -> dict[str, Any]:
        finish_initialising(self.module)
        state = dict(type(self.module).__getstate__(self.module))
        for name, earlier in self.earlier_values.items():
            state.pop(name, None)
            if earlier is not None:
                state[name] = earlier
        for name, hooks in state.items():
            if isinstance(hooks, OrderedDict) and not self.hook_ids.isdisjoint(hooks):
                state[name] = OrderedDict(
                    item for item in hooks.items() if item[0] not in self.hook_ids
                )
        return state

    def plain_twin(self) -> nn.Module:
        """The plain module, over the same tensors. TorchScript compiles this one."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return copy.deepcopy(self.module, {id(tensor): tensor for tensor in tensors})


def _plain_state(module: nn.Module) -> _PlainState:
    if "__getstate__" not in vars(module):
        state = _PlainState(module)
        methods = {"__getstate__": state, "__prepare_scriptable__": state.plain_twin}
        state.earlier_values.update(dict.fromkeys(methods))
        vars(module).update(methods)
    found: _PlainState = vars(module)["__getstate__"]
    return found


def attach(module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute that the module's copies do not get."""
    _plain_state(module).earlier_values.setdefault(name, vars(module).get(name))
    vars(module)[name] = value


def attach_hook(module: nn.Module, handle: RemovableHandle) -> None:
    """Leave one of the module's hooks out of its copies."""
    _plain_state(module).hook_ids.add(handle.id)


def find_sync(model: nn.Module) -> Any | None:
    """What averages the model's gradients, if it was laid out on several ranks."""
    return vars(model).get(SYNC)


def finish_initialising(model: nn.Module) -> None:
    """Give values to the parameters that nothing has filled yet, or raise. All ranks call."""
    for module in model.modules():
        if unfilled := vars(module).get(UNFILLED):
            unfilled.finish()
