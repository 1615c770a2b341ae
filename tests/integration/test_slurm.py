"""A real one-node Slurm, on the loopback, started and stopped here."""

import contextlib
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from polyaccel.launchers.network import free_port
from tests.distributed.jobs import SCRIPTS, Process, wait_until
from tests.examples.running import accuracy_in
from tests.processes import ROOT, launcher_command, run

HELLO = SCRIPTS / "hello.py"
CONFIGURATION = """
ClusterName=polyaccel
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=2
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not shutil.which("slurmd"):
        pytest.skip("needs root and Slurm: run .ci/system-packages")
    with contextlib.ExitStack() as stack:
        # munge insists that everyone may enter the folders above its socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, **ports))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Skips the detection.
        env = {"SLURM_CONF": folder / "slurm.conf", "POLYACCEL_TIMEOUT": 120}
        run(["mungekey", "--create", f"--keyfile={folder}/munge.key"])
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(Process(["munged", "-F", f"--socket={folder}/munge.socket", *files]))
        wait_until((folder / "munge.socket").exists, 30)
        stack.enter_context(Process(["slurmctld", "-D"], env))
        stack.enter_context(Process(["slurmd", "-D"], env))
        wait_until(lambda: run(["sinfo", "-ho", "%t"], env, check=False).stdout == "idle\n", 60)
        stack.callback(run, ["scancel", "--partition=main"], env)
        yield lambda *argv, **options: run(argv, env, **options)


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_srun(slurm, name):
    done = slurm("srun", "-n", 2, sys.executable, HELLO, name)
    assert "slurm: 2 ranks [0, 1], total 3" in done.stdout


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_an_example_learns_under_srun(slurm, name, tmp_path):
    done = slurm("srun", "-n", 2, sys.executable, ROOT / "examples" / f"train_{name}.py", tmp_path)
    assert accuracy_in(done.stdout) > 0.95


def test_numpy_under_srun_needs_pmi_and_says_so(slurm):
    words = ["-n", 3, sys.executable, HELLO, "numpy"]
    assert "slurm: 3 ranks [0, 1, 2], total 6" in slurm("srun", "--mpi=pmi2", *words).stdout
    plain = slurm("srun", *words, check=False)
    assert plain.returncode and "--mpi=pmi2" in plain.stderr


def test_a_lone_process_under_sbatch_does_not_wait_for_the_other_tasks(slurm, tmp_path):
    job = tmp_path / "job.sh"
    job.write_text('#!/bin/sh\necho "$SLURM_NTASKS tasks"\nexec "$@"\n')
    options = ["--wait", "--ntasks=2", f"--output={tmp_path}/out"]
    slurm("sbatch", *options, job, sys.executable, HELLO, "numpy")
    assert (tmp_path / "out").read_text() == "2 tasks\nNone: 1 ranks [0], total 1\n"


def test_torchrun_inside_srun_gives_the_ranks(slurm):
    done = slurm("srun", "-n", 1, *launcher_command("torchrun", 2), HELLO, "torch")
    assert "torchrun: 2 ranks [0, 1], total 3" in done.stdout


def test_a_killed_rank_ends_the_step_although_srun_would_wait(slurm, tmp_path):
    words = [SCRIPTS / "fault.py", tmp_path, "jax", "killed", 600]
    done = slurm("srun", "-n", 2, sys.executable, *words, check=False, timeout=120)
    assert done.returncode and "Rank 1 died" in done.stderr


@pytest.mark.timeout(700)
def test_the_manuals_recipe_saves_requeues_and_resumes(slurm, tmp_path):
    page = (ROOT / "docs" / "distributed.md").read_text().partition("## Stopping cleanly")[2]
    script, batch = re.findall(r"(?s)```\w+\n(.*?)```", page)[:2]
    # This cluster has one node and no GPU, and the first run waits at step 3 for its signal.
    (tmp_path / "job.sh").write_text(re.sub("--nodes=.*", "--ntasks=2", batch, count=1))
    (tmp_path / "train.py").write_text(f"""
import os, pathlib, time, polyaccel
def stop_requested(real=polyaccel.stop_requested):
    real()
    if loader.step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
        pathlib.Path("waiting").touch()
        while not real():
            time.sleep(0.05)
    polyaccel.print_main("step", loader.step, flush=True)
    return real()
polyaccel.stop_requested = stop_requested
{script}
polyaccel.print_main("finished", flush=True)
""")
    job = slurm("sbatch", "--parsable", "--output=out", "job.sh", cwd=tmp_path).stdout.strip()
    wait_until((tmp_path / "waiting").exists, 200)
    slurm("scancel", "--signal=USR1", f"{job}.0")

    def has_finished():
        # Slurm holds a job that it starts again before its old credential has expired.
        time.sleep(8)
        if slurm("squeue", "-j", job, "-ho", "%T", check=False).stdout == "PENDING\n":
            slurm("scontrol", "release", job, check=False)
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        return "finished" in (tmp_path / "out").read_text()

    wait_until(has_finished, 400)
    steps = re.findall(r"(?m)^step (\d+)$", (tmp_path / "out").read_text())
    assert steps == [str(step) for step in range(1, 9)]
