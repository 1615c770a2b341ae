"""The connections between rank 0 and the others, which carry small JSON messages."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from polyaccel.errors import abridged

Message = list[Any]  # A kind, then its arguments.

MAX_MESSAGE_BYTES = 2**22
SOCKET_SECONDS = 5.0
NOTICE_SECONDS = 60.0  # A rank that has waited this long says so.
# A host that is gone is noticed in five minutes. A suspended rank's kernel still answers.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 8}


class Peer:
    """The connection to another rank."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SOCKET_SECONDS)
        with suppress(OSError):  # It may have been reset already, which the reader will notice.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket = connection
        self._unread = b""

    def send(self, *message: object) -> None:
        send_to([self], *message)

    def receive(self, limit: int = 65536) -> list[Message] | None:
        """The messages that have arrived; None if the peer is gone or is not one of ours."""
        try:
            data = self.socket.recv(limit)
            *texts, self._unread = (self._unread + data).split(b"\n")
            messages = [json.loads(text) for text in texts]
        except (OSError, ValueError, RecursionError):
            return None
        if not data or len(self._unread) > MAX_MESSAGE_BYTES:
            return None
        return messages if all(isinstance(item, list) and item for item in messages) else None


def send_to(peers: Iterable[Peer], *message: object) -> None:
    """Send one message to each. A dead peer is noticed by the reader, not here."""
    data = json.dumps(message).encode() + b"\n"
    for peer in peers:
        with suppress(OSError):
            peer.socket.sendall(data)


def name_ranks(ranks: Collection[int]) -> str:
    """The ranks in words, cut short for a large job."""
    return f"rank{'s' if len(ranks) > 1 else ''} {abridged([*map(str, sorted(ranks))], 16)}"


def say(text: str) -> None:
    """Tell the user. Not through sys.stderr, whose lock a stuck thread may hold."""
    with suppress(OSError):
        os.write(2, f"polyaccel: {text}\n".encode(errors="replace"))


def say_waiting(rank: int, what: str, why: str) -> None:
    say(f"rank {rank} has waited {NOTICE_SECONDS:g} s for {what}: {why}.")
