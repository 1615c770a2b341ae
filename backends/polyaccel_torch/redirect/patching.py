"""Replacing one of torch's functions, so that torch's own tables still know it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import ModuleType
from typing import Any

from polyaccel_torch.redirect import private

Function = Callable[..., Any]

replacements: dict[int, object] = {}
"""What replaced each of the modules' attributes, by the `id` of the original."""
_originals: list[object] = []  # Keeps those ids from being used again.


def assign(owner: Any, name: str, new: object) -> None:
    """Set an attribute of a module or a class."""
    if isinstance(owner, ModuleType) and callable(original := getattr(owner, name, None)):
        replacements[id(original)] = new
        _originals.append(original)
    setattr(owner, name, new)


def replace(owner: Any, name: str, new: Function) -> None:
    """Put a function in another's place, with its name, its signature and its TorchScript op."""
    original = getattr(owner, name)
    update_wrapper(new, original)
    private.never_compiled_alone(new)
    if isinstance(owner, ModuleType):  # pickle and FX find a function by these.
        new.__module__, new.__name__, new.__qualname__ = owner.__name__, name, name
    if op := private.find_script_builtin(original):
        private.register_script_builtin(new, op)
    if any(method is original for method in private.LAZY_PARAMETER_METHODS):
        private.LAZY_PARAMETER_METHODS.append(new)
    assign(owner, name, new)


def wrap(owner: Any, name: str) -> Callable[[Function], None]:
    """Decorate `f(original, ...)`, which then runs in place of the original."""

    def apply(function: Function) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replace(owner, name, wrapper)

    return apply


def convert_arguments(owner: Any, name: str, **converters: Callable[[Any], Any]) -> None:
    """Convert a Python function's named arguments, whether they come by position or by keyword."""
    positions = {
        key: at for at, key in enumerate(inspect.signature(getattr(owner, name)).parameters)
    }

    @wrap(owner, name)
    def convert(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for key, converter in converters.items():
            if key in kwargs:
                kwargs[key] = converter(kwargs[key])
            elif positions.get(key, len(given)) < len(given):
                given[positions[key]] = converter(given[positions[key]])
        return original(*given, **kwargs)
