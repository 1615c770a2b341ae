"""Ranks that another library starts, with only some of a launcher's variables."""

import sys

import pytest

from polyaccel.errors import UnsupportedError
from polyaccel.launchers.detect import detect
from polyaccel.launchers.network import free_port
from tests.processes import run

CHECK = """
import os, torch, polyaccel as pa

def check(rank):
    assert (pa.get_rank(), pa.get_local_rank(), pa.get_world_size()) == (rank, rank, 2)
    assert pa.all_reduce(rank + 1) == 3
    assert sum(map(len, pa.Loader(torch.arange(8), 4))) == 4
    print("checked", flush=True)
"""
STARTS = {
    "mp.spawn": """
def work(rank):
    torch.distributed.init_process_group("gloo", f"file://{__file__}.s", rank=rank, world_size=2)
    check(rank)

if __name__ == "__main__":
    os.environ["WORLD_SIZE"] = "2"
    torch.multiprocessing.spawn(work, nprocs=2)
""",
    "lightning": """
from lightning_fabric import Fabric
pa.set_backend("torch", "cpu")  # Before the group runs, in the second process too.
pa.set_seed(0)
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
check(fabric.global_rank)
fabric.barrier()
""",
}


@pytest.mark.integration
@pytest.mark.parametrize("start", STARTS)
def test_calls_work_in_the_group(tmp_path, start):
    (script := tmp_path / "job.py").write_text(CHECK + STARTS[start])
    env = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "POLYACCEL_DEVICE": "cpu"}
    assert run([sys.executable, script], env).stdout.count("checked") == 2


@pytest.mark.parametrize("pod", [{}, {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "a,b"}])
def test_the_processes_of_torch_xla_launch_do_not_each_become_rank_0(pod):
    with pytest.raises(UnsupportedError, match="init_process_group"):
        detect({"PJRT_LOCAL_PROCESS_RANK": "1", "PJRT_LOCAL_PROCESS_COUNT": "4", **pod})


def test_a_copy_of_mpis_variables_does_not_send_other_hosts_to_localhost():
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in zip(names, "3412", strict=True)}
    copied = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "localhost"}
    assert detect(mpi | copied) == detect(mpi)
