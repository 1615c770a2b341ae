"""The state of torch's optimizers. torch accepts slots of any shape, so they are checked here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any

import torch

from polyaccel.plugin import errors
from polyaccel.plugin.state import (
    AnyValue,
    FixedValue,
    LoadContext,
    NewTensor,
    SavedState,
    Stateful,
)
from polyaccel_torch.replaced import follow_replacements
from polyaccel_torch.stateful import hooks
from polyaccel_torch.stateful.names import ModuleNames, prefixes, unwrapped
from polyaccel_torch.stateful.parts import is_dense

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
# They choose kernels, and so belong to the device that the optimizer was made for.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def _children(saved: Any) -> dict[Any, Any]:
    """One level of a saved tree, also if its keys are flat, as in "state.0.step"."""
    if not isinstance(saved, dict):
        return dict(enumerate(saved)) if isinstance(saved, list | tuple) else {}
    children: dict[Any, Any] = {}
    for key, child in saved.items():
        head, dot, rest = str(key).partition(".")
        if head.isdecimal() or head in ("state", "param_groups"):
            key = int(head) if dot and head.isdecimal() else head if dot else key
            child = {rest: child} if dot else child
        known = children.get(key)
        children[key] = (
            known | child if isinstance(known, dict) and isinstance(child, dict) else child
        )
    return children


def _leaves(saved: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(saved, dict | list | tuple) or not saved:
        yield name, saved
        return
    for key, child in saved.items() if isinstance(saved, dict) else enumerate(saved):
        yield from _leaves(child, f"{name}.{key}" if name else str(key))


def _is_by_columns(leaf: Any) -> bool:
    is_matrix = type(leaf) is torch.Tensor and is_dense(leaf) and leaf.dim() == 2
    return is_matrix and not leaf.is_contiguous() and leaf.T.is_contiguous()


def _resizable(context: LoadContext) -> set[int]:
    """The ids of the parameters whose modules may give them the saved shape in this load."""
    found: set[int] = set()
    for peer in context.peers():
        if isinstance(peer, torch.nn.Module):
            names = ModuleNames(unwrapped(peer))
            flexible = hooks.modules_that_adapt(names)
            named = names.root.named_parameters()
            found |= {id(p) for k, p in named if not flexible.isdisjoint(prefixes(names.plain(k)))}
    return found


class OptimizerState(Stateful):
    """An optimizer's `state_dict`, which may have torch's layout anywhere within it, or nowhere."""

    def __init__(self, optimizer: Any) -> None:
        follow_replacements(optimizer)  # It may have been made before `parallelize`.
        self._optimizer = optimizer
        self._inner = optimizer  # What holds the slots.
        self._resized: list[tuple[torch.Tensor, tuple[int, ...]]] = []

    @cached_property
    def _slots(self) -> tuple[str, str] | None:
        cls = type(self._inner)
        return _SLOTS.get(cls.__name__) if cls.__module__.startswith("torch.optim") else None

    @cached_property
    def _own(self) -> Any:
        return self._optimizer.state_dict()

    def state(self) -> Any:
        return self._own

    def for_save(self, *, alone: bool) -> SavedState:
        # Note the matrices that lie by columns, as `eigh` gives them: the layout changes rounding.
        leaves = () if self._slots else _leaves(self._own)
        names = [name for name, leaf in leaves if _is_by_columns(leaf)]
        return SavedState(self._own, {"by_columns": names} if names else None)

    def _params(self, own: Any) -> dict[Any, torch.Tensor] | None:
        """The parameters by their keys in `own`, if that has torch's layout."""
        if not isinstance(own, dict) or not isinstance(own.get("state"), dict):
            return None
        try:
            groups = zip(own["param_groups"], self._optimizer.param_groups, strict=True)
            params = {
                index: param
                for packed, group in groups
                for index, param in zip(packed["params"], group["params"], strict=True)
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return params if all(isinstance(index, int | str) for index in params) else None

    def _has_layout(self, own: Any) -> bool:
        return self._params(own) is not None or (
            type(own) is dict and any(map(self._has_layout, own.values()))
        )

    def template(self, context: LoadContext) -> Any:
        context.before_filling(self._check_resized)
        self._resizable = cache(lambda: _resizable(context))
        self._by_columns = set((context.notes or {}).get("by_columns", ()))
        own = self._own
        if type(own) is dict and not self._has_layout(own):
            others = {key: AnyValue(None) for key in _children(context.tree)}
            return others | {key: AnyValue(value) for key, value in own.items()}
        return self._template(own, context.tree)

    def _template(self, own: Any, tree: Any) -> Any:
        if not self._has_layout(own):
            return AnyValue(own)
        saved = _children(tree)
        template: dict[Any, Any] = {} if self._slots else dict.fromkeys(saved, AnyValue(None))
        params = self._params(own)
        if params is None:
            return template | {k: self._template(v, saved.get(k)) for k, v in own.items()}
        groups: dict[str, dict[str, int]] = {}
        names: list[str] = []
        for name, leaf in _leaves(saved.get("param_groups")):
            match name.split(".", 2):
                case [index, option, *below]:
                    group = groups.setdefault(index, {})
                    group[option] = group.get(option, 0) + len(below)
                    if option == "param_names" and isinstance(leaf, str):
                        names.append(leaf)
        if groups:
            self._check_groups(own, groups)
            self._check_order(own, names)
        indices = {str(index): index for index in params}
        state: dict[Any, Any] = {}
        for key, slots in _children(saved.get("state")).items():
            if (at := indices.get(str(key))) is not None and isinstance(slots, dict):
                state[at] = self._slot_templates(params[at], own["state"].get(at), slots)
            elif at is not None or not self._slots or not str(key).isdecimal():
                state[key] = AnyValue(own["state"].get(key))  # Such as a count that all share.
        options = [{k: v for k, v in g.items() if k != "params"} for g in own["param_groups"]]
        template |= {key: AnyValue(value) for key, value in own.items()}
        return template | {"state": state, "param_groups": AnyValue(options)}

    def _check_groups(self, own: Any, saved: Mapping[str, Mapping[str, int]]) -> None:
        ours = [len(group["params"]) for group in own["param_groups"]]
        theirs = [group.get("params", 0) for group in saved.values()]
        if ours != theirs:
            raise errors.CheckpointMismatchError(
                f"its groups have {ours} parameters, and those that were saved have {theirs}"
            )
        # Newer releases of torch add switches, and fill those in themselves.
        defaults = self._inner.defaults.items() if self._slots else ()
        needed = [key for key, value in defaults if not isinstance(value, bool | None)]
        if lacking := [key for key in needed if any(key not in group for group in saved.values())]:
            raise errors.CheckpointMismatchError(
                f"it is {type(self._optimizer).__name__}, and another kind of optimizer was "
                f"saved, which has no {', '.join(lacking)}"
            )

    def _check_order(self, own: Any, saved: list[str]) -> None:
        """Slots go by position. Where the parameters have names, a changed order can be seen."""
        ours = [name for group in own["param_groups"] for name in group.get("param_names", ())]
        if ours != saved and sorted(ours) == sorted(saved):
            here, there = next(pair for pair in zip(ours, saved, strict=True) if pair[0] != pair[1])
            raise errors.CheckpointMismatchError(
                f"it has {here} in the place where {there} was saved. Give it its parameters in "
                "the same order"
            )

    def _slot_templates(self, param: torch.Tensor, present: Any, saved: Mapping[Any, Any]) -> Any:
        present = present if isinstance(present, dict) else {}
        dense = is_dense(param)
        if self._slots is None:
            return {
                slot: NewTensor(param, leaf.dtype)
                if dense and getattr(leaf, "shape", 0) == param.shape
                else AnyValue(present.get(slot))
                for slot, leaf in saved.items()
            }
        always, optional = (names.split() for names in self._slots)
        # Schedulers and users add entries of their own, and looking one up leaves an empty dict.
        templates: dict[Any, Any] = dict.fromkeys(saved, AnyValue(None))
        for slot in always * bool(saved) + [name for name in optional if name in saved]:
            leaf = saved.get(slot, 0)
            shape = getattr(leaf, "shape", None)
            if slot in _SCALARS or leaf is None or isinstance(leaf, dict):
                templates[slot] = AnyValue(None)
            elif slot in _FACTORS and dense and param.dim() > 1:
                templates[slot] = NewTensor(param.detach().narrow(_FACTORS[slot], 0, 1))
            elif not dense or (shape not in (None, param.shape) and id(param) in self._resizable()):
                templates[slot] = AnyValue(None)
                self._resized += [(param, shape)] if shape and slot not in _FACTORS else []
            elif is_dense(present.get(slot)) and not present[slot].is_meta:
                templates[slot] = present[slot]
            else:
                templates[slot] = NewTensor(param)
        return templates

    def _check_resized(self) -> None:
        for param, shape in self._resized:
            if not torch.nn.parameter.is_lazy(param) and param.shape != shape:
                raise errors.CheckpointMismatchError(
                    f"An optimizer has a parameter of shape {tuple(param.shape)}, and its state "
                    f"was saved for {shape}. Load the model, then make and load the optimizer."
                )

    def load(self, state: Any) -> None:
        for name, leaf in _leaves(state) if self._by_columns else ():
            if name in self._by_columns and type(leaf) is torch.Tensor and leaf.dim() == 2:
                leaf.data = leaf.T.contiguous().T
        loaded: list[tuple[torch.Tensor, Any]] = []
        rates = [group.get("lr") for group in getattr(self._optimizer, "param_groups", ())]
        # torch 2.16 warns unless told whether to cast. Casting is what `_undo_casts` expects.
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
            self._optimizer.load_state_dict(self._completed(self._own, state, loaded))
        self._undo_casts(loaded)
        # A compiled or captured step reads the very tensor that the optimizer was given.
        for rate, group in zip(rates, getattr(self._optimizer, "param_groups", ()), strict=False):
            if torch.is_tensor(rate):
                rate.detach().copy_(torch.as_tensor(group["lr"]).reshape(rate.shape))
                group["lr"] = rate

    def _completed(self, own: Any, state: Any, loaded: list[tuple[torch.Tensor, Any]]) -> Any:
        """The loaded state, with the optimizer's own values wherever nothing was saved."""
        if type(state) is AnyValue:
            return own
        params = self._params(own)
        if params is None:
            if type(own) is not dict or not isinstance(state, dict):
                return state
            return {
                key: self._completed(own.get(key), value, loaded)
                if type(value) is AnyValue or self._has_layout(own.get(key))
                else value
                for key, value in state.items()
            }
        slots = {
            key: values
            for key, values in state["state"].items()
            if values is not None or key not in params
            if not isinstance(values, dict)
            or {NewTensor, AnyValue}.isdisjoint(map(type, values.values()))
        }
        saved = state["param_groups"]
        saved = own["param_groups"] if type(saved) is AnyValue else saved
        groups = [
            self._group(*pair, slots) for pair in zip(own["param_groups"], saved, strict=True)
        ]
        loaded += [
            (params[k], dict(v)) for k, v in slots.items() if k in params and type(v) is dict
        ]
        extras = {key: own.get(key) if type(v) is AnyValue else v for key, v in state.items()}
        return extras | {"state": slots, "param_groups": groups}

    def _group(self, ours: Any, theirs: Any, slots: Mapping[Any, Any]) -> dict[str, Any]:
        """The saved options, with this optimizer's own parameters and choice of kernels."""
        indices = ours["params"]
        group = {k: value for k, value in theirs.items() if k in ours or k not in _KERNEL_OPTIONS}
        group |= {key: ours[key] for key in _KERNEL_OPTIONS if key in ours}
        on_device = [bool(g.get("fused") or g.get("capturable")) for g in (theirs, ours)]
        if on_device == [True, False]:  # The other kernels keep these on the host.
            for values in filter(None, map(slots.get, indices)):
                if isinstance(values, dict) and torch.is_tensor(values.get("step")):
                    values["step"] = values["step"].cpu()
            if torch.is_tensor(group.get("lr")) and not torch.is_tensor(ours.get("lr")):
                group["lr"] = group["lr"].item()
        plain = self._slots and self._inner is self._optimizer
        if plain and indices and indices == list(range(indices[0], indices[-1] + 1)):
            indices = range(indices[0], indices[-1] + 1)  # torch searches it for each slot.
        return group | {"params": indices}

    def _undo_casts(self, loaded: list[tuple[torch.Tensor, Any]]) -> None:
        """torch casts every slot to its parameter's dtype, which rounds float32 beside bf16."""
        converts = type(self._inner).load_state_dict is not torch.optim.Optimizer.load_state_dict
        state = getattr(self._inner, "state", {})
        for param, values in loaded:
            held: Any = state.get(param) if isinstance(state, Mapping) else None
            for slot, value in values.items() if isinstance(held, dict) else ():
                now = held.get(slot)
                if isinstance(value, str) and isinstance(now, str):  # torch garbles these.
                    held[slot] = value
                elif slot != "step" and torch.is_tensor(now) and torch.is_tensor(value):
                    was_cast = value.dtype != now.dtype == param.dtype and value.shape == now.shape
                    exact = value.is_floating_point() and value.itemsize < now.itemsize
                    if was_cast and not (converts and exact):
                        held[slot] = value.to(now.device)


class ZeroState(OptimizerState):
    """`ZeroRedundancyOptimizer`, saved as the optimizer that it spreads over the ranks."""

    gathers = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._inner = optimizer.optim
        self._held = {id(p) for group in self._inner.param_groups for p in group["params"]}
        self._own = torch.optim.Optimizer.state_dict(optimizer) | {"state": {}}

    def for_save(self, *, alone: bool) -> SavedState:
        if alone:
            try:
                self._own = self._optimizer.state_dict()
            except RuntimeError:  # The script has not called `consolidate_state_dict`.
                raise errors.InvalidTypeError(
                    "it is spread over the ranks. Leave out alone=True"
                ) from None
        else:  # On a shallow copy, or the optimizer would keep what it gathers, which goes stale.
            twin = object.__new__(type(self._optimizer))
            vars(twin).update(vars(self._optimizer))
            twin.consolidate_state_dict(0)
            self._own = twin.state_dict() if twin.rank == 0 else {}
        return super().for_save(alone=alone)

    def _slot_templates(self, param: torch.Tensor, present: Any, saved: Mapping[Any, Any]) -> Any:
        if id(param) not in self._held:
            return FixedValue(None)
        return super()._slot_templates(param, self._inner.state.get(param), saved)

    def load(self, state: Any) -> None:
        self._inner.state.clear()
        super().load(state)
        self._optimizer.state.clear()  # A second set of the slots, which no step updates.
