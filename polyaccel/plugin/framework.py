"""The record that names a framework and finds its parts."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar, cast

from polyaccel.errors import FrameworkUnavailableError, UnsupportedError
from polyaccel.plugin.device import API_VERSION as API_VERSION

if TYPE_CHECKING:
    from polyaccel.plugin.collectives import Collectives
    from polyaccel.plugin.device import Devices
    from polyaccel.plugin.files import Files, Layers
    from polyaccel.plugin.gradients import Gradients
    from polyaccel.plugin.layouts import Layouts
    from polyaccel.plugin.parallel import Parallel
    from polyaccel.plugin.precision import Precision
    from polyaccel.plugin.probes import Probes
    from polyaccel.plugin.seeding import Seeding
    from polyaccel.plugin.state import State
    from polyaccel.plugin.tensors import Tensors

_T = TypeVar("_T")


class MissingPartError(UnsupportedError):
    """A call needs a part that the backend lacks, and that has no default."""


class _Part(Generic[_T]):
    """An attribute of a `Framework` that imports its part when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, framework: Framework | None, owner: type) -> _T:
        if framework is None:
            return cast(_T, self)
        return cast(_T, vars(framework).setdefault(self._name, framework.part(self._name)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Framework:
    """A tensor library, described without importing it.

    Its behaviour lives in parts. The part `tensors` is the object `TENSORS` in the module
    `<package>.tensors`, and so on for the others. Each is imported when first needed. Only
    `devices` and `tensors` are required; all others but `gradients` and `probes` have defaults.

    Attributes:
        name: What users type, and the module that is imported.
        package: The backend package that holds the parts.
        aliases: Other names that users may type.
        priority: With nothing chosen, the highest is taken, first among the imported
            frameworks and then among the installed. None is the last resort.
        install: The command that installs the framework, for error messages.
        joins_first: It cannot join a cluster once started, so selecting it under a launcher
            joins first.
        api_version: The plugin API that the backend was written for.
    """

    name: str
    package: str
    aliases: Sequence[str] = ()
    priority: int | None = 0
    install: str | None = None
    joins_first: bool = False
    api_version: int = API_VERSION

    def is_installed(self) -> bool:
        """Whether the framework can be found, without importing it."""
        try:
            return importlib.util.find_spec(self.name) is not None
        except ValueError:  # In sys.modules, without a spec.
            return True

    def load(self) -> None:
        """Import the framework, or raise `FrameworkUnavailableError` with the way out."""
        try:
            importlib.import_module(self.name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == self.name:
                install = self.install or f"pip install {self.name}"
                message = f"{self.name} is not installed. Install it with: {install}"
            else:
                message = (
                    f"{self.name} is installed but fails to import "
                    f"({type(error).__name__}: {error}). {self._import_advice(error)}"
                )
            raise FrameworkUnavailableError(message) from error

    def _import_advice(self, error: Exception) -> str:
        explain = getattr(importlib.import_module(self.package), "explain_import_error", None)
        return (explain and explain(error)) or f"Mend or reinstall {self.name}."

    def has_part(self, name: str) -> bool:
        """Whether the backend has a part of its own, and not just the default."""
        return importlib.util.find_spec(f"{self.package}.{name}") is not None

    def part(self, name: str) -> object:
        """The part of that name, for a tool such as `compare`, which defines its own interface."""
        self.load()
        module = f"{self.package}.{name}"
        if self.has_part(name):
            return getattr(importlib.import_module(module), name.upper())
        from polyaccel.registry.defaults import DEFAULTS  # It imports every part's interface.

        if name not in DEFAULTS:
            raise MissingPartError(
                f"The {self.name} backend has no {name} part (no module {module})."
            )
        return DEFAULTS[name](self)

    devices: ClassVar[_Part[Devices]] = _Part()
    tensors: ClassVar[_Part[Tensors]] = _Part()
    seeding: ClassVar[_Part[Seeding]] = _Part()
    gradients: ClassVar[_Part[Gradients]] = _Part()
    precision: ClassVar[_Part[Precision]] = _Part()
    collectives: ClassVar[_Part[Collectives]] = _Part()
    parallel: ClassVar[_Part[Parallel]] = _Part()
    layouts: ClassVar[_Part[Layouts]] = _Part()
    layers: ClassVar[_Part[Layers]] = _Part()
    state: ClassVar[_Part[State]] = _Part()
    files: ClassVar[_Part[Files]] = _Part()
    probes: ClassVar[_Part[Probes]] = _Part()
