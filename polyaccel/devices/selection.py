"""The selected framework and device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from polyaccel.base import dtypes
from polyaccel.base.log import warn_once
from polyaccel.base.probing import probe
from polyaccel.base.variables import check_variables
from polyaccel.devices import seed_replay
from polyaccel.devices.assignment import CrowdedError, choose_index
from polyaccel.devices.request import (
    ARGUMENT,
    AUTO,
    CALL,
    DEVICE_VARIABLE,
    DeviceRequest,
    by_number,
    choose_device,
    choose_framework,
    listed_host_ops,
    parse_device,
)
from polyaccel.errors import (
    DeviceUnavailableError,
    FrameworkUnavailableError,
    UnknownDeviceError,
)
from polyaccel.job import sharing
from polyaccel.job.children import mark_as_rank, own_launch
from polyaccel.job.state import JOB
from polyaccel.launchers import device_use
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.device import check_capability
from polyaccel.registry import table

_log = logging.getLogger("polyaccel")
# What the default parts cannot do, whatever a row claims.
_PART_FOR = {"autocast": "precision", "collectives": "collectives"}


@dataclass(frozen=True)
class Backend:
    """A framework and one of its devices.

    Attributes:
        framework: The framework's name, such as "torch".
        kind: The device's kind, such as "cuda".
        index: Which of the visible devices of that kind.
        device: The framework's own device object.
        row: The device's row of the strategy table.
        impl: The framework's plugin record.
    """

    framework: str
    kind: str
    index: int
    device: Any = field(compare=False, repr=False)
    row: DeviceSpec = field(repr=False)
    impl: Framework = field(repr=False)

    def supports(self, capability: str) -> bool:
        """Whether the device has the capability. An unknown name raises."""
        check_capability(capability)
        if capability in _PART_FOR and not self.impl.has_part(_PART_FOR[capability]):
            return False
        return self.row.supports(capability, self.index)

    @cached_property
    def lacks(self) -> frozenset[str]:
        """Which of "float64" and "int64" the framework has, but not on this device."""
        storable = self.impl.tensors.storable
        wide = (dtypes.by_name(name) for name in ("float64", "int64"))
        return frozenset(d.name for d in wide if storable(d) == d and not self.supports(d.name))

    def __str__(self) -> str:
        return f"{self.framework} on {self.kind}:{self.index}"


# A plain global, shared by all threads: torch.compile cannot trace a ContextVar.
_current: Backend | None = None
_prepared: set[tuple[DeviceSpec, int]] = set()
_located_hosts: dict[tuple[Framework, DeviceRequest], Backend] = {}
_lock = threading.RLock()


def set_backend(framework: str | None = None, device: object = None) -> Backend:
    """Select the framework and the device for this process.

    Args:
        framework: Its name. Without one: `POLYACCEL_BACKEND`, `BACKEND_TYPE`, a framework that
            is imported, one that is installed.
        device: "cuda", "cuda:1", "auto" or a native device. `POLYACCEL_DEVICE` overrides it.
            A bare number is that device of whichever kind is selected.
            Without either: `DEVICE_CATEGORY`, then the best available.

    Raises:
        FrameworkUnavailableError, DeviceUnavailableError: The earlier selection then stays.
    """
    global _current
    earlier = _current
    backend = _select(framework, device)
    if JOB.group is None:
        return backend
    from polyaccel.job import joining

    try:
        joining.follow_selection(backend.impl, backend.row, backend.index)
    except BaseException:
        _current, JOB.device = earlier, (earlier.impl, earlier.row) if earlier else None
        if earlier:
            earlier.row.bind(earlier.index)
        raise
    return backend


def _select(framework: str | None, device: object, keep_current: bool = False) -> Backend:
    global _current
    check_variables()
    with _lock:
        impl, _ = choose_framework(framework, device)
        is_same = _current is not None and _current.impl is impl
        numbered = by_number(_current.kind, device) if _current and is_same else None
        request = numbered or choose_device(impl, device)
        backend = _open(impl, request)
        # The script, or a library, may have made another device the framework's current one.
        if keep_current and request.index is None and (index := backend.row.current_index()):
            backend = _open(impl, DeviceRequest(backend.kind, index, ARGUMENT))
        backend.row.bind(backend.index)
        mark_as_rank()
        if not backend.row.is_host:
            device_use.confirm_at_exit(lambda: backend.row.memory_stats(backend.index).peak)
        if request.index is not None and JOB.group is not None:
            from polyaccel.job import joining

            joining.claim_device(impl, backend.row, backend.index)
        _current, JOB.device = backend, (impl, backend.row)
        impl.devices.after_selection()
        return backend


def get_backend() -> Backend:
    """The selection. The first use makes one, as `set_backend()` would."""
    if _current is not None:
        return _current
    with _lock:
        return _current or _select(None, None, keep_current=True)


def current() -> Backend | None:
    """The selection, if one was made."""
    return _current


@contextmanager
def use_backend(framework: str | None = None, device: object = None) -> Iterator[Backend]:
    """Change polyaccel's default, in every thread, for a block.

    The framework's own current device stays as it is. What is not given is kept from the
    selection, and `POLYACCEL_DEVICE` does not override `device`.
    """
    global _current
    outer = _current
    impl = outer.impl if outer and framework is None else choose_framework(framework, device)[0]
    if device is not None:
        backend = locate(impl, device)
    elif outer and outer.impl is impl:
        backend = outer
    else:
        backend = _open(impl, choose_device(impl, None))
    _current = backend
    try:
        yield backend
    finally:
        _current = outer
        if outer:  # The block may have called set_seed.
            seed_replay.catch_up(outer.impl, outer.row)


def locate(framework: Framework, device: object) -> Backend:
    """A device that the script named, ready for use. With no index, the selected one if it fits."""
    selected = _current
    kind = selected.kind if selected and selected.impl is framework else AUTO
    request = by_number(kind, device) or parse_device(framework, device, CALL)
    if (
        selected
        and selected.impl is framework
        and request.kind in (selected.kind, *selected.row.aliases)
        and request.index in (None, selected.index)
    ):
        return selected
    # A loop may copy to the host at every step, and opening it takes far longer than the copy.
    backend = _located_hosts.get((framework, request))
    if backend and backend.row is table.get_row(framework, request.kind):
        seed_replay.catch_up(framework, backend.row)
        return backend
    backend = _open(framework, request)
    if selected and _is_alias(selected, backend):
        if backend.index == 0:  # The number that the framework itself gives the selected one.
            return selected
        raise DeviceUnavailableError(
            f"{framework.name} cannot use {str(request)!r}: a process drives one {backend.kind} "
            f"device, and this one has number {selected.index}. Start a rank for each device."
        )
    if backend.row.is_host and request.kind != AUTO:
        _located_hosts[framework, request] = backend
    return backend


def _is_alias(selected: Backend, other: Backend) -> bool:
    """Whether the framework would put on the selected device what is meant for the other."""
    if other.row is not selected.row or other.row.is_host or other.index == selected.index:
        return False
    return bool(other.device == selected.device)


def explain() -> tuple[Backend, str, str]:
    """What `set_backend()` would select, and the settings that chose framework and device."""
    check_variables()
    impl, source = choose_framework()
    request = choose_device(impl, None)
    return _open(impl, request, may_wait=False), source, request.source


def _join_before_probing(framework: Framework) -> None:
    """Probing a device starts the framework."""
    if framework.joins_first:
        # Imported only where it is needed: it would be a fifth of a lone process's start-up.
        from polyaccel.job import joining

        joining.join_before_start(framework)


def _open(framework: Framework, request: DeviceRequest, may_wait: bool = True) -> Backend:
    """Make the device that `request` means ready for use, or say why it is not there."""
    framework.load()
    table.load_before_start(framework, request.kind)
    _join_before_probing(framework)
    if request.kind == AUTO:
        row, index = _best_device(framework, request, may_wait)
    else:
        try:
            row = table.get_row(framework, request.kind)
        except UnknownDeviceError as error:
            raise UnknownDeviceError(f"{error} (Set by {request.source}.)") from None
        if framework in JOB.kept_on_host and not row.is_host:
            raise sharing.refusal(framework, row.kind, JOB.kept_on_host[framework])
        if reason := row.why_unavailable():
            raise _unavailable(framework, request, reason)
        index = choose_index(framework, row, request, may_wait)
    return prepare(framework, row, index)


def prepare(framework: Framework, row: DeviceSpec, index: int) -> Backend:
    """Make a device ready for use, without selecting it or reading a launcher's variables."""
    with _lock:
        if ops := {*row.host_ops, *listed_host_ops()}:
            row.send_to_host(ops)
        if (row, index) not in _prepared:
            if row.setup:
                row.setup(index)
            _prepared.add((row, index))
    seed_replay.catch_up(framework, row)
    return Backend(framework.name, row.kind, index, row.native(index), row, framework)


def rows_in_use(framework: Framework) -> set[DeviceSpec]:
    """The framework's rows that this process has selected or placed tensors on."""
    return {row for row, _ in _prepared if row.framework == framework.name}


def _best_device(
    framework: Framework, request: DeviceRequest, may_wait: bool
) -> tuple[DeviceSpec, int]:
    crowding = JOB.kept_on_host.get(framework)
    for row in table.rows(framework):
        if row.priority is None or (framework in JOB.kept_on_host and not row.is_host):
            continue
        if absence := probe(row):
            if absence.broken:
                _log.warning("%s cannot use %r: %s.", framework.name, row.kind, absence.reason)
            continue
        try:
            index = choose_index(framework, row, request, may_wait)
        except CrowdedError as error:
            crowding = str(error)
            continue
        if crowding and own_launch().local_rank == 0:
            warn_once(
                f"{crowding}, which {framework.name} cannot share, so the ranks run on "
                f"{row.kind}. To use the accelerator, start one rank for each device."
            )
        return row, index
    raise DeviceUnavailableError(
        f"{framework.name} has no usable device. Run `polyaccel doctor` for each one's reason."
    )


def _available_rows(framework: Framework) -> list[DeviceSpec]:
    # Probing a row that "auto" never takes may change the process for good, so it is left alone.
    in_use = rows_in_use(framework)
    return [
        row
        for row in table.rows(framework)
        if (row.priority is not None or row in in_use) and row.why_unavailable() is None
    ]


def _unavailable(
    framework: Framework, request: DeviceRequest, reason: str
) -> DeviceUnavailableError:
    kinds = [row.kind for row in _available_rows(framework)]
    source = "" if request.source in (ARGUMENT, CALL) else f" (set by {request.source})"
    if not kinds:
        way_out = "Run `polyaccel doctor` to see what is available."
    elif request.source == CALL:  # No variable overrides it.
        way_out = f"Available here: {', '.join(kinds)}. Name no device, to get the selected one."
    else:
        way_out = (
            f"Available here: {', '.join(kinds)}. "
            f"To run without it, set {DEVICE_VARIABLE}={kinds[0]}."
        )
    return DeviceUnavailableError(
        f"{framework.name} cannot use {str(request)!r}{source}: {reason.rstrip('.')}. {way_out}"
    )


def backend_of(device: object) -> Backend:
    """The selection; or, if `device` is not None, the selected framework on that device."""
    backend = get_backend()
    return backend if device is None else locate(backend.impl, device)


def get_device(device: object = None) -> Any:
    """The selected device, as the framework's own object: pass it wherever one is taken.

    Args:
        device: Another device: a name, a native device, or a bare number, which counts the
            devices of the selected kind. Every number means the CPU if that is selected.
    """
    return backend_of(device).device


def device_count() -> int:
    """How many devices of the selected kind this process can see."""
    return get_backend().row.count()


def supports(capability: str) -> bool:
    """Whether the selected device has a capability, such as "bf16". An unknown name raises."""
    return get_backend().supports(capability)


def available_backends() -> list[tuple[str, str]]:
    """The `(framework, kind)` pairs that work here. Imports every installed framework.

    A device that "auto" never takes is listed only once it has been used.
    """
    found: list[tuple[str, str]] = []
    for framework in table.frameworks():
        try:
            framework.load()
        except FrameworkUnavailableError:
            continue
        _join_before_probing(framework)
        found += [(framework.name, row.kind) for row in _available_rows(framework)]
    return found
