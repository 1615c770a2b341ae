"""The roll call: every rank connects to rank 0 before any engine starts.

Engines wait for an absent rank for ever, or fail without saying who is missing. The connections
made here carry only small messages: who is where, and who is alive.
"""

from __future__ import annotations

import json
import selectors
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from polyaccel.errors import DistributedError, DistributedTimeoutError, InvalidValueError
from polyaccel.launchers.record import LOOPBACK, Launch, is_loopback
from polyaccel.plugin.collectives import Directory

Message = list[Any]  # A kind, then its arguments.

MAX_MESSAGE_BYTES = 2**22
SOCKET_SECONDS = 5.0
_GREETING = "polyaccel-1"


class Peer:
    """The connection to another rank, for JSON messages."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SOCKET_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._unread = b""

    def send(self, *message: object) -> None:
        """Send a message. A dead peer is noticed by the reader, not here."""
        with suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """The messages that have arrived; None if the peer is gone or is not one of ours."""
        try:
            data = self.socket.recv(65536)
            *texts, self._unread = (self._unread + data).split(b"\n")
            messages = [json.loads(text) for text in texts]
        except (OSError, ValueError, RecursionError):
            return None
        if not data or len(self._unread) > MAX_MESSAGE_BYTES:
            return None
        return messages if all(isinstance(item, list) and item for item in messages) else None


def name_ranks(ranks: Collection[int]) -> str:
    """The ranks in words, cut short for a large job."""
    shown = ", ".join(str(rank) for rank in sorted(ranks)[:16])
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {shown}{more}"


def call_roll(launch: Launch, timeout: float, directory: Directory | None) -> dict[int, Peer]:
    """Connect the ranks. Rank 0's peers are all the others; theirs is rank 0."""
    host = LOOPBACK if launch.local_size == launch.size else launch.host
    if host is None and directory is None:
        raise InvalidValueError(
            f"The {launch.size} ranks have no address to meet at. "
            "Set MASTER_ADDR to the host of rank 0, on every rank."
        )
    if launch.rank:
        return {0: _connect(launch, host, timeout, directory)}
    host = host or socket.gethostname()
    with _listen(host, 0 if directory else launch.port) as listener:
        if directory:
            directory.publish(f"{host} {listener.getsockname()[1]}")
        peers = _collect(listener, launch, timeout)
    # Only now that the port is free again may the others go on: an engine may want it.
    for peer in peers.values():
        peer.send("welcome")
    return peers


def _listen(host: str, port: int) -> socket.socket:
    try:
        if is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, backlog=4096)
        # Not `host` itself: on its own machine a name often resolves to the loopback.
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


def _collect(listener: socket.socket, launch: Launch, timeout: float) -> dict[int, Peer]:
    deadline = time.monotonic() + timeout
    peers: dict[int, Peer] = {}
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        try:
            while len(peers) < launch.size - 1:
                if time.monotonic() > deadline:
                    absent = set(range(1, launch.size)) - set(peers)
                    raise DistributedTimeoutError(
                        f"Of {launch.size} ranks, {name_ranks(absent)} did not join within "
                        f"{timeout:g} s. See their output, or raise POLYACCEL_TIMEOUT."
                    )
                for key, _ in selector.select(0.25):
                    if key.data is None:
                        peer = Peer(listener.accept()[0])
                        selector.register(peer.socket, selectors.EVENT_READ, peer)
                    elif not _admit(key.data, peers, launch):
                        selector.unregister(key.fileobj)
                        key.data.socket.close()
        except DistributedError as error:
            for key in selector.get_map().values():
                if key.data is not None:
                    key.data.send("refused", str(error), isinstance(error, TimeoutError))
            peers = {}
            raise
        finally:
            admitted = set(peers.values())
            for key in selector.get_map().values():
                if key.data is not None and key.data not in admitted:
                    key.data.socket.close()
    return peers


def _admit(peer: Peer, peers: dict[int, Peer], launch: Launch) -> bool:
    """Read a greeting. False means that it is not a rank's, but a health check, say."""
    messages = peer.receive()
    if messages is None:
        for rank, known in peers.items():
            if known is peer:
                raise DistributedError(f"Rank {rank} died while the ranks were joining.")
        return False
    for message in messages:
        match message:
            case [greeting, job, int(rank), int(size)] if (greeting, job) == (
                _GREETING,
                launch.job,
            ):
                if size != launch.size or not 0 < rank < size:
                    raise DistributedError(
                        f"Rank {rank} was told that the world has {size} ranks, but rank 0 that "
                        f"it has {launch.size}. Check the launcher's variables on each host."
                    )
                if rank in peers:
                    raise DistributedError(
                        f"Two processes were both told that they are rank {rank}. Check the "
                        "launcher's variables, and that no other job uses this MASTER_PORT."
                    )
                peers[rank] = peer
            case _:
                return False
    return True


def _connect(launch: Launch, host: str | None, timeout: float, directory: Directory | None) -> Peer:
    deadline = time.monotonic() + timeout
    port, trouble, pause = launch.port, "it has not published its address", 0.005
    while time.monotonic() < deadline:
        # After a restart the directory holds the old rank 0's address until the new one is up.
        published = directory.look_up() if directory else None
        if published:
            host, _, text = published.partition(" ")
            port = int(text)
        if published or not directory:
            try:
                peer = Peer(socket.create_connection((host, port), min(timeout, SOCKET_SECONDS)))
            except OSError as error:
                trouble = f"{host}, port {port}: {error.strerror or error}"
            else:
                peer.send(_GREETING, launch.job, launch.rank, launch.size)
                # Rank 0 listens already, so its reply comes within one timeout.
                if _is_welcome(peer, timeout + 2):
                    return peer
                peer.socket.close()
                trouble = f"what listens at {host}, port {port}, is not rank 0 of this job"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    raise DistributedTimeoutError(
        f"Rank {launch.rank} found that rank 0 did not join within {timeout:g} s ({trouble}). "
        "See its output, check MASTER_ADDR and MASTER_PORT, or raise POLYACCEL_TIMEOUT."
    )


def _is_welcome(peer: Peer, timeout: float) -> bool:
    # Byte by byte, so that what follows the reply is left for the next reader.
    peer.socket.settimeout(timeout)
    try:
        with peer.socket.makefile("rb", buffering=0) as stream:
            reply = json.loads(stream.readline(4096))
    except (OSError, ValueError):
        return False
    peer.socket.settimeout(SOCKET_SECONDS)
    match reply:
        case ["refused", str(reason), bool(timed_out)]:
            raise (DistributedTimeoutError if timed_out else DistributedError)(reason)
    return bool(reply == ["welcome"])


def addresses(peers: dict[int, Peer]) -> list[str]:
    """On rank 0: the IP address at which each rank can be reached by all the others."""

    def plain(address: tuple[str, ...]) -> str:
        return address[0].removeprefix("::ffff:")

    own = [plain(peer.socket.getsockname()) for peer in peers.values()]
    # A rank on this host may have come through the loopback, which other hosts cannot use.
    here = next((host for host in own if not is_loopback(host)), own[0] if own else LOOPBACK)
    others = [plain(peers[rank].socket.getpeername()) for rank in sorted(peers)]
    return [here, *(here if is_loopback(host) else host for host in others)]
