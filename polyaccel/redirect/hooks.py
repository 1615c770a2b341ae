"""Acting when the program imports a module or sets a variable, and refusing it a module."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from polyaccel.redirect.program import PROGRAM

Action = Callable[[ModuleType], None]

_actions: dict[str, list[Action]] = {}
_refusals: dict[str, Callable[[], Exception]] = {}


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module: now if it has been imported, or else once it has."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    _actions.setdefault(name, []).append(action)
    _hook()


def refuse_import(name: str, error: Callable[[], Exception]) -> None:
    """Make the program's `import name` raise. Libraries may still import it."""
    _refusals[name] = error
    _hook()


def when_set(variable: str, action: Callable[[], None]) -> None:
    """Call `action` each time that the variable has been set through `os.environ`."""
    environ: Any = type(os.environ)
    set_item = environ.__setitem__

    def set_and_act(self: object, key: object, value: object) -> None:
        set_item(self, key, value)
        if self is os.environ and key == variable:
            action()

    environ.__setitem__ = set_and_act


def _hook() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _refusals and _program_is_importing():
            raise _refusals[name]()
        if name not in _actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def _program_is_importing() -> bool:
    """False also for `importlib.util.find_spec`, which only asks."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _IMPORT_MACHINERY:
        frame = frame.f_back
    return PROGRAM.owns(frame)


_IMPORT_MACHINERY = ("importlib", "importlib._bootstrap", "_frozen_importlib")


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _actions.pop(module.__name__, ()):
            action(module)
