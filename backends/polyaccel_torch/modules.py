"""Moving torch's models and optimizers in place, so that every reference to a parameter holds."""

from __future__ import annotations

from typing import Any

import torch

from polyaccel_torch import private


def _placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def move_model(model: torch.nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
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
    for store, name, old in slots:
        if id(old) not in kept:
            new = store[name]
            if new is not old and isinstance(old, torch.nn.Parameter):
                _become(old, new)
                new = old
            kept[id(old)] = new
        store[name] = kept[id(old)]


def _become(parameter: torch.Tensor, new: torch.Tensor) -> None:
    """Give `parameter` the contents of `new`, keeping its identity and its attributes."""
    attributes = dict(vars(parameter))
    # An RNN keeps weak references to `new`, and torch refuses to swap a tensor that has any.
    twin = torch.nn.Parameter(new.detach(), new.requires_grad)
    twin.grad = new.grad
    torch.utils.swap_tensors(parameter, twin)
    vars(parameter).update(attributes)


def move_optimizer(
    optimizer: torch.optim.Optimizer, device: torch.device, dtype: torch.dtype | None
) -> None:
    """State must live beside its parameter, so the parameters move too."""
    holder = torch.nn.Module()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    private.parameters_and_buffers(holder)[0].update(
        {str(index): p for index, p in enumerate(parameters)}
    )
    move_model(holder, device, dtype)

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
