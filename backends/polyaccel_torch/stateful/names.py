"""The dotted names in a module, with and without the parts that wrappers add."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torch import nn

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


def unwrapped(module: nn.Module) -> nn.Module:
    while child := _wrapped_child(type(module)):
        module = getattr(module, child)
    return module


def without_wrappers(key: str) -> str:
    """A key of another model, without what compiling and recomputing add to it."""
    return _WRAPPER_PART.sub("", key)


def prefixes(key: str) -> Iterator[str]:
    """The names of the modules above a key, from the nearest to the root, whose name is empty."""
    while key:
        key = key.rpartition(".")[0]
        yield key


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModuleNames:
    """A module's submodules by path. A raw key is one of its own `state_dict`."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.modules = dict(root.named_modules(remove_duplicate=False))
        children = {cls: _wrapped_child(cls) for cls in set(map(type, self.modules.values()))}
        self._hidden = {
            f"{path}.{child}"
            for path, module in self.modules.items()
            if (child := children[type(module)])
        }
        self.has_wrappers = bool(self._hidden)

    def plain(self, name: str) -> str:
        """A raw key or a path, as it would be without wrappers."""
        parts = name.split(".")
        return ".".join(
            part
            for i, part in enumerate(parts, 1)
            if part != private.RECOMPUTED_CHILD
            and not (self._hidden and ".".join(parts[:i]) in self._hidden)
        )

    @cached_property
    def _paths(self) -> dict[str, str]:
        return {self.plain(path): path for path in self.modules}

    def raw(self, key: str) -> str:
        """The inverse of `plain`, also for a key that the module does not have."""
        above = next(prefix for prefix in prefixes(key) if prefix in self._paths)
        raw = join(self._paths[above], key[len(above) :].lstrip("."))
        return raw.replace(f"{private.RECOMPUTED_CHILD}.", "")
