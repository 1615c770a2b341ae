"""What a killed save or export leaves goes with the next, even if that is called otherwise."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from polyaccel import export_checkpoint, load_checkpoint, save_checkpoint
from tests.checkpoint.durability import debris, generation, loaded_number

KILLED_AT_A_FILES_SYNC = """
import os, sys, numpy, polyaccel
os.fsync = lambda file: os.fstat(file).st_size > 8000 and os.kill(os.getpid(), 9)
folder, state = sys.argv[1], dict(w=numpy.zeros(1000))
polyaccel.{}
"""


def kill_during(call, folder):
    command = [sys.executable, "-c", KILLED_AT_A_FILES_SYNC.format(call), folder]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    assert any(folder.iterdir())


@pytest.mark.parametrize(("killed", "step"), [(None, 1), (1, None)])
def test_a_save_with_a_step_and_one_without_clean_up_after_each_other(tmp_path, killed, step):
    kill_during(f"save_checkpoint(folder, state, step={killed})", tmp_path)
    save_checkpoint(tmp_path, generation(2), step=step)
    assert (loaded_number(tmp_path), debris(tmp_path)) == (2, [])


@pytest.mark.parametrize("name", ["100.safetensors", "200.safetensors"])
def test_a_killed_exports_draft_goes_with_the_next_export(tmp_path, name):
    kill_during("export_checkpoint(state, folder + '/100.safetensors')", tmp_path)
    export_checkpoint({"w": np.ones(2)}, tmp_path / name)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_an_export_spares_the_draft_of_one_that_is_running(tmp_path, monkeypatch):
    replace = os.replace

    def export_another_first(*paths):
        monkeypatch.setattr(os, "replace", replace)
        export_checkpoint({"w": np.zeros(2)}, tmp_path / "b.safetensors")
        replace(*paths)

    monkeypatch.setattr(os, "replace", export_another_first)
    export_checkpoint({"w": np.ones(2)}, tmp_path / "a.safetensors")
    assert [load_checkpoint(file)["w"].sum() for file in sorted(tmp_path.iterdir())] == [2, 0]
