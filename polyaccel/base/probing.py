"""Finding out whether a row's device is there, and if not, why."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

Row = Any  # A DeviceSpec, whose module imports this one.


class Absence(NamedTuple):
    """Why a device is not there. `broken`: its software is installed, and fails."""

    reason: str
    broken: bool = False


def probe(row: Row) -> Absence | None:
    """None if the row has a device. A vendor's code may raise anything, and harms no other row."""
    try:
        row.load()
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{row.requires}.".startswith(f"{missing}."):
            return Absence(f"the package {missing} is not installed")
        what = row.requires or "its plugin"
        return Absence(f"{what} failed to import ({type(error).__name__}: {error})", broken=True)
    try:
        return None if row.count() > 0 else Absence(_why_none(row))
    except Exception as error:
        return Absence(f"probing it failed ({type(error).__name__}: {error})", broken=True)


def _why_none(row: Row) -> str:
    reasons = [row.diagnose()]
    if row.visible_devices and (listed := os.environ.get(row.visible_devices)) is not None:
        verb = "hides every device" if listed.strip() in ("", "-1") else "may name no real device"
        reasons.append(f"{row.visible_devices}={listed!r} {verb} (unset it to see them all)")
    return "; ".join(r.rstrip(".") for r in reasons if r) or "no such device was found"
