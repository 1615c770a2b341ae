"""The two JSON descriptions of a cluster: Ascend's rank table and TensorFlow's TF_CONFIG."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.launchers.network import is_loopback
from polyaccel.plugin.launchers import Launch

MAX_TABLE_BYTES = 64 * 2**20


class TableEntry(NamedTuple):
    """A rank's place in a rank table, and the host of rank 0."""

    local_rank: int
    device_index: int
    host_devices: tuple[int, ...]
    host: str


def _parse(source: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)  # Given bytes, it reads UTF-8, -16 and -32, with or without a BOM.
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{source} is not valid JSON: {error}.") from None


def _field(source: str, record: Any, name: str, kind: type = object) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise InvalidValueError(f"{source} lacks {name!r} in {json.dumps(record)[:120]}.")
    if not isinstance(record[name], kind):
        raise InvalidValueError(
            f"{source}: {name!r} must be a {kind.__name__}, but is {json.dumps(record[name])[:80]}."
        )
    return record[name]


def _whole(source: str, record: Any, name: str) -> int:
    value = _field(source, record, name)
    found = re.fullmatch(r"([0-9]{1,9})(\.0+)?", str(value).strip())
    if not found:
        raise InvalidValueError(
            f"{source}: {name!r} must be a whole number, but is {json.dumps(value)[:80]}."
        )
    return int(found[1])


def read_rank_table(path: str, rank: int, size: int) -> TableEntry:
    """Find `rank` in the rank table (version 1.0) at `path`, which must list `size` ranks."""
    source = f"RANK_TABLE_FILE ({path})"
    try:
        status = Path(path).stat()
        if status.st_size > MAX_TABLE_BYTES or not Path(path).is_file():
            raise InvalidValueError(f"{source} is not a file of at most {MAX_TABLE_BYTES} bytes.")
        entries = _entries(source, path, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise InvalidValueError(f"{source} cannot be read: {error.strerror}.") from None
    if len(entries) != size:
        raise InvalidValueError(
            f"RANK_SIZE={size} contradicts {source}, which lists {len(entries)} ranks."
        )
    return entries[rank]


@lru_cache(maxsize=1)  # The rank getters detect on every call until the ranks have joined.
def _entries(source: str, path: str, version: tuple[int, int]) -> dict[int, TableEntry]:
    table = _parse(source, Path(path).read_bytes())
    if isinstance(table, dict) and str(table.get("status")).strip().lower() == "initializing":
        raise InvalidValueError(f"{source} is not complete yet: its status is 'initializing'.")
    servers = _field(source, table, "server_list", list)
    if "server_count" in table and _whole(source, table, "server_count") != len(servers):
        raise InvalidValueError(
            f"{source}: server_count is {table['server_count']}, "
            f"but server_list has {len(servers)} entries."
        )
    entries: dict[int, TableEntry] = {}
    for server in servers:
        devices = sorted(
            (_whole(source, device, "rank_id"), _whole(source, device, "device_id"))
            for device in _field(source, server, "device", list)
        )
        host = str(server.get("host_ip") or _field(source, server, "server_id")).strip()
        numbers = tuple(number for _, number in devices)
        for local_rank, (rank, device_index) in enumerate(devices):
            if rank in entries:
                raise InvalidValueError(f"{source} lists rank_id {rank} twice.")
            entries[rank] = TableEntry(local_rank, device_index, numbers, host)
    for rank in range(len(entries)):
        if rank not in entries:
            raise InvalidValueError(f"{source} lists {len(entries)} ranks, but no rank_id {rank}.")
    return {rank: one._replace(host=entries[0].host) for rank, one in entries.items()}


def read_address(source: str, entry: object) -> tuple[str, int]:
    """The two parts of `host:port`."""
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", str(entry).strip())
    if not found or not 0 < int(found[3]) < 65536:
        raise InvalidValueError(
            f"{source}: {str(entry)[:80]!r} is not host:port (an IPv6 address needs brackets)."
        )
    return found[1] or found[2], int(found[3])


@lru_cache(maxsize=1)
def read_tf_config(text: str) -> Launch | None:
    """The launch that TF_CONFIG describes: the chief is rank 0, then come the workers."""
    source = "TF_CONFIG"
    config = _parse(source, text)
    if isinstance(config, dict) and not config.get("cluster"):
        return None
    cluster = _field(source, config, "cluster", dict)
    task = _field(source, config, "task", dict)
    role, index = _field(source, task, "type", str), _whole(source, task, "index")
    if role == "evaluator":  # It watches checkpoints, outside the group.
        return None
    if cluster.get("ps"):
        raise UnsupportedError(
            "TF_CONFIG lists parameter servers ('ps'), but every rank must be a chief or a worker."
        )
    members = {
        (job, position): read_address(source, entry)
        for job in ("chief", "master", "worker")
        if job in cluster
        for position, entry in enumerate(_field(source, cluster, job, list))
    }
    if (role, index) not in members:
        raise InvalidValueError(f"TF_CONFIG: its cluster has no {role[:80]!r} with index {index}.")
    addresses = list(members.values())
    if len(set(addresses)) < len(addresses):
        raise InvalidValueError("TF_CONFIG gives two tasks the same host:port.")
    rank = list(members).index((role, index))
    hosts = ["localhost" if is_loopback(host) else host for host, _ in addresses]
    return Launch(
        "tf_config",
        rank,
        len(addresses),
        local_rank=hosts[:rank].count(hosts[rank]),
        local_size=hosts.count(hosts[rank]),
        host=addresses[0][0],
        port=addresses[0][1],
        own_port=addresses[rank][1],
    )
