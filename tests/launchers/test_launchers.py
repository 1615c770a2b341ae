import json
import os

import pytest

from polyaccel.errors import InvalidValueError, UnsupportedError
from polyaccel.launchers.detect import detect, first_host
from polyaccel.launchers.network import free_port
from tests.backends.installing import install
from tests.distributed.jobs import SCRIPTS, run_ranks


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1234"
SRUN = (
    "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_JOB_ID=9 "
    "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu-a-[08-11] SLURM_STEP_TASKS_PER_NODE=2(x3),1"
)
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 "
    "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1"
)
MSRUN = "MS_WORKER_NUM=4 RANK_SIZE=4 MS_SCHED_HOST=head MS_SCHED_PORT=8118"
PALS = "PMIX_RANK=3 PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2"
JSRUN = (
    "PMIX_RANK=3 JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 "
    "JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2"
)
KUBEFLOW_JAX = "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=job-node-0-0.job:29500"
ALONE = (None, 0, 1, 0, 1, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ALONE),
        ("RANK= WORLD_SIZE= TF_CONFIG={}", ALONE),
        ("MASTER_ADDR=a MASTER_PORT=1 LOCAL_RANK=-1 WORLD_SIZE=1", ALONE),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_JOB_ID=9", ALONE),
        ("RANK_ID=0 DEVICE_ID=3", ALONE),
        (f"{MSRUN} MS_ROLE=MS_SCHED RANK_ID=0", ALONE),
        (TORCHRUN, ("torchrun", 5, 8, 1, 4, "a")),
        (f"{SRUN} {MPICH} {TORCHRUN}", ("torchrun", 5, 8, 1, 4, "a")),
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=pod-0", ("torchrun", 3, 4, 0, None, "pod-0")),
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=[::1]", ("torchrun", 3, 4, 3, 4, "::1")),
        (SRUN, ("slurm", 6, 7, 0, 1, "gpu-a-08")),
        (f"{SRUN} SLURM_NODEID=2 SLURM_LOCALID=1", ("slurm", 6, 7, 1, 2, "gpu-a-08")),
        (f"{SRUN} PMI_RANK=6 PMI_SIZE=7", ("slurm", 6, 7, 0, 1, "gpu-a-08")),
        (f"{SRUN} WORLD_SIZE=7 MASTER_ADDR=b", ("slurm", 6, 7, 0, 1, "b")),
        (f"{SRUN} WORLD_SIZE=7 RANK=6", ("slurm", 6, 7, 0, 1, "gpu-a-08")),
        (f"{SRUN} {MPICH}", ("mpi", 3, 4, 1, 2, None)),
        (f"{SRUN} {OPEN_MPI} MASTER_ADDR=b", ("mpi", 2, 3, 0, 1, "b")),
        (f"{MSRUN} MS_ROLE=MS_WORKER RANK_ID=3 DEVICE_ID=1", ("msrun", 3, 4, 1, None, "head")),
        ("RANK_ID=3 RANK_SIZE=4 DEVICE_ID=1 MASTER_ADDR=c", ("ascend", 3, 4, 1, None, "c")),
        (f"{SRUN} PMIX_RANK=6", ("slurm", 6, 7, 0, 1, "gpu-a-08")),
        ("PMIX_RANK=3 WORLD_SIZE=4", ("mpi", 3, 4, 0, None, None)),
        ("PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2", ("mpi", 3, 4, 1, 2, None)),
        (f"{PALS} WORLD_SIZE=4", ("mpi", 3, 4, 1, 2, None)),
        (JSRUN, ("mpi", 3, 4, 1, 2, None)),
        ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1", ("mpi", 3, 4, 1, None, None)),
        (KUBEFLOW_JAX, ("jax", 1, 2, 0, None, "job-node-0-0.job")),
        ("TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=t0,t1", ("tpu", 1, 2, 0, 1, "t0")),
        ("TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost", ALONE),
        ('NODE_RANK=0 PET_NNODES=1 SM_HOSTS=["algo-1"]', ALONE),
        ("RANK=0 WORLD_SIZE=4 MASTER_ADDR=localhost", ("torchrun", 0, 4, 0, None, "localhost")),
        (f"{SRUN} MASTER_ADDR=localhost", ("slurm", 6, 7, 0, 1, "gpu-a-08")),
        (f"{OPEN_MPI} MASTER_ADDR=localhost", ("mpi", 2, 3, 0, 1, None)),
    ],
)
def test_the_innermost_launcher_gives_the_place(text, expected):
    assert detect(variables(text))[:6] == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("RANK=0", "RANK WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK WORLD_SIZE"),
        ("LOCAL_RANK=1", "LOCAL_RANK RANK"),
        ("RANK_SIZE=8", "RANK_ID RANK_SIZE"),
        ("RANK_ID=1", "RANK_ID RANK_SIZE"),
        ("JAX_NUM_PROCESSES=2", "JAX_PROCESS_ID"),
        (f"{KUBEFLOW_JAX} JAX_COORDINATOR_ADDRESS=a", "JAX_COORDINATOR_ADDRESS host:port"),
        ("TPU_WORKER_ID=2 TPU_WORKER_HOSTNAMES=t0,t1", "TPU_WORKER_ID=2 TPU_WORKER_HOSTNAMES"),
        ("PMI_RANK=0", "PMI_SIZE"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK"),
        ("SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID"),
        (f"{MSRUN} MS_ROLE=MS_WORKER", "--node_rank"),
        (f"{TORCHRUN} RANK=one", "RANK 'one'"),
        (f"{TORCHRUN} RANK=-1", "RANK '-1'"),
        (f"{TORCHRUN} WORLD_SIZE=0", "WORLD_SIZE '0'"),
        (f"{TORCHRUN} RANK=8", "RANK=8 WORLD_SIZE=8"),
        (f"{TORCHRUN} LOCAL_RANK=4", "LOCAL_RANK=4 LOCAL_WORLD_SIZE=4"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE=9 WORLD_SIZE=8"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT 65535"),
        (f"{TORCHRUN} MASTER_ADDR=a:1234", "MASTER_ADDR MASTER_PORT"),
        (f"{SRUN} WORLD_SIZE=8", "WORLD_SIZE=8 slurm"),
        (f"{SRUN} SLURM_STEP_NODELIST=a[1-", "SLURM_STEP_NODELIST"),
        (f"{SRUN} SLURM_NODEID=4", "SLURM_STEP_TASKS_PER_NODE SLURM_NODEID=4"),
    ],
)
def test_bad_variables_are_named(text, named):
    with pytest.raises(InvalidValueError) as caught:
        detect(variables(text))
    assert all(word in str(caught.value) for word in named.split())


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node7", "node7"),
        ("a,b", "a"),
        ("gpu-a-[08-10]", "gpu-a-08"),
        ("r[1-2]n[03-04]", "r1n03"),
        ("n[5,7-9].ib,m[1-2]", "n5.ib"),
    ],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    "text",
    [
        *("PMIX_RANK=0", "PALS_RANKID=0", "TPU_WORKER_ID=1", "PET_NNODES=2", "NODE_RANK=1"),
        *('SM_HOSTS=["algo-1","algo-2"]', "AWS_BATCH_JOB_NUM_NODES=2", "SLURM_PROCID=1"),
        "MEGASCALE_NUM_SLICES=2 TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=t0,t1",
    ],
)
def test_a_launcher_that_is_not_understood_is_refused(text, monkeypatch):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnsupportedError, match=f"{text.partition('=')[0]}.*WORLD_SIZE"):
        detect(os.environ)


@pytest.mark.integration
def test_a_plugin_adds_a_launcher(tmp_path):
    source = """
        from polyaccel.plugin.launchers import Launch

        def read(environ):
            rank = int(environ["ACME_TASK"])
            return Launch("acme", rank, 2, host="127.0.0.1", knows_local_rank=False)
    """
    points = {"polyaccel.launchers": {"ACME_TASK": "acme:read", "OTHER_TASK": "absent:read"}}
    env = install(tmp_path, {"acme": source}, points) | {"MASTER_PORT": free_port()}
    ranks = [env | {"ACME_TASK": rank} for rank in range(2)]
    (status, output), _ = run_ranks(ranks, SCRIPTS / "hello.py", "jax")
    assert status == 0 and "acme: 2 ranks [0, 1], total 3" in output
    for bad, said in (({"ACME_TASK": 2}, "rank < size"), ({"OTHER_TASK": 0}, "absent:read failed")):
        [(status, output)] = run_ranks([env | bad], "-c", "import polyaccel as p; p.get_rank()")
        assert status == 1 and said in output


def test_slurm_steps_that_share_a_host_meet_on_different_ports():
    ports = {detect(variables(f"{SRUN} SLURM_STEP_ID={step}")).port for step in range(10)}
    assert len(ports) == 10
    assert detect(variables(f"{SRUN} MASTER_PORT=1234")).port == 1234


def rank_table(number=str):
    def server(address, *pairs):
        devices = [{"device_id": number(d), "rank_id": number(r)} for d, r in pairs]
        return {"server_id": address, "device": devices}

    servers = [server("10.0.0.2", (5, 3), (4, 2)), server("10.0.0.1", (0, 0), (1, 1))]
    return {"version": "1.0", "server_count": number(2), "server_list": servers}


def detect_table(tmp_path, data, size="4"):
    path = tmp_path / "hccl.json"
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return detect({"RANK_TABLE_FILE": str(path), "RANK_ID": "3", "RANK_SIZE": size})


@pytest.mark.parametrize("number", [str, int])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rank_table_reads_the_same_however_it_was_saved(tmp_path, number, encoding):
    text = json.dumps(rank_table(number), indent=2).replace("\n", "\r\n")
    launch = detect_table(tmp_path, text.encode(encoding))
    assert launch[:6] == ("ascend", 3, 4, 1, 2, "10.0.0.1")
    assert launch.device_index == 5


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"rank_id": "3"', '"rank_id": "2"', "rank_id 2 twice"),
        ('"rank_id": "3"', '"rank_id": "4"', "no rank_id 3"),
        ('"rank_id": "3"', '"rank_id": "x"', "'rank_id' must be a whole number"),
        ('"rank_id": "3"', '"rank": "3"', "lacks 'rank_id'"),
        ('"server_count": "2"', '"server_count": "1"', "server_count is 1"),
        ('"version"', '"status": "initializing", "version"', "not complete"),
        ("server_list", "group_list", "lacks 'server_list'"),
        ("]}]}", "]}", "not valid JSON"),
        ('"1.0"', "[" * 100_000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_a_bad_rank_table_is_named(tmp_path, old, new, reason):
    with pytest.raises(InvalidValueError, match=f"RANK_TABLE_FILE.*hccl.json.*{reason}"):
        detect_table(tmp_path, json.dumps(rank_table()).replace(old, new).encode())


def test_a_rank_table_must_exist_and_match_the_size(tmp_path):
    with pytest.raises(InvalidValueError, match=r"RANK_SIZE=8 contradicts .* 4 ranks"):
        detect_table(tmp_path, rank_table(), size="8")
    with pytest.raises(InvalidValueError, match=r"RANK_TABLE_FILE.*No such file"):
        detect({"RANK_TABLE_FILE": str(tmp_path / "none"), "RANK_ID": "0", "RANK_SIZE": "2"})


def detect_config(role, index, **cluster):
    cluster = {"worker": ["[fd00::2]:2", "[fd00::2]:3"], "chief": ["head:1"]} | cluster
    config = {"cluster": cluster, "task": {"type": role, "index": index}}
    return detect({"TF_CONFIG": json.dumps(config)})


def test_tf_config_puts_the_chief_first_and_the_evaluator_outside():
    assert detect_config("chief", 0)[:7] == ("tf_config", 0, 3, 0, 1, "head", 1)
    assert detect_config("worker", "1")[:7] == ("tf_config", 2, 3, 1, 2, "head", 1)
    assert detect_config("worker", 1).own_port == 3
    assert detect_config("evaluator", 0).size == 1


def test_a_bad_tf_config_is_named():
    with pytest.raises(InvalidValueError, match="TF_CONFIG is not valid JSON"):
        detect({"TF_CONFIG": "{'cluster': {}}"})
    with pytest.raises(InvalidValueError, match="no 'worker' with index 2"):
        detect_config("worker", 2)
    with pytest.raises(InvalidValueError, match="needs brackets"):
        detect_config("worker", 0, worker=["fd00::2:2"])
    with pytest.raises(InvalidValueError, match="same host:port"):
        detect_config("worker", 0, worker=["head:1"])
    with pytest.raises(UnsupportedError, match="parameter servers"):
        detect_config("worker", 0, ps=["store:1"])
