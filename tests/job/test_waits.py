"""Long waits: what a rank says of them, and which of them are timeouts."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.distributed.jobs import SCRIPTS, Process, plain_environments, run_ranks, wait_until
from tests.processes import clean_environment, launcher_command

pytestmark = pytest.mark.integration
SOON = "from polyaccel.job.monitor import peers; peers.NOTICE_SECONDS = 1\n"


def test_a_rank_that_has_waited_long_says_for_what_and_for_whom(tmp_path):
    (tmp_path / "late.py").write_text(f"""{SOON}
import os, time, polyaccel as pa
pa.set_backend("numpy")
while pa.init_distributed().rank == 2 and not os.path.exists(__file__ + ".go"):
    time.sleep(0.05)
pa.Mean().compute()
""")
    with Process([*launcher_command("polyaccel", 3), tmp_path / "late.py"]) as job:
        wait_until(lambda: job.output.count("Mean.compute") == 2)
        (tmp_path / "late.py.go").touch()
        assert job.wait() == 0
        said = job.output
    for rank in (0, 1):
        assert said.count(f"rank {rank} has waited 1 s for Mean.compute: rank 2 did not reach") == 1


def test_a_long_roll_call_says_who_is_missing():
    code = f"{SOON}import polyaccel as pa; pa.set_backend('numpy'); pa.init_distributed(timeout=3)"
    first, second, _ = [env | {"POLYACCEL_RUN_ID": "test"} for env in plain_environments(3)]
    [(_, output)] = run_ranks([first], "-c", code)
    assert "waited 1 s for joining (init_distributed): ranks 1, 2 did not join yet" in output
    [(_, output)] = run_ranks([second], "-c", code)
    assert "waited 1 s for joining (init_distributed): rank 0 did not join yet" in output


def test_a_new_timeout_reaches_torchs_default_group_and_a_lone_save_is_named(tmp_path):
    code = f"""
import os, time, torch, polyaccel as pa
pa.set_backend("torch", "cpu")
pa.barrier()
pa.init_distributed(timeout=2)
if pa.is_main_process():
    start = time.monotonic()
    try:
        torch.distributed.all_reduce(torch.ones(1))
    except RuntimeError as error:
        print("the default group gave up:", time.monotonic() - start < 60, flush=True)
    try:
        pa.save_checkpoint({str(tmp_path)!r}, {{}})
    except pa.errors.DistributedTimeoutError as error:
        print("raised:", error, flush=True)
time.sleep(200)
"""
    (status, output), _ = run_ranks(plain_environments(2), "-c", code)
    assert status == 1 and "the default group gave up: True" in output
    assert "raised: Rank 0 timed out after 2 s, waiting for save_checkpoint: rank 1" in output


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_ctrl_z_stops_the_ranks_and_is_no_timeout(tmp_path, name):
    (tmp_path / "job.py").write_text(f"""
import pathlib, time, polyaccel as pa
folder = pathlib.Path(__file__).parent
pa.set_backend({name!r}, "cpu")
pa.barrier()
pa.init_distributed(timeout=5)
if pa.is_main_process():
    (folder / "waiting").touch()
while not pa.is_main_process() and not (folder / "resumed").exists():
    time.sleep(0.05)
pa.barrier()
""")
    command = [*map(str, launcher_command("polyaccel", 2)), tmp_path / "job.py"]
    # A group of its own in this session, as a shell makes it: an orphaned one cannot be stopped.
    with subprocess.Popen(command, env=clean_environment(), process_group=0) as job:
        try:
            wait_until((tmp_path / "waiting").exists)
            family = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
            os.killpg(job.pid, signal.SIGTSTP)
            wait_until(lambda: [one.status() for one in family] == ["stopped"] * 3, 30)
            time.sleep(8)
            os.killpg(job.pid, signal.SIGCONT)
            time.sleep(0.5)
            (tmp_path / "resumed").touch()
            assert job.wait(100) == 0
        finally:
            job.kill()


def test_a_low_limit_on_open_files_is_raised_or_named():
    code = """
import resource, sys, polyaccel as pa
resource.setrlimit(resource.RLIMIT_NOFILE, (64, int(sys.argv[1])))
pa.set_backend("numpy")
try:
    pa.init_distributed(timeout=0.1)
finally:
    print("soft limit", resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    first = plain_environments(300)[0] | {"POLYACCEL_RUN_ID": "test"}
    [(_, output)] = run_ranks([first], "-c", code, 4096)
    assert "did not join" in output and "soft limit 2224" in output
    [(_, output)] = run_ranks([first], "-c", code, 1024)
    assert "may open only 1024 files. Raise the hard limit (ulimit -Hn) to 2224" in output


def test_a_guest_works_from_a_side_thread_and_never_ends_the_process(tmp_path):
    endings = run_ranks(plain_environments(2), SCRIPTS / "guest.py", tmp_path)
    for status, output in endings:
        assert status == 0 and "the host lives on" in output, output
        assert output.count("cannot see signals") == 1
