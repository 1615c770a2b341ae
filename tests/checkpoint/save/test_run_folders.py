"""Steps, rotation, fallback, and saves in the background."""

import io
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import polyaccel
from polyaccel import latest_step, load_checkpoint, save_checkpoint
from polyaccel.checkpoint import progress
from polyaccel.checkpoint.find import attempts
from polyaccel.checkpoint.format.manifest import MANIFEST
from polyaccel.checkpoint.save import staging, writing
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointNotFoundError,
    InvalidTypeError,
    InvalidValueError,
)
from tests.processes import python


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


def save_steps(run, *steps, **options):
    return [Path(save_checkpoint(run, {"n": n}, step=n, **options).path) for n in steps]


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_the_step_committed_last_is_loaded_and_kept(tmp_path):
    assert latest_step(tmp_path / "nothing") is None
    save_checkpoint(tmp_path / "best", {"n": -1})
    save_steps(tmp_path, 100, 200, 300, 150, keep=2)  # A rollback.
    assert names(tmp_path) == ["best", "step-00000150", "step-00000300"]
    assert latest_step(tmp_path) == 150
    assert load_checkpoint(tmp_path) == {"n": 150}
    assert load_checkpoint(tmp_path, step=np.int64(300)) == {"n": 300}
    assert load_checkpoint(tmp_path / "best") == {"n": -1}
    save_steps(tmp_path, 300)
    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy"))
    assert latest_step(tmp_path / "copy") == 300


def test_only_files_that_polyaccel_wrote_are_removed(tmp_path):
    (first,) = save_steps(tmp_path, 1)
    theirs = [first / "notes.txt", first / "data-1.safetensors", tmp_path / "step-7"]
    for file in theirs:
        file.write_text("mine")
    save_steps(tmp_path, 1, 2, 3, keep=1)
    assert all(file.read_text() == "mine" for file in theirs)
    assert names(first) == ["data-1.safetensors", "notes.txt"]
    with pytest.raises(CheckpointNotFoundError, match=r"has no step 1\. It has: 3"):
        load_checkpoint(tmp_path, step=1, missing_ok=True)


@pytest.mark.parametrize("victim", ["*.safetensors", MANIFEST])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_damage_is_never_a_fresh_start_or_a_silent_step_back(tmp_path, caplog, victim, harm):
    folders = save_steps(tmp_path, 1, 2)
    harm(file := next(folders[1].glob(victim)))
    with pytest.raises(CheckpointDamagedError, match=file.name):
        load_checkpoint(tmp_path, missing_ok=True)
    assert load_checkpoint(tmp_path, fallback=True) == {"n": 1}
    assert file.name in caplog.text
    harm(next(folders[0].glob(victim)))
    for path in (tmp_path, folders[0]):
        with pytest.raises(CheckpointDamagedError):
            load_checkpoint(path, fallback=True, missing_ok=True)
    save_steps(tmp_path, 2)
    assert load_checkpoint(tmp_path) == {"n": 2}


def test_missing_ok_is_for_a_path_with_no_commit(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        assert load_checkpoint(path, missing_ok=True) is None
        with pytest.raises(FileNotFoundError, match="missing_ok"):
            load_checkpoint(path)


def test_a_checkpoint_replaced_during_a_load_is_read_afresh(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, np.zeros(1))
    opened = attempts.open_on_every_rank

    def open_then_replace(*arguments):
        source = opened(*arguments)
        monkeypatch.setattr(attempts, "open_on_every_rank", opened)
        save_checkpoint(tmp_path, np.ones(1))
        return source

    monkeypatch.setattr(attempts, "open_on_every_rank", open_then_replace)
    assert load_checkpoint(tmp_path).tolist() == [1]


def test_wrong_arguments_are_refused_and_lose_nothing(tmp_path):
    save_steps(tmp_path / "run", 1)
    save_checkpoint(tmp_path / "one", 1)
    (tmp_path / "model.pt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for error, message, path, options in [
        (CheckpointError, "is a run folder", "run", {}),
        (CheckpointError, "without a step", "one", {"step": 1}),
        (CheckpointError, "is a file", "model.pt", {}),
        (CheckpointError, "Could not save", "model.pt/inside", {}),
        (InvalidValueError, "needs step", "new", {"keep": 2}),
        (InvalidValueError, "keep must be from 1", "run", {"step": 2, "keep": 0}),
        (InvalidValueError, "step must be from 0", "run", {"step": -1}),
        (InvalidTypeError, "integer", "run", {"step": 1.5}),
    ]:
        with pytest.raises(error, match=message):
            save_checkpoint(tmp_path / path, 2, **options)
    with pytest.raises(InvalidTypeError, match="first argument"):
        save_checkpoint({"n": 1}, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.fixture
def gate(monkeypatch):
    """Holds every write until it is set."""
    gate, write = threading.Event(), writing.write_file

    def held(*arguments):
        assert gate.wait(60)
        return write(*arguments)

    monkeypatch.setattr(writing, "write_file", held)
    yield gate
    gate.set()


def test_a_background_save_holds_the_state_at_its_call(tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"big": np.zeros((600, 600)), "t": np.zeros((600, 600)).T, "log": [1]}
    handle = save_checkpoint("relative", state, blocking=False)
    state["big"] += 1
    state["t"] += 1
    state["log"].append(2)
    monkeypatch.chdir(tmp_path.parent)
    assert not (tmp_path / "relative" / MANIFEST).exists()
    gate.set()
    loaded = load_checkpoint(handle.path)  # It waits by itself.
    assert (loaded["big"].any(), loaded["t"].any(), loaded["log"]) == (False, False, [1])


def test_staging_buffers_are_reused_without_mixing_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SLAB", 1 << 16)
    monkeypatch.setattr(staging, "_slabs", {})
    slabs = []
    for step, sizes in enumerate([(5000, 9000, 10), (5000, 9000, 10), (30000, 0, 7)]):
        save_checkpoint(tmp_path, [np.full(n, step) for n in sizes], step=step, blocking=False)
        slabs.append(list(staging._slabs[None]))
    assert len(slabs[0]) > 1
    assert all(one is other for one, other in zip(slabs[0], slabs[1], strict=True))
    assert latest_step(tmp_path) == 2
    for step in range(3):
        assert set(np.concatenate(load_checkpoint(tmp_path, step=step))) == {step}


def test_a_background_error_surfaces_at_wait_or_at_the_next_save(tmp_path):
    (tmp_path / "file").touch()
    handle = save_checkpoint(tmp_path / "file", 1, blocking=False)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="is a file"):
            handle.wait()
    save_checkpoint(tmp_path / "good", 1)
    save_checkpoint(tmp_path / "file", 1, blocking=False)
    assert load_checkpoint(tmp_path / "good") == 1
    with pytest.raises(CheckpointError, match="is a file"):
        save_checkpoint(tmp_path / "good", 2)
    save_checkpoint(tmp_path / "good", 3)


def test_exit_waits_for_a_background_save_and_fails_with_it(tmp_path):
    (tmp_path / "file").touch()
    code = "import polyaccel; polyaccel.save_checkpoint({!r}, 7, blocking=False); print('end')"
    python(code.format(str(tmp_path / "good")))
    assert load_checkpoint(tmp_path / "good") == 7
    failed = python(code.format(str(tmp_path / "file")), check=False)
    assert (failed.returncode, failed.stdout) == (1, "end\n")
    assert "is a file" in failed.stderr


def test_a_save_within_a_save_is_an_error_and_no_deadlock(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "write_file", lambda *_: save_checkpoint(tmp_path, 2))
    with pytest.raises(CheckpointError, match="signal handler"):
        save_checkpoint(tmp_path, 1)


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_a_bar_is_shown_for_long_work_at_a_terminal(tmp_path, monkeypatch, terminal, delay, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setenv("TERM", "xterm")
    save_checkpoint(tmp_path, np.zeros(1000))
    load_checkpoint(tmp_path)
    assert ("Saving" in stream.getvalue(), "Loading" in stream.getvalue()) == (shown, shown)


def test_a_last_step_whose_copy_had_only_begun_is_not_passed_over(tmp_path):
    save_checkpoint(tmp_path, 1, step=1)
    (tmp_path / "step-00000002").mkdir()
    (tmp_path / "step-00000002" / MANIFEST).touch()
    with pytest.raises(CheckpointDamagedError, match="step-00000002"):
        load_checkpoint(tmp_path)
    assert load_checkpoint(tmp_path, fallback=True) == 1
    save_checkpoint(tmp_path, 3, step=3)
    assert load_checkpoint(tmp_path) == 3
