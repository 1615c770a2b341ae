"""Two hosts: network namespaces that a veth pair joins, and that reach nothing else."""

import contextlib
import os
import shutil
import sys

import pytest

from tests.distributed.jobs import SCRIPTS, Process, wait_until
from tests.processes import BIN, run

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples.
# A host's name resolves to its address in a real cluster.
NAME_HOST = (
    "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
)


@pytest.fixture
def hosts():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2: run .ci/system-packages")
    names = [f"polyaccel{os.getpid()}{letter}" for letter in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = run(["ip", "netns", "add", name], check=False)
            if made.returncode:
                pytest.skip(f"may not make a network namespace: {made.stderr}")
            stack.callback(run, ["ip", "netns", "delete", name])
        peer = ["peer", "name", "wire", "netns", names[1]]
        run(["ip", "-n", names[0], "link", "add", "wire", "type", "veth", *peer])
        for name, address in zip(names, ADDRESSES, strict=True):
            run(["ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire"])
            for link in ("lo", "wire"):
                run(["ip", "-n", name, "link", "set", link, "up"])

        def start(host, *argv, env=None, hostname=None):
            inside = ["ip", "netns", "exec", names[host], "unshare", "--uts"]
            named = [sys.executable, "-c", NAME_HOST, hostname or ADDRESSES[host]]
            return stack.enter_context(Process([*inside, *named, *argv], env))

        start.unplug = lambda: run(["ip", "-n", names[1], "link", "set", "wire", "down"])
        start.ip = lambda host, *words: run(["ip", "-n", names[host], *words])
        yield start


def plain(rank, size=2):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": ADDRESSES[0]}


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_torchrun_on_each_host(hosts, name):
    agents = [
        hosts(
            host,
            *(BIN / "torchrun", "--nnodes=2", f"--node-rank={host}", f"--nproc-per-node={ranks}"),
            *(f"--master-addr={ADDRESSES[0]}", SCRIPTS / "hello.py", name),
        )
        for host, ranks in enumerate((2, 1))
    ]
    assert [agent.wait() for agent in agents] == [0, 0], agents[0].output + agents[1].output
    assert "torchrun: 3 ranks [0, 1, 0], total 6" in agents[0].output


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_an_engine_finds_its_interface_where_host_names_resolve_to_the_loopback(hosts, name):
    words = [sys.executable, SCRIPTS / "hello.py", name]
    ranks = [hosts(rank, *words, env=plain(rank), hostname="localhost") for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert "2 ranks [0, 0], total 3" in ranks[0].output


def test_a_cut_cable_ends_both_hosts(hosts, tmp_path):
    code = f"""
import pathlib, polyaccel as pa
pa.set_backend("torch", "cpu")
pa.barrier()
pa.init_distributed(timeout=5)
pathlib.Path({str(tmp_path)!r}, str(pa.get_rank())).touch()
while True:
    pa.barrier()
"""
    ranks = [hosts(rank, sys.executable, "-c", code, env=plain(rank)) for rank in range(2)]
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    hosts.unplug()
    assert [rank.wait(5 + 15) for rank in ranks] == [1, 1]
    assert "no response from rank 1" in ranks[0].output
    assert "rank 0 does not respond" in ranks[1].output


SERVICE = "192.0.2.10"
# As a Service does, it forwards one port, and hides who calls. It runs beside the caller.
FORWARD = """
import socket, sys, threading

def copy(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)

listener = socket.create_server((sys.argv[1], 29500))
while True:
    caller = listener.accept()[0]
    try:
        target = socket.create_connection((sys.argv[2], 29500))
    except OSError:
        caller.close()
        continue
    for pair in ((caller, target), (target, caller)):
        threading.Thread(target=copy, args=pair, daemon=True).start()
"""


@pytest.mark.parametrize("launcher", ["torchrun", "variables"])
def test_rank_0_behind_a_service_with_one_port(hosts, launcher):
    hosts.ip(1, "address", "add", f"{SERVICE}/32", "dev", "wire")
    # A real Service's address belongs to no pod, so none may send from it.
    hosts.ip(
        1,
        "route",
        "replace",
        "table",
        "local",
        "local",
        SERVICE,
        "dev",
        "wire",
        "src",
        ADDRESSES[1],
    )
    hosts(1, sys.executable, "-c", FORWARD, SERVICE, ADDRESSES[0])
    jobs = []
    for host in range(2):
        words, env = [sys.executable], plain(host) | {"MASTER_ADDR": SERVICE}
        if launcher == "torchrun":
            words = [BIN / "torchrun", "--nnodes=2", f"--node-rank={host}", "--nproc-per-node=1"]
            words, env = [*words, f"--master-addr={SERVICE}"], {}
        env["POLYACCEL_TIMEOUT"] = 100
        jobs.append(hosts(host, *words, SCRIPTS / "hello.py", "torch", env=env))
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert "2 ranks [0, 0], total 3" in jobs[0].output


def test_rank_0_that_is_told_localhost_and_ranks_that_are_told_no_local_rank(hosts):
    kubeflow = {"MASTER_ADDR": "localhost", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    environments = [plain(0, 3) | kubeflow, plain(1, 3), plain(2, 3)]
    words = [sys.executable, SCRIPTS / "hello.py", "jax"]
    ranks = [hosts(min(rank, 1), *words, env=env) for rank, env in enumerate(environments)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0], ranks[0].output
    assert "3 ranks [0, 0, 1], total 6" in ranks[0].output
