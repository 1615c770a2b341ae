"""Tensor parallelism: reading a plan, checking that it can work, and splitting the layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from polyaccel.plugin import errors
from polyaccel_torch import private
from polyaccel_torch.layouts.entries import Entry
from polyaccel_torch.layouts.swapping import Swap, swap_while_running

# transformers' names. The last is for a layer that stays whole but sees only some of the heads.
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
    "embedding_colwise": partial(ColwiseParallel, output_layouts=Replicate()),
}
_SUMMED = "replicated_with_grad_allreduce"
# By the weight's axis, the style that splits it and leaves the layer's input and output whole.
_SELF_CONTAINED = {
    nn.Linear: ("colwise_gather_output", "rowwise_split_input"),
    nn.Embedding: ("embedding_rowwise", "embedding_colwise"),
}
_OR_SHARD = "or set POLYACCEL_PARALLEL=shard, which needs no plan."


class Plan(NamedTuple):
    """The layers that are split, and those whose gradients are summed over the tensor axis."""

    styles: dict[nn.Module, ParallelStyle]
    summed: set[nn.Module]


def read_plan(model: nn.Module, given: Any, entries: list[Entry], degree: int) -> Plan:
    """The plan for `degree` devices. One that was given is checked even for a single device."""
    plan = Plan({}, set())
    if given is None and degree == 1:
        return plan
    if given is not None and not isinstance(given, Mapping):
        raise errors.InvalidTypeError(
            f'plan must be a dict such as {{"layers.*.up": "colwise"}}, not {given!r}.'
        )
    modules = dict(model.named_modules())
    for pattern, style in (_own_plan(model) if given is None else given).items():
        paths = [path for path in modules if fnmatchcase(path, str(pattern))]
        if paths or any(fnmatchcase(entry.name, str(pattern)) for entry in entries):
            _check_style(pattern, style)
        if not paths and given is not None:
            raise errors.InvalidValueError(
                f"The plan's {pattern!r} matches no module. Patterns are whole paths, as "
                f"named_modules() gives them, such as {list(modules)[-1]!r}."
            )
        for path in paths if degree > 1 else ():
            layer = modules[path]
            if style == _SUMMED:
                plan.summed.update(layer.modules())
            elif layer not in plan.styles:
                plan.styles[layer] = _STYLES[style]() if isinstance(style, str) else style
                parent = modules[path.rpartition(".")[0]]
                _check_layer(path, layer, parent, plan.styles[layer], degree)
    if degree > 1 and not plan.styles:
        raise errors.InvalidValueError(
            f"Tensor parallelism needs a plan, and this {type(model).__name__} has no tp_plan "
            'that splits a layer. Pass plan={"layers.*.up": "colwise", "layers.*.down": '
            f'"rowwise"}} with its layers\' names, {_OR_SHARD}'
        )
    for entry in entries:
        if entry.is_parameter and len(entry.slots) > 1:
            _split_tied_alike(entry, plan)
    return plan


def _own_plan(module: Any, prefix: str = "") -> dict[str, Any]:
    """The `tp_plan` of the model, or of the models inside it, as under PEFT."""
    if hasattr(type(module), "tp_plan") or "tp_plan" in vars(module):
        return {prefix + pattern: style for pattern, style in (module.tp_plan or {}).items()}
    plans = (_own_plan(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {pattern: style for plan in plans for pattern, style in plan.items()}


def _check_style(pattern: str, style: object) -> None:
    if not isinstance(style, ParallelStyle) and style not in (*_STYLES, _SUMMED):
        raise errors.UnsupportedError(
            f"The plan gives {pattern!r} the style {style!r}, which polyaccel does not have. Pass "
            f"a plan with {', '.join(_STYLES)}, {_SUMMED} or torch's ParallelStyle objects, "
            f"{_OR_SHARD}"
        )


def _weight_axis(layer: nn.Module, style: ParallelStyle | None) -> int | None:
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return None
    return int(isinstance(style, ColwiseParallel) == isinstance(layer, nn.Embedding))


def _check_layer(path: str, layer: Any, parent: Any, style: Any, degree: int) -> None:
    if (axis := _weight_axis(layer, style)) is None:
        return
    names = {name for name, _ in layer.named_parameters()}
    if not isinstance(layer, nn.Linear | nn.Embedding) or not names <= {"weight", "bias"}:
        raise errors.UnsupportedError(
            f"Tensor parallelism splits plain Linear and Embedding layers, but {path} is a "
            f"{type(layer).__module__}.{type(layer).__name__} with {', '.join(sorted(names)[:4])}. "
            f"Adapters such as LoRA cannot be split. Pass a plan without it, {_OR_SHARD}"
        )
    is_colwise = isinstance(style, ColwiseParallel)
    if (style.output_layouts if is_colwise else style.input_layouts)[0].is_replicate():
        return  # The model sees whole tensors, so the parts need not be equal.
    count, what = layer.weight.shape[axis], "features"
    sizes = (getattr(parent, name, None) for name in ("head_dim", "head_size"))
    head = next((size for size in sizes if isinstance(size, int)), None)
    if head and count % head == 0:
        count, what = count // head, "heads"
    if count % degree:
        raise errors.InvalidValueError(
            f"{path} has {count} {what}, which cannot be divided among tensor={degree} devices. "
            f"Give tensor a divisor of {count}, {_OR_SHARD}"
        )


def _split_tied_alike(entry: Entry, plan: Plan) -> None:
    """A tied weight is one tensor, so every layer that has it must split it along one axis."""
    layers = [layer for layer, _ in entry.slots]
    axes = {_weight_axis(layer, plan.styles[layer]) for layer in layers if layer in plan.styles}
    for layer in layers if axes else ():
        kind = next((kind for kind in _SELF_CONTAINED if isinstance(layer, kind)), None)
        axis = next(iter(axes))
        if kind is None or axis is None or len(axes) > 1:
            raise errors.InvalidValueError(
                f"{entry.name} is shared by layers that the plan splits in different ways. Split "
                f"it along one axis in all of them or in none, {_OR_SHARD}"
            )
        plan.styles.setdefault(layer, _STYLES[_SELF_CONTAINED[kind][axis]]())


def split_layers(plan: Plan, entries: list[Entry], mesh: Any) -> None:
    for layer, style in plan.styles.items():
        parallelize_module(layer, mesh["tensor"], style, src_data_rank=None)
    for entry in entries:
        if entry.is_parameter:
            entry.set(entry.get())  # Each layer has made its own copy of a tied weight.


def give_bare_dtensors(plan: Plan) -> None:
    """A split layer's own code computes on DTensors, so its weights must not come whole there."""
    for layer in plan.styles:
        # torch's own layers use them only beside their input. fp8 replaces their `forward`.
        if type(layer) not in _SELF_CONTAINED or "forward" in vars(layer):
            stores = [private.parameters_and_buffers(module)[0] for module in layer.modules()]
            swaps = [Swap(store, name, _bare) for store in stores for name in store]
            swap_while_running(layer, swaps)


def _bare(parameter: Any) -> Any:
    """A swap runs without subclasses, so this view is of torch's own class."""
    return parameter.view_as(parameter)
