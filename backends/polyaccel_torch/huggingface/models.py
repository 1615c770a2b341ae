"""A transformers model and its folder, in both directions."""

from __future__ import annotations

import copy
import logging
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from polyaccel.plugin import DType, errors
from polyaccel.plugin.files import Conversion, FileContext, ModelFolder, SavedTensor
from polyaccel_torch.huggingface import private
from polyaccel_torch.huggingface.computed import LazyRunner, Tensors, on_meta
from polyaccel_torch.tensors import torch_dtype

logger = logging.getLogger("polyaccel")

_BLOCK = re.compile(r".*?\.\d+\.|")  # The start of a key, up to the number of its layer.


def own_class(model: Any) -> type:
    """The model's class, before FSDP made a subclass of it."""
    return next(c for c in type(model).__mro__ if not c.__module__.startswith("torch.distributed"))


def _ties(model: Any) -> Mapping[str, str]:
    """The source of each tied weight. A class of the user's may not have set it."""
    return getattr(model, "all_tied_weights_keys", {})


def convert(
    model: Any, own: Mapping[str, Any], saved: Mapping[str, Any], context: FileContext
) -> Conversion:
    """The saved tensors as `from_pretrained` would assign them. `own` is the model's state."""
    config = context.read_json("config.json")
    # A plain state_dict needs nothing, and some conversions keep the name and change the values.
    is_plain = config is None and saved.keys() <= own.keys()
    result = dict(saved) if is_plain else _apply_rules(model, own, saved)
    missing, unexpected = own.keys() - result.keys(), result.keys() - own.keys()
    needed, left_over = private.not_ignored(model, missing, unexpected)
    if heads := _of_other_heads(model, left_over, config):
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            names = ", ".join(sorted({key.rpartition(".")[0] for key in heads}))
            message = "Left out the weights of heads that %s does not have: %s"
            logger.warning(message, own_class(model).__name__, errors.printable(names))
        left_over -= heads
    # A tied weight is needed unless its twin was saved, whatever the class ignores.
    tied = _ties(model)
    optional = missing - needed - {*tied, *tied.values()}
    return Conversion({k: v for k, v in result.items() if k in own or k in left_over}, optional)


def _apply_rules(model: Any, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    transforms = get_model_conversion_mapping(model)
    renamings = [rule for rule in transforms if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in transforms if isinstance(rule, rules.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix
    result: dict[str, Any] = {}
    groups: dict[str, dict[str, str]] = {}

    def add(name: str, tensor: object) -> None:
        if result.setdefault(name, tensor) is not tensor:
            raise errors.CheckpointMismatchError(f"two saved entries both stand for {name}")

    for key in sorted(saved, key=rules.dot_natural_key):
        name, pattern = rules.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is not None and name in own and hasattr(saved[key], "shape"):
            groups.setdefault(name, {})[key] = pattern
        else:
            add(name, saved[key])
    runner = LazyRunner()
    for name, patterns in groups.items():
        rule = by_pattern[next(iter(patterns.values()))]
        function = partial(_run_converter, model, rule, name, patterns)
        for target, tensor in runner.defer(function, {k: saved[k] for k in patterns}).items():
            add(target, tensor)
    return result


def _run_converter(
    model: Any, rule: Any, name: str, patterns: Mapping[str, str], tensors: Tensors
) -> Tensors:
    rule = copy.deepcopy(rule)
    for key, pattern in patterns.items():
        rule.add_tensor(name, key, pattern, tensors[key])
    results = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _of_other_heads(model: Any, keys: Collection[str], config: Any) -> set[str]:
    """The keys that belong to the class that wrote the folder, or to the one for pretraining."""
    if not keys:
        return set()
    names = config.get("architectures") if isinstance(config, dict) else None
    # A name from the file is looked up beside the model's own classes, so it imports nothing.
    modules = [sys.modules.get(cls.__module__) for cls in type(model).__mro__]
    classes: list[Any] = [vars(m).get(str(name)) for m in modules if m for name in names or ()]
    classes += [transformers.MODEL_FOR_PRETRAINING_MAPPING.get(type(model.config), None)]
    known: set[str] = set()
    for cls in dict.fromkeys(cls for cls in classes if isinstance(cls, type)):
        fits = isinstance(model.config, getattr(cls, "config_class", None) or ())
        if fits and issubclass(cls, transformers.PreTrainedModel) and cls is not own_class(model):
            with torch.device("meta"):
                other = cls(copy.deepcopy(model.config))
            known |= _without_prefix(model, other.state_dict())
    return {key for key in keys if _without_prefix(model, [key]) <= known}


def _without_prefix(model: Any, keys: Iterable[str]) -> set[str]:
    return {key.removeprefix(f"{model.base_model_prefix}.") for key in keys}


def folder(model: Any, tensors: Mapping[str, SavedTensor], dtype: DType | None) -> ModelFolder:
    """What `save_pretrained` would write."""
    if getattr(model, "hf_quantizer", None) is not None:
        raise errors.UnsupportedError(
            "A quantised transformers model has a format of its quantiser's. Use its own "
            "save_pretrained."
        )
    copies = {
        name
        for name, source in _ties(model).items()
        if name != source and tensors.get(name) is tensors.get(source)
    }
    left_out = copies | private.never_saved(model)
    kept = {name: tensor for name, tensor in tensors.items() if name not in left_out}

    def write_configs(path: Path) -> None:
        config = copy.deepcopy(model.config)
        config.architectures = [own_class(model).__name__]
        _set_dtype(config, model.dtype if dtype is None else torch_dtype(dtype))
        config.save_pretrained(path)
        if model.can_generate():
            model.generation_config.save_pretrained(path)
        if model.is_remote_code():
            transformers.dynamic_module_utils.custom_object_save(model, path, config=config)
            config.save_pretrained(path)

    return ModelFolder(_under_saved_names(model, kept), write_configs)


def _set_dtype(config: Any, dtype: torch.dtype | None) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if getattr(part := getattr(config, name, None), "dtype", None) is not None:
            _set_dtype(part, dtype)


def _under_saved_names(model: Any, tensors: Mapping[str, SavedTensor]) -> dict[str, SavedTensor]:
    """Most tensors are only renamed. The others are converted, one layer at a time."""
    revert = partial(rules.revert_weight_conversion, model)
    shapes = on_meta(tensors)
    names = {id(shape): name for name, shape in shapes.items()}
    renamed = {new: names[id(t)] for new, t in revert(dict(shapes)).items() if id(t) in names}
    result = {new: tensors[old] for new, old in renamed.items()}
    groups: dict[str, dict[str, SavedTensor]] = {}
    for name in sorted(tensors.keys() - set(renamed.values())):
        groups.setdefault(_BLOCK.findall(name)[0], {})[name] = tensors[name]
    runner = LazyRunner()
    for group in groups.values():
        result |= runner.defer(revert, group)
    return result
