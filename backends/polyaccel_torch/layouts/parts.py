"""Lets a script call a part of a sharded model, as PEFT's `generate` does.

FSDP gathers the parameters that lie outside the blocks only when the model itself is called. So a
part that is called alone runs in the place of the model's `forward`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.attachments import ForwardWrapper, has_forward


class _ModelForward(ForwardWrapper):
    """Knows whether the model is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._model = model
        self._substitute: Callable[..., Any] | None = None
        self.is_running = self.has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, self._substitute = self._substitute or self.__wrapped__, None
        before, self.is_running, self.has_run = self.is_running, True, True
        try:
            return forward(*args, **kwargs)
        finally:
            self.is_running = before

    def run_instead(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._substitute = forward
        try:
            return self._model(*args, **kwargs)
        finally:
            self._substitute = None

    def before_block(self, *call: object) -> None:
        """FSDP takes the first module that is called for the whole model."""
        if not self.has_run:
            with torch.no_grad():
                self.run_instead(lambda: None)


class _PartForward(ForwardWrapper):
    def __init__(self, part: nn.Module, model: _ModelForward) -> None:
        super().__init__(part)
        self._model = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._model.is_running or private.current_backward_id() >= 0:
            return self.__wrapped__(*args, **kwargs)
        return self._model.run_instead(self.__wrapped__, *args, **kwargs)


def _save_whole_weights(save: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if options.get("state_dict") is None:
        raise errors.UnsupportedError(
            "save_pretrained cannot gather a sharded model. On all ranks, call "
            "export_checkpoint(model, folder), which from_pretrained opens; or pass "
            "state_dict=full_state_dict(model)."
        )
    return save(*args, **options)


def guard_save_pretrained(model: nn.Module) -> None:
    """A copy of the model keeps the guard, since its weights are sharded too."""
    if callable(save := getattr(model, "save_pretrained", None)):
        vars(model)["save_pretrained"] = partial(_save_whole_weights, save)


def allow_calls_of_parts(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """`blocks` are the model's other units, which FSDP gathers by themselves."""
    whole = _ModelForward(model)
    for block in blocks:
        block.register_forward_pre_hook(whole.before_block, prepend=True)
    inside = {module for block in blocks for module in block.modules()}
    for module in model.modules():
        is_part = module is not model and module not in inside and has_forward(module)
        if is_part and next(module.parameters(), None) is not None:
            _PartForward(module, whole)
