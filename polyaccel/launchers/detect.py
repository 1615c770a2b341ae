"""Finds the rank, world size and rendezvous address in a launcher's environment variables.

Detection reads the mapping that it is given (and the rank table that it names), nothing else.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial

from polyaccel.base.plugins import entry_points
from polyaccel.errors import InvalidValueError, PluginError, UnsupportedError
from polyaccel.launchers.cluster_files import read_address, read_rank_table, read_tf_config
from polyaccel.launchers.network import is_loopback
from polyaccel.launchers.variables import (
    Environment,
    on_one_host,
    read_number,
    read_ranks,
    read_text,
    require,
    with_address,
)
from polyaccel.plugin.launchers import Launch

PLUGIN_GROUP = "polyaccel.launchers"
LIGHTNING = "lightning"
ALONE = Launch(local_size=1)
_Reader = Callable[[Environment], Launch | None]


def detect(environ: Environment) -> Launch:
    """The launch that `environ` describes; a world of size 1 if it describes none.

    Raises:
        InvalidValueError: The variables are partial, malformed or contradictory.
        UnsupportedError: They show a job of several processes, but not this one's rank.
    """
    # A lone process asks at every step, and os.environ is slow to say that it lacks a name.
    if environ is os.environ and _encoded_names().isdisjoint(
        getattr(environ, "_data", _encoded_names())
    ):
        return ALONE
    launch = next(_launches(environ), ALONE)
    _check_sizes(environ, launch)
    if launch.name in (None, "tpu"):
        _refuse_xla_launch(environ)
    if launch is ALONE:
        _refuse_unknown_launcher(environ)
    return launch._replace(knows_local_rank=True) if launch.size == 1 else launch


@cache
def _encoded_names() -> frozenset[object]:
    """Every variable that can start a launch or an error, as os.environ keeps its keys."""
    names = [*dict(_readers()), *dict(_SIZES), *_SIGNS, "LOCAL_RANK", _XLA_PROCESSES]
    return frozenset(map(os.environ.encodekey, names))


def _launches(environ: Environment, skip: int = 0) -> Iterator[Launch]:
    for trigger, read in _readers()[skip:]:
        if read_text(environ, trigger) and (launch := read(environ)):
            yield launch


@cache
def _readers() -> tuple[tuple[str, _Reader], ...]:
    points = [point for point in entry_points() if point.group == PLUGIN_GROUP]
    added = [(point.name, partial(_from_plugin, point.value, point.load)) for point in points]
    return (*_INNER_LAUNCHERS, *added, *_OUTER_LAUNCHERS)


def _from_plugin(label: str, load: Callable[[], _Reader], environ: Environment) -> Launch | None:
    try:
        launch = load()(environ)
        if launch is None:
            return None
        is_sound = launch.name and 0 <= launch.local_rank <= launch.rank < launch.size
    except Exception as error:
        raise PluginError(
            f"The launcher plugin {label} failed: {type(error).__name__}: {error}"
        ) from error
    if not is_sound:
        raise PluginError(
            f"The launcher plugin {label} gave {launch}. It needs a name, and "
            "0 <= local_rank <= rank < size."
        )
    port = read_number(environ, "MASTER_PORT", 1, 65535) or launch.port
    return with_address(environ, launch, launch.host, launch.job)._replace(port=port)


def _torchrun(environ: Environment) -> Launch:
    name = "polyaccel" if read_text(environ, "POLYACCEL_RUN_ID") else "torchrun"
    if read_text(environ, "TORCHELASTIC_RUN_ID"):
        name = "torchrun"
    launch = read_ranks(environ, name, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    launch = with_address(environ, launch, job=read_text(environ, "POLYACCEL_RUN_ID") or "")
    if read_text(environ, "TORCHELASTIC_USE_AGENT_STORE") == "True":
        launch = launch._replace(directory="torch")
    has_local_rank = bool(read_text(environ, "LOCAL_RANK"))
    if has_local_rank and (launch.local_size or not is_loopback(launch.host or "localhost")):
        return launch
    # A script, or the import of Gaudi's package, may have copied a launcher that knows more.
    for outer in _launches(environ, skip=1):
        is_same = (outer.rank, outer.size) == (launch.rank, launch.size)
        spans_hosts = (outer.local_size or outer.size) < outer.size
        if is_same and outer.knows_local_rank and (spans_hosts or not has_local_rank):
            return outer
    return launch if has_local_rank else on_one_host(launch)


def _lightning(environ: Environment) -> Launch | None:
    """Lightning starts a host's other ranks itself. Only on the first host is their rank known."""
    names = ("LOCAL_RANK", "WORLD_SIZE")
    if read_text(environ, "NODE_RANK") != "0" or not all(read_text(environ, n) for n in names):
        return None
    launch = read_ranks(environ, LIGHTNING, *names, local_rank="LOCAL_RANK")
    return launch if launch.size > 1 else None


def _mpi(environ: Environment, *names: str) -> Launch:
    launch = with_address(environ, read_ranks(environ, "mpi", *names))
    return launch if launch.host else launch._replace(directory="numpy")


def _mpi_with_prefix(prefix: str, environ: Environment) -> Launch:
    parts = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return _mpi(environ, *(f"{prefix}_{part}" for part in parts))


def _first_set(environ: Environment, *names: str) -> str:
    return next((name for name in names if read_text(environ, name)), names[-1])


def _pmi(rank: str, environ: Environment) -> Launch:
    """MPICH, Cray's PALS, Flux, and whatever else speaks PMI or PMIx."""
    local_rank = _first_set(
        environ, "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK", "FLUX_TASK_LOCAL_ID", ""
    )
    # `srun --mpi` sets these too, but gives the local rank in its own variables.
    if local_rank in ("", "PMI_LOCAL_RANK") and read_text(environ, "SLURM_STEP_NUM_TASKS"):
        return _slurm(environ)
    size = _first_set(environ, "PMI_SIZE", "FLUX_JOB_SIZE", "WORLD_SIZE", "")
    if not size and rank != "PMI_RANK":
        raise UnsupportedError(
            f"{rank} is set, but this launcher does not say how many ranks there are. Set "
            f"WORLD_SIZE to their number, or unset {rank} to run one process."
        )
    local_size = _first_set(environ, "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    return _mpi(environ, rank, size or "PMI_SIZE", local_rank, local_size)


def _lsf(environ: Environment) -> Launch:
    return _mpi_with_prefix("JSM_NAMESPACE", environ)._replace(binds_devices=True)


def _jax(environ: Environment) -> Launch:
    launch = read_ranks(environ, "jax", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES")
    if address := read_text(environ, "JAX_COORDINATOR_ADDRESS"):
        host, port = read_address("JAX_COORDINATOR_ADDRESS", address)
        return launch._replace(host=host, port=port)
    return with_address(environ, launch)


def _tpu(environ: Environment) -> Launch | None:
    listed = (read_text(environ, "TPU_WORKER_HOSTNAMES") or "").split(",")
    rank = read_number(environ, "TPU_WORKER_ID") or 0
    if len(listed) == 1 or read_text(environ, "MEGASCALE_NUM_SLICES") not in (None, "1"):
        return None  # One host, or variables that do not give the whole job.
    if rank >= len(listed):
        raise InvalidValueError(
            f"TPU_WORKER_ID={rank} contradicts TPU_WORKER_HOSTNAMES, which has {len(listed)} hosts."
        )
    launch = Launch("tpu", rank, len(listed), local_size=1)
    return with_address(environ, launch, listed[0].strip().partition(":")[0])


def _slurm(environ: Environment) -> Launch:
    launch = read_ranks(environ, "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    nodes = read_text(environ, "SLURM_STEP_NODELIST")
    job = f"{read_text(environ, 'SLURM_JOB_ID')}.{read_text(environ, 'SLURM_STEP_ID')}"
    binding = read_text(environ, "SLURM_GPU_BIND") or read_text(environ, "SLURM_TRES_BIND") or ""
    per_task = read_text(environ, "SLURM_GPUS_PER_TASK") or "gres" in environ.get(
        "SLURM_TRES_PER_TASK", ""
    )
    binds = bool(binding or per_task) and "none" not in binding
    launch = launch._replace(local_size=_tasks_on_node(environ), binds_devices=binds)
    return with_address(environ, launch, nodes and first_host(nodes), job)


def first_host(nodes: str) -> str:
    """The first host of a Slurm host list: `r[1-2]n[03-04],x` gives `r1n03`."""
    found = re.match(r"(?:[\w.-]|\[[0-9]+[0-9,-]*\])+(?=,|$)", nodes)
    if not found:
        raise InvalidValueError(f"SLURM_STEP_NODELIST is not a host list: {nodes[:80]!r}.")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", found[0])


def _tasks_on_node(environ: Environment) -> int | None:
    """This node's entry in a list such as `2(x3),1`."""
    counts = read_text(environ, "SLURM_STEP_TASKS_PER_NODE")
    node = read_number(environ, "SLURM_NODEID")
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


def _with_device_id(environ: Environment, launch: Launch) -> Launch:
    number = read_number(environ, "DEVICE_ID")
    return launch._replace(local_rank=number or 0, knows_local_rank=number is not None)


def _msrun(environ: Environment) -> Launch:
    if read_text(environ, "MS_ROLE") == "MS_SCHED":
        return ALONE  # msrun runs the script once more, as its scheduler, which is no rank.
    rank = "RANK_ID" if read_text(environ, "RANK_ID") else "MS_NODE_ID"
    if not read_text(environ, rank):
        raise InvalidValueError("MS_ROLE is set but MS_NODE_ID is not. Pass --node_rank to msrun.")
    launch = _with_device_id(environ, read_ranks(environ, "msrun", rank, "MS_WORKER_NUM"))
    host = read_text(environ, "MS_SCHED_HOST")
    launch = with_address(environ, launch, host, f"{host}:{read_text(environ, 'MS_SCHED_PORT')}")
    return on_one_host(launch)


def _ascend(environ: Environment) -> Launch | None:
    path = read_text(environ, "RANK_TABLE_FILE")
    if not path and read_text(environ, "RANK_ID") == "0" and not read_text(environ, "RANK_SIZE"):
        return None  # Ascend's single-device scripts export this alone.
    launch = read_ranks(environ, "ascend", "RANK_ID", "RANK_SIZE")
    if not path or launch.size == 1:
        launch = _with_device_id(environ, launch) if launch.size > 1 else launch
        return on_one_host(with_address(environ, launch))
    entry = read_rank_table(path, launch.rank, launch.size)
    launch = launch._replace(
        local_rank=entry.local_rank,
        local_size=len(entry.host_devices),
        device_index=entry.device_index,
        host_devices=entry.host_devices,
        knows_local_rank=True,
    )
    return with_address(environ, launch, entry.host)


def _tf_config(environ: Environment) -> Launch | None:
    return read_tf_config(environ["TF_CONFIG"])


# The innermost launcher comes first: under `srun torchrun`, every rank sees SLURM_PROCID=0.
# SLURM_NTASKS is no sign of a launch, since a lone process under sbatch sees it too.
_INNER_LAUNCHERS: tuple[tuple[str, _Reader], ...] = (
    ("RANK", _torchrun),
    ("MS_ROLE", _msrun),
    ("JAX_PROCESS_ID", _jax),
    ("JSM_NAMESPACE_RANK", _lsf),
    ("OMPI_COMM_WORLD_RANK", partial(_mpi_with_prefix, "OMPI_COMM_WORLD")),
    ("MV2_COMM_WORLD_RANK", partial(_mpi_with_prefix, "MV2_COMM_WORLD")),
    ("PMI_RANK", partial(_pmi, "PMI_RANK")),
)
# Plugins come between the two.
_OUTER_LAUNCHERS: tuple[tuple[str, _Reader], ...] = (
    ("RANK_ID", _ascend),
    ("TF_CONFIG", _tf_config),
    *((name, partial(_pmi, name)) for name in ("PALS_RANKID", "FLUX_TASK_RANK", "PMIX_RANK")),
    ("SLURM_STEP_NUM_TASKS", _slurm),
    ("TPU_WORKER_ID", _tpu),
    ("NODE_RANK", _lightning),
)
_SIZES = (
    ("WORLD_SIZE", "RANK"),
    ("RANK_SIZE", "RANK_ID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"),
)
_XLA_PROCESSES = "PJRT_LOCAL_PROCESS_COUNT"
# Variables that show several processes but give no whole launch, and their values for one.
_SIGNS = {
    **dict.fromkeys(("NODE_RANK", "PET_NODE_RANK", "TPU_WORKER_ID", "SLURM_PROCID"), "0"),
    **dict.fromkeys(("PMI_ID", "ALPS_APP_PE", "HOROVOD_RANK"), "0"),
    **dict.fromkeys(("AWS_BATCH_JOB_NUM_NODES", "MEGASCALE_NUM_SLICES", "HOROVOD_SIZE"), "1"),
    "PET_NNODES": "1|1:1",
    "SM_HOSTS": "[^,]*",
}


def _refuse_xla_launch(environ: Environment) -> None:
    if (count := read_text(environ, _XLA_PROCESSES)) not in (None, "1"):
        raise UnsupportedError(
            f"{_XLA_PROCESSES}={count} shows that torch_xla.launch started several processes, but "
            "only torch_xla knows their ranks. Make torch.distributed.init_process_group('xla', "
            "init_method='xla://') the function's first call, or start the script with torchrun."
        )


def _refuse_unknown_launcher(environ: Environment) -> None:
    for name, alone in _SIGNS.items():
        if (text := read_text(environ, name)) and not re.fullmatch(alone, text):
            raise UnsupportedError(
                f"{name}={text[:80]} shows a job of several processes, but nothing gives this "
                "one's rank, so each would train alone as rank 0. Start the script with torchrun, "
                f"set RANK, WORLD_SIZE and MASTER_ADDR, or unset {name} to run one process."
            )


def _check_sizes(environ: Environment, launch: Launch) -> None:
    """Refuse a size without a rank, unless the launcher that was found agrees with it."""
    for size_name, rank_name in _SIZES:
        if read_text(environ, rank_name):
            continue
        size = read_number(environ, size_name, low=1)
        if size is None or size == launch.size:
            continue
        if launch.name is None:
            require(environ, rank_name, size_name)
        raise InvalidValueError(
            f"{size_name}={size} contradicts the {launch.size} ranks that {launch.name} started. "
            f"Unset {size_name}, or correct it."
        )
    # transformers uses LOCAL_RANK=-1 for "not distributed".
    if launch.name is None and read_text(environ, "LOCAL_RANK") not in (None, "0", "-1"):
        require(environ, "RANK", "LOCAL_RANK")
