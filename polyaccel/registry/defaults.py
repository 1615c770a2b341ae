"""Stand-ins for the parts that a backend leaves out. They work through the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from polyaccel.base.log import warn_once
from polyaccel.errors import UnsupportedError
from polyaccel.plugin.collectives import Collectives, Rendezvous
from polyaccel.plugin.device import Devices, DeviceSpec
from polyaccel.plugin.files import Files, Layers
from polyaccel.plugin.layouts import Layouts
from polyaccel.plugin.parallel import Parallel
from polyaccel.plugin.precision import Precision
from polyaccel.plugin.seeding import Seeding
from polyaccel.plugin.state import Read, State
from polyaccel.plugin.tensors import Array, Tensors


class _RequiredParts(Protocol):
    """A `Framework`'s name and its two required parts."""

    @property
    def name(self) -> str: ...
    @property
    def devices(self) -> Devices: ...
    @property
    def tensors(self) -> Tensors: ...


def _placed_like(framework: _RequiredParts, array: Array, like: Any) -> Any:
    kind, index = framework.tensors.device_of(like)
    rows = (*framework.devices.rows, *framework.devices.discover())
    return framework.tensors.from_host(array, next(r for r in rows if r.kind == kind).native(index))


class _NoGenerators(Seeding):
    """The core still seeds and saves Python's and NumPy's generators."""

    def __init__(self, framework: _RequiredParts) -> None:
        self._name = framework.name

    def seed(self, seed: int) -> None:
        warn_once(
            f"The {self._name} backend has no seeding part, so set_seed seeds Python and NumPy "
            f"only. If {self._name} has generators of its own, seed them yourself."
        )

    def get_state(self) -> None:
        return None

    def set_state(self, state: Any) -> None:
        pass


class _HostParallel(Parallel):
    def __init__(self, framework: _RequiredParts) -> None:
        self._framework = framework

    def take(self, tensor: Any, indices: Array) -> Any:
        return _placed_like(
            self._framework, self._framework.tensors.to_host(tensor)[indices], tensor
        )

    def snapshot(self, tensor: Any) -> Any:
        return _placed_like(self._framework, self._framework.tensors.to_host(tensor), tensor)


class _HostState(State):
    def __init__(self, framework: _RequiredParts) -> None:
        super().__init__(framework.tensors)
        self._framework = framework

    def restore(self, like: Any, read: Read) -> Any:
        return _placed_like(self._framework, read(), like)


class _OneRank(Collectives):
    """On one rank the core needs no engine."""

    def __init__(self, framework: _RequiredParts) -> None:
        self._name = framework.name

    def check_launcher(self, launcher: str) -> NoReturn:
        raise UnsupportedError(
            f"The {self._name} backend has no collectives part, so it cannot run on several "
            "ranks. Run one process."
        )

    def join(self, rendezvous: Rendezvous, row: DeviceSpec | None, index: int) -> None:
        self.check_launcher(rendezvous.launcher)

    def leave(self) -> None:
        pass

    def gather(self, buffer: Array) -> Array:
        return buffer[None]


DEFAULTS: dict[str, Callable[[_RequiredParts], object]] = {
    "collectives": _OneRank,
    "files": lambda _: Files(),
    "layers": lambda _: Layers(),
    "layouts": lambda _: Layouts(),
    "parallel": _HostParallel,
    "precision": lambda _: Precision(),
    "seeding": _NoGenerators,
    "state": _HostState,
}
