"""Joining: the roll call connects the ranks, and then the framework's engine starts."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash

from polyaccel.base.arguments import read_variable
from polyaccel.errors import DistributedError, UnsupportedError
from polyaccel.job import exit_policy, sharing
from polyaccel.job.calls import current_call
from polyaccel.job.children import (
    find_running,
    is_child_of_rank,
    mark_as_rank,
    own_launch,
    read_launch,
)
from polyaccel.job.group import live_group, shutdown, world_of
from polyaccel.job.monitor.inquiry import POLL_SECONDS
from polyaccel.job.monitor.rollcall import Place, call_roll
from polyaccel.job.monitor.watchdog import Watchdog
from polyaccel.job.state import JOB, Group
from polyaccel.job.timeout import read_timeout
from polyaccel.launchers.detect import LIGHTNING
from polyaccel.launchers.network import LOOPBACK, free_port
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.collectives import Rendezvous, ShareAddress
from polyaccel.plugin.launchers import Launch
from polyaccel.registry import table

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
    elif launch.name == LIGHTNING:
        raise UnsupportedError(
            "WORLD_SIZE, LOCAL_RANK and NODE_RANK are set without RANK, as Lightning sets them, "
            "but its group has not started. Make this call after fabric.launch(), or in a hook of "
            "the Trainer. Without Lightning, set RANK."
        )
    elif launch.size > 1 or engine.joins_alone:
        engine.check_launcher(launch.name or "")
        group = _connect(launch, framework, row, timeout)
        try:
            _join_engine(group, framework, row, index)
        except Exception as error:
            group.watchdog.report(error, "could not join:")
            raise


def join_before_start(framework: Framework, timeout: float | None = None) -> None:
    """Join now, if there are other ranks and the framework could not join once it has started."""
    launch, group = read_launch(), JOB.group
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
        if not engine.is_tied_to_device or group.devices[framework] == (row, index):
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
    launch = read_launch()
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
    exit_policy.watch_group(_needs_exit_code, _leave_at_exit)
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
        [f"[{h}]:{p}" if ":" in h else f"{h}:{p}" for h, p in zip(hosts, ports, strict=True)],
    )
    engine.check_job = watchdog.check
    with watchdog.step(_joining()):
        engine.join(rendezvous, row, index)
    group.joined.append(framework)
    group.devices[framework] = (row, index)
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
    running = engine.running()
    assert running is not None
    rank, size = running.rank, running.size
    watchdog = Watchdog(rank, size, timeout, {}, is_guest=True)
    if JOB.group:
        JOB.group.watchdog.close()
    JOB.group = Group(world_of(own_launch(), rank, size), watchdog, framework, None)
    JOB.group.adopted = running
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


def _open_directory(launch: Launch, timeout: float) -> ShareAddress | None:
    if launch.directory is None:
        return None
    engine = table.get_framework(launch.directory).collectives
    # MPI's start-up waits for every rank, and has no timeout of its own.
    watchdog = Watchdog(launch.rank, launch.size, timeout, {})
    try:
        with watchdog.step(_joining()):
            host = launch.host or (LOOPBACK if launch.local_size == launch.size else None)
            return engine.open_directory(host, launch.port, launch.rank, launch.size, timeout)
    finally:
        watchdog.close()


def _joining() -> str:
    return f"joining ({current_call().name or 'set_backend'})"


def _needs_exit_code() -> bool:
    """Whether the others work on, and nothing else would tell them if this rank's exit fails."""
    group = JOB.own_group()
    if group is None or group.hosts is None or group.world.size == 1:
        return False
    # These two end a job when one rank fails. "torchrun" also names its variables, set by hand.
    is_supervised = group.world.launcher == "polyaccel" or read_variable("TORCHELASTIC_RUN_ID")
    if is_supervised and not group.leaves_together:
        return False
    # The script's own MPI is finalised where `find_exit_code` cannot keep its copy from it.
    others = (one for one in table.imported_frameworks() if one not in group.joined)
    return not (group.watchdog.all_finish_soon() or find_running(others))


def _leave_at_exit(error: BaseException | None) -> int:
    """Leave the group, or abandon it. Returns the job's exit code."""
    group = JOB.group
    if group is None or group.hosts is None:
        return 0
    watchdog, code = group.watchdog, 0
    if group.pid == os.getpid():  # A forked child must not leave in its parent's name.
        watchdog.is_exiting = True
        if error is not None and group.world.size > 1:
            watchdog.report(error)
        with suppress(DistributedError):  # The watchdog has shown the reason.
            shutdown()
        if watchdog.failure is None:
            return 0
        exit_policy.limit_exit()
        # A rank that may go by itself keeps the code that it gave to sys.exit.
        went_first = watchdog.failure.left_early == group.world.rank
        code = watchdog.failure.code if group.engine.leaves_together or not went_first else 0
    directory = own_launch().directory
    helpers = [table.get_framework(directory)] if directory else []
    for framework in {group.framework, *group.joined, *helpers}:
        framework.collectives.abandon()
    return code
