"""What was asked for: the precedence of arguments and environment variables."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

from polyaccel.base.arguments import read_variable
from polyaccel.base.log import warn_once
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnknownDeviceError
from polyaccel.plugin import Framework
from polyaccel.registry import table

AUTO = "auto"
ARGUMENT = "the argument"
CALL = "the call"  # Such as `to_device(x, "cuda")`, which selects nothing.
NUMBER = "a device number"
DEVICE_VARIABLE = "POLYACCEL_DEVICE"


class DeviceRequest(NamedTuple):
    """A kind (or alias, or "auto"), maybe an index, and the setting that they came from."""

    kind: str
    index: int | None  # type: ignore[assignment]  # It hides the tuple's method.
    source: str

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"


def choose_framework(name: str | None = None, device: object = None) -> tuple[Framework, str]:
    """The framework, and the setting that chose it. Imports none."""
    if name is not None and not isinstance(name, str):
        raise InvalidTypeError(
            f"A framework is given by name, such as 'torch'; got a {type(name).__name__}."
        )
    settings = [(name, ARGUMENT)]
    settings += [(read_variable(key), key) for key in ("POLYACCEL_BACKEND", "BACKEND_TYPE")]
    for value, source in settings:
        if value is not None and value.strip().lower() not in ("", AUTO):
            try:
                return table.get_framework(value), source
            except InvalidValueError as error:
                hint = " A device is the second argument." if source == ARGUMENT else ""
                raise InvalidValueError(f"{error} (Set by {source}.{hint})") from None

    imported = [f for f in table.imported_frameworks() if f.priority is not None]
    if device is not None and not isinstance(device, str):
        for framework in imported:
            if framework.devices.parse(device):
                return framework, "the device object"
    if imported:
        return imported[0], "already imported"
    for framework in table.frameworks():
        if framework.is_installed():
            return framework, "installed"
    return table.get_framework(AUTO), ""  # Raises: the table is empty.


def parse_device(framework: Framework, device: object, source: str = ARGUMENT) -> DeviceRequest:
    """Read "cuda", "cuda:1", "auto" or one of the framework's own device objects."""
    if native := framework.devices.parse(device):
        return DeviceRequest(*native, source)
    if not isinstance(device, str):
        raise InvalidTypeError(
            f"{device!r} is not a device of {framework.name}. "
            "Give a name such as 'cpu' or 'cuda:1', or that framework's own device object."
        )
    kind, colon, index = (part.strip() for part in device.lower().partition(":"))
    if not kind or (colon and (kind == AUTO or not _is_index(index))):
        raise InvalidValueError(
            f"Cannot read the device {device!r} (set by {source}). "
            "Write one kind, with at most one index from 0 up, as in 'cuda' or 'cuda:1'."
        )
    return DeviceRequest(kind, int(index) if colon else None, source)


def by_number(kind: str, device: object) -> DeviceRequest | None:
    """If `device` is a bare number, the request for that device of the kind."""
    if not isinstance(device, Integral) or isinstance(device, bool):
        return None
    if int(device) < 0:
        raise InvalidValueError(f"Devices are numbered from 0, so there is no device {device}.")
    return DeviceRequest(kind, int(device), NUMBER)


def _is_index(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def choose_device(framework: Framework, device: object) -> DeviceRequest:
    """The operator's variable, then the script's argument, then vega's variables, then the best."""
    if numbered := by_number(AUTO, device):
        usual = choose_device(framework, None)
        is_forced = usual.source == DEVICE_VARIABLE and usual.index is not None
        return usual if is_forced else numbered._replace(kind=usual.kind)
    asked = None if device is None else parse_device(framework, device)
    if asked and asked.kind == AUTO:
        asked = None
    if forced := read_variable(DEVICE_VARIABLE):
        asked = _override(framework, asked, parse_device(framework, forced, DEVICE_VARIABLE))
    if category := read_variable("DEVICE_CATEGORY"):
        if asked is None:
            return _with_device_id(framework, parse_device(framework, category, "DEVICE_CATEGORY"))
        is_same = _canonical(framework, asked.kind) == _canonical(framework, category.lower())
        if is_same and asked.index is None:
            return _with_device_id(framework, asked)
    return asked or DeviceRequest(AUTO, None, "best available")


def device_id() -> int | None:
    """The index that vega gives each of its workers."""
    index = read_variable("DEVICE_ID")
    if index is not None and not _is_index(index):
        raise InvalidValueError(f"DEVICE_ID must be one index from 0 up, not {index!r}.")
    return None if index is None else int(index)


def _with_device_id(framework: Framework, request: DeviceRequest) -> DeviceRequest:
    if (index := device_id()) is None:
        return request
    is_host = request.kind != AUTO and table.get_row(framework, request.kind).is_host
    return request if is_host else request._replace(index=index)


def listed_host_ops() -> list[str]:
    """The ops that the operator wants on the host."""
    return (read_variable("POLYACCEL_HOST_OPS") or "").replace(",", " ").split()


def _override(
    framework: Framework, asked: DeviceRequest | None, forced: DeviceRequest
) -> DeviceRequest:
    if asked is None:
        return forced
    if _canonical(framework, asked.kind) == _canonical(framework, forced.kind):
        if forced.index is None and asked.index is not None:
            return asked
        if asked.index in (None, forced.index):
            return forced
    warn_once(f"{DEVICE_VARIABLE}={forced} overrides the script's device {str(asked)!r}.")
    return forced


def _canonical(framework: Framework, kind: str) -> str:
    try:
        return table.get_row(framework, kind).kind
    except UnknownDeviceError:  # The script may name a device whose plugin is absent here.
        return kind
