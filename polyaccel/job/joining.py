"""Joining: the roll call connects the ranks, and then the framework's engine starts."""

from __future__ import annotations

import os
from contextlib import suppress
from numbers import Real

from polyaccel.base.arguments import read_variable
from polyaccel.errors import DistributedError, InvalidValueError, UnsupportedError
from polyaccel.job import exit_policy
from polyaccel.job.calls import current_call
from polyaccel.job.group import (
    find_running,
    is_child_of_rank,
    live_group,
    mark_as_rank,
    shutdown,
    world_of,
)
from polyaccel.job.rollcall import addresses, call_roll
from polyaccel.job.state import JOB, Group
from polyaccel.job.topology import World
from polyaccel.job.watchdog import POLL_SECONDS, Watchdog
from polyaccel.launchers.detect import detect
from polyaccel.launchers.record import LOOPBACK, Launch, free_port
from polyaccel.plugin import DeviceSpec, Framework
from polyaccel.plugin.collectives import Directory, Rendezvous
from polyaccel.registry import table

DEFAULT_TIMEOUT = 1800.0
MAX_TIMEOUT = 2_000_000  # Engines hold milliseconds in 32 bits.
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
        group = _connect(launch, framework, timeout)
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
        group.watchdog.exchange("set_backend", None)
        engine.leave()
        group.joined.remove(framework)
    if group.world.size > 1 or engine.joins_alone:
        _join_engine(group, framework, row, index)


def _connect(launch: Launch, framework: Framework, timeout: float) -> Group:
    """Connect to the other ranks and watch them. No engine runs yet."""
    peers = {}
    if launch.size > 1:
        peers = call_roll(launch, timeout, _open_directory(launch, timeout))
    watchdog = Watchdog(launch.rank, launch.size, timeout, peers)
    while JOB.early_batches:
        watchdog.announce(JOB.early_batches.pop(0))
    hosts = watchdog.exchange(_joining(), None if launch.rank else addresses(peers))[0]
    group = _enter(world_of(launch, launch.rank, launch.size), watchdog, framework, hosts)
    group.own_port = launch.own_port
    mark_as_rank(launch)
    return group


def _join_engine(group: Group, framework: Framework, row: DeviceSpec | None, index: int) -> None:
    world, watchdog, engine = group.world, group.watchdog, framework.collectives
    if row and world.size > 1 and not row.supports("collectives", index):
        raise UnsupportedError(
            f"{framework.name} on {row.kind!r} cannot train on several ranks. Run one process, "
            "or set POLYACCEL_DEVICE to another device."
        )
    engine.check_launcher(world.launcher or "")
    hosts = group.hosts or [LOOPBACK]
    port = (not group.joined and group.own_port) or free_port(hosts[world.rank])
    name = f"{framework.name} ({row.collectives})" if row and row.collectives else framework.name
    choices = watchdog.exchange(_joining(), [name, port])
    for rank, (other, _) in enumerate(choices):
        if other != choices[0][0]:
            raise DistributedError(
                f"Rank 0 selected {choices[0][0]}, but rank {rank} selected {other}. "
                "Every rank must use the same framework and kind of device."
            )
    rendezvous = Rendezvous(
        world.launcher or "",
        world.rank,
        world.size,
        world.local_rank,
        hosts,
        [port for _, port in choices],
        watchdog.timeout + ENGINE_SLACK,
    )
    with watchdog.step(_joining()):
        engine.join(rendezvous, row, index)
    group.joined.append(framework)
    group.framework = framework
    watchdog.exchange(_joining(), None)
    exit_policy.run_first()


def _adopt(
    launch: Launch, framework: Framework, row: DeviceSpec | None, index: int, timeout: float
) -> None:
    rank, size = framework.collectives.running() or (0, 1)
    watchdog = Watchdog(rank, size, timeout, {})
    if JOB.group:
        JOB.group.watchdog.close()
    _enter(world_of(launch, rank, size), watchdog, framework, None)
    with watchdog.step(_joining()):
        framework.collectives.adopt(row, index, timeout + ENGINE_SLACK)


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
    return f"joining ({current_call().name or 'the first collective'})"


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


def _enter(
    world: World, watchdog: Watchdog, framework: Framework, hosts: list[str] | None
) -> Group:
    JOB.group = Group(world, watchdog, framework, hosts)
    exit_policy.watch_group(_report_failure, _leave_at_exit)
    return JOB.group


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
