"""A save replaces and deletes only the steps of its own run, and keeps what it replaces private."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import polyaccel
from polyaccel import export_checkpoint, load_checkpoint, resume, save_checkpoint
from polyaccel.checkpoint.save import lineage
from polyaccel.errors import CheckpointError
from tests.processes import python

RELEASED = Path(__file__).parents[1] / "version1"


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


def restart():
    """Forget what a new process would not know."""
    for known in (lineage._owned, lineage._run_in_folder, lineage._run_of_save):
        known.clear()


def state():
    return {"weights": np.zeros(2), "step": 0}


def save_steps(run, *steps, **options):
    for step in steps:
        save_checkpoint(run, state(), step=step, **options)


def steps_in(run):
    return sorted(int(entry.name[5:]) for entry in run.glob("step-*"))


@pytest.fixture
def finished(tmp_path):
    save_checkpoint(tmp_path / "best", state())
    save_steps(tmp_path, 90, 100, keep=2)
    restart()
    return tmp_path


def test_another_process_is_another_run(tmp_path):
    python(f"import polyaccel as pa; pa.save_checkpoint({str(tmp_path)!r}, [1], step=9, keep=1)")
    with pytest.raises(CheckpointError, match=r"another run \(9\).*resume"):
        save_checkpoint(tmp_path, [2], step=10, keep=1)
    assert resume(tmp_path, [0])
    save_checkpoint(tmp_path, [2], step=10, keep=1)
    assert steps_in(tmp_path) == [10]


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(("step", "keep"), [(1, 2), (1, 50), (101, 1), (100, None)])
def test_a_new_run_is_refused_at_its_first_save(finished, step, keep, blocking):
    before = sorted(finished.rglob("*"))
    with pytest.raises(CheckpointError, match="another run"):
        save_checkpoint(finished, state(), step=step, keep=keep, blocking=blocking).wait()
    assert sorted(finished.rglob("*")) == before


LOADS = {
    "resume": (lambda run: resume(run, state()), {1, 101}),
    "an earlier step": (lambda run: resume(run, state(), step=90), {1, 101}),
    "a step's folder": (lambda run: resume(run / "step-00000100", state()), {1, 101}),
    "best": (lambda run: resume(run / "best", state()), {1, 101}),
    "the whole state": (lambda run: load_checkpoint(run, into=state()), {1, 101}),
    "no template": (load_checkpoint, {101}),
    "a part": (lambda run: load_checkpoint(run, into={"step": 0}), {101}),
    "the weights": (lambda run: load_checkpoint(run, into={"weights": np.zeros(2)}), set()),
    "the latest step": (polyaccel.latest_step, set()),
}


@pytest.mark.parametrize("step", [1, 101])
@pytest.mark.parametrize("how", LOADS)
def test_which_loads_go_on_with_the_run(finished, how, step):
    load, allowed = LOADS[how]
    load(finished)
    if step in allowed:
        save_steps(finished, step, keep=2)
        restart()
        resume(finished, state())
        save_steps(finished, 200, keep=1)
        assert steps_in(finished) == [200]
    else:
        with pytest.raises(CheckpointError, match="another run"):
            save_steps(finished, step, keep=2)


def test_a_run_that_shares_a_folder_never_comes_to_own_the_others_steps(finished):
    save_steps(finished, 1, 2)
    restart()
    resume(finished, state())
    with pytest.raises(CheckpointError, match=r"another run \(90, 100\)"):
        save_steps(finished, 3, keep=1)


def test_a_branch_is_a_run_of_its_own(finished, tmp_path_factory):
    resume(finished, state())
    save_steps(branch := tmp_path_factory.mktemp("branch"), 101)
    restart()
    resume(finished, state())
    with pytest.raises(CheckpointError, match="another run"):
        save_steps(branch, 102, keep=1)


def test_a_released_run_is_protected_until_it_is_resumed_and_then_rotates(tmp_path):
    shutil.copytree(RELEASED, run := tmp_path / "run")
    with pytest.raises(CheckpointError, match="another run"):
        save_steps(run, 8, keep=2)
    assert resume(run, {"sharded": np.zeros((3, 5), "f4")}, strict=False)
    save_steps(run, 8, keep=2)
    restart()
    resume(run, state())
    save_steps(run, 9, keep=2)
    assert steps_in(run) == [8, 9]


def test_a_run_may_go_back_to_a_released_step(tmp_path):
    shutil.copytree(RELEASED, run := tmp_path / "run")
    released = polyaccel.latest_step(run)
    for _ in range(2):
        restart()
        assert resume(run, {"sharded": np.zeros((3, 5), "f4")}, step=released, strict=False)
        save_steps(run, released + 1, keep=2)
    assert steps_in(run) == [released, released + 1]


WRITES = {
    "save": lambda path: save_checkpoint(path / "best", state()),
    "step": lambda path: save_checkpoint(path, state(), step=1, blocking=False).wait(),
    "file": lambda path: export_checkpoint({"w": np.ones(2)}, path / "w.safetensors"),
    "shards": lambda path: export_checkpoint([np.ones(2), np.ones(2)], path, max_shard_size=16),
}


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o600), (0o077, 0o664)])
@pytest.mark.parametrize("kind", WRITES)
def test_a_replaced_file_keeps_its_mode(tmp_path, kind, umask, mode):
    def files():
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    earlier = os.umask(umask)
    try:
        WRITES[kind](tmp_path)
        assert {file.stat().st_mode & 0o777 for file in files()} == {0o666 & ~umask}
        for file in files():
            file.chmod(mode)
        WRITES[kind](tmp_path)
    finally:
        os.umask(earlier)
    assert {file.stat().st_mode & 0o777 for file in files()} == {mode}


@pytest.mark.parametrize("kind", ["file", "shards"])
def test_the_next_export_removes_what_a_killed_one_left(tmp_path, monkeypatch, kind):
    with monkeypatch.context() as killed:  # Nothing is renamed, or cleaned up.
        for owner, name in ((Path, "replace"), (Path, "unlink"), (shutil, "rmtree")):
            killed.setattr(owner, name, lambda *_, **__: None)
        WRITES[kind](tmp_path)
    assert list(tmp_path.glob(".*"))
    WRITES[kind](tmp_path)
    assert not list(tmp_path.glob(".*"))
