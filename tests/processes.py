"""Running real child processes, with a clean environment and a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent

# What polyaccel or a launcher reads, and a developer's shell may hold.
SETTINGS = (
    *("POLYACCEL_", "BACKEND_TYPE", "DEVICE_CATEGORY", "DEVICE_ID", "KERAS_BACKEND", "TF_CONFIG"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    *("SLURM_", "OMPI_", "PMI_", "MPI_LOCAL", "PMIX_", "JAX_PROCESS_ID", "NODE_RANK"),
)


def clean_environment(env=None):
    clean = {key: value for key, value in os.environ.items() if not key.startswith(SETTINGS)}
    clean["PATH"] = f"{BIN}{os.pathsep}{clean.get('PATH', '')}"
    clean.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return clean | {key: str(value) for key, value in (env or {}).items()}


def run(argv, env=None, timeout=240, check=True, cwd=None):
    argv = [str(word) for word in argv]
    with subprocess.Popen(
        argv,
        env=clean_environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as child:
        try:
            out, err = child.communicate(timeout=timeout)
        except BaseException as error:
            # SIGTERM first: a launcher then ends its ranks, which may be in other groups.
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    error.add_note("\n".join(child.communicate(timeout=10))[-6000:])
                    break
            raise
    if check:
        assert child.returncode == 0, (
            f"{argv} exited with {child.returncode}\n{out[-4000:]}\n{err[-8000:]}"
        )
    return subprocess.CompletedProcess(argv, child.returncode, out, err)


def python(code, env=None, **options):
    return run([sys.executable, "-c", code], env, **options)


def launcher_command(launcher, n):
    """The words that come before the script."""
    return {
        "torchrun": [
            *(BIN / "torchrun", "--nnodes=1", f"--nproc-per-node={n}", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        ],
        "mpiexec": [BIN / "mpiexec", "-n", n, sys.executable],
        "polyaccel": [sys.executable, "-m", "polyaccel", "run", "-n", n],
    }[launcher]


def launch(launcher, n, script, *args, env=None, **options):
    return run([*launcher_command(launcher, n), script, *args], env, **options)
