"""The launcher's half of PMI-1, through which MPICH and its kin find the ranks of a job.

With it, NumPy's ranks get a real MPI world under `polyaccel run`. Each rank inherits one end of
a socket pair, and asks in lines of `key=value` words.
"""

from __future__ import annotations

import socket
from contextlib import suppress

_FIXED_REPLIES = {
    "init": "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
    "get_maxes": "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
    "get_appnum": "cmd=appnum appnum=0 rc=0",
    "finalize": "cmd=finalize_ack rc=0",
}


class PmiServer:
    """The job's key-value space and barrier. `ours[rank]` and `theirs[rank]` are a pair."""

    def __init__(self, name: str, size: int) -> None:
        pairs = [socket.socketpair() for _ in range(size)]
        self.ours, self.theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self._replies = _FIXED_REPLIES | {
            "get_my_kvsname": f"cmd=my_kvsname kvsname={name} rc=0",
            "get_universe_size": f"cmd=universe_size size={size} rc=0",
        }
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{size}))"}  # One host.
        self._unread = [b""] * size
        self._waiting = 0

    def variables(self, rank: int) -> dict[str, str]:
        """What a rank needs in its environment."""
        return {
            "PMI_FD": str(self.theirs[rank].fileno()),
            "PMI_RANK": str(rank),
            "PMI_SIZE": str(len(self.ours)),
        }

    def serve(self, rank: int) -> bool:
        """Answer what a rank has sent. False means that it has closed its end."""
        try:
            data = self.ours[rank].recv(65536)
        except OSError:
            return False
        *lines, self._unread[rank] = (self._unread[rank] + data).split(b"\n")
        for line in lines:
            words = line.decode(errors="replace").split()
            self._answer(rank, dict(word.partition("=")[::2] for word in words))
        return bool(data)

    def _answer(self, rank: int, request: dict[str, str]) -> None:
        command, key = request.get("cmd", ""), request.get("key", "")
        if command == "barrier_in":
            self._waiting += 1
            if self._waiting == len(self.ours):
                self._waiting = 0
                for other in range(len(self.ours)):
                    self._send(other, "cmd=barrier_out rc=0")
        elif command == "put":
            self._values[key] = request.get("value", "")
            self._send(rank, "cmd=put_result rc=0 msg=success")
        elif command == "get" and key in self._values:
            self._send(rank, f"cmd=get_result rc=0 msg=success value={self._values[key]}")
        elif command == "abort":  # The rank waits for this before it exits.
            self.ours[rank].shutdown(socket.SHUT_RDWR)
        else:
            self._send(rank, self._replies.get(command, f"cmd={command}_result rc=-1 msg=unknown"))

    def _send(self, rank: int, reply: str) -> None:
        with suppress(OSError):
            self.ours[rank].sendall(reply.encode() + b"\n")
