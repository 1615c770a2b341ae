"""What `parallelize` keeps on a model, for the code that trains or saves it."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from torch import nn

SYNC = "polyaccel_sync"
UNFILLED = "polyaccel_unfilled"

# What averages each parameter, by the parameter's id. It keeps the parameter alive.
AVERAGED_BY: WeakValueDictionary[int, Any] = WeakValueDictionary()


def find_sync(model: nn.Module) -> Any | None:
    """What averages the model's gradients, if `parallelize` laid it out. It has `no_sync`."""
    return vars(model).get(SYNC)


def finish_initialising(model: nn.Module) -> None:
    """Give values to the parameters that nothing has filled yet, or raise. All ranks call."""
    for module in model.modules():
        if unfilled := vars(module).get(UNFILLED):
            unfilled.finish()
