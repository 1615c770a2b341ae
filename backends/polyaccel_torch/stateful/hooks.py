"""Modules whose own code takes part in a load: hooks, overrides and extra state."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel.plugin.state import AnyValue, LoadContext, NewTensor, TrialLoad
from polyaccel_torch import private
from polyaccel_torch.stateful.names import ModuleNames, join, prefixes
from polyaccel_torch.stateful.parts import is_dense
from polyaccel_torch.tensors import as_tensor


def _is_overridden(cls: type, method: str) -> bool:
    return not getattr(cls, method).__module__.startswith("torch.nn.modules.")


def _overrides(module: nn.Module) -> tuple[bool, bool]:
    cls: type = type(module)
    return _class_overrides(cls)


@lru_cache(1024)
def _class_overrides(cls: type) -> tuple[bool, bool]:
    """Whether the class has its own way to load its tensors, and its extra state."""
    extra = cls.set_extra_state is not nn.Module.set_extra_state  # type: ignore[attr-defined]
    return _is_overridden(cls, private.LOAD_METHOD), extra


def _hooks(module: nn.Module) -> Iterator[Any]:
    for registered in private.load_hooks(module):
        for hook in registered.values():
            hook = getattr(hook, "hook", hook)
            yield getattr(hook, "func", hook)


def _may_change_keys(module: nn.Module) -> bool:
    """The hooks of FSDP and of recomputation accept nothing but the module's own state."""
    return _overrides(module)[0] or any(
        not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")
        for hook in _hooks(module)
    )


def modules_with_own_load(names: ModuleNames) -> list[str]:
    """The paths of the outermost submodules that have load hooks or override a load method."""
    if _is_overridden(type(names.root), "load_state_dict"):
        return [""]
    found = {
        path: None
        for path, module in names.modules.items()
        if any(_overrides(module)) or any(private.load_hooks(module))
    }
    return [path for path in found if found.keys().isdisjoint(prefixes(path))]


def modules_that_adapt(names: ModuleNames) -> set[str]:
    """The plain names of the submodules that may take other keys or shapes than they have."""
    found = {names.plain(path) for path, m in names.modules.items() if _may_change_keys(m)}
    return found | {""} if _is_overridden(type(names.root), "load_state_dict") else found


def _own_versions(names: ModuleNames) -> Iterator[tuple[str, nn.Module, Any]]:
    for path, module in names.modules.items():
        if not type(module).__module__.startswith("torch."):
            yield path, module, private.version(module)


def versions(names: ModuleNames) -> dict[str, int]:
    """The versions above 1 that the user's classes declare for the layout of their state."""
    own = _own_versions(names)
    return {names.plain(path): v for path, _, v in own if type(v) is int and v != 1}


def other_versions(names: ModuleNames, saved: Any) -> dict[str, int]:
    """The saved version of each submodule that has another now, and code that could convert."""
    if not isinstance(saved, dict):
        return {}
    return {
        name: saved.get(name, 1)
        for path, module, version in _own_versions(names)
        if type(version) is int
        and _may_change_keys(module)
        and saved.get(name := names.plain(path), 1) != version
    }


def call_load(
    names: ModuleNames, path: str, state: Mapping[str, Any], metadata: Any
) -> tuple[list[str], list[str]]:
    """Run torch's load on one submodule, under its whole keys. Gives the missing and left over."""
    top = names.modules[path]
    for part in reversed(path.split(".") if path else ()):
        top, child = nn.Module(), top
        top.add_module(part, child)
    missing: list[str] = []
    left_over: list[str] = []

    def take_differences(_: nn.Module, keys: Any) -> None:
        for ours, torchs in ((missing, keys.missing_keys), (left_over, keys.unexpected_keys)):
            ours += torchs
            torchs.clear()

    given = OrderedDict(state)
    setattr(given, private.STATE_METADATA, metadata)
    # A hook, as an override of load_state_dict may take no `strict` and return nothing.
    with top.register_load_state_dict_post_hook(take_differences):
        top.load_state_dict(given)
    return missing, left_over


class _Backup:
    """A submodule's attributes and values, as they were."""

    def __init__(self, root: nn.Module) -> None:
        stores: list[Any] = [vars(module) for module in root.modules()]
        stores += [
            v for store in stores for v in store.values() if isinstance(v, dict | list | set)
        ]
        self._stores = [(store, copy.copy(store)) for store in stores]
        self._tensors = [
            (tensor, type(tensor), tensor.data, self._copy(tensor))
            for tensor in (*root.parameters(), *root.buffers())
        ]

    @staticmethod
    def _copy(tensor: torch.Tensor) -> torch.Tensor | None:
        if nn.parameter.is_lazy(tensor):
            return None
        plain = type(tensor) in (torch.Tensor, nn.Parameter)
        return tensor.detach().to("cpu", copy=True) if plain else tensor.detach().clone()

    def restore(self) -> None:
        for store, contents in self._stores:
            store.clear()
            store.extend(contents) if isinstance(store, list) else store.update(contents)
        for tensor, cls, data, values in self._tensors:
            if values is None or (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
                tensor.data, tensor.__class__ = data, cls
            if values is not None:
                with torch.no_grad():
                    tensor.copy_(values)


class SubmoduleLoad(TrialLoad):
    """Hands a submodule its saved entries as they are, for its own code to rename or reshape."""

    def __init__(
        self,
        names: ModuleNames,
        path: str,
        raw: Mapping[str, Any],
        metadata: Any,
        versions: Any,
        tied: set[int],
    ) -> None:
        self._names, self._path, self._name, self._tied = names, path, names.plain(path), tied
        self._state = {self._within(key): value for key, value in raw.items()}
        self._backup: _Backup | None = None
        self._attempts: list[Any]
        if isinstance(versions, dict):
            changed = other_versions(names, versions)
            paths = {p: changed[n] for p in names.modules if (n := names.plain(p)) in changed}
            self._attempts = [dict(metadata or {}) | {p: {"version": v} for p, v in paths.items()}]
        else:  # Nothing says which version of the code saved it: this one, or else the first.
            self._attempts = [metadata, None]

    def _within(self, raw_key: str) -> str:
        return self._names.plain(raw_key)[len(self._name) :].lstrip(".")

    def state(self) -> dict[str, Any]:
        return self._state

    def template(self, context: LoadContext) -> dict[str, Any]:
        if not isinstance(context.tree, dict):
            raise errors.CheckpointMismatchError("it is a module, and no dict was saved for it")
        template: dict[str, Any] = {}
        for key, saved in context.tree.items():
            own: Any = self._state.get(key)
            fits = is_dense(own) and getattr(saved, "shape", None) == tuple(own.shape)
            template[key] = (
                NewTensor(own) if fits else AnyValue(None if nn.parameter.is_lazy(own) else own)
            )
        return template

    def load(self, state: dict[str, Any]) -> None:
        given = {}
        for key, value in state.items():
            if type(value) in (NewTensor, AnyValue):  # The file leaves it out on purpose.
                value = self._state.get(key)
            elif isinstance(value, np.ndarray) and not str(key).endswith("_extra_state"):
                value = as_tensor(value)
            given[self._names.raw(join(self._name, str(key)))] = value
        self._backup = _Backup(self._names.modules[self._path])
        counts = []
        for metadata in self._attempts:
            counts.append(self._attempt(given, metadata))
            if not counts[-1]:
                return
        if counts[0] <= counts[-1] and len(counts) > 1:
            self._attempt(given, self._attempts[0])
        if self._error is not None:
            reason = f"{type(self._error).__name__}: {self._error}"
            raise errors.CheckpointMismatchError(f"its own load failed ({reason})") from self._error

    def _attempt(self, given: Mapping[str, Any], metadata: Any) -> float:
        """Load from the start. Gives the number of keys that differ, or infinity for an error."""
        if hasattr(self, "_error"):
            self.undo()
        self._error: Exception | None = None
        self.missing, self.left_over = [], []
        try:
            missing, left_over = call_load(self._names, self._path, given, metadata)
        except Exception as error:
            self._error = error
            return np.inf
        lacking = map(self._within, missing)
        self.missing = [key for key in lacking if id(self._state.get(key)) not in self._tied]
        self.left_over = list(map(self._within, left_over))
        return len(self.missing) + len(self.left_over)

    def undo(self) -> None:
        if self._backup is not None:
            self._backup.restore()
