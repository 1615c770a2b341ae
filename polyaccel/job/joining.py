"""Joining: the roll call connects the ranks, and then the framework's engine starts."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from polyaccel.base.arguments import read_variable
from polyaccel.errors import DistributedError, InvalidValueError, UnsupportedError
from polyaccel.job import exit_policy, sharing
from polyaccel.job.calls import current_call
from polyaccel.job.children import is_child_of_rank, mark_as_rank, own_launch
from polyaccel.job.group import find_running, live_group, shutdown, world_of
from polyaccel.job.monitor.inquiry import POLL_SECONDS
from polyaccel.job.monitor.rollcall import Place, call_roll
from polyaccel.job.monitor.watchdog import Watchdog
from polyaccel.job.state import JOB, Group
from polyaccel.launchers.detect import detect
from polyaccel.launchers.record import free_port
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.collectives import MAX_TIMEOUT, Directory, Rendezvous
from polyaccel.plugin.launchers import Launch
from polyaccel.registry import table

DEFAULT_TIMEOUT = 1800.0
# The watchdog names the rank at fault, so it should time out before the engine.
ENGINE_SLACK = 2 * POLL_SECONDS


def join(
    launch: Launch, framework: Framework, row: DeviceSpec | None, index: int, timeout: float
) -> None:
    """Put this rank on the framework's engine. `row` is None if no device is selected yet."""
    engine = framework.collectives
    if JOB.group is not None and JOB.group.hosts is not None:
        _join_engine(JOB.group, framework, row, index)
    elif engine.running():
        _adopt(launch, framework, row, index, timeout)
    elif launch.size == 1 and (other := find_running()):
        _adopt(launch, other, None, 0, timeout)
    elif launch.size > 1 or engine.joins_alone:
        engine.check_launcher(launch.name or "")
        group = _connect(launch, framework, row, timeout)
        try:
            _join_engine(group, framework, row, index)
        except Exception as error:
            group.watchdog.report(f"Rank {launch.rank} could not join: {_summary(error)}")
            raise


def join_before_start(framework: Framework, timeout: float | None = None) -> None:
    """Join now, if there are other ranks and the framework could not join once it has started."""
    launch, group = detect(os.environ), JOB.group
    if not framework.joins_first or launch.size == 1 or is_child_of_rank() or JOB.was_shut_down:
        return
    if group and (framework in group.joined or framework is group.framework):
        return
    carrier = group.framework if group and group.hosts else None
    join(launch, framework, None, 0, read_timeout(timeout))
    if JOB.group and carrier:
        JOB.group.framework = carrier  # Only set_backend changes it, and this may be use_backend.


def follow_selection(framework: Framework, row: DeviceSpec, index: int) -> None:
    """If the ranks have joined already, move them to the engine of a new selection."""
    group = live_group()
    if group is None or group.hosts is None or group.pid != os.getpid():
        return
    engine = framework.collectives
    if framework in group.joined:
        if engine.serves(row, index):
            group.framework = framework
            return
        group.watchdog.exchange("set_backend", None, len)
        engine.leave()
        group.joined.remove(framework)
    if group.world.size > 1 or engine.joins_alone:
        _join_engine(group, framework, row, index)


def claim_device(framework: Framework, row: DeviceSpec, index: int) -> None:
    """Compare a named device with the other ranks', if they joined before they chose one."""
    group = JOB.own_group()
    if not (group and group.hosts and framework.joins_first and sharing.can_share(framework, row)):
        return
    # A lone device may be one that the script has picked for this rank, by hiding the rest.
    if row.count() > 1 and (device := sharing.device_id(own_launch(), framework, row, index)):
        group.watchdog.claim(device, f"{row.kind}:{index}")


def find_place(row: DeviceSpec) -> Place | None:
    """Who shares this host and its devices. It calls the roll, unless this process must not."""
    launch = detect(os.environ)
    if JOB.place is None and not (JOB.group or find_running() or is_child_of_rank()):
        _call_roll(launch, row, read_timeout(None))
    return JOB.place


def _call_roll(launch: Launch, row: DeviceSpec | None, timeout: float) -> None:
    if launch.size == 1:
        JOB.place = Place()
        return
    directory, view = _open_directory(launch, timeout), sharing.view_of(launch, row)
    JOB.peers, JOB.place = call_roll(launch, _joining(), timeout, directory, view)


def _connect(launch: Launch, framework: Framework, row: DeviceSpec | None, timeout: float) -> Group:
    """Connect to the other ranks and watch them. No engine runs yet."""
    if not JOB.peers:  # Otherwise choosing a device has called the roll.
        _call_roll(launch, row, timeout)
    assert JOB.place is not None
    watchdog = Watchdog(launch.rank, launch.size, timeout, JOB.peers)
    hosts = [JOB.place.main_address, *[""] * (launch.size - 1)]
    hosts[launch.rank] = JOB.place.address
    JOB.group = Group(world_of(own_launch(), launch.rank, launch.size), watchdog, framework, hosts)
    JOB.group.own_port = launch.own_port
    exit_policy.watch_group(_report_failure, _leave_at_exit)
    mark_as_rank(has_joined=True)
    while JOB.early_batches:
        watchdog.announce(JOB.early_batches.pop(0))
    return JOB.group


def _join_engine(group: Group, framework: Framework, row: DeviceSpec | None, index: int) -> None:
    world, watchdog, engine = group.world, group.watchdog, framework.collectives
    if row and world.size > 1 and not row.supports("collectives", index):
        raise UnsupportedError(
            f"{framework.name} on {row.kind!r} cannot train on several ranks. Run one process, "
            "or set POLYACCEL_DEVICE to another device."
        )
    engine.check_launcher(world.launcher or "")
    assert JOB.place is not None
    launch, address = own_launch(), JOB.place.address
    port = (not group.joined and group.own_port) or free_port(address)
    name = f"{framework.name} ({row.collectives})" if row and row.collectives else framework.name
    device = sharing.device_id(launch, framework, row, index) if world.size > 1 else None
    combine = partial(plan_engine, needs_all=engine.needs_all_addresses)
    plan = watchdog.exchange(_joining(), [name, address, port, device], combine)
    if plan["error"]:
        raise DistributedError(plan["error"])
    if plan["pair"]:
        _allow_sharing(framework, row, plan["pair"], world.is_main)
    unknown = world.size - len(plan["hosts"])
    hosts, ports = plan["hosts"] + [""] * unknown, plan["ports"] + [0] * unknown
    hosts[world.rank], ports[world.rank] = address, port
    rendezvous = Rendezvous(
        world.launcher or "",
        world.rank,
        world.size,
        world.local_rank,
        hosts,
        ports,
        watchdog.timeout + ENGINE_SLACK,
        launch.local_size or 1,
        bool(plan["pair"]),
    )
    engine.check_job = watchdog.check
    with watchdog.step(_joining()):
        engine.join(rendezvous, row, index)
    group.joined.append(framework)
    group.framework = framework
    watchdog.exchange(_joining(), None, len)
    exit_policy.run_first()


def plan_engine(choices: list[Any], needs_all: bool) -> dict[str, Any]:
    """On rank 0: what every rank must hear of the others' engines, addresses and devices.

    Unless the engine needs every address, its size does not grow with the job.
    """
    names, hosts, ports, devices = map(list, zip(*choices, strict=True))
    other = next((rank for rank, name in enumerate(names) if name != names[0]), None)
    error = other and (
        f"Rank 0 selected {names[0]}, but rank {other} selected {names[other]}. "
        "Every rank must use the same framework and kind of device."
    )
    known = slice(None if needs_all else 1)
    pair = sharing.find_pair(devices)
    return {"error": error, "hosts": hosts[known], "ports": ports[known], "pair": pair}


def _allow_sharing(
    framework: Framework, row: DeviceSpec | None, pair: list[int], is_main: bool
) -> None:
    ranks = f"Ranks {pair[0]} and {pair[1]}"
    if row is None:  # The engine starts without accelerators, and selection says what follows.
        JOB.kept_on_host[framework] = f"{ranks} would have the same accelerator"
    elif not sharing.can_share(framework, row):
        raise sharing.refusal(framework, row.kind, f"{ranks} have the same {row.kind} device")
    elif is_main:
        route = "" if row.shareable else ", so the ranks' tensors travel through the host"
        sharing.warn_of_sharing(f"{ranks} share one {row.kind} device{route}")


def _adopt(
    launch: Launch, framework: Framework, row: DeviceSpec | None, index: int, timeout: float
) -> None:
    """Become a guest in a group that something else started, whose process is not ours to end."""
    engine = framework.collectives
    rank, size = engine.running() or (0, 1)
    watchdog = Watchdog(rank, size, timeout, {}, is_guest=True)
    if JOB.group:
        JOB.group.watchdog.close()
    JOB.group = Group(world_of(own_launch(), rank, size), watchdog, framework, None)
    JOB.early_batches.clear()
    mark_as_rank(has_joined=True)
    engine.check_job = watchdog.check
    with watchdog.step(_joining()):
        engine.adopt(row, index, timeout + ENGINE_SLACK)
        if row is None or row.is_host or size == 1:
            return
        device = sharing.device_id(launch, framework, row, index)
        digest = np.array([xxhash.xxh3_64_intdigest(device.encode()) if device else 0], np.uint64)
        digests = engine.gather(digest.view(np.uint8)).view(np.uint64).reshape(-1).tolist()
    if (pair := sharing.find_pair(digests)) and rank == 0:
        sharing.warn_of_sharing(f"Ranks {pair[0]} and {pair[1]} share one {row.kind} device")


def _open_directory(launch: Launch, timeout: float) -> Directory | None:
    if launch.directory is None:
        return None
    engine = table.get_framework(launch.directory).collectives
    # MPI's start-up waits for every rank, and has no timeout of its own.
    watchdog = Watchdog(launch.rank, launch.size, timeout, {})
    try:
        with watchdog.step(_joining()):
            return engine.open_directory(
                launch.host, launch.port, launch.rank, launch.size, timeout
            )
    finally:
        watchdog.close()


def _joining() -> str:
    return f"joining ({current_call().name or 'set_backend'})"


def read_timeout(timeout: float | None) -> float:
    """The argument if one is given, or else POLYACCEL_TIMEOUT, or else the default."""
    source, value = "timeout", timeout
    if timeout is None:
        source, text = "POLYACCEL_TIMEOUT", read_variable("POLYACCEL_TIMEOUT")
        try:
            value = DEFAULT_TIMEOUT if text is None else float(text)
        except ValueError:
            raise InvalidValueError(f"{source} must be seconds, but is {text!r}.") from None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= MAX_TIMEOUT:
        raise InvalidValueError(
            f"{source} must be seconds, above 0 and at most {MAX_TIMEOUT}, but is {value!r}."
        )
    return float(value)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def _report_failure(error: BaseException, code: int) -> None:
    group = JOB.own_group()
    if group and group.world.size > 1:
        is_exit = isinstance(error, SystemExit)
        event = f"exited with code {code}." if is_exit else f"raised {_summary(error)}"
        group.watchdog.report(f"Rank {group.world.rank} {event}", code)


def _leave_at_exit() -> int:
    group = JOB.own_group()
    with suppress(DistributedError):  # The watchdog has shown the reason.
        shutdown()
    return group.watchdog.failure.code if group and group.watchdog.failure else 0
