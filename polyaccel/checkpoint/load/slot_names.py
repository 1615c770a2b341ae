"""Names for the slots of a saved torch optimizer, which itself knows its parameters by index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from polyaccel.checkpoint.format.source import LazyTensor, entries, join

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def _is_optimizer(node: Any) -> bool:
    if not isinstance(node, dict) or not isinstance(node.get("state"), dict):
        return False
    groups = node.get("param_groups")
    return isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups)


def _names_in(model: Any, optimizer: Mapping[str, Any]) -> list[str] | None:
    """A saved model's parameters, if the optimizer's slots fit all of them, in their order."""
    if not isinstance(model, dict):
        return None
    tensors: dict[int, tuple[str, LazyTensor]] = {}
    for name, tensor in model.items():
        if isinstance(tensor, LazyTensor) and not str(name).endswith(_BUFFERS):
            tensors.setdefault(id(tensor), (name, tensor))
    indices = optimizer["param_groups"][0]["params"]
    if len(tensors) != len(indices):
        return None
    for index, (_, tensor) in zip(indices, tensors.values(), strict=True):
        slots = entries(optimizer["state"].get(index)) or ()
        shapes = {slot.shape for _, slot in slots if isinstance(slot, LazyTensor) and slot.shape}
        if shapes and tensor.shape not in shapes:
            return None
    return [name for name, _ in tensors.values()]


def _parameter_names(optimizer: Mapping[str, Any], siblings: Mapping[Any, Any]) -> list[str]:
    groups = optimizer["param_groups"]
    if all("param_names" in group for group in groups):
        return [name for group in groups for name in group["param_names"]]
    if len(groups) > 1:  # Groups may take the parameters in any order.
        return []
    fits = {tuple(names) for model in siblings.values() if (names := _names_in(model, optimizer))}
    return list(fits.pop()) if len(fits) == 1 else []


def _aliases(node: Any, name: str, siblings: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    if _is_optimizer(node):
        state = join(name, "state")
        indices = (index for group in node["param_groups"] for index in group["params"])
        for index, parameter in zip(indices, _parameter_names(node, siblings), strict=False):
            yield join(state, index), join(state, parameter)
        return
    for key, child in entries(node) or ():
        if entries(child) is not None:
            yield from _aliases(
                child, join(name, key), node if isinstance(node, dict) else siblings
            )


def slot_aliases(tree: Any) -> dict[str, str]:
    """For each `optimizer.state.3` whose parameter can be told, `optimizer.state.fc.weight`."""
    return dict(_aliases(tree, "", {}))
