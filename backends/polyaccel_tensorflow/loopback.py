"""Collectives among the ranks of one host, over connections on its loopback.

TensorFlow's own collectives need its gRPC server, which always listens on every interface, and
runs any graph that a caller sends it. A job of one host does without it.
"""

from __future__ import annotations

import selectors
import socket
import time
from collections.abc import Callable, Sequence

import numpy as np

from polyaccel.plugin import Array
from polyaccel.plugin.collectives import Rendezvous

_POLL_SECONDS = 0.25
_SMALL_BYTES = 2**16  # Up to here, one round in which every rank gets everything is the faster.


def _connect(rendezvous: Rendezvous, check_job: Callable[[], None]) -> dict[int, socket.socket]:
    """A connection to every other rank. Each calls those below it, and says who it is."""
    host, own = rendezvous.hosts[0], rendezvous.rank
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    peers: dict[int, socket.socket] = {}
    with socket.create_server((host, rendezvous.ports[own]), family=family, backlog=4096) as server:
        while len(peers) < own:
            check_job()
            try:
                connection = socket.create_connection((host, rendezvous.ports[len(peers)]))
            except ConnectionRefusedError:
                time.sleep(0.01)
                continue
            connection.sendall(own.to_bytes(4))
            peers[len(peers)] = connection
        server.settimeout(_POLL_SECONDS)
        while len(peers) < rendezvous.size - 1:
            check_job()
            try:
                connection = server.accept()[0]
            except TimeoutError:
                continue
            rank = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
            if own < rank < rendezvous.size:  # Otherwise it is a health check, say.
                peers[rank] = connection
    return peers


class LoopbackGroup:
    """The ranks' connections. Every rank makes the same calls, with arrays of the same size."""

    def __init__(self, rendezvous: Rendezvous, check_job: Callable[[], None]) -> None:
        self._rank, self._size, self._check_job = rendezvous.rank, rendezvous.size, check_job
        self._peers = _connect(rendezvous, check_job)
        for connection in self._peers.values():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)

    def close(self) -> None:
        for connection in self._peers.values():
            connection.close()

    def gather(self, buffer: Array, to_main: bool = False) -> Array:
        """Every rank's buffer, as rows. With `to_main`, the other ranks get empty rows."""
        rows = np.empty((self._size, 0 if to_main and self._rank else buffer.size), buffer.dtype)
        copies = [buffer[:0] if to_main and rank else buffer for rank in range(self._size)]
        self._exchange(copies, list(rows))
        return rows

    def reduce(self, buffer: Array, combine: np.ufunc) -> Array:
        """The ranks' buffers, combined. Each rank combines one part, so all get the same bits."""
        if buffer.nbytes <= _SMALL_BYTES:
            return np.asarray(combine.reduce(self.gather(buffer)))
        parts = np.array_split(buffer, self._size)
        rows = np.empty((self._size, parts[self._rank].size), buffer.dtype)
        self._exchange(parts, list(rows))
        result: Array = np.empty_like(buffer)
        self._exchange([combine.reduce(rows)] * self._size, np.array_split(result, self._size))
        return result

    def _exchange(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> None:
        """Send `outgoing[r]` to rank r, and fill `incoming[r]` with what that rank sends."""
        incoming[self._rank][:] = outgoing[self._rank]
        unsent = {rank: outgoing[rank].view(np.uint8).data for rank in self._peers}
        unread = {rank: incoming[rank].view(np.uint8).data for rank in self._peers}

        def events(rank: int) -> int:
            writing = selectors.EVENT_WRITE if unsent[rank] else 0
            return writing | (selectors.EVENT_READ if unread[rank] else 0)

        with selectors.DefaultSelector() as selector:
            for rank in filter(events, self._peers):
                selector.register(self._peers[rank], events(rank), rank)
            while selector.get_map():
                self._check_job()
                for key, ready in selector.select(_POLL_SECONDS):
                    rank, connection = key.data, self._peers[key.data]
                    if ready & selectors.EVENT_WRITE and unsent[rank]:
                        unsent[rank] = unsent[rank][connection.send(unsent[rank]) :]
                    if ready & selectors.EVENT_READ and unread[rank]:
                        if not (count := connection.recv_into(unread[rank])):
                            raise ConnectionResetError(f"Rank {rank} has closed its connection.")
                        unread[rank] = unread[rank][count:]
                    if events(rank):
                        selector.modify(connection, events(rank), rank)
                    else:
                        selector.unregister(connection)
