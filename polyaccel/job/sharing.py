"""Finding ranks that have been put on one device, and deciding whether they can share it."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence

from polyaccel.base.log import warn_once
from polyaccel.errors import DeviceUnavailableError
from polyaccel.launchers.network import machine_id
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.launchers import Launch

_HIDES_DEVICES = re.compile(r".*VISIBLE_(DEVICES|CHIPS|MODULES|CORES)|ZE_AFFINITY_MASK")


def view_of(launch: Launch, row: DeviceSpec | None) -> str:
    """Equal on the ranks of a host that see the same devices."""
    names = {name for name in os.environ if _HIDES_DEVICES.fullmatch(name)}
    if row and row.visible_devices:
        names.add(row.visible_devices)
    values = sorted((name, os.environ[name]) for name in names if name in os.environ)
    # Containers, and the tasks of a launcher that binds, may each call their own device number 0.
    own = launch.rank if launch.binds_devices else None
    return hashlib.sha256(ascii([machine_id("mnt"), values, own]).encode()).hexdigest()[:16]


def device_id(
    launch: Launch, framework: Framework, row: DeviceSpec | None, index: int
) -> str | None:
    """Equal on ranks that are certain to have the same accelerator. None on the host."""
    if row and row.is_host:
        return None
    engine = framework.collectives
    if serial := engine.identify_device(row, index, launch.local_rank, launch.local_size or 1):
        return f"{machine_id()} {serial}"
    if row is None or launch.binds_devices:
        return None
    listed = os.environ.get(row.visible_devices or "", "").split(",")
    physical = listed[index].strip() if index < len(listed) else ""
    return f"{machine_id('net')} {machine_id('mnt')} {physical or index}"


def find_pair(devices: Sequence[object]) -> tuple[int, int] | None:
    """The first two ranks that have the same device, if any do."""
    owners: dict[object, int] = {}
    for rank, device in enumerate(devices):
        if device and owners.setdefault(device, rank) != rank:
            return owners[device], rank
    return None


def can_share(framework: Framework, row: DeviceSpec) -> bool:
    kinds = framework.collectives.shared_kinds
    return row.shareable or kinds is None or row.kind in kinds


def refusal(framework: Framework, kind: str, fact: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"{fact}, and {framework.name} cannot put two ranks on one {kind} device. Start one rank "
        "for each device, or set POLYACCEL_DEVICE=cpu."
    )


def warn_of_sharing(fact: str) -> None:
    warn_once(f"{fact}. That serves for a trial; for speed, start one rank for each device.")
