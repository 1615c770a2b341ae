"""Every private name of Hugging Face's libraries that this backend uses."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any


def not_ignored(
    model: Any, missing: Collection[str], unexpected: Collection[str]
) -> tuple[set[str], set[str]]:
    """The missing and the unexpected keys that a transformers model's class cares about."""
    found = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(found)
    return found.missing_keys - never_saved(model), found.unexpected_keys


def never_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def diffusers_renamed(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    saved = dict(saved)
    model._fix_state_dict_keys_on_load(saved)
    return saved


def diffusers_ignored(model: Any) -> Collection[str]:
    """Patterns of the saved keys that a diffusers model's class ignores."""
    return model._keys_to_ignore_on_load_unexpected or ()
