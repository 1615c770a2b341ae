"""This host's addresses, ports and limit on connections."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
_MAX_ADDRESSES = 8


def is_loopback(host: str) -> bool:
    """Whether `host` names this machine's loopback, without a look-up."""
    return host in ("localhost", "::1") or host.startswith("127.")


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port(host: str = LOOPBACK) -> int:
    """A port that nothing uses on this host just now."""
    with socket.socket(_family(host)) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def own_addresses() -> list[str]:
    """The IP addresses at which another host may reach this one, IPv4 first."""
    import psutil

    entries = [entry for listed in psutil.net_if_addrs().values() for entry in listed]
    return [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for entry in entries
        if entry.family == family
        and not is_loopback(entry.address)
        and not entry.address.startswith(("fe80:", "169.254."))
    ][:_MAX_ADDRESSES]


def address_towards(other: str | None) -> str:
    """This host's address on its route to the IP address `other`. Nothing is sent."""
    if other:
        with suppress(OSError), socket.socket(_family(other), socket.SOCK_DGRAM) as probe:
            probe.connect((other, 9))
            return str(probe.getsockname()[0])
    return next(iter(own_addresses()), LOOPBACK)


def machine_id(namespace: str = "") -> str:
    """The same for all processes of a machine, or of one of its Linux namespaces, such as "net"."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {namespace and Path('/proc/self/ns', namespace).readlink()}"
    except OSError:
        return socket.gethostname()


def allow_open_files(count: int) -> int | None:
    """Raise the soft limit to make room for `count` more. Returns the hard one if it is too low."""
    if os.name != "posix":
        return None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = 2**20 if hard == resource.RLIM_INFINITY else hard
    wanted = min(count + 1024, ceiling)  # The script keeps the usual 1024 for itself.
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return hard if ceiling < count + 32 else None
