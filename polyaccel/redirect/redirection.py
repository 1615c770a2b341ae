"""What "cuda" and its indices mean for one framework. Its `redirect` part is handed this."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol, cast

from polyaccel.devices import selection
from polyaccel.devices.request import AUTO, DEVICE_VARIABLE, DeviceRequest, choose_device
from polyaccel.errors import (
    DeviceUnavailableError,
    FrameworkUnavailableError,
    PolyaccelError,
    UnsupportedError,
)
from polyaccel.job.children import own_launch
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.redirect import hooks, visibility
from polyaccel.redirect.journal import DEVICE, HOST, NATIVE, Journal
from polyaccel.redirect.program import PROGRAM
from polyaccel.registry import table


class RedirectPart(Protocol):
    """A backend's `redirect` part."""

    def is_native(self, kind: str | None) -> bool:
        """Whether the kind (None: the best one) is CUDA. It must not start the driver."""

    def install(self, redirection: Redirection) -> Mapping[int, object]:
        """Patch the framework. Returns the replacements, by the `id` of what each replaced."""


class Redirection:
    """The device is looked for only when first needed, so the program can still hide some."""

    def __init__(self, framework: Framework, journal: Journal) -> None:
        self._framework = framework
        self._count: int | None = None
        self._devices: dict[int, Any] = {}
        self.is_program = PROGRAM.owns
        self.add_to_program = PROGRAM.add
        self.line = PROGRAM.line
        self.note = journal.note
        self.when_imported = hooks.when_imported

    def install(self) -> None:
        part = cast("RedirectPart", self._framework.part("redirect"))
        try:
            kind = self._request().kind
        except ImportError:  # A module of the backend's is what is importing the framework.
            kind = os.environ.get(DEVICE_VARIABLE, "").partition(":")[0].strip().lower() or AUTO
        if part.is_native(None if kind == AUTO else kind):
            self.note(NATIVE, kind)
            return
        PROGRAM.exclude([self._framework.name, self._framework.package])
        self._carry_over()
        hooks.when_set(visibility.CUDA_VARIABLE, lambda: self._carry_over(is_new=True))
        _rebind(part.install(self))

    def _request(self) -> DeviceRequest:
        selected = selection.current()
        if selected is None or selected.impl is not self._framework:
            return choose_device(self._framework, None)
        # Children select for themselves, and must arrive at the same kind.
        os.environ.setdefault(DEVICE_VARIABLE, selected.kind)
        return DeviceRequest(selected.kind, None, "set_backend")

    def _carry_over(self, is_new: bool = False) -> None:
        self._count = None
        if visibility.listed() is None:
            return
        # The row's plugin may be what is importing the framework. `row` then tries again.
        with suppress(PolyaccelError, ImportError):
            framework, kind = self._framework, self._request().kind
            rows = table.rows(framework) if kind == AUTO else [table.get_row(framework, kind)]
            visibility.carry_over(filter(None, (row.visible_devices for row in rows)), is_new)

    @cached_property
    def row(self) -> DeviceSpec:
        """The row that "cuda" means. One that was asked for and is not there raises."""
        self._carry_over()
        request = self._request()
        if request.kind == AUTO:
            rows = (row for row in table.rows(self._framework) if row.priority is not None)
            row = next(row for row in rows if row.why_unavailable() is None)
        else:
            row = table.get_row(self._framework, request.kind)
        if row.is_host:
            self.note(HOST, row.kind)
        PROGRAM.exclude([row.requires.partition(".")[0]] if row.requires else [])
        if (reason := row.why_unavailable()) and visibility.listed() != []:
            raise DeviceUnavailableError(
                f"{self._framework.name} cannot use {row.kind!r} (set by {request.source}): "
                f"{reason.rstrip('.')}. Run `polyaccel doctor` to see what is available."
            )
        return row

    @cached_property
    def _only_index(self) -> int | None:
        """The one device that the operator chose, as in `POLYACCEL_DEVICE=npu:3`."""
        return self._request().index

    @cached_property
    def _is_shared(self) -> bool:
        return self.row.is_host or (self.row.shareable and self.row.count() == 1)

    def count(self) -> int:
        """How many GPUs the program sees.

        A device that ranks can share stands for as many as `CUDA_VISIBLE_DEVICES` lists, or else
        for one for each rank of this host.
        """
        if self._count is None:
            listed = visibility.listed()
            if self._is_shared or listed == []:
                self._count = _ranks_on_host() if listed is None else len(listed)
            else:
                self._count = self.row.count() if self._only_index is None else 1
        return self._count

    def default_index(self) -> int:
        """The program's current GPU until it sets one."""
        selected = selection.current()
        follows = selected and selected.row is self.row and self._only_index is None
        return selected.index if selected and follows else 0

    def row_index(self, index: int) -> int:
        """The row's own number for the program's GPU."""
        count = self.count()
        if count and self._is_shared:
            return 0
        if not 0 <= index < count:
            hidden = os.environ.get(visibility.CUDA_VARIABLE)
            why = "" if hidden is None else f" ({visibility.CUDA_VARIABLE}={hidden!r})"
            raise DeviceUnavailableError(
                f"{self._at()}there is no cuda:{index}: this process sees {count} of "
                f"{self.row.kind}'s devices{why}. Use a lower index, or make more visible."
            )
        return index if self._only_index is None else self._only_index

    def device(self, index: int) -> Any:
        """The framework's own object for the program's GPU, ready for use."""
        own = self.row_index(index)
        if own not in self._devices:
            self._devices[own] = selection.prepare(self._framework, self.row, own).device
        return self._devices[own]

    def note_use(self) -> None:
        """Something has been placed on the device."""
        self.note(DEVICE, self.row.kind)

    def _at(self) -> str:
        return f"{line}: " if (line := self.line()) else ""

    def refusal(self, what: str, way_out: str) -> Exception:
        """The error for something that has no equivalent, with the program's line."""
        return UnsupportedError(f"{self._at()}{what} cannot run on {self.row.kind}. {way_out}")

    def refuse_imports(self, names: Iterable[str], way_out: str) -> None:
        """Refuse the program these packages, with an error that `except ImportError` catches."""

        def error_for(name: str) -> Callable[[], Exception]:
            return lambda: _MissingPackageError(
                f'{self._at()}{name} needs an NVIDIA GPU, and "cuda" is redirected. {way_out}'
            )

        for name in names:
            hooks.refuse_import(name, error_for(name))


class _MissingPackageError(FrameworkUnavailableError, ModuleNotFoundError):
    """To the program, the package is not there."""


def _ranks_on_host() -> int:
    try:
        launch = own_launch()
    except PolyaccelError:  # The program is setting these variables itself, one by one.
        return 1
    return launch.local_size or launch.local_rank + 1


def _rebind(replacements: Mapping[int, object]) -> None:
    """Update what the program took by `from framework import name` before the redirect began."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        # In this order, since it takes longer to find out whose a module is.
        has_any = not replacements.keys().isdisjoint(map(id, list(names.values())))
        if has_any and PROGRAM.owns_module(names):
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]
