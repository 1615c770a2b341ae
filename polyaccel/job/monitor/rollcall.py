"""The roll call: every rank connects to rank 0 before any engine starts.

Engines wait for an absent rank for ever, or fail without saying who is missing. The roll call also
tells each rank which address it has, and how many ranks share its host.
"""

from __future__ import annotations

import errno
import os
import selectors
import socket
import time
from collections import Counter
from typing import NamedTuple

from polyaccel.errors import DistributedError, DistributedTimeoutError, InvalidValueError
from polyaccel.job.clock import Clock
from polyaccel.job.monitor import peers
from polyaccel.job.monitor.peers import (
    SOCKET_SECONDS,
    Message,
    Peer,
    name_ranks,
    say_waiting,
    send_to,
)
from polyaccel.launchers.network import (
    LOOPBACK,
    address_towards,
    allow_open_files,
    is_loopback,
    machine_id,
    own_addresses,
)
from polyaccel.plugin.collectives import ShareAddress
from polyaccel.plugin.launchers import Launch

GREETING = "polyaccel-2"
# Rank 0's connections to each rank: this one, and an engine's store and two groups.
_SOCKETS_PER_RANK = 4


class Origin(NamedTuple):
    """Where a rank runs. Ranks with the same `host` and `view` see the same devices."""

    host: str
    view: str
    address: str


class Place(NamedTuple):
    """What the roll call tells a rank.

    Attributes:
        main_address: Rank 0's IP address.
        address: This rank's.
        local_rank: This rank among the `local_size` on its host.
        position: This rank among the `neighbours` that see the same devices.
    """

    main_address: str = LOOPBACK
    address: str = LOOPBACK
    local_rank: int = 0
    local_size: int = 1
    position: int = 0
    neighbours: int = 1


class _Patience:
    """The time that is left for the roll call. After a minute it says what is awaited."""

    def __init__(self, rank: int, what: str, timeout: float) -> None:
        self.rank, self.what, self.timeout = rank, what, timeout
        self._clock, self._has_said = Clock(SOCKET_SECONDS), False

    def elapsed(self) -> float:
        return self._clock.read()

    def is_notice_due(self) -> bool:
        is_due = not self._has_said and self.elapsed() > peers.NOTICE_SECONDS
        self._has_said |= is_due
        return is_due

    def say(self, why: str) -> None:
        say_waiting(self.rank, self.what, why)


def call_roll(
    launch: Launch, what: str, timeout: float, directory: ShareAddress | None, view: str = ""
) -> tuple[dict[int, Peer], Place]:
    """Connect the ranks. Rank 0's peers are all the others; theirs is rank 0.

    Args:
        what: The call that waits, for messages.
        view: Equal on the ranks of a host that see the same devices.
    """
    host = LOOPBACK if launch.local_size == launch.size else launch.host
    if host is None and directory is None:
        raise InvalidValueError(
            f"The {launch.size} ranks have no address to meet at. "
            "Set MASTER_ADDR to the host of rank 0, on every rank."
        )
    limit = allow_open_files(_SOCKETS_PER_RANK * launch.size)
    patience = _Patience(launch.rank, what, timeout)
    origin = Origin(f"{socket.gethostname()} {machine_id('net')}", view, LOOPBACK)
    if launch.rank:
        peer, place = _connect(launch, host, origin, patience, directory)
        return {0: peer}, place
    if limit:
        raise _too_few_files(launch.size, f"may open only {limit} files")
    host = host or socket.gethostname()
    is_private = is_loopback(host) and launch.local_size in (None, launch.size)
    if host == "localhost":  # Kubeflow says that to rank 0, and its real name to the other ranks.
        is_private &= "KUBERNETES_SERVICE_HOST" not in os.environ
        host = LOOPBACK if is_private else host
    with _listen(host if is_private else None, 0 if directory else launch.port) as listener:
        if directory:
            # The host's name may be a Kubernetes Service's, which forwards only the store's port.
            hosts = dict.fromkeys([host, *([] if is_private else own_addresses())])
            directory(" ".join([str(listener.getsockname()[1]), *hosts]))
        roll = _Roll(launch, host if is_private else None)
        roll.collect(listener, patience)
    # Only now that the port is free again may the others go on: an engine may want it.
    places = roll.places(origin)
    for rank, peer in roll.peers.items():
        peer.send("welcome", *places[rank])
    return roll.peers, places[0]


def _too_few_files(size: int, trouble: str) -> DistributedError:
    return DistributedError(
        f"Rank 0 needs {_SOCKETS_PER_RANK} connections for each of {size} ranks, but {trouble}. "
        f"Raise the hard limit (ulimit -Hn) to {_SOCKETS_PER_RANK * size + 1024}."
    )


def _listen(host: str | None, port: int) -> socket.socket:
    try:
        if host:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, backlog=4096)
        # On every interface: on its own machine a host's name often resolves to the loopback.
        if socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
            )
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        raise DistributedError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. Another job may hold it (set "
            "MASTER_PORT to a free port), or two processes were both told that they are rank 0."
        ) from None


def _own_address(peer: Peer) -> str:
    return str(peer.socket.getsockname()[0]).removeprefix("::ffff:")


class _Roll:
    """Rank 0's list of the ranks that have come."""

    def __init__(self, launch: Launch, loopback: str | None) -> None:
        self._launch, self._loopback = launch, loopback
        self.peers: dict[int, Peer] = {}
        self._ranks: dict[Peer, int] = {}
        self._origins: dict[int, Origin] = {}

    def collect(self, listener: socket.socket, patience: _Patience) -> None:
        with selectors.DefaultSelector() as selector:
            listener.setblocking(False)
            selector.register(listener, selectors.EVENT_READ)
            try:
                while len(self.peers) < self._launch.size - 1:
                    self._check(patience)
                    for key, _ in selector.select(0.25):
                        if key.data is None:
                            self._accept(listener, selector)
                        elif not self._admit(key.data):
                            selector.unregister(key.fileobj)
                            key.data.socket.close()
            except DistributedError as error:
                callers = [key.data for key in selector.get_map().values() if key.data]
                send_to(callers, "refused", str(error), isinstance(error, TimeoutError))
                self._ranks = {}
                raise
            finally:
                for key in selector.get_map().values():
                    if key.data is not None and key.data not in self._ranks:
                        key.data.socket.close()

    def _check(self, patience: _Patience) -> None:
        is_late = patience.elapsed() > patience.timeout
        if not is_late and not patience.is_notice_due():
            return
        size = self._launch.size
        absent = name_ranks(set(range(1, size)) - set(self.peers))
        hint = ""
        if self._loopback and self._launch.name != "polyaccel":
            hint = f" (rank 0 listens on {self._loopback} alone, which other hosts cannot reach)"
        if is_late:
            raise DistributedTimeoutError(
                f"Of {size} ranks, {absent} did not join within {patience.timeout:g} s{hint}. "
                "See their output, or raise POLYACCEL_TIMEOUT."
            )
        why = f"{absent} did not join yet{hint}"
        patience.say(why)
        send_to(self.peers.values(), "waiting", why)

    def _accept(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        try:
            peer = Peer(listener.accept()[0])
        except OSError as error:  # Otherwise the caller has given up.
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise _too_few_files(self._launch.size, "can open no more") from error
        else:
            selector.register(peer.socket, selectors.EVENT_READ, peer)

    def _admit(self, peer: Peer) -> bool:
        """Read a greeting. False means that it is not a rank's, but a health check, say."""
        messages = peer.receive()
        if messages is None and peer in self._ranks:
            raise DistributedError(f"Rank {self._ranks[peer]} died while the ranks were joining.")
        for message in messages or ():
            match message:
                case [greeting, job, int(rank), int(size), str(host), str(view), str(address)] if (
                    greeting == GREETING and job == self._launch.job
                ):
                    self._check_rank(rank, size)
                    self.peers[rank], self._ranks[peer] = peer, rank
                    self._origins[rank] = Origin(host, view, address)
                case _:
                    return peer in self._ranks
        return messages is not None

    def _check_rank(self, rank: int, size: int) -> None:
        if size != self._launch.size or not 0 < rank < size:
            raise DistributedError(
                f"Rank {rank} was told that the world has {size} ranks, but rank 0 that "
                f"it has {self._launch.size}. Check the launcher's variables on each host."
            )
        if rank in self.peers:
            raise DistributedError(
                f"Two processes were both told that they are rank {rank}. Check the "
                "launcher's variables, and that no other job uses this MASTER_PORT."
            )

    def places(self, own: Origin) -> list[Place]:
        """Every rank's place, given rank 0's own origin."""
        origins = [own, *(self._origins[rank] for rank in range(1, self._launch.size))]
        reached_at = [_own_address(peer) for peer in self.peers.values()]
        # The loopback is of no use to other hosts. They come through it behind a proxy.
        main = next((one for one in reached_at if not is_loopback(one)), reached_at[0])
        if is_loopback(main) and any(one.host != own.host for one in origins):
            addresses = (one.address for one in origins if not is_loopback(one.address))
            main = address_towards(next(addresses, None))
        if all(one.host == own.host for one in origins):
            main = LOOPBACK  # However they reached rank 0, the engines need no other interface.
        sizes = Counter(one.host for one in origins), Counter(one[:2] for one in origins)
        seen: Counter[object] = Counter()
        places = []
        for one in origins:
            host, view = one.host, one[:2]
            address = main if host == own.host else one.address
            places.append(
                Place(main, address, seen[host], sizes[0][host], seen[view], sizes[1][view])
            )
            seen.update([host, view])
        return places


def _connect(
    launch: Launch,
    host: str | None,
    origin: Origin,
    patience: _Patience,
    directory: ShareAddress | None,
) -> tuple[Peer, Place]:
    trouble, pause = "it has not published its address", 0.005
    seconds = 1.0  # Short at first, since an address may swallow what is sent to it.
    while patience.elapsed() < patience.timeout:
        # After a restart the directory holds the old rank 0's address until the new one is up.
        published = directory(None) if directory else f"{launch.port} {host}"
        port, *hosts = (published or "0").split()
        troubles = []
        for one in hosts:
            try:
                peer = Peer(socket.create_connection((one, int(port)), seconds))
            except OSError as error:
                troubles.append(f"{one}, port {port}: {error.strerror or error}")
                continue
            mine = origin._replace(address=_own_address(peer))
            peer.send(GREETING, launch.job, launch.rank, launch.size, *mine)
            if place := _await_welcome(peer, patience):
                if is_loopback(place.address) and not is_loopback(place.main_address):
                    place = place._replace(address=address_towards(place.main_address))
                return peer, place
            peer.socket.close()
            troubles.append(f"what listens at {one}, port {port}, is not rank 0 of this job")
        if troubles:
            trouble, seconds = "; ".join(troubles), min(seconds + 1, SOCKET_SECONDS)
        if patience.is_notice_due():
            patience.say(f"rank 0 did not join yet ({trouble})")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    raise DistributedTimeoutError(
        f"Rank {launch.rank} found that rank 0 did not join within {patience.timeout:g} s "
        f"({trouble}). See its output, check MASTER_ADDR and MASTER_PORT, or raise "
        "POLYACCEL_TIMEOUT."
    )


def _await_welcome(peer: Peer, patience: _Patience) -> Place | None:
    # Rank 0 listens already, so its reply comes within one timeout.
    start = patience.elapsed()
    with selectors.DefaultSelector() as selector:
        selector.register(peer.socket, selectors.EVENT_READ)
        while (waited := patience.elapsed() - start) < patience.timeout + 2:
            # Rank 0, which has waited longer and knows for whom, would have said so by now.
            if waited > peers.NOTICE_SECONDS + 2 and patience.is_notice_due():
                patience.say("not all ranks have joined yet")
            # Byte by byte, so that what follows the reply is left for the watchdog.
            messages: list[Message] | None = peer.receive(1) if selector.select(0.25) else []
            match messages:
                case [["welcome", *fields]]:
                    return Place(*fields)
                case [["refused", str(reason), bool(timed_out)]]:
                    raise (DistributedTimeoutError if timed_out else DistributedError)(reason)
                case [["waiting", str(why)]]:
                    if patience.is_notice_due():
                        patience.say(why)
                case None | [_]:
                    return None
    return None
