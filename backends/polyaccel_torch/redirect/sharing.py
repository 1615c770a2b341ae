"""Tensors that go to another process. CUDA shares their memory; few other devices can."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from polyaccel_torch.redirect import private
from polyaccel_torch.redirect.patching import Function, wrap
from polyaccel_torch.redirect.target import TARGET, true_type


def install() -> None:
    share = private.PICKLERS[torch.Tensor]

    def reduce(tensor: torch.Tensor) -> Any:
        """A loader's worker never touches its batch again, so a copy serves as well."""
        if not tensor.is_cpu and TARGET.holds(tensor) and torch.utils.data.get_worker_info():
            return _arrive, (tensor.cpu(), tensor.device)
        return share(tensor)

    ForkingPickler.register(torch.Tensor, reduce)

    def share_storage(original: Function, storage: Any, *args: Any, **kwargs: Any) -> Any:
        if true_type(storage.device) == TARGET.kind != "cpu":
            raise TARGET.redirection.refusal(
                "Sharing a tensor between processes",
                "Send tensor.cpu(), and move it in the other process.",
            )
        return original(storage, *args, **kwargs)

    for name in private.SHARE_STORAGE:
        wrap(torch.UntypedStorage, name)(share_storage)


def _arrive(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)
