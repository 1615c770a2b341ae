"""A working call for each branch that vega and other trainers write by hand.

The torch calls are in vega_lines.py. They run on two ranks, on the CPU and on the Ascend row over
the simulated device. MindSpore's line is in tests/integration/test_vega_context.py.
"""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa
from tests.backends.installing import TORCH_NPU, install
from tests.processes import launch, launcher_command, run

SCRIPT = Path(__file__).with_name("vega_lines.py")
LINES = re.findall(r"@line\ndef (\w+)", SCRIPT.read_text())


def on_the_cpu(folder):
    env = {"BACKEND_TYPE": "PYTORCH", "DEVICE_CATEGORY": "CPU"}
    return [launch("polyaccel", 2, SCRIPT, "cpu", folder, env=env, check=False)]


def on_ascend(folder):
    """Started as Ascend jobs are: by a rank table, with one visible device for each rank."""
    autoload = {"torch.backends": {"torch_npu": "torch_npu:_autoload"}}
    env = install(folder / "site", {"torch_npu": TORCH_NPU}, autoload)
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(2)]
    servers = [{"server_id": "127.0.0.1", "device": devices}]
    table = folder / "ranks.json"
    table.write_text(json.dumps({"status": "completed", "version": "1.0", "server_list": servers}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env["MASTER_PORT"] = probe.getsockname()[1]
    env |= {"BACKEND_TYPE": "PYTORCH", "DEVICE_CATEGORY": "NPU"}
    env |= {"RANK_TABLE_FILE": table, "RANK_SIZE": 2}

    def start(rank):
        own = {"RANK_ID": rank, "ASCEND_RT_VISIBLE_DEVICES": rank, "OMP_NUM_THREADS": 1}
        return run([sys.executable, SCRIPT, "npu", folder], env | own, check=False)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, range(2)))


@pytest.fixture(scope="module", params=[on_the_cpu, on_ascend])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vega")
    (folder / "passed").touch()
    results = request.param(folder)
    return (folder / "passed").read_text().split(), results


@pytest.mark.parametrize("line", LINES)
def test_the_line_works_on_both_ranks(job, line):
    passed, results = job
    assert passed.count(line) == 2, "\n".join(result.stderr[-3000:] for result in results)


def test_the_job_ends_cleanly(job):
    assert not any(result.returncode for result in job[1])


def test_each_worker_is_given_its_own_device(tmp_path):
    worker = """
        import os, sys
        import polyaccel as pa
        from polyaccel.plugin import register_device
        from polyaccel_numpy import NumpyDevice

        class Cards(NumpyDevice):
            def count(self):
                return 2

        register_device(Cards(kind="card", visible_devices="CARDS"))
        index = pa.set_backend("numpy").index
        with open(sys.argv[1], "a") as file:
            print(index, os.environ["CARDS"], os.environ["TOOLKIT"], file=file)
    """
    install(tmp_path, {"worker": worker})
    command = [*launcher_command("polyaccel", 2), "--device", "card", "worker.py", "seen"]
    run(command, {"CARDS": "3,uuid", "TOOLKIT": "/opt/vendor"}, cwd=tmp_path)
    seen = sorted((tmp_path / "seen").read_text().splitlines())
    assert seen == ["0 3,uuid /opt/vendor", "1 3,uuid /opt/vendor"]


def test_a_tf_data_pipeline_asks_whether_to_run_in_parallel():
    import tensorflow as tf

    from polyaccel.registry.table import get_row

    pa.set_backend("tensorflow", "cpu")
    calls = tf.data.AUTOTUNE if pa.supports("parallel_input") else None
    doubled = tf.data.Dataset.range(3).map(lambda x: 2 * x, num_parallel_calls=calls)
    assert (calls, list(doubled.as_numpy_iterator())) == (tf.data.AUTOTUNE, [0, 2, 4])
    assert not get_row("tensorflow", "npu").supports("parallel_input", 0)
    assert [b.numpy().tolist() for b in pa.Loader(np.arange(3), 2, prefetch=1)] == [[0, 1], [2]]


def test_tensorflows_set_up_is_the_rows_hook_and_runs_once(monkeypatch):
    """What the cuda and npu rows' hooks do is tested in test_rows.py."""
    from dataclasses import replace

    from polyaccel.plugin import register_device
    from polyaccel.registry import table

    monkeypatch.setattr(table, "_sections", {})
    prepared = []
    register_device(replace(table.get_row("tf", "cpu"), setup=prepared.append), replaces=True)
    for _ in range(2):
        pa.set_backend("tensorflow", "cpu")
    assert prepared == [0]
