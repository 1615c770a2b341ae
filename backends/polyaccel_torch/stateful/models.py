"""The state of a module, under the keys that it would have without wrappers."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn

from polyaccel.plugin import errors
from polyaccel.plugin.state import AnyValue, LoadContext, SavedState, Stateful
from polyaccel_torch import private
from polyaccel_torch.attachments import finish_initialising
from polyaccel_torch.stateful import hooks, uninitialised
from polyaccel_torch.stateful.names import ModuleNames, join, prefixes, unwrapped, without_wrappers
from polyaccel_torch.stateful.parts import is_dense

logger = logging.getLogger("polyaccel")


class ModuleState(Stateful):
    """A module's `state_dict`.

    Its tensors are filled in place. `load_state_dict` takes time that is quadratic in the number
    of children, so it is called only on the submodules that do more than copy.
    """

    is_model = True

    def __init__(self, module: nn.Module) -> None:
        self._module = unwrapped(module)
        self._to_call: dict[str, dict[str, Any]] = {}
        self._given_memory: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._warnings: list[str] = []

    @cached_property
    def _names(self) -> ModuleNames:
        return ModuleNames(self._module)

    @cached_property
    def _raw(self) -> dict[str, Any]:
        try:
            raw = self._module.state_dict(keep_vars=True)
        except TypeError:  # An override that takes no options.
            raw = self._module.state_dict()
        self._metadata = getattr(raw, private.STATE_METADATA, None)
        return dict(raw)  # Half the size of the OrderedDict.

    @cached_property
    def _state(self) -> dict[str, Any]:
        if not self._names.has_wrappers:
            return self._raw
        return {self._names.plain(key): value for key, value in self._raw.items()}

    def state(self) -> dict[str, Any]:
        return self._state

    def for_save(self, *, alone: bool) -> SavedState:
        finish_initialising(self._module)
        notes = {
            "versions": hooks.versions(self._names),
            "buffers": uninitialised.buffer_sums(self._names),
            "small_buffers": uninitialised.small_values(self._names),
        }
        return SavedState(self._state, notes)

    def frozen(self) -> list[str]:
        """The buffers but batch norms' statistics, and the parameters that need no gradients."""
        frozen = set()
        for path, module in self._names.modules.items():
            params, buffers = private.parameters_and_buffers(module)
            names = [name for name, p in params.items() if p is not None and not p.requires_grad]
            names += [] if getattr(module, "track_running_stats", False) else buffers
            frozen |= {self._names.plain(join(path, name)) for name in names}
        return [key for key in self._state if not frozen.isdisjoint((key, *prefixes(key)))]

    def rename(self, key: str) -> str:
        if key in self._state:
            return key
        bare = without_wrappers(key)
        while bare not in self._state and bare.startswith("module."):
            bare = bare.removeprefix("module.")
        return bare if bare in self._state else key

    def template(self, context: LoadContext) -> Any:
        notes = context.notes if isinstance(context.notes, dict) else {}
        self._given_memory, self._warnings = uninitialised.plan_buffers(
            self._names, notes.get("buffers"), notes.get("small_buffers"), context.may_lack
        )
        template = self._with_memory(context)
        context.before_filling(self._give_memory)
        live = self._live()
        unchecked = {
            key: AnyValue(value)
            for key, value in self._state.items()
            if id(value) not in live and (key.endswith("_extra_state") or not is_dense(value))
        }
        template = template | unchecked if unchecked else template
        # Files from before batch norms counted their batches load in torch, which keeps the count.
        counters = {key for key in template if f".{key}".endswith(".num_batches_tracked")}
        if counters and counters.isdisjoint(context.saved()):
            template = {key: value for key, value in template.items() if key not in counters}
        self._to_call = self._by_owner(live)
        if self._to_call and (flexible := hooks.modules_that_adapt(self._names)):
            return self._delegate(template, flexible, context, notes.get("versions"))
        return template

    def _live(self) -> set[int]:
        modules = self._names.modules.values()
        stores = chain.from_iterable(map(private.parameters_and_buffers, modules))
        return {id(tensor) for store in stores for tensor in store.values()}

    def _with_memory(self, context: LoadContext) -> dict[str, Any]:
        """The state, with a real tensor for each one on the meta device that was saved."""
        empty = {k: v for k, v in self._state.items() if torch.is_tensor(v) and v.is_meta}
        if not empty:
            return self._state
        saved = {id(value): value for key, value in empty.items() if key in context.saved()}
        device = uninitialised.device_for_meta(self._module)
        real = {key: torch.empty_like(value, device=device) for key, value in saved.items()}
        self._given_memory += [(saved[key], real[key]) for key in saved]
        for tensor in real.values():
            context.unseen(tensor)
        if rest := [key for key, value in empty.items() if id(value) not in real]:
            self._warnings.append(
                f"{errors.abridged(rest, 4)} stayed on the meta device, as nothing was saved "
                "for them. Load or initialise them before the model is used."
            )
        return {key: real.get(id(value), value) for key, value in self._state.items()}

    def _by_owner(self, live: set[int]) -> dict[str, dict[str, Any]]:
        """The raw entries under each of the outermost submodules that do more than copy."""
        owners: dict[str, dict[str, Any]] = {
            path: {} for path in hooks.modules_with_own_load(self._names)
        }
        for key, value in self._raw.items():
            owner = next((p for p in prefixes(key) if p in owners), None) if owners else None
            if owner is not None:
                owners[owner][key] = value
            elif id(value) not in live:
                return {"": self._raw}
        return owners

    def _delegate(
        self, template: dict[str, Any], flexible: set[str], context: LoadContext, versions: Any
    ) -> Any:
        """Hand each part that does not fit to its own code, which may rename or reshape it."""
        saved = context.saved()
        tied = {id(value) for key, value in self._state.items() if key in saved}
        differing = chain(
            _differences(template, saved, lambda k: context.may_lack(k) or id(template[k]) in tied),
            (f"{path}." for path in hooks.other_versions(self._names, versions)),
        )
        suspects = {p for key in differing for p in prefixes(key) if p in flexible}
        around = {p for path in suspects for p in (path, *prefixes(path))}
        filled = {p for key in saved for p in prefixes(key)}
        for path, raw in list(self._to_call.items()):
            name = self._names.plain(path)
            if name not in around or name not in filled or uninitialised.any_meta(raw.values()):
                continue
            del self._to_call[path]
            part = hooks.SubmoduleLoad(self._names, path, raw, self._metadata, versions, tied)
            if not path:
                return part
            template = {k: v for k, v in template.items() if not k.startswith(f"{name}.")}
            template[name] = part
        return template

    def _give_memory(self) -> None:
        for tensor, values in self._given_memory:
            uninitialised.give_values(tensor, values)
        for warning in self._warnings:
            logger.warning(
                "In the loaded %s: %s", type(self._module).__name__, errors.printable(warning)
            )

    def load(self, state: Any) -> None:
        for path, raw in self._to_call.items():
            values = {key: state.get(self._names.plain(key), old) for key, old in raw.items()}
            filled = {k: raw[k] if type(v) is AnyValue else v for k, v in values.items()}
            hooks.call_load(self._names, path, filled, self._metadata)


def _differences(own: Mapping[str, Any], saved: Mapping[str, Any], may_lack: Any) -> Iterator[str]:
    """The keys that only one side has, and those whose shapes differ."""
    found = set()
    for key, leaf in saved.items():
        known = key if key in own else next((p for p in prefixes(key) if p in own), None)
        found.add(known)
        value: Any = own.get(key)
        reshaped = is_dense(value) and getattr(leaf, "shape", None) != tuple(value.shape)
        if known is None or reshaped or nn.parameter.is_lazy(value):
            yield key
    yield from (key for key in own if key not in found and not may_lack(key))
