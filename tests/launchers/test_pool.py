"""`launch(fn, each=...)`: independent tasks, a device each."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

import polyaccel as pa
from polyaccel.devices import selection
from polyaccel.distributed import device_pool
from polyaccel.errors import DeviceUnavailableError, DistributedError, InvalidTypeError
from polyaccel.plugin import DeviceSpec
from tests.processes import clean_environment, python


@dataclass(frozen=True, kw_only=True, eq=False)
class Cards(DeviceSpec):
    framework = "numpy"

    def count(self):
        return 2


@pytest.fixture
def two_cards(monkeypatch):
    row = Cards(kind="card", visible_devices="CARDS_VISIBLE")
    monkeypatch.setattr(selection, "_current", selection.Backend("numpy", "card", 0, 0, row, None))
    monkeypatch.setenv("CARDS_VISIBLE", "GPU-a, 5,wrong")


def test_tasks_take_turns_on_the_devices_and_fail_alone(two_cards, tmp_path, capfd):
    def trial(item, folder):
        card = os.environ["CARDS_VISIBLE"]
        (lock := folder / card).mkdir()  # Fails if another task has this device now.
        (folder / f"started {item}").touch()
        deadline = time.monotonic() + 60
        while item == 0 and not (folder / "started 1").exists():  # Side by side, or it times out.
            assert time.monotonic() < deadline
            time.sleep(0.01)
        print("trial", item)
        lock.rmdir()
        if item == 2:
            raise ZeroDivisionError("diverged")
        if item == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return item, card, os.getpid(), os.environ["WORLD_SIZE"]

    first, second, raised, killed, last = pa.launch(trial, tmp_path, each=range(5))
    assert [first[:2], second[:2], last[0]] == [(0, "GPU-a"), (1, "5"), 4]
    assert len({first[2], second[2], last[2]}) == 3
    assert last[3] == "1"
    assert isinstance(raised, ZeroDivisionError)
    assert "diverged" in str(raised.__cause__)
    assert isinstance(killed, DistributedError)
    assert "task 3 was killed" in str(killed)
    out, err = capfd.readouterr()
    assert "[4] trial 4" in out
    assert "task 2 exited with code 1" in err


def test_only_the_failed_task_starts_again():
    def trial(item):
        attempt = int(os.environ["POLYACCEL_RESTART_COUNT"])
        assert attempt >= item
        return attempt

    pa.set_backend("numpy")
    assert pa.launch(trial, each=[0, 1], ranks=2, restarts=1) == [0, 1]


def test_bad_requests_are_refused(two_cards):
    assert pa.launch(print, each=[]) == []
    with pytest.raises(DeviceUnavailableError, match="take turns"):
        pa.launch(print, each=[1, 2, 3], ranks=3)
    with pytest.raises(InvalidTypeError, match="a list"):
        pa.launch(print, each=3)
    with pytest.raises(InvalidTypeError, match="ranks=N"):
        pa.launch(print)


def test_a_device_that_the_operator_named_is_the_whole_pool(two_cards, monkeypatch):
    monkeypatch.setenv("POLYACCEL_DEVICE", "card:0")
    monkeypatch.setenv("DEVICE_ID", "7")
    [slot] = device_pool.slots(None)
    assert (slot["CARDS_VISIBLE"], slot["POLYACCEL_DEVICE"]) == ("GPU-a", "card")
    assert slot["DEVICE_ID"] == "0"


def test_an_interrupt_leaves_no_task_behind():
    code = """
import os, signal, time, polyaccel as pa
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
pa.set_backend("numpy")
pa.launch(lambda item: (print(os.getpid()), time.sleep(100)), each=range(4), ranks=2)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], env=clean_environment(), stdout=subprocess.PIPE
    ) as caller:
        tasks = [psutil.Process(int(caller.stdout.readline().split()[1])) for _ in range(2)]
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.read() == b""  # No further task has started.
    assert caller.returncode != 0
    _, alive = psutil.wait_procs(tasks, timeout=10)
    assert [task for task in alive if task.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.integration
def test_trials_compute_on_the_simulated_device():
    code = """
import os, polyaccel as pa
def trial(scale):
    import torch
    x = torch.ones(2, device=pa.get_device()) * scale
    return x.device.type, os.environ["SIMNPU_VISIBLE_DEVICES"], x.sum().item()
print(pa.launch(trial, each=[1, 2]))
"""
    done = python(code, {"POLYACCEL_DEVICE": "simnpu", "SIMNPU_VISIBLE_DEVICES": "3,4"})
    assert done.stdout.strip() == "[('simnpu', '3', 2.0), ('simnpu', '4', 4.0)]"
