"""The devices that independent tasks take turns on, each as the variables that show it alone."""

from __future__ import annotations

import os

from polyaccel.base.arguments import read_variable
from polyaccel.devices import selection
from polyaccel.devices.request import DEVICE_VARIABLE
from polyaccel.errors import DeviceUnavailableError
from polyaccel.launchers.pool import Slot


def _visible(backend: selection.Backend) -> list[str]:
    """Each device's name in the row's variable, which may be a UUID."""
    row = backend.row
    listed = read_variable(row.visible_devices) if row.visible_devices else None
    if listed is None:
        return [str(index) for index in range(row.count())]
    names = [name.strip() for name in listed.split(",")]
    return names if row.shareable else names[: row.count()]  # A driver stops at a wrong entry.


def slots(size: int | None) -> list[Slot]:
    """A slot for each device of the selected kind, or `size` slots.

    Only the CPU, and devices that ranks may share, give more slots than they have devices.
    """
    backend = selection.current() or selection.explain()[0]  # This process needs none bound.
    row = backend.row
    common = {"POLYACCEL_BACKEND": backend.framework}
    common["DEVICE_CATEGORY"] = read_variable("DEVICE_CATEGORY") or backend.kind
    if read_variable(DEVICE_VARIABLE):
        common[DEVICE_VARIABLE] = backend.kind
    if row.is_host:
        return [common] * (size or 1)
    names = dict(enumerate(_visible(backend)))
    if ":" in (read_variable(DEVICE_VARIABLE) or ""):  # The operator has named one device.
        names = {backend.index: names[backend.index]}
    if (size or 0) > len(names) and not row.shareable:
        raise DeviceUnavailableError(
            f"{size} tasks at once need as many {row.kind} devices, and this process may use "
            f"{len(names)}. Leave ranks out, and the tasks take turns."
        )
    found = []
    for index, name in names.items():
        if row.visible_devices is None:
            found.append(common | {DEVICE_VARIABLE: f"{row.kind}:{index}"})
        else:
            numbers = [key for key in ("DEVICE_ID", "ASCEND_DEVICE_ID") if key in os.environ]
            found.append(common | dict.fromkeys(numbers, "0") | {row.visible_devices: name})
    return [found[turn % len(found)] for turn in range(size or len(found))]
