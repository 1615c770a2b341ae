"""Which of a row's devices a rank takes."""

from __future__ import annotations

import os

from polyaccel.devices.request import AUTO, DEVICE_VARIABLE, NUMBER, DeviceRequest
from polyaccel.errors import DeviceUnavailableError, InvalidValueError
from polyaccel.job import sharing
from polyaccel.job.children import is_separate_script, own_launch, read_launch
from polyaccel.job.state import JOB
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.launchers import Launch

# These give the ranks of a host one container and one environment.
_HIDE_NO_DEVICE = ("polyaccel", "torchrun")


class CrowdedError(DeviceUnavailableError):
    """A row has too few devices for this host's ranks, so "auto" takes the next."""


def choose_index(
    framework: Framework, row: DeviceSpec, request: DeviceRequest, may_wait: bool = True
) -> int:
    """The device's index. With `may_wait`, the other ranks are asked if the launcher is silent."""
    count, launch = row.count(), own_launch()
    if request.index is None:
        return 0 if row.is_host else _assign(framework, row, request, launch, may_wait)
    if request.source == NUMBER and (row.is_host or row.shareable):  # Ranks share these.
        return request.index % count
    shared = launch.local_rank > 0 or (launch.local_size or 1) > 1
    if request.source == DEVICE_VARIABLE and shared and not row.is_host:
        raise InvalidValueError(
            f"{DEVICE_VARIABLE}={request} would put every rank of this host on one device. "
            f"Set {DEVICE_VARIABLE}={request.kind}, and each rank takes its own."
        )
    if request.index >= count:
        raise DeviceUnavailableError(
            f"{framework.name} cannot use {str(request)!r} (set by {request.source}): "
            f"{_seen(row)}. Use an index below {count}, or none."
        )
    return request.index


def _listed(row: DeviceSpec) -> str | None:
    return os.environ.get(row.visible_devices) if row.visible_devices else None


def _seen(row: DeviceSpec) -> str:
    count, listed = row.count(), _listed(row)
    note = "" if listed is None else f" ({row.visible_devices}={listed!r}, numbered from 0)"
    return f"this process sees {count} {row.kind} device{'s' * (count != 1)}{note}"


def _assign(
    framework: Framework, row: DeviceSpec, request: DeviceRequest, launch: Launch, may_wait: bool
) -> int:
    from polyaccel.job.group import get_world  # Late: it is a fifth of a start-up on the host.

    count, is_auto = row.count(), request.kind == AUTO
    if is_separate_script():  # It stays on the device of the rank that started it.
        launch = read_launch()._replace(binds_devices=True)
    # A rank table gives physical numbers, which hold only while no device is hidden.
    if launch.device_index is not None and _listed(row) is None:
        numbers = sorted({launch.device_index, *launch.host_devices})
        if numbers[-1] < count:
            return launch.device_index
        if 1 < len(numbers) <= count:  # A container numbers the devices that it is given from 0.
            return numbers.index(launch.device_index)
    if launch.binds_devices:
        return launch.local_rank % count
    if (world := get_world()).size != launch.size:  # The script has started a group itself.
        return world.rank % count

    position, ranks = launch.local_rank, launch.local_size or launch.local_rank + 1
    if launch.knows_local_rank and ranks <= count:
        return position
    can_share = sharing.can_share(framework, row)
    if framework.joins_first and not can_share:  # Its engine has shown each rank its own.
        return position % count
    # Each rank may be shown devices of its own. That matters now only if "auto" would move on.
    may_differ = _listed(row) is not None or launch.name not in _HIDE_NO_DEVICE
    must_ask = is_auto and not can_share and ranks > count and may_differ
    if may_wait and (must_ask or JOB.place or (count > 1 and not launch.knows_local_rank)):
        from polyaccel.job.joining import find_place

        place = find_place(row)
        if place is None:  # A guest or a worker, which cannot ask.
            return (position if launch.knows_local_rank else launch.rank) % count
        position, ranks = place.position, place.neighbours
    if ranks <= count:
        return position
    fact = f"This host runs {ranks} ranks, but {_seen(row)}"
    if can_share:
        if framework.joins_first and position == 0:  # Otherwise joining will say so.
            sharing.warn_of_sharing(f"{fact}, so ranks share")
        return position % count
    if is_auto:
        raise CrowdedError(fact)
    if count == 1:  # Joining finds out whether it is the same one.
        return 0
    fact = f"Local rank {max(position, count)} has no device of its own. {fact}"
    raise sharing.refusal(framework, row.kind, fact)
