"""Adding a launcher: a function that reads its environment variables into a `Launch`.

It is an entry point in the group "polyaccel.launchers", named for a variable that the launcher sets
in every rank. It is loaded only when that variable is set, and is called with the environment. It
returns None if the variables describe no job.
"""

from __future__ import annotations

from typing import NamedTuple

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
        host_devices: The `device_index` of every rank on this host.
        knows_local_rank: False if the launcher gives none. The ranks then find out which of
            them share a host.
        binds_devices: The launcher shows each rank only the devices that are meant for it.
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
    host_devices: tuple[int, ...] = ()
    knows_local_rank: bool = True
    binds_devices: bool = False
