"""What must not end a job: errors and exits that are caught, by a script, pytest or a prompt."""

import os
import subprocess
import threading

from polyaccel.launchers.output import Output
from tests.distributed.jobs import plain_environments, run_ranks
from tests.processes import clean_environment, launch, launcher_command

NUMPY = {"POLYACCEL_BACKEND": "numpy", "POLYACCEL_TIMEOUT": 100}


def test_pytest_on_every_rank_survives_caught_errors_and_exits(tmp_path):
    (tmp_path / "test_rank.py").write_text("""
import subprocess, sys, pytest, polyaccel as pa

def test_a_caught_mismatch():
    with pytest.raises(pa.errors.DistributedError, match="disagree"):
        pa.all_reduce({pa.get_rank(): 1})
    assert pa.all_reduce(1) == 2

def test_a_caught_exit():
    with pytest.raises(SystemExit) as caught:
        sys.exit(3)
    assert caught.value.code == 3
    caught.value.code = 4
    assert pa.all_reduce(caught.value.code) == 8

def test_a_child_does_not_join_in_its_parents_place():
    code = "import polyaccel as pa; print(pa.init_distributed().size); pa.barrier()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1\\n" and done.returncode == 0

@pytest.mark.xfail(strict=True)
def test_the_last_one_raises():
    raise ValueError
""")
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "test_rank.py"]
    env = NUMPY | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    done = launch("polyaccel", 2, *words, env=env, cwd=tmp_path)
    assert done.stdout.count("3 passed, 1 xfailed") == 2
    assert "polyaccel: rank" not in done.stderr


def test_an_interactive_rank_goes_on_after_errors():
    code = """
import os, polyaccel as pa
pa.barrier()
if pa.get_rank() == 0:
    raise KeyError("in the script")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # mpiexec never ends this rank's input.
pa.all_reduce(1)
"""
    done = subprocess.run(
        [*map(str, launcher_command("mpiexec", 2)), "-i", "-c", code],
        input="1 / 0\nprint('total', pa.all_reduce(1))\n",
        env=clean_environment(NUMPY),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "KeyError" in done.stderr and "ZeroDivisionError" in done.stderr
    assert done.returncode == 0 and "total 2" in done.stdout, done.stderr


def test_the_engines_own_error_names_the_rank_that_left():
    code = """
import time, torch, polyaccel as pa
from polyaccel.distributed.join import active_group
if pa.init_distributed().is_main:
    while not active_group().watchdog._departures:
        time.sleep(0.05)
    torch.distributed.all_reduce(torch.ones(1))
"""
    (status, output), _ = run_ranks(plain_environments(2), "-c", code)
    assert status == 1 and "After rank 1 had left the job" in output


def test_a_full_output_that_does_not_block_is_waited_for():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    output, line = Output(writer), b"x" * 2**20 + b"\n"

    def write():
        output.write(0, line)
        os.close(writer)

    threading.Thread(target=write, daemon=True).start()
    with os.fdopen(reader, "rb") as stream:
        assert stream.read() == b"[0] " + line
    assert not output.is_broken
