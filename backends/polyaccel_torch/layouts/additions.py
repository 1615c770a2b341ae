"""Warns of a parameter that joins a model after `parallelize`: each rank would train its own."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import cache
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from polyaccel_torch import private
from polyaccel_torch.layouts.syncing import NotCopied

_KEY = "polyaccel_members"


class _Members(NotCopied):
    """The modules and the parameters that one model had when it was laid out."""

    def __init__(self, model: nn.Module, is_split: bool) -> None:
        self.by_id = {id(each): each for each in (*model.modules(), *model.parameters())}
        self.is_split = is_split

    def check(self, module: nn.Module, name: str, parameters: Iterable[nn.Parameter]) -> None:
        if any(each.requires_grad and id(each) not in self.by_id for each in parameters):
            logging.getLogger("polyaccel").warning(
                f"{type(module).__name__}.{name} was set after parallelize. Its gradients are not "
                "averaged, so each rank would train its own. Add layers and adapters first."
            )
            for key in self.by_id:  # Once is enough.
                _members_of.pop(key, None)


# By id, since the hooks see every module, and one that is being built may have no hash yet.
_members_of: WeakValueDictionary[int, _Members] = WeakValueDictionary()


def watch(model: nn.Module, *, is_split: bool) -> None:
    members = vars(model)[_KEY] = _Members(model, is_split)
    _members_of.update(dict.fromkeys(map(id, model.modules()), members))
    _register_hooks()


@cache
def _register_hooks() -> None:
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)


def _on_module(module: nn.Module, name: str, child: nn.Module | None) -> None:
    members = _members_of.get(id(module))
    if members and child is not None and id(child) not in members.by_id:
        members.check(module, name, child.parameters())


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    members = _members_of.get(id(module))
    # FSDP itself puts each gathered parameter in the place of its shard.
    if members and not (members.is_split and name in private.parameters_and_buffers(module)[0]):
        members.check(module, name, [parameter])
