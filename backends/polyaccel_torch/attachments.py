"""What `parallelize` keeps on a model. A copy or a pickle of the model has none of it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from polyaccel.plugin import errors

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
        return self.by_class(type(self.module))

    def by_class(self, cls: type[nn.Module]) -> dict[str, Any]:
        finish_initialising(self.module)
        state = dict(cls.__getstate__(self.module))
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


@contextmanager
def attaching_additions(model: nn.Module) -> Iterator[None]:
    """Copies get none of the attributes, hooks and classes that an engine adds in this region."""
    before = {module: (type(module), set(vars(module))) for module in model.modules()}
    first_hook = RemovableHandle.next_id
    yield
    for module, (cls, names) in before.items():
        plain = _plain_state(module)
        for name, value in vars(module).items():
            if name not in names:
                plain.earlier_values.setdefault(name, None)
            elif isinstance(value, OrderedDict):
                plain.hook_ids.update(k for k in value if isinstance(k, int) and k >= first_hook)
        if type(module) is not cls:
            attach(module, "__deepcopy__", partial(_copy_as, cls, module))
            attach(module, "__reduce_ex__", _refuse_pickle)


def _copy_as(cls: type[nn.Module], module: Any, memo: dict[int, Any]) -> nn.Module:
    """A copy of one of FSDP's units, in the class that it had before."""
    module.reshard()  # It may hold its weights whole, and rounded to 16 bits.
    twin = memo[id(module)] = cls.__new__(cls)
    # A parametrized module's own class refuses to give its state.
    state = _plain_state(module).by_class(nn.Module if is_parametrized(module) else cls)
    twin.__setstate__(copy.deepcopy(state, memo))
    return twin


def _refuse_pickle(protocol: int) -> NoReturn:
    raise errors.UnsupportedError(
        "A sharded model cannot be pickled. On all ranks, call save_checkpoint, "
        "export_checkpoint or full_state_dict."
    )


def find_sync(model: nn.Module) -> Any | None:
    """What averages the model's gradients, if it was laid out on several ranks."""
    return vars(model).get(SYNC)


def finish_initialising(model: nn.Module) -> None:
    """Give values to the parameters that nothing has filled yet, or raise. All ranks call."""
    for module in model.modules():
        if unfilled := vars(module).get(UNFILLED):
            unfilled.finish()
