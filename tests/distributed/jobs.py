"""Ranks started by hand, with no launcher to clean up after them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from polyaccel.launchers.network import free_port
from tests.processes import clean_environment

SCRIPTS = Path(__file__).parent / "scripts"


class Process:
    """A child in its own process group, which is killed on the way out of a `with`."""

    def __init__(self, argv, env=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.child = subprocess.Popen(
            [str(word) for word in argv],
            env=clean_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**22, 0).decode(errors="replace")

    def wait(self, timeout=200):
        try:
            return self.child.wait(timeout)
        except subprocess.TimeoutExpired as error:
            error.add_note(self.output)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.child.poll() is None:
                os.killpg(self.child.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.child.wait(5)
        self._log.close()


def plain_environments(size):
    """The variables that torchrun made the convention."""
    common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [common | {"RANK": rank} for rank in range(size)]


def rank_table_environments(folder):
    """Two ranks, by an Ascend rank table."""
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(2)]
    table = folder / "hccl.json"
    table.write_text(json.dumps({"server_list": [{"server_id": "127.0.0.1", "device": devices}]}))
    common = {"RANK_TABLE_FILE": table, "RANK_SIZE": 2, "MASTER_PORT": free_port()}
    return [common | {"RANK_ID": rank} for rank in range(2)]


def tf_config_environments():
    """A chief and a worker."""
    cluster = {role: [f"localhost:{free_port()}"] for role in ("chief", "worker")}
    configs = [{"cluster": cluster, "task": {"type": role, "index": 0}} for role in cluster]
    return [{"TF_CONFIG": json.dumps(config)} for config in configs]


def start_ranks(stack, environments, *words):
    return [stack.enter_context(Process([sys.executable, *words], env)) for env in environments]


def run_ranks(environments, *words):
    """Each rank's exit code and output."""
    with contextlib.ExitStack() as stack:
        return [(rank.wait(), rank.output) for rank in start_ranks(stack, environments, *words)]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
