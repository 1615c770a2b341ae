"""What a launcher tells a process, and the addresses that ranks meet at."""

from __future__ import annotations

import socket
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


class Launch(NamedTuple):
    """What a launcher told this process.

    Attributes:
        name: The launcher; None without one.
        rank: This process, from 0.
        size: The number of processes in the job.
        local_rank: This process among those on its host.
        local_size: The number of processes on this host, if the launcher says.
        host: Where rank 0 runs, if the launcher says.
        port: Where rank 0 may listen, unless `directory` holds the port.
        job: Tells this job from another that meets at the same address.
        directory: The framework whose engine reaches the launcher's own key-value service,
            through which rank 0 then publishes its address.
        own_port: A port that the launcher set aside for this rank.
        device_index: The device that the launcher assigned, if it is not the local rank's.
    """

    name: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    host: str | None = None
    port: int = DEFAULT_PORT
    job: str = ""
    directory: str | None = None
    own_port: int | None = None
    device_index: int | None = None


ALONE = Launch(local_size=1)


def is_loopback(host: str) -> bool:
    """Whether `host` names this machine's loopback, without a look-up."""
    return host in ("localhost", "::1") or host.startswith("127.")


def free_port(host: str = LOOPBACK) -> int:
    """A port that nothing uses on this host just now."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
