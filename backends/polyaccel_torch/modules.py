"""Moving what holds torch's tensors. Models and optimizers move in place, so references hold."""

from __future__ import annotations

import inspect
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from polyaccel.plugin import errors
from polyaccel_torch import private


def _placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def move_model(model: torch.nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    if replaced := _move_tensors(model, device, dtype):
        logging.getLogger("polyaccel").warning(
            "A view or a graph still uses the parameter %r, so it and %d more were replaced on %s, "
            "as Module.to does. Make the optimizer after the move.",
            replaced[0],
            len(replaced) - 1,
            device,
        )


def _move_tensors(
    model: torch.nn.Module, device: torch.device, dtype: torch.dtype | None
) -> list[str]:
    """Gives the names of the parameters that could not keep their identity."""
    slots: list[tuple[dict[str, Any], str, torch.Tensor]] = [
        (store, name, tensor)
        for module in model.modules()
        for store in private.parameters_and_buffers(module)
        for name, tensor in store.items()
        if tensor is not None
    ]
    # Cast while moving: the device may lack the old dtype, or the room for the model in it.
    if dtype is not None:  # Module.to(dtype) would also make complex parameters real.
        private.apply_to_tensors(model, lambda tensor: _placed(tensor, device, dtype))
    model.to(device)

    # Module.to gives each slot a new buffer, and on some devices a new parameter, which unties
    # weights and leaves an optimizer holding the old ones.
    kept: dict[int, torch.Tensor] = {}
    replaced = []
    for store, name, old in slots:
        if id(old) not in kept:
            new = store[name]
            if new is not old and isinstance(old, torch.nn.Parameter):
                if become(old, new):
                    new = old
                else:
                    replaced.append(name)
            kept[id(old)] = new
        store[name] = kept[id(old)]
    return replaced


def become(parameter: torch.Tensor, new: torch.Tensor) -> bool:
    """Give `parameter` the contents of `new`, keeping its identity, class and attributes."""
    # An RNN keeps weak references to `new`, and torch refuses to swap a tensor that has any.
    twin = private.make_subclass(type(parameter), new.data, new.requires_grad)
    twin.grad = new.grad
    vars(twin).update(vars(parameter))
    try:
        if weakref.getweakrefcount(parameter) and private.use_count(parameter) == 1:
            private.swap_contents(parameter, twin)  # They are meant to follow it, as on CUDA.
        else:
            torch.utils.swap_tensors(parameter, twin)
    except RuntimeError:
        return False
    return True


def move_optimizer(
    optimizer: torch.optim.Optimizer, device: torch.device, dtype: torch.dtype | None
) -> None:
    """State must live beside its parameter, so the parameters move too."""
    holder = torch.nn.Module()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    private.parameters_and_buffers(holder)[0].update(
        {str(index): p for index, p in enumerate(parameters)}
    )
    if _move_tensors(holder, device, dtype):
        raise errors.UnsupportedError(
            f"Some of this optimizer's parameters cannot move to {device} in place, because a view "
            "or a graph still uses them. Move the model first, and then make the optimizer."
        )

    def place(value: Any) -> Any:
        if isinstance(value, list):  # LBFGS keeps its history in lists.
            return [place(item) for item in value]
        return _placed(value, device, dtype) if isinstance(value, torch.Tensor) else value

    for group in optimizer.param_groups:
        for state in (optimizer.state[p] for p in group["params"] if p in optimizer.state):
            for key, value in state.items():
                if key != "step":
                    state[key] = place(value)
                elif group.get("fused") or group.get("capturable"):
                    # Other kernels read the count on the host, and no kernel wants it cast.
                    state[key] = value.to(device)


class _CastFloatsOnly(TorchFunctionMode):
    """Makes each `Tensor.to` inside an object's own `to` cast floating tensors, and no others."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.Tensor.to:
            return function(*args, **kwargs)
        tensor = args[0]
        if not tensor.is_floating_point():
            args = [tensor.dtype if one is self._dtype else one for one in args]
            kwargs = {key: one for key, one in kwargs.items() if one is not self._dtype}
        elif not any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values())):
            return function(tensor.to(self._dtype), *args[1:], **kwargs)
        return function(*args, **kwargs)


def move_and_cast(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Call an object's own `to`, which may take no dtype, or may give it to integers too."""
    parameters = inspect.signature(value.to).parameters.values()
    takes_dtype = any(one.name == "dtype" or one.kind is one.VAR_KEYWORD for one in parameters)
    with _CastFloatsOnly(dtype):
        return value.to(device=device, dtype=dtype) if takes_dtype else value.to(device)
