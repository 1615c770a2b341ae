"""torch's own wrappers around a model, which a script may have applied itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from polyaccel_torch import private
from polyaccel_torch.attachments import find_sync


def from_outside_in(model: Any) -> Iterator[Any]:
    """`model`, and then whatever each wrapper holds."""
    yield model
    if isinstance(model, DistributedDataParallel | DataParallel):
        yield from from_outside_in(model.module)
    elif private.is_compiled(model):
        yield from from_outside_in(getattr(model, private.COMPILED_CHILD))


def no_sync(model: Any) -> AbstractContextManager[object]:
    region: AbstractContextManager[object] = nullcontext()
    for layer in from_outside_in(model) if isinstance(model, nn.Module) else ():
        engine = find_sync(layer) or layer
        if hasattr(type(engine), "no_sync"):
            region = engine.no_sync()
            break
        if hasattr(type(engine), "set_requires_gradient_sync"):
            return _fsdp_no_sync(engine)
    return region


@contextmanager
def _fsdp_no_sync(model: Any) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)
