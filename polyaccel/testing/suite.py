"""The suite for one row."""

from __future__ import annotations

import importlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import SkipTest

import polyaccel as pa
from polyaccel.base.arguments import suggest
from polyaccel.devices.request import DEVICE_VARIABLE
from polyaccel.errors import InvalidValueError, PluginError
from polyaccel.testing import (
    capabilities,
    checkpoints,
    clipping,
    kernels,
    placement,
    precision,
    randomness,
    ranks,
)
from polyaccel.testing.launch import RANK_CHECKS, run_on_ranks
from polyaccel.testing.results import Result
from polyaccel.testing.subject import Subject, variable

_AREAS = (
    placement.AREA,
    randomness.AREA,
    capabilities.AREA,
    clipping.AREA,
    precision.AREA,
    checkpoints.AREA,
    kernels.AREA,
)
_LOCAL = {check.name: check for area in _AREAS for check in area.checks}
_ON_RANKS = tuple(check.name for check in RANK_CHECKS)

CHECKS = (*_LOCAL, *_ON_RANKS)
"""The name of every check, as `<area>.<promise>`."""


class Suite:
    """The conformance checks of one framework on one device.

    Making one does nothing yet. Running a check selects the device, and reseeds the generators.

    Args:
        framework: As for `set_backend`.
        device: As for `set_backend`, except that `POLYACCEL_DEVICE` does not override it.
        imports: Modules to import first, here and on each rank: those that call
            `register_device`, for a row that has no entry point.
        timeout: The seconds that the two-rank checks may take together.
    """

    def __init__(
        self,
        framework: str | None = None,
        device: str | None = None,
        *,
        imports: Sequence[str] = (),
        timeout: float = 300.0,
    ) -> None:
        if not 0 < timeout < math.inf:
            raise InvalidValueError(f"The timeout must be a positive number, not {timeout}.")
        self._framework = framework
        self._device = device
        self._imports = (imports,) if isinstance(imports, str) else tuple(imports)
        self._timeout = timeout
        self._from_ranks: dict[str, Result] = {}

    def select(self) -> pa.Backend:
        """Select the device under test, or raise with the reason why it cannot be."""
        for module in self._imports:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise PluginError(
                    f"Cannot import {module!r}: {error}. Is it on PYTHONPATH?"
                ) from error
        if self._device is None:
            return pa.set_backend(self._framework)
        with variable(DEVICE_VARIABLE, ""):
            return pa.set_backend(self._framework, self._device)

    def run(self, only: Sequence[str] = ()) -> Iterator[Result]:
        """Run every check, or those named by `only` (checks and areas), yielding each result."""
        wanted = {only} if isinstance(only, str) else set(only)
        known = {*CHECKS, *map(_area, CHECKS)}
        for name in sorted(wanted - known):
            raise InvalidValueError(f"There is no check or area {name!r}. {suggest(name, known)}")
        names = [name for name in CHECKS if not wanted or {name, _area(name)} & wanted]
        on_ranks = [name for name in names if name in _ON_RANKS]
        return (self._result(name, on_ranks) for name in names)

    def check(self, name: str) -> None:
        """Run one of `CHECKS` as a test. The two-rank checks share one launch.

        Raises:
            AssertionError: It failed.
            unittest.SkipTest: It does not apply to the row. pytest counts this as a skip.
        """
        if name not in CHECKS:
            raise InvalidValueError(f"There is no check {name!r}. {suggest(name, CHECKS)}")
        result = self._result(name, _ON_RANKS)
        if result.status == "skip":
            raise SkipTest(result.reason)
        if result.status == "fail":
            raise AssertionError(f"{name}: {result.reason}\n\n{result.traceback}")

    def _result(self, name: str, on_ranks: Sequence[str]) -> Result:
        backend = self.select()
        if name in _LOCAL:
            with (
                tempfile.TemporaryDirectory(prefix="polyaccel-conformance-") as folder,
                variable("POLYACCEL_PRECISION", ""),
            ):
                return _LOCAL[name].run(Subject(backend, Path(folder)))
        if reason := _why_not_two_ranks(backend):
            return Result(name, "skip", reason)
        if name not in self._from_ranks:
            self._from_ranks |= run_on_ranks(backend, on_ranks, self._imports, self._timeout)
        return self._from_ranks[name]


def _area(name: str) -> str:
    return name.partition(".")[0]


def _why_not_two_ranks(backend: pa.Backend) -> str | None:
    row = backend.row
    if not backend.impl.has_part("collectives"):
        return "the backend has no collectives part"
    if not backend.supports("collectives"):
        return "the row does not claim collectives"
    if not (row.is_host or row.shareable or row.count() >= ranks.RANKS):
        return "it needs two devices"
    return None
