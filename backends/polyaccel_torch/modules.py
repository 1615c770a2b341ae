"""Moving what holds torch's tensors. Models and optimizers move in place, so references hold."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from polyaccel.plugin import errors, explain_out_of_memory
from polyaccel_torch import private

Place = Callable[[torch.Tensor], torch.Tensor]
"""Gives a tensor on the target device, in its target dtype."""


def move_model(model: torch.nn.Module, device: torch.device, place: Place) -> None:
    """Move a model. If that fails, it is left as it was, and the error names the tensor."""
    drop_foreign_kernels(model, device)
    slots = [
        (store, key, f"{prefix}.{key}".removeprefix("."), tensor)
        for prefix, module in model.named_modules()
        for store in private.parameters_and_buffers(module)
        for key, tensor in store.items()
        if tensor is not None
    ]
    names = {id(tensor): name for *_, name, tensor in reversed(slots)}
    originals = {id(tensor): _Original.of(tensor) for *_, tensor in slots}

    def place_named(tensor: torch.Tensor) -> torch.Tensor:
        try:
            return place(tensor)
        except Exception as error:
            errors.name_place(error, names.get(id(tensor), "a gradient"))
            raise

    try:
        # Module.to(dtype) would make complex parameters real, but a model may have its own `to`.
        private.apply_to_tensors(model, place_named)
        model.to(device)
        # Each slot now has a new buffer, and on some devices a new parameter, which would untie
        # weights and leave an optimizer holding the old ones.
        kept: dict[int, torch.Tensor] = {}
        for store, key, name, old in slots:
            if id(old) not in kept:
                kept[id(old)] = _with_identity(old, store[key], name)
            store[key] = kept[id(old)]
    except BaseException as error:
        weights = (each.data for each in originals.values() if each.data.layout is torch.strided)
        explain_out_of_memory(error, sum(weight.nbytes for weight in weights))
        for store, key, _, old in slots:
            store[key] = old
            originals[id(old)].restore(old)
        raise


def drop_foreign_kernels(model: torch.nn.Module, device: torch.device) -> None:
    """transformers picks hub kernels again in `train`, and raises on a device that has none."""
    kernels: Any = sys.modules.get("kernels")
    modules: Any = model.modules() if hasattr(kernels, "kernelize") else ()
    if users := [m for m in modules if getattr(m, "use_kernels", None) is True]:
        try:
            kernels.kernelize(torch.nn.Module(), mode=kernels.Mode.INFERENCE, device=device.type)
        except ValueError:
            for module in users:
                with suppress(ValueError):  # The script has moved it there already.
                    module.use_kernels = False


class _Original(NamedTuple):
    """What a tensor held before a move."""

    data: torch.Tensor
    grad: torch.Tensor | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Original:
        grad = tensor.grad if isinstance(tensor, torch.nn.Parameter) else None
        return cls(tensor.data, None if grad is None else grad.data)

    def restore(self, tensor: torch.Tensor) -> None:
        if (tensor.device, tensor.dtype) != (self.data.device, self.data.dtype):
            try:
                tensor.data = self.data
            except RuntimeError:  # The two devices' tensors are of different types.
                become(tensor, self.data.requires_grad_(tensor.requires_grad))
            tensor.grad = self.grad


def _with_identity(old: torch.Tensor, new: torch.Tensor, name: str) -> torch.Tensor:
    """`new`; or, for a parameter, `old` with the contents of `new`."""
    if new is old or not isinstance(old, torch.nn.Parameter):
        return new
    if not become(old, new):
        raise errors.UnsupportedError(
            f"The parameter {name!r} cannot move to {new.device} in place, because a view or a "
            "graph still uses it, and an optimizer would go on training the old one. Move the "
            "model first with its own `to`, which replaces it, and then make the optimizer."
        )
    return old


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


def move_optimizer(optimizer: torch.optim.Optimizer, device: torch.device, place: Place) -> None:
    """State must live beside its parameter, so the parameters move too. All move, or none."""

    def moved(key: str, value: Any, group: dict[str, Any]) -> Any:
        if isinstance(value, list):  # LBFGS keeps its history in lists.
            return [moved(key, item, group) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if key != "step":
            return place(value)
        # Other kernels read the count on the host, and no kernel wants it cast.
        return value.to(device) if group.get("fused") or group.get("capturable") else value

    holder, changes = torch.nn.Module(), []
    parameters = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    for index, (parameter, group) in enumerate(parameters):
        private.parameters_and_buffers(holder)[0][f"params[{index}]"] = parameter
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            try:
                changes.append((state, key, moved(key, value, group)))
            except Exception as error:
                errors.name_place(error, f"state[{index}].{key}")
                raise
    move_model(holder, device, place)
    for state, key, value in changes:
        state[key] = value


class _FitEachTensor(TorchFunctionMode):
    """Makes each `Tensor.to` inside an object's own `to` narrow, and cast only what is floating."""

    def __init__(self, dtype: torch.dtype | None, fit: Place) -> None:
        super().__init__()
        self._dtype = dtype
        self._fit = fit

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not torch.Tensor.to:
            return function(*args, **kwargs)
        tensor, args = self._fit(args[0]), args[1:]
        if self._dtype is None:
            return function(tensor, *args, **kwargs)
        if not tensor.is_floating_point():
            args = [tensor.dtype if one is self._dtype else one for one in args]
            kwargs = {key: one for key, one in kwargs.items() if one is not self._dtype}
        elif not any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values())):
            tensor = tensor.to(self._dtype)
        return function(tensor, *args, **kwargs)


def call_own_to(value: Any, device: torch.device, dtype: torch.dtype | None, fit: Place) -> Any:
    """Call an object's own `to`, which may take no dtype, or may give it to integers too."""
    parameters = inspect.signature(value.to).parameters.values() if dtype else ()
    takes_dtype = any(one.name == "dtype" or one.kind is one.VAR_KEYWORD for one in parameters)
    with _FitEachTensor(dtype, fit):
        return value.to(device=device, dtype=dtype) if takes_dtype else value.to(device)
