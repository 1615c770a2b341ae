"""The state of torch's modules and optimizers."""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from polyaccel.plugin import errors
from polyaccel.plugin.state import Context, Like, Stateful
from polyaccel_torch import private

# By class name: importing torch._dynamo, only to recognise its wrapper, takes seconds.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": private.COMPILED_CHILD,
}
_WRAPPER_PART = re.compile(rf"(?<![^.])({private.COMPILED_CHILD}|{private.RECOMPUTED_CHILD})\.")


def _wrapped_child(cls: type) -> str | None:
    bases = (base for base in cls.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[base.__name__] for base in bases if base.__name__ in _WRAPPERS), None)


def _loads_in_its_own_way(cls: type) -> bool:
    return any(
        not getattr(cls, name).__module__.startswith("torch.nn.modules.")
        for name in ("load_state_dict", private.LOAD_METHOD)
    )


def _is_observer(cls: type) -> bool:
    return any(base.__module__.startswith("torch.ao.quantization.") for base in cls.__mro__)


class ModuleState(Stateful):
    """A module's `state_dict`, under the keys that it would have without wrappers."""

    is_model = True

    def __init__(self, module: torch.nn.Module) -> None:
        while child := _wrapped_child(type(module)):
            module = getattr(module, child)
        self._module = module
        try:
            raw = module.state_dict(keep_vars=True)
        except TypeError:  # An override that takes no options.
            raw = module.state_dict()
        self._raw: dict[str, Any] = dict(raw)  # Half the size of the OrderedDict.
        self._metadata = getattr(raw, private.STATE_METADATA, None)
        self._saved_as_none: set[str] = set()
        self._only_copies = False

    @cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        return dict(self._module.named_modules(remove_duplicate=False))

    @cached_property
    def _state(self) -> dict[str, Any]:
        children = {cls: _wrapped_child(cls) for cls in set(map(type, self._modules.values()))}
        hidden = {
            f"{path}.{child}"
            for path, module in self._modules.items()
            if (child := children[type(module)])
        }
        if not hidden:
            return self._raw

        def clean(key: str) -> str:
            parts = key.split(".")
            return ".".join(p for i, p in enumerate(parts, 1) if ".".join(parts[:i]) not in hidden)

        return {clean(key): value for key, value in self._raw.items()}

    def state(self) -> dict[str, Any]:
        return self._state

    def frozen(self) -> list[str]:
        """All but the parameters that need gradients, and the statistics of batch norms."""
        norms = [m for m in self._modules.values() if getattr(m, "track_running_stats", False)]
        changing = {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
        changing |= {id(param) for param in self._module.parameters() if param.requires_grad}
        return [key for key, value in self._state.items() if id(value) not in changing]

    def template(self, context: Context) -> dict[str, Any]:
        self._only_copies = self._check_only_copies()  # Now, before the plan takes its memory.
        # A module's extra state is its own affair, and may have any shape.
        free = [key for key in self._state if key.endswith("_extra_state")]
        self._saved_as_none = {key for key in free if context.saved().get(key, 0) is None}
        free += [
            key
            for key in self._self_sizing()
            if getattr(context.saved().get(key), "shape", None)
            not in (None, self._state[key].shape)
        ]
        template = {**self._state, **dict.fromkeys(free)} if free else self._state
        # Files from before batch norms counted their batches load in torch, which keeps the count.
        counters = {key for key in template if key.rpartition(".")[2] == "num_batches_tracked"}
        if counters and counters.isdisjoint(context.saved()):
            return {key: value for key, value in template.items() if key not in counters}
        return template

    def _self_sizing(self) -> list[str]:
        """The buffers of torch's quantization observers, which take the shape that was saved."""
        observers = set(filter(_is_observer, set(map(type, self._modules.values()))))
        buffers = {
            id(buffer)
            for module in self._modules.values()
            if type(module) in observers
            for buffer in module.buffers(recurse=False)
        }
        return [key for key, value in self._state.items() if id(value) in buffers]

    def rename(self, key: str) -> str:
        bare = key if key in self._state else _WRAPPER_PART.sub("", key)
        while bare not in self._state and bare.startswith("module."):
            bare = bare.removeprefix("module.")
        return bare if bare in self._state else key

    def load(self, state: dict[str, Any]) -> None:
        # The tensors are in place already, and load_state_dict takes time that is quadratic in
        # the number of children. So it is called only where a module may do more than copy.
        if self._only_copies:
            return
        filled: Any = OrderedDict(
            (raw, old if state.get(key) is None and key not in self._saved_as_none else state[key])
            for (raw, old), key in zip(self._raw.items(), self._state, strict=True)
        )
        setattr(filled, private.STATE_METADATA, self._metadata)
        self._module.load_state_dict(filled)

    def _check_only_copies(self) -> bool:
        modules = self._modules.values()
        if any(map(_loads_in_its_own_way, set(map(type, modules)))) or any(
            any(private.load_hooks(module)) for module in modules
        ):
            return False
        stores = chain.from_iterable(map(private.parameters_and_buffers, modules))
        live = {id(tensor) for store in stores for tensor in store.values()}
        return all(id(value) in live for value in self._raw.values())


# What torch's own optimizers keep for each parameter: always, and under some options.
_SLOTS = {
    "Adadelta": ("step square_avg acc_delta", ""),
    "Adafactor": ("step", "row_var col_var variance"),
    "Adagrad": ("step sum", ""),
    "Adam": ("step exp_avg exp_avg_sq", "max_exp_avg_sq"),
    "Adamax": ("step exp_avg exp_inf", ""),
    "ASGD": ("step eta mu ax", ""),
    "Muon": ("momentum_buffer", ""),
    "NAdam": ("step mu_product exp_avg exp_avg_sq", ""),
    "RAdam": ("step exp_avg exp_avg_sq", ""),
    "RMSprop": ("step square_avg", "momentum_buffer grad_avg"),
    "Rprop": ("step prev step_size", ""),
    "SGD": ("", "momentum_buffer"),
    "SparseAdam": ("step exp_avg exp_avg_sq", ""),
}
_SLOTS["AdamW"] = _SLOTS["Adam"]
_SCALARS = ("step", "eta", "mu", "mu_product")
_FACTORS = {"row_var": -1, "col_var": -2}


class OptimizerState(Stateful):
    """An optimizer's `state_dict`. torch accepts slots of any shape, so they are checked here."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        cls = type(optimizer)
        is_torchs = cls.__module__.startswith("torch.optim")
        self._slots = _SLOTS.get(cls.__name__) if is_torchs else None

    @cached_property
    def _own(self) -> dict[str, Any]:
        own: dict[str, Any] = self._optimizer.state_dict()
        return own

    @cached_property
    def _params(self) -> dict[Any, torch.Tensor]:
        groups = zip(self._own["param_groups"], self._optimizer.param_groups, strict=True)
        return {
            index: param
            for packed, group in groups
            for index, param in zip(packed["params"], group["params"], strict=True)
        }

    def state(self) -> dict[str, Any]:
        return self._own

    def template(self, context: Context) -> dict[str, Any]:
        slots: dict[str, dict[str, Any]] = {}
        groups: dict[str, dict[str, int]] = {}
        others: dict[str, None] = {}
        names: list[str] = []
        for name, leaf in context.saved().items():
            match name.split(".", 3):
                case ["state", index, slot, *below]:
                    slots.setdefault(index, {})[slot] = None if below else leaf
                case ["param_groups", index, option, *below]:
                    group = groups.setdefault(index, {})
                    group[option] = group.get(option, 0) + len(below)
                    if option == "param_names" and isinstance(leaf, str):
                        names.append(leaf)
                case [key, *_] if key not in ("state", "param_groups"):
                    others[key] = None
        if groups:
            self._check_groups(groups)
            self._check_order(names)
        state = {
            index: self._slot_templates(index, slots[str(index)])
            for index in self._params
            if str(index) in slots
        }
        extras = dict.fromkeys(self._own) | ({} if self._slots else others)
        return extras | {"state": state, "param_groups": None}

    def _check_groups(self, saved: Mapping[str, Mapping[str, int]]) -> None:
        ours = [len(group["params"]) for group in self._own["param_groups"]]
        theirs = [group.get("params", 0) for group in saved.values()]
        if ours != theirs:
            raise errors.CheckpointMismatchError(
                f"its groups have {ours} parameters, and those that were saved have {theirs}"
            )
        # Newer releases of torch add switches, and fill those in themselves.
        defaults = self._optimizer.defaults.items() if self._slots else ()
        needed = [key for key, value in defaults if not isinstance(value, bool | None)]
        if lacking := [key for key in needed if any(key not in group for group in saved.values())]:
            raise errors.CheckpointMismatchError(
                f"it is {type(self._optimizer).__name__}, and another kind of optimizer was "
                f"saved, which has no {', '.join(lacking)}"
            )

    def _check_order(self, saved: list[str]) -> None:
        """Slots go by position. Where the parameters have names, a changed order can be seen."""
        ours = [
            name for group in self._own["param_groups"] for name in group.get("param_names", ())
        ]
        if ours != saved and sorted(ours) == sorted(saved):
            here, there = next(pair for pair in zip(ours, saved, strict=True) if pair[0] != pair[1])
            raise errors.CheckpointMismatchError(
                f"it has {here} in the place where {there} was saved. Give it its parameters in "
                "the same order"
            )

    def _slot_templates(self, index: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
        param = self._params[index]
        present = self._optimizer.state.get(param, {})
        if self._slots is None:
            return {
                slot: Like(param, leaf.dtype) if getattr(leaf, "shape", 0) == param.shape else None
                for slot, leaf in saved.items()
            }
        always, optional = (names.split() for names in self._slots)
        templates: dict[str, Any] = {}
        for slot in always + [name for name in optional if name in saved]:
            if slot in _SCALARS or saved.get(slot, 0) is None:
                templates[slot] = None
            elif isinstance(present.get(slot), torch.Tensor):
                templates[slot] = present[slot]
            elif slot in _FACTORS and param.dim() > 1:
                templates[slot] = Like(param.detach().narrow(_FACTORS[slot], 0, 1))
            else:
                templates[slot] = Like(param)
        return templates

    def load(self, state: dict[str, Any]) -> None:
        # A load that is not strict leaves a template where nothing was saved.
        slots = {
            index: values
            for index, values in state["state"].items()
            if not any(
                isinstance(value, Like) or (value is None and self._slots and slot in _SCALARS)
                for slot, value in values.items()
            )
        }
        saved = state["param_groups"] or self._own["param_groups"]
        groups = []
        for ours, theirs in zip(self._own["param_groups"], saved, strict=True):
            indices = ours["params"]
            if self._slots and indices and indices == list(range(indices[0], indices[-1] + 1)):
                indices = range(indices[0], indices[-1] + 1)  # torch searches it for each slot.
            groups.append(copy.copy(theirs) | {"params": indices})
        extras = {key: self._own.get(key) if v is None else v for key, v in state.items()}
        self._optimizer.load_state_dict(extras | {"state": slots, "param_groups": groups})
        self._undo_casts(slots)

    def _undo_casts(self, slots: Mapping[Any, Mapping[str, Any]]) -> None:
        """torch casts every slot to its parameter's dtype, which rounds float32 beside bf16."""
        for index, values in slots.items():
            loaded = self._optimizer.state.get(self._params[index], {})
            for slot, value in values.items():
                now = loaded.get(slot)
                if slot != "step" and torch.is_tensor(now) and torch.is_tensor(value):
                    loaded[slot] = now if now.dtype == value.dtype else value.to(now.device)
