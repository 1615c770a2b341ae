"""Real ranks join under each launcher, in any order of calls, or say why they cannot."""

import contextlib
import json
import socket

import pytest

from polyaccel.job.joining import plan_engine
from polyaccel.launchers.network import free_port
from tests.distributed.jobs import (
    SCRIPTS,
    plain_environments,
    rank_table_environments,
    run_ranks,
    start_ranks,
    tf_config_environments,
    wait_until,
)
from tests.processes import BIN, launch, run

HELLO = SCRIPTS / "hello.py"
JOIN_NUMPY = "import polyaccel as pa; pa.set_backend('numpy'); pa.init_distributed(timeout=100)"


def succeed(endings):
    assert [code for code, _ in endings] == [0] * len(endings), endings
    return endings[0][1]


@pytest.mark.integration
@pytest.mark.parametrize(("mode", "name"), [("static", "torch"), ("standalone", "jax")])
def test_torchrun_joins_again_after_a_restart(mode, name):
    meeting = [f"--master-port={free_port()}"]
    if mode == "standalone":
        meeting = ["--standalone", "--local-addr=127.0.0.1"]
    command = [BIN / "torchrun", "--nproc-per-node=2", "--max-restarts=1", *meeting, HELLO, name]
    done = run(command, {"FAIL_ONCE": 1})
    assert "the first attempt fails" in done.stderr
    assert done.stdout.count("torchrun: 2 ranks [0, 1], total 3") == 1


def test_mpiexec_starts_a_framework_that_knows_no_mpi():
    assert "mpi: 2 ranks [0, 1], total 3" in launch("mpiexec", 2, HELLO, "jax").stdout


def test_an_ascend_rank_table(tmp_path):
    endings = run_ranks(rank_table_environments(tmp_path), HELLO, "torch")
    assert "ascend: 2 ranks [0, 1], total 3" in succeed(endings)


def test_tf_config():
    endings = run_ranks(tf_config_environments(), HELLO, "tensorflow")
    assert "tf_config: 2 ranks [0, 1], total 3" in succeed(endings)


def test_the_life_of_a_torch_group(tmp_path):
    environments = [env | {"STORE": tmp_path / "store"} for env in plain_environments(2)]
    succeed(run_ranks(environments, SCRIPTS / "lifecycle.py"))


def test_the_framework_may_change_after_joining(tmp_path):
    script = tmp_path / "change.py"
    script.write_text("""
import polyaccel as pa
assert pa.all_reduce(1) == 2 and pa.get_backend().framework == "numpy"
pa.set_seed(1)
pa.set_backend("jax")
import jax
assert jax.process_count() == 2 and pa.all_reduce(jax.numpy.ones(())) == 2
pa.shutdown()
assert jax.numpy.ones(2).sum() == 2
""")
    launch("polyaccel", 2, script, env={"POLYACCEL_BACKEND": "numpy"})


def test_the_scripts_own_mpi_world_is_adopted():
    code = "from mpi4py import MPI; import polyaccel as pa; assert pa.all_reduce(2) == 4"
    launch("mpiexec", 2, "-c", code, env={"POLYACCEL_BACKEND": "numpy"})


def test_jax_that_has_started_says_what_to_call_first():
    code = "import jax, polyaccel as pa; jax.devices(); pa.init_distributed()"
    for status, output in run_ranks(plain_environments(2), "-c", code):
        assert status == 1 and "before the first JAX computation" in output


def test_numpy_names_the_launchers_that_it_can_use():
    [(status, output)] = run_ranks(plain_environments(2)[:1], "-c", JOIN_NUMPY)
    assert status == 1 and "mpiexec" in output


def numpy_environments(size):
    """Enough to reach the roll call, with no MPI behind it."""
    return [env | {"POLYACCEL_RUN_ID": "test"} for env in plain_environments(size)]


@pytest.mark.parametrize(
    ("ranks", "sizes", "reason"),
    [
        ((0, 1, 1), (3, 3, 3), "both told that they are rank 1"),
        ((0, 1), (2, 3), "has 3 ranks, but rank 0 that it has 2"),
    ],
)
def test_ranks_that_contradict_each_other_are_all_told(ranks, sizes, reason):
    base = numpy_environments(1)[0]
    environments = [base | {"RANK": r, "WORLD_SIZE": n} for r, n in zip(ranks, sizes, strict=True)]
    for status, output in run_ranks(environments, "-c", JOIN_NUMPY):
        assert status == 1 and reason in output


def test_a_port_in_use_and_an_absent_rank_0_are_named():
    first, second = numpy_environments(2)
    with socket.create_server(("127.0.0.1", first["MASTER_PORT"])):
        [(status, output)] = run_ranks([first], "-c", JOIN_NUMPY)
    assert status == 1 and "set MASTER_PORT to a free port" in output
    [(status, output)] = run_ranks([second], "-c", JOIN_NUMPY.replace("100", "0.5"))
    assert status == 1 and "rank 0 did not join within 0.5 s" in output


def test_strangers_do_not_disturb_the_roll_call_and_a_lone_mpi_is_noticed():
    first, second = numpy_environments(2)
    with contextlib.ExitStack() as stack:
        [main] = start_ranks(stack, [first], "-c", JOIN_NUMPY)

        def call(greeting):
            with contextlib.suppress(ConnectionRefusedError):
                connection = socket.create_connection(("127.0.0.1", first["MASTER_PORT"]), 30)
                stack.enter_context(connection).sendall(greeting)
                return True

        wait_until(lambda: call(b""))
        assert call(b"GET /health HTTP/1.1\r\n\r\n")
        assert call(b'["polyaccel-2", "another job", 1, 2, "", "", ""]\n')
        start_ranks(stack, [second], "-c", JOIN_NUMPY)
        assert main.wait() == 1
        assert "The launcher started 2 ranks, but MPI sees 1" in main.output


def test_ranks_that_the_script_forks_end_cleanly_or_together():
    code = """
import multiprocessing, os, sys, time, torch, polyaccel as pa

def work(rank, fails):
    os.environ["RANK"] = str(rank)
    assert pa.all_reduce(1) == 2
    assert not (fails and rank), "a bad batch"
    time.sleep(0 if rank else 600 if fails else 1)

for fails in (False, True):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=work, args=(rank, fails)) for rank in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [int(fails)] * 2
"""
    output = succeed(run_ranks(plain_environments(2)[:1], "-c", code))
    assert "Rank 1 raised AssertionError: a bad batch" in output


@pytest.mark.integration
@pytest.mark.parametrize("has_cpu", [True, False])
def test_jax_ranks_keep_their_numbers_where_a_tpu_slice_orders_them_otherwise(has_cpu):
    code = f"""
import os, jax, numpy as np, polyaccel as pa
from polyaccel_jax import collectives
rank, real_index, real_mesh = int(os.environ["RANK"]), jax.process_index, collectives.Mesh
jax.process_index = lambda backend=None: real_index() if {has_cpu} and backend else 1 - rank
if not {has_cpu}:
    collectives.Mesh = lambda devices, axes: real_mesh(devices[::-1], axes)
pa.set_backend("jax", "cpu")
assert pa.get_rank() == rank and pa.all_gather(rank) == [0, 1]
assert (pa.broadcast(np.full(2000, rank + 5)) == 5).all()
"""
    succeed(run_ranks(plain_environments(2), "-c", code))


def test_what_a_rank_hears_in_joining_does_not_grow_with_the_job():
    def size_of_plan(ranks):
        choices = [["torch (nccl)", "10.0.0.1", 40000, f"gpu {rank}"] for rank in range(ranks)]
        return len(json.dumps(plan_engine(choices, needs_all=False)))

    assert size_of_plan(4096) == size_of_plan(2)
