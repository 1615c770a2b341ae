"""Facts about the whole code base, on which a rewrite in one file can depend.

They come from a search of the files' text. Each only makes the rules more careful, so a false
match costs a rewrite at most.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from polyaccel.migrate.source import parse

KINDS = ("cuda", "npu", "mlu", "musa", "xpu", "hpu", "mps")
"""The devices that programs name. This is the vocabulary of source code, and no list of rows."""
KIND = f"(?:{'|'.join(KINDS)})"

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:\\\r?\n|.)+)", re.MULTILINE
)
_HIDES_DEVICES = re.compile(
    r"""_VISIBLE_DEVICES\\?["'](?:\][ \t]*=[^=]|[ \t]*:)"""
    r"""|(?:setdefault|putenv)\(\s*\\?["']\w+_VISIBLE_DEVICES"""
)
_FORKS = re.compile(r"\b(?:Process|Pool|ProcessPoolExecutor|fork)\(")
_OWN_MOVE = re.compile(rf"def {KIND}\(")
_TRAITS = {
    "switches_device": re.compile(rf"\bDataParallel\b|\bparallel_apply\b|\b{KIND}\.device(_of)?\("),
    "sets_default_type": re.compile(r"set_default_tensor_type\(.*cuda"),
    "has_own_is_cuda": re.compile(r"def is_cuda\b|\.is_cuda *=[^=]|\bis_cuda: bool"),
    "has_kernels": re.compile(r"(import|from) +(triton|cupy|\w+_cuda)\b|cpp_extension"),
    "has_other_framework": re.compile(r"(import|from) +(jax|tensorflow|keras|mindspore)\b"),
    "has_device_category": re.compile(r"def is_gpu_device\((?s:.{0,300})DEVICE_CATEGORY"),
}


def last_moment_to_start(text: str) -> int:
    """The offset up to which a file needs the device's driver not to have started; or 0.

    The driver reads its variables once, and does not survive a fork.
    """
    found = list(_HIDES_DEVICES.finditer(text)) if "_VISIBLE_DEVICES" in text else []
    if "multiprocessing" in text and "spawn" not in text:
        found += _FORKS.finditer(text)
    return max((match.start() for match in found), default=0)


@dataclass
class Project:
    """What the files have shown so far. A module goes by the last part of its name.

    Attributes:
        traits: The keys of `_TRAITS` that some file matches.
        modules: The code base's own modules and packages.
        exports: For each module, the names that other files take from it. "*" is any.
        imported_early: Modules that a file imports before its `last_moment_to_start`.
        own_movers: Classes with a `cuda` method, or a like one, of their own; and their modules.
    """

    traits: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    exports: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    imported_early: set[str] = field(default_factory=set)
    own_movers: dict[str, str] = field(default_factory=dict)

    def read(self, path: Path, text: str) -> None:
        self.modules |= {path.stem, *(folder.name for folder in path.parents[:3])}
        self.traits |= {name for name, pattern in _TRAITS.items() if pattern.search(text)}
        late = last_moment_to_start(text)
        for match in _IMPORT.finditer(text):
            names = re.findall(r"\w+|\*", match[2])
            module = (match[1] or "").rpartition(".")[2]
            self.exports[module].update(names)
            for name in names:  # Any of them may be a module, with attributes that are read.
                self.exports[name].add(".")
            if match.start() < late:
                self.imported_early |= {module, *names}
        if _OWN_MOVE.search(text):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                self._note_movers(module_name(path), parse(text))

    def _note_movers(self, module: str, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and any(map(is_own_move, node.body)):
                self.own_movers[node.name] = module

    def may_export(self, module: str, name: str) -> bool:
        """Whether another file may read this global name of the module."""
        return not {name, "*", "."}.isdisjoint(self.exports.get(module, ()))


def is_own_move(node: ast.AST) -> bool:
    """Whether it defines a method such as `cuda`, and no property of that name."""
    if not isinstance(node, ast.FunctionDef) or node.name not in KINDS:
        return False
    return not any(re.search("property|setter", ast.unparse(d)) for d in node.decorator_list)


def module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem
