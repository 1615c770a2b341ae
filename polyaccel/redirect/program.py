"""Who counts as the program. It hears that CUDA is here, while libraries hear the truth."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any


class Program:
    """The main script, every module that is not installed, and the packages that were named."""

    def __init__(self) -> None:
        self._named = {"__main__", "__mp_main__"}
        self._libraries = {"polyaccel"}
        self._answers: dict[str | None, bool] = {}

    def add(self, names: Iterable[str]) -> None:
        """Count these packages or modules as the program."""
        self._named.update(names)
        self._answers.clear()

    def exclude(self, names: Iterable[str]) -> None:
        """Count these packages as libraries, though they may run from a source folder."""
        self._libraries.update(names)
        self._answers.clear()

    def owns(self, frame: FrameType) -> bool:
        """Whether the frame runs the program's code."""
        try:
            return self._answers[frame.f_globals["__name__"]]
        except KeyError:
            return self.owns_module(frame.f_globals)

    def owns_module(self, names: Mapping[str, Any]) -> bool:
        """Whether the module with these globals is the program's."""
        name = names.get("__name__")
        parts = str(name).split(".")
        if parts[0] in self._libraries or parts[0].startswith("polyaccel_"):
            answer = False
        elif any(".".join(parts[: end + 1]) in self._named for end in range(len(parts))):
            answer = True
        else:
            answer = not _is_installed(names)
        self._answers[name] = answer
        return answer

    def line(self) -> str | None:
        """`file:line` of the innermost call in the user's own files, or else in a named package."""
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame:
            if self.owns(frame) and not frame.f_code.co_filename.startswith("<eval_with_key>"):
                place = f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"
                if not _is_installed(frame.f_globals):
                    return place
                found = found or place
            frame = frame.f_back
        return found


def _is_installed(names: Mapping[str, Any]) -> bool:
    file = names.get("__file__")
    if not isinstance(file, str):
        return names.get("__name__") in sys.stdlib_module_names
    return _holds_installed(Path(file).parent, str(names.get("__name__")).partition(".")[0])


@cache
def _holds_installed(folder: Path, package: str) -> bool:
    """Whether a package's folder is Python's own, or in one that pip installs to."""
    if {"site-packages", "dist-packages"}.intersection(folder.parts):
        return True
    root = next((up.parent for up in (folder, *folder.parents) if up.name == package), folder)
    return root == Path(sysconfig.get_path("stdlib")) or (
        package != "__main__" and any(root.glob("*.dist-info"))
    )


def _short(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


PROGRAM = Program()
