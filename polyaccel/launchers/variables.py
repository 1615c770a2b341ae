"""Reading a launcher's variables into a `Launch`, and naming any that is wrong."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

from polyaccel.errors import InvalidValueError
from polyaccel.launchers.network import is_loopback
from polyaccel.plugin.launchers import DEFAULT_PORT, Launch

Environment = Mapping[str, str]


def read_text(environ: Environment, name: str) -> str | None:
    return environ.get(name, "").strip() or None


def read_number(environ: Environment, name: str, low: int = 0, high: int = 2**31) -> int | None:
    text = read_text(environ, name)
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
        limit = f"from {low} to {high}" if high < 2**31 else f"of at least {low}"
        raise InvalidValueError(f"{name} must be a whole number {limit}, but is {text[:80]!r}.")
    return int(text)


def require(environ: Environment, name: str, because: str, low: int = 0) -> int:
    value = read_number(environ, name, low)
    if value is None:
        raise InvalidValueError(
            f"{because} is set but {name} is not. Set both, or unset {because} to run one process."
        )
    return value


def _check_below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise InvalidValueError(
            f"{name}={value} contradicts {limit_name}={limit}: ranks count from 0 to {limit - 1}."
        )


def read_ranks(
    environ: Environment,
    name: str,
    rank: str,
    size: str,
    local_rank: str = "",
    local_size: str = "",
) -> Launch:
    """A launch from the variables of these names, checked against each other."""
    launch = Launch(
        name,
        require(environ, rank, size),
        require(environ, size, rank, low=1),
        read_number(environ, local_rank) or 0,
        read_number(environ, local_size, low=1),
        knows_local_rank=bool(read_text(environ, local_rank)),
    )
    _check_below(rank, launch.rank, size, launch.size)
    _check_below(local_rank, launch.local_rank, size, launch.size)
    if launch.local_size is not None:
        _check_below(local_rank, launch.local_rank, local_size, launch.local_size)
        if launch.local_size > launch.size:
            raise InvalidValueError(
                f"{local_size}={launch.local_size} contradicts {size}={launch.size}: "
                "one host cannot run more ranks than the job has."
            )
    return launch


def with_address(
    environ: Environment, launch: Launch, host: str | None = None, job: str = ""
) -> Launch:
    """Add rank 0's address. MASTER_ADDR and MASTER_PORT win over the launcher's own."""
    # Below the ephemeral range, and different for jobs that share a host.
    port = 20000 + zlib.crc32(job.encode()) % 9000 if job else DEFAULT_PORT
    given = read_text(environ, "MASTER_ADDR")
    spans_hosts = (launch.local_size or launch.size) < launch.size
    # Importing Gaudi's package sets it to localhost, where these launchers know better.
    if given and is_loopback(given) and spans_hosts and (host or launch.name == "mpi"):
        given = None
    host = given or host
    if host and not re.fullmatch(r"[\w.-]+|\[?[\w.%]*:[\w.%]*:[\w.:%]*\]?", host):
        raise InvalidValueError(
            f"MASTER_ADDR must be a host name or an IP address, but is {host[:80]!r}. "
            "A port goes in MASTER_PORT."
        )
    return launch._replace(
        host=host and host.strip("[]"),
        port=read_number(environ, "MASTER_PORT", 1, 65535) or port,
        job=job,
    )


def on_one_host(launch: Launch) -> Launch:
    """Where no local rank is given, a job that meets on the loopback can only be on one host."""
    if not launch.host or not is_loopback(launch.host) or launch.local_size:
        return launch
    if launch.rank == 0 and launch.host == "localhost":  # Kubeflow says that to rank 0 alone.
        return launch._replace(knows_local_rank=True)
    return launch._replace(local_rank=launch.rank, local_size=launch.size, knows_local_rank=True)
