"""What `run_on_host` needs of torch: layers' weights lent to the host, and writes brought back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from polyaccel_torch import private


@contextmanager
def _writing_back(original: torch.Tensor, copy: torch.Tensor) -> Iterator[None]:
    """Whatever the block does to `copy` is then done to `original`."""
    # Values are compared, since torch does not count a write through NumPy, or by batch norm.
    before, history = copy.detach().clone(), copy.grad_fn
    yield
    is_recorded = copy.grad_fn is not history
    if is_recorded or not _are_same(before, copy.detach()):
        with torch.set_grad_enabled(is_recorded):
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            original.copy_(copy)


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    def as_bytes(tensor: torch.Tensor) -> torch.Tensor:  # A NaN is then equal to itself.
        values = tensor.to_dense().resolve_conj().resolve_neg()
        return values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return first.shape == second.shape and torch.equal(as_bytes(first), as_bytes(second))


def _put_back(store: dict[str, Any], name: str, original: torch.Tensor, copy: torch.Tensor) -> None:
    value = store.get(name)
    if value is copy:
        store[name] = original
    elif isinstance(value, torch.Tensor):  # The layer has assigned another.
        store[name] = value.to(original.device)


@contextmanager
def host_scope(
    host: torch.device, copies: Sequence[tuple[Any, Any]], layers: Sequence[Any]
) -> Iterator[None]:
    """As `Tensors.host_scope`."""
    pairs = {id(original): (original, copy) for original, copy in copies}
    slots = [
        (store, name, tensor)
        for layer in layers
        if isinstance(layer, torch.nn.Module)
        for module in layer.modules()
        for store in (*private.parameters_and_buffers(module), vars(module))
        for name, tensor in store.items()
        if isinstance(tensor, torch.Tensor) and tensor.device != host
    ]
    if not pairs and not slots:  # Nothing else here can be traced by torch.compile.
        with host:
            yield
        return
    with ExitStack() as stack:
        for store, name, tensor in slots:
            if store[name] is tensor:  # A layer may be given twice.
                if id(tensor) not in pairs:
                    pairs[id(tensor)] = tensor, tensor.to(host)
                store[name] = pairs[id(tensor)][1]
                stack.callback(_put_back, store, name, tensor, store[name])
        for original, copy in pairs.values():
            stack.enter_context(_writing_back(original, copy))
        # The layer's input may have been lowered by the device's autocast, and its weights not.
        kind = slots[0][2].device.type if slots else None
        if kind and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(host.type, torch.get_autocast_dtype(kind)))
        with host:
            yield
