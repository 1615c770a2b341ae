"""The system's Open MPI, beside the MPICH that pip installed."""

import json
import shutil
import sys

import pytest

from tests.distributed.jobs import SCRIPTS
from tests.processes import run

OWN_LIBRARY = {"MPI4PY_LIBMPI": "libmpi.so.40"}


def mpirun(size, script, *args, env, **options):
    if not (program := shutil.which("mpirun.openmpi")):
        pytest.skip("needs Open MPI: run .ci/system-packages")
    local = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    words = [program, "--allow-run-as-root", "--oversubscribe", *local, "-n", size]
    return run([*words, sys.executable, SCRIPTS / script, *args], env, **options)


def test_every_collective(tmp_path):
    env = OWN_LIBRARY | {"EXPECTED_SIZE": 3, "EXPECTED_LAUNCHER": "mpi"}
    mpirun(3, "checks.py", tmp_path, "numpy", env=env)
    for rank in range(3):
        assert set(json.loads((tmp_path / f"{rank}.json").read_text()).values()) == {"passed"}


@pytest.mark.parametrize("env", [OWN_LIBRARY, {"MASTER_ADDR": "127.0.0.1"}], ids=["mpi4py", "addr"])
def test_torch(env):
    assert "mpi: 2 ranks [0, 1], total 3" in mpirun(2, "hello.py", "torch", env=env).stdout


def test_the_wrong_library_is_an_error_and_not_two_worlds_of_one():
    done = mpirun(2, "hello.py", "numpy", env={}, check=False)
    assert done.returncode and "MPI4PY_LIBMPI" in done.stderr, done.stderr


def test_a_torch_rank_that_raises_does_not_wait_for_mpi(tmp_path):
    done = mpirun(2, "fault.py", tmp_path, "torch", "raises", 60, env=OWN_LIBRARY, check=False)
    assert done.returncode and "Alarm clock" not in done.stderr, done.stderr
    assert "raised" in done.stderr


def test_a_rank_that_never_joins(tmp_path):
    words = ["fault.py", tmp_path, "numpy", "never_joins", 2]
    done = mpirun(2, *words, env=OWN_LIBRARY, check=False, timeout=60)
    assert done.returncode and "after 2 s, waiting for joining" in done.stderr
