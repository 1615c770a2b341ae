"""What a job of one host shows to the network, and what it leaves in shared memory."""

import os
import re

import pytest

from tests.distributed.jobs import plain_environments, run_ranks
from tests.processes import launch

LISTENERS = """
import socket, sys, numpy as np, psutil, polyaccel as pa
bound, create_server = [], socket.create_server  # The roll call's has closed by the end.
socket.create_server = lambda at, **options: bound.append(at[0]) or create_server(at, **options)
pa.set_backend(sys.argv[1], "cpu")
large = np.arange(100_001, dtype=np.float32)
assert (pa.all_reduce(large) == 2 * large).all()
bound += [one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"]
print("listens at", *sorted({address.removeprefix("::ffff:") for address in bound}), ".")
pa.barrier()
"""


@pytest.mark.integration
@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_ranks_that_meet_at_localhost_listen_on_the_loopback_alone(name):
    environments = [env | {"MASTER_ADDR": "localhost"} for env in plain_environments(2)]
    for code, output in run_ranks(environments, "-c", LISTENERS, name):
        assert code == 0 and "listens at 127.0.0.1 ." in output, output


def test_a_failed_mpi_job_was_on_the_loopback_and_leaves_no_shared_memory(tmp_path):
    (script := tmp_path / "job.py").write_text(
        LISTENERS + "print(open('/proc/self/maps').read()); pa.barrier(); 1 / 0"
    )
    done = launch("polyaccel", 2, script, "numpy", check=False)
    assert "ZeroDivisionError" in done.stderr and "[0] listens at 127.0.0.1 ." in done.stdout
    segments = re.findall(r"/dev/shm/\S+", done.stdout)
    assert segments and not any(map(os.path.exists, segments))
