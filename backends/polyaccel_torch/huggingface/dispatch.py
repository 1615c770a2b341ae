"""Tells which of Hugging Face's libraries a module belongs to, without importing any."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from polyaccel.plugin import DType, errors, is_floating
from polyaccel.plugin.files import Conversion, DeferredTensor, FileContext, ModelFolder, SavedTensor
from polyaccel.plugin.state import Region
from polyaccel_torch.huggingface import private
from polyaccel_torch.tensors import numpy_dtype


def _is(model: object, library: str, name: str) -> bool:
    classes = type(model).__mro__
    return any(c.__name__ == name and c.__module__.startswith(f"{library}.") for c in classes)


def _is_transformers(model: object) -> bool:
    return _is(model, "transformers", "PreTrainedModel")


def _has_adapters(model: object) -> bool:
    return _is(model, "peft", "PeftModel") or (
        _is_transformers(model) and bool(getattr(model, "peft_config", None))
    )


def _too_old(model: object) -> str | None:
    """The library, if any, that lacks the rules which this package asks it for."""
    for library, module, is_needed in (
        ("transformers", "models", _is_transformers(model) or _has_adapters(model)),
        ("peft", "adapters", _has_adapters(model)),
    ):
        try:
            if is_needed:
                importlib.import_module(f"{__package__}.{module}")
        except ImportError:
            return library
    return None


def is_supported(model: object) -> bool:
    return _is_transformers(model) or _has_adapters(model) or _is(model, "diffusers", "ModelMixin")


def convert(
    model: Any, own: Mapping[str, Any], saved: Mapping[str, Any], context: FileContext
) -> Conversion | None:
    """The saved entries under the keys of `own`, the model's state."""
    if saved.keys() == own.keys() and context.read_json("config.json") is None:
        return None  # A plain state_dict.
    if _too_old(model):
        return None  # The keys are taken as they are, and any that differ are reported.
    found: Conversion | None
    if _has_adapters(model):
        from polyaccel_torch.huggingface import adapters

        found = adapters.convert(model, own, saved, context)
    elif _is_transformers(model):
        from polyaccel_torch.huggingface import models

        found = models.convert(model, own, saved, context)
    else:
        ignored = private.diffusers_ignored(model)
        renamed = private.diffusers_renamed(model, dict(saved)).items()
        found = Conversion(
            {k: v for k, v in renamed if k in own or not any(re.search(p, k) for p in ignored)}
        )
    if found is None:
        return None
    return Conversion({k: _widened(v, own.get(k)) for k, v in found.saved.items()}, found.optional)


def _widened(saved: Any, tensor: Any) -> Any:
    """Half-precision weights go into a wider model as in `from_pretrained`: nothing is lost."""
    dtype = numpy_dtype(tensor.dtype) if torch.is_tensor(tensor) else None
    if dtype is None or not hasattr(saved, "read") or not is_floating(dtype):
        return saved
    # An fp8 weight comes with a scale, and means nothing by itself.
    is_narrower = is_floating(saved.dtype) and 1 < saved.dtype.itemsize < dtype.itemsize
    if not is_narrower:
        return saved

    def read(region: Region | None = None, /) -> Any:
        return saved.read(region).astype(dtype)

    return DeferredTensor(dtype, saved.shape, read, [saved], elementwise=True)


def folder(model: Any, tensors: Mapping[str, SavedTensor], dtype: DType | None) -> ModelFolder:
    if library := _too_old(model):
        raise errors.UnsupportedError(
            f"This {library} is too old to say how it names its files' tensors. Upgrade it, or "
            "pass full_state_dict(model) to the model's save_pretrained."
        )
    if _has_adapters(model):
        from polyaccel_torch.huggingface import adapters

        return adapters.folder(model, tensors)
    if _is_transformers(model):
        from polyaccel_torch.huggingface import models

        return models.folder(model, tensors, dtype)
    return ModelFolder(tensors, model.save_config, "diffusion_pytorch_model")
