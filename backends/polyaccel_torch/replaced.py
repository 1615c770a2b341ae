"""An optimizer that was made before `parallelize`, and holds parameters that it has replaced."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel_torch.shards import from_local, is_dtensor, own_part

_SUCCESSOR = "polyaccel_successor"
_FOLLOWED = "polyaccel_followed"


class ReplacedParameter(nn.Parameter):
    """The class of a parameter that its model no longer has. No optimizer can step it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # For deepcopy.

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise errors.InvalidValueError(
            "parallelize has replaced this parameter, so an optimizer of it would train nothing. "
            "Make the optimizer from model.parameters() after parallelize."
        )


def replace(old: nn.Parameter, new: nn.Parameter) -> nn.Parameter:
    """The parameter for the model to hold: `old` with the contents of `new`, or else `new`."""
    vars(new).update(vars(old))
    with suppress(RuntimeError):  # One is a DTensor, or a view of the old one is in use.
        torch.utils.swap_tensors(old, new)
        return old
    old.__class__ = ReplacedParameter
    vars(old)[_SUCCESSOR] = new
    return new


def follow_replacements(optimizer: Any) -> None:
    """Give the optimizer the parameters that its model has now, and lay its state out as they."""
    if not isinstance(optimizer, torch.optim.Optimizer) or _FOLLOWED in vars(optimizer):
        return
    vars(optimizer)[_FOLLOWED] = True
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = vars(old).get(_SUCCESSOR, old)
            # Adagrad makes its state at once, and so on the host if the model was still there.
            if new is not old or (type(optimizer) is torch.optim.Adagrad and not new.is_cpu):
                group["params"][index] = new
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {k: _laid_out_as(new, v, k) for k, v in state.items()}


def _laid_out_as(parameter: Any, value: Any, key: str) -> Any:
    if key == "step" or type(value) is not torch.Tensor or value.shape != parameter.shape:
        return value
    if value.is_meta:
        raise errors.InvalidValueError(
            "An optimizer has made state for parameters that had no memory. Make it after "
            "parallelize."
        )
    if not is_dtensor(parameter):
        return value.to(parameter.device)
    local = own_part(value, parameter).to(parameter.device, copy=True).contiguous()
    return from_local(parameter, local)
