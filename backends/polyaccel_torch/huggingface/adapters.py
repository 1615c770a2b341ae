"""A model with PEFT adapters: loading an adapter or the base model into it, and its folder."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.utils.save_and_load import get_base_model_state_dict
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)

from polyaccel.plugin import errors
from polyaccel.plugin.files import Conversion, FileContext, ModelFolder, SavedTensor
from polyaccel_torch.huggingface import models
from polyaccel_torch.huggingface.computed import LazyRunner

_PREFIX = "base_model.model."
_PROMPT = "prompt_embeddings"
# They scale an adapter's output without changing the shape of any tensor.
_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora", "alpha")
# These ways to start an adapter take it out of the base model's weights.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def _active(model: Any) -> str:
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise errors.CheckpointMismatchError(
            f"it has {len(names)} active adapters, and a folder holds one. Call set_adapter first"
        )
    return str(names[0])


def _saved_names(model: Any, own: Mapping[str, Any], embeddings: bool | str) -> dict[str, str]:
    """The model's key for each name in the active adapter's file."""
    adapter = _active(model)
    if model.peft_config[adapter].is_prompt_learning:
        return {_PROMPT: f"prompt_encoder.{adapter}.embedding.weight"}
    # Given the real tensors, PEFT would gather those that are sharded.
    shapes = {
        key: torch.empty(value.shape, device="meta")
        for key, value in own.items()
        if hasattr(value, "shape")
    }
    keys = {id(shape): key for key, shape in shapes.items()}
    found = peft.get_peft_model_state_dict(model, shapes, adapter, save_embedding_layers=embeddings)
    if odd := [name for name, tensor in found.items() if id(tensor) not in keys]:
        raise errors.UnsupportedError(
            f"PEFT stores {odd[0]} in another form than the model holds it. Use the model's own "
            "save_pretrained and load_adapter."
        )
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    return {prefix + name: keys[id(tensor)] for name, tensor in found.items()}


def convert(
    model: Any, own: Mapping[str, Any], saved: Mapping[str, Any], context: FileContext
) -> Conversion | None:
    """Fit an adapter's file, or the base model's folder. None for the model's own state_dict."""
    if saved.keys() <= own.keys() and isinstance(model, peft.PeftModel):
        return None
    if not any(key.startswith(("base_model.", _PROMPT)) for key in saved):
        return _convert_base(model, own, saved, context)
    adapter = _active(model)
    _check_scales(model.peft_config[adapter], context.read_json("adapter_config.json"))
    names = _saved_names(model, own, embeddings=False)
    if not names.keys() <= saved.keys() and all(hasattr(v, "shape") for v in saved.values()):
        # The adapter may be from before transformers renamed or fused the layers under it.
        update = partial(
            convert_peft_adapter_state_dict_for_transformers, model, model.peft_config[adapter]
        )
        saved = LazyRunner().defer(partial(update, adapter_name=adapter), saved)
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    result = {names.get(key, key.removeprefix(prefix)): value for key, value in saved.items()}
    return Conversion(result, own.keys() - set(names.values()))


def _check_scales(config: Any, saved: Any) -> None:
    if not isinstance(saved, dict):
        return
    start = "init_lora_weights"
    is_residual = str(saved.get(start)).startswith(_CHANGE_THE_BASE)
    for name in (*_SCALES, start) if is_residual else _SCALES:
        if name in saved and (ours := getattr(config, name, saved[name])) != saved[name]:
            raise errors.CheckpointMismatchError(
                f"its adapter has {name}={ours}, and the saved one has {saved[name]}. Build it "
                "from the folder's own configuration, peft.PeftConfig.from_pretrained(path)"
            )


def _convert_base(
    model: Any, own: Mapping[str, Any], saved: Mapping[str, Any], context: FileContext
) -> Conversion | None:
    """The base model's weights go under the adapters, which keep their values."""
    if not isinstance(model, peft.PeftModel):
        return None
    base = model.get_base_model()
    # PEFT gives the plain names only for a state_dict, so have it hold the keys as its values.
    inner = model.base_model if model.active_peft_config.is_prompt_learning else base
    path = "base_model." if model.active_peft_config.is_prompt_learning else _PREFIX
    with inner.register_state_dict_post_hook(_keys_as_values):
        keys = {name: path + key for name, key in get_base_model_state_dict(model).items()}
    found = Conversion(saved)
    if isinstance(base, transformers.PreTrainedModel):
        found = models.convert(base, {n: own.get(key) for n, key in keys.items()}, saved, context)
    result = {keys.get(name, name): value for name, value in found.saved.items()}
    adapters = own.keys() - set(keys.values())
    for key in adapters:  # A module that is trained whole starts as a copy of the base's.
        head, mark, tail = key.partition(".modules_to_save.")
        original = f"{head}.original_module.{tail.partition('.')[2]}"
        if mark and original in result:
            result[key] = result[original]
    return Conversion(result, adapters | {keys[name] for name in found.optional})


def _keys_as_values(_module: Any, state: dict[str, Any], *_rest: object) -> None:
    state.update({key: key for key in state})


def folder(model: Any, tensors: Mapping[str, SavedTensor]) -> ModelFolder:
    """What `save_pretrained` would write for the active adapter."""
    config = copy.deepcopy(model.peft_config[_active(model)])
    if config.is_prompt_learning:
        raise errors.UnsupportedError(
            "PEFT computes a prompt as it saves it. Use the model's own save_pretrained."
        )
    config.inference_mode = True
    names = _saved_names(model, tensors, embeddings="auto")

    def write_configs(path: Path) -> None:
        config.save_pretrained(str(path))

    kept = {name: tensors[key] for name, key in names.items()}
    return ModelFolder(kept, write_configs, "adapter_model")
