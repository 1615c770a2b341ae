"""Finds the rank, world size and rendezvous address in a launcher's environment variables.

Detection reads the mapping that it is given (and the rank table that it names), nothing else.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Mapping

from polyaccel.errors import InvalidValueError
from polyaccel.launchers.cluster_files import read_rank_table, read_tf_config
from polyaccel.launchers.record import ALONE, DEFAULT_PORT, Launch, is_loopback

Environment = Mapping[str, str]


def detect(environ: Environment) -> Launch:
    """The launch that `environ` describes; a world of size 1 if it describes none.

    Raises:
        InvalidValueError: The variables are partial, malformed or contradictory.
    """
    for trigger, read in _LAUNCHERS:
        if _text(environ, trigger) and (launch := read(environ)):
            _check_sizes(environ, launch)
            return launch
    _check_sizes(environ, ALONE)
    return ALONE


def _text(environ: Environment, name: str) -> str | None:
    return environ.get(name, "").strip() or None


def _number(environ: Environment, name: str, low: int = 0, high: int = 2**31) -> int | None:
    text = _text(environ, name)
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
        limit = f"from {low} to {high}" if high < 2**31 else f"of at least {low}"
        raise InvalidValueError(f"{name} must be a whole number {limit}, but is {text[:80]!r}.")
    return int(text)


def _required(environ: Environment, name: str, because: str, low: int = 0) -> int:
    value = _number(environ, name, low)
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


def _ranks(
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
        _required(environ, rank, size),
        _required(environ, size, rank, low=1),
        _number(environ, local_rank) or 0,
        _number(environ, local_size, low=1),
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


def _meeting(
    environ: Environment, launch: Launch, host: str | None = None, job: str = ""
) -> Launch:
    """Add rank 0's address. MASTER_ADDR and MASTER_PORT win under every launcher."""
    # Below the ephemeral range, and different for jobs that share a host.
    port = 20000 + zlib.crc32(job.encode()) % 9000 if job else DEFAULT_PORT
    host = _text(environ, "MASTER_ADDR") or host
    if host and not re.fullmatch(r"[\w.-]+|\[?[\w.%]*:[\w.%]*:[\w.:%]*\]?", host):
        raise InvalidValueError(
            f"MASTER_ADDR must be a host name or an IP address, but is {host[:80]!r}. "
            "A port goes in MASTER_PORT."
        )
    return launch._replace(
        host=host and host.strip("[]"),
        port=_number(environ, "MASTER_PORT", 1, 65535) or port,
        job=job,
    )


def _on_one_host(launch: Launch) -> Launch:
    """Where no local rank is given, a job that meets on the loopback can only be on one host."""
    if launch.host and is_loopback(launch.host):
        return launch._replace(local_rank=launch.rank, local_size=launch.size)
    return launch


def _torchrun(environ: Environment) -> Launch:
    name = "polyaccel" if _text(environ, "POLYACCEL_RUN_ID") else "torchrun"
    if _text(environ, "TORCHELASTIC_RUN_ID"):
        name = "torchrun"
    launch = _ranks(environ, name, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    launch = _meeting(environ, launch, job=_text(environ, "POLYACCEL_RUN_ID") or "")
    if _text(environ, "TORCHELASTIC_USE_AGENT_STORE") == "True":
        launch = launch._replace(directory="torch")
    if _text(environ, "LOCAL_RANK"):
        return launch
    # RANK was exported by hand, perhaps from the variables of a launcher that knows more.
    for trigger, read in _LAUNCHERS[1:]:
        outer = read(environ) if _text(environ, trigger) else None
        if outer and (outer.rank, outer.size) == (launch.rank, launch.size):
            return outer
    return _on_one_host(launch)


def _mpi(environ: Environment, *names: str) -> Launch:
    launch = _meeting(environ, _ranks(environ, "mpi", *names))
    return launch if launch.host else launch._replace(directory="numpy")


def _open_mpi(environ: Environment) -> Launch:
    parts = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return _mpi(environ, *(f"OMPI_COMM_WORLD_{part}" for part in parts))


def _mpich(environ: Environment) -> Launch:
    # `srun --mpi=pmi2` sets PMI_RANK too, but gives the local rank in its own variables.
    if not _text(environ, "MPI_LOCALRANKID") and _text(environ, "SLURM_STEP_NUM_TASKS"):
        return _slurm(environ)
    return _mpi(environ, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def _slurm(environ: Environment) -> Launch:
    launch = _ranks(environ, "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    nodes = _text(environ, "SLURM_STEP_NODELIST")
    job = f"{_text(environ, 'SLURM_JOB_ID')}.{_text(environ, 'SLURM_STEP_ID')}"
    launch = launch._replace(local_size=_tasks_on_node(environ))
    return _meeting(environ, launch, nodes and first_host(nodes), job)


def first_host(nodes: str) -> str:
    """The first host of a Slurm host list: `r[1-2]n[03-04],x` gives `r1n03`."""
    found = re.match(r"(?:[\w.-]|\[[0-9]+[0-9,-]*\])+(?=,|$)", nodes)
    if not found:
        raise InvalidValueError(f"SLURM_STEP_NODELIST is not a host list: {nodes[:80]!r}.")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", found[0])


def _tasks_on_node(environ: Environment) -> int | None:
    """This node's entry in a list such as `2(x3),1`."""
    counts = _text(environ, "SLURM_STEP_TASKS_PER_NODE")
    node = _number(environ, "SLURM_NODEID")
    if counts is None or node is None:
        return None
    remaining = node
    for entry in counts.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", entry)
        if not found:
            break
        remaining -= int(found[2] or 1)
        if remaining < 0:
            return int(found[1])
    raise InvalidValueError(
        f"SLURM_STEP_TASKS_PER_NODE={counts[:80]!r} gives no count for SLURM_NODEID={node}."
    )


def _msrun(environ: Environment) -> Launch:
    if _text(environ, "MS_ROLE") == "MS_SCHED":
        return ALONE  # msrun runs the script once more, as its scheduler, which is no rank.
    rank = "RANK_ID" if _text(environ, "RANK_ID") else "MS_NODE_ID"
    if not _text(environ, rank):
        raise InvalidValueError("MS_ROLE is set but MS_NODE_ID is not. Pass --node_rank to msrun.")
    launch = _ranks(environ, "msrun", rank, "MS_WORKER_NUM")
    host = _text(environ, "MS_SCHED_HOST")
    launch = _meeting(environ, launch, host, f"{host}:{_text(environ, 'MS_SCHED_PORT')}")
    return _on_one_host(launch._replace(local_rank=_number(environ, "DEVICE_ID") or 0))


def _ascend(environ: Environment) -> Launch | None:
    path = _text(environ, "RANK_TABLE_FILE")
    if not path and _text(environ, "RANK_ID") == "0" and not _text(environ, "RANK_SIZE"):
        return None  # Ascend's single-device scripts export this alone.
    launch = _ranks(environ, "ascend", "RANK_ID", "RANK_SIZE")
    if not path or launch.size == 1:
        local_rank = _number(environ, "DEVICE_ID") if launch.size > 1 else 0
        return _on_one_host(_meeting(environ, launch._replace(local_rank=local_rank or 0)))
    entry = read_rank_table(path, launch.rank, launch.size)
    launch = launch._replace(
        local_rank=entry.local_rank, local_size=entry.local_size, device_index=entry.device_index
    )
    return _meeting(environ, launch, entry.host)


def _tf_config(environ: Environment) -> Launch | None:
    return read_tf_config(environ["TF_CONFIG"])


# The innermost launcher comes first: under `srun torchrun`, every rank sees SLURM_PROCID=0.
# SLURM_NTASKS is no sign of a launch, since a lone process under sbatch sees it too.
_LAUNCHERS: tuple[tuple[str, Callable[[Environment], Launch | None]], ...] = (
    ("RANK", _torchrun),
    ("MS_ROLE", _msrun),
    ("OMPI_COMM_WORLD_RANK", _open_mpi),
    ("PMI_RANK", _mpich),
    ("RANK_ID", _ascend),
    ("TF_CONFIG", _tf_config),
    ("SLURM_STEP_NUM_TASKS", _slurm),
)
_SIZES = (
    ("WORLD_SIZE", "RANK"),
    ("RANK_SIZE", "RANK_ID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
)


def _check_sizes(environ: Environment, launch: Launch) -> None:
    """Refuse a size without a rank, unless the launcher that was found agrees with it."""
    for size_name, rank_name in _SIZES:
        if _text(environ, rank_name):
            continue
        size = _number(environ, size_name, low=1)
        if size is None or size == launch.size:
            continue
        if launch.name is None:
            _required(environ, rank_name, size_name)
        raise InvalidValueError(
            f"{size_name}={size} contradicts the {launch.size} ranks that {launch.name} started. "
            f"Unset {size_name}, or correct it."
        )
    # transformers uses LOCAL_RANK=-1 for "not distributed".
    if launch.name is None and _text(environ, "LOCAL_RANK") not in (None, "0", "-1"):
        _required(environ, "RANK", "LOCAL_RANK")
