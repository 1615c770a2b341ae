"""Whether a step was skipped, where only the device knows, and the host must not wait for it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from polyaccel.plugin import DeviceSpec, errors
from polyaccel_torch.fused.device import is_capturing

# The flags of this many steps are read together. A fixed count keeps the ranks' errors in step.
_GROUP = 8


def _on_bool(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection, which read `self` as a bool."""
    return (
        lambda self, other: operation(bool(self), other),
        lambda self, other: operation(other, bool(self)),
    )


class DeferredBool:
    """True unless a flag on the device is set. It is read anew each time, as after a replay."""

    def __init__(self, skipped: Tensor) -> None:
        self._skipped = skipped

    def __bool__(self) -> bool:
        return not self._skipped

    def __index__(self) -> int:
        return int(bool(self))

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))

    __add__, __radd__ = _on_bool(operator.add)
    __sub__, __rsub__ = _on_bool(operator.sub)
    __mul__, __rmul__ = _on_bool(operator.mul)
    __and__, __rand__ = _on_bool(operator.and_)
    __or__, __ror__ = _on_bool(operator.or_)
    __lt__, __gt__ = _on_bool(operator.lt)

    def __format__(self, spec: str) -> str:
        return format(bool(self), spec)

    def __repr__(self) -> str:
        return repr(bool(self))

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (bool(self),)


class _Backlog:
    """The flags that have not been reported: those on their way to the host, and newer ones."""

    def __init__(self, report: Callable[[bool], None]) -> None:
        self._report = report
        self.newest: list[Tensor] = []
        self._sent: tuple[Tensor, Any] | None = None

    def send_newest(self, has_streams: bool) -> None:
        """Start to copy the newest flags, and report the last ones, which arrived long ago."""
        earlier, flags, arrived = self._sent, torch.stack(self.newest), None
        if has_streams:
            module = torch.get_device_module(flags.device.type)
            stream, flags = module.current_stream(flags.device), flags.to("cpu", non_blocking=True)
            arrived = stream.record_event()
        self.newest, self._sent = [], (flags, arrived)
        self._read(earlier)

    def _read(self, sent: tuple[Tensor, Any] | None) -> None:
        if sent is not None:
            flags, arrived = sent
            if arrived is not None:
                arrived.synchronize()
            for flag in flags.tolist():
                self._report(not flag)

    def read_all(self) -> None:
        if self.newest:
            self.send_newest(False)
        sent, self._sent = self._sent, None
        self._read(sent)

    def read_at_end(self) -> None:
        with suppress(errors.NonFiniteError):  # The run is over, and the skips have been logged.
            self.read_all()


class LateReports:
    """Reports the device's overflow flags some steps late, when reading them costs no wait."""

    def __init__(self, row: DeviceSpec, report: Callable[[bool], None]) -> None:
        self._row = row
        self._backlog = _Backlog(report)
        weakref.finalize(self, self._backlog.read_at_end)

    def add(self, overflow: Tensor) -> None:
        """Take a step's flag: a float32 scalar that is 1 if its gradients were not finite."""
        device, backlog = overflow.device, self._backlog
        if not is_capturing(device):
            backlog.newest.append(overflow)
            if len(backlog.newest) == _GROUP:
                backlog.send_newest(self._row.supports("streams", device.index or 0))

    def read_all(self) -> None:
        """Report every step so far. This waits for the device, if one is left."""
        self._backlog.read_all()
