"""Run folders with links, with steps that are protected or unreadable, and with very many steps."""

import errno
import os
import shutil
from functools import partial

import pytest

from polyaccel import latest_step, load_checkpoint, save_checkpoint, set_backend
from polyaccel.cli import main
from polyaccel.errors import CheckpointError
from tests.checkpoint.durability import trace, watching


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection, monkeypatch):
    set_backend("numpy")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def save_steps(run, *steps, **options):
    for step in steps:
        save_checkpoint(run, step, step=step, **options)


def folder(run, step):
    return run / f"step-{step:08d}"


def steps_in(run):
    return sorted(int(entry.name[5:]) for entry in run.glob("step-*"))


def denying(run, step, *names):
    """File modes would do, but for root, who ignores them."""

    def deny(operation, perform):
        if operation.name in names and operation.path.is_relative_to(folder(run, step)):
            raise PermissionError(errno.EACCES, "Permission denied", str(operation.path))
        return perform()

    return watching(run, deny)


@pytest.fixture
def branch(tmp_path):
    """A run whose first step is a link to another run's."""
    save_steps(tmp_path / "base", 10)
    (tmp_path / "branch").mkdir()
    folder(tmp_path / "branch", 10).symlink_to(folder(tmp_path / "base", 10))
    return tmp_path / "branch"


def test_nothing_is_removed_or_replaced_through_a_link(tmp_path, branch):
    (folder(tmp_path / "base", 10) / "saving-1-000000000000-0.draft").touch()
    before = sorted((tmp_path / "base").rglob("*"))
    assert load_checkpoint(branch) == 10
    save_steps(branch, 11, 12, 13, keep=2)
    with pytest.raises(CheckpointError, match="is a link to the checkpoint"):
        save_checkpoint(branch, "other", step=10)
    assert sorted((tmp_path / "base").rglob("*")) == before
    assert (steps_in(branch), load_checkpoint(branch)) == ([10, 12, 13], 13)


def test_a_link_whose_step_is_gone_is_no_fresh_start(tmp_path, branch):
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(CheckpointError, match="is a link to"):
        load_checkpoint(branch, missing_ok=True)
    save_steps(branch, 11)
    assert load_checkpoint(branch) == 11


def test_a_step_stays_while_a_link_in_the_run_leads_to_it(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / "best").symlink_to("step-00000001")
    save_steps(tmp_path, 2, 3, keep=1)
    assert (steps_in(tmp_path), load_checkpoint(tmp_path / "best")) == ([1, 3], 1)
    (tmp_path / "best").unlink()
    save_steps(tmp_path, 4, keep=1)
    assert steps_in(tmp_path) == [4]


@pytest.mark.parametrize("leftovers", [False, True])
def test_a_protected_step_stays_and_the_others_rotate(tmp_path, caplog, leftovers):
    save_steps(tmp_path, 1)
    if leftovers:
        (folder(tmp_path, 1) / "saving-1-000000000000.open").touch()
    with denying(tmp_path, 1, "unlink", "rmdir"):
        save_steps(tmp_path, *range(2, 8), keep=2)
    assert (steps_in(tmp_path), load_checkpoint(tmp_path, step=1)) == ([1, 6, 7], 1)
    assert caplog.text.count("step-00000001 could not be removed") == 1


def test_an_unreadable_older_step_stops_nothing(tmp_path, caplog, capsys):
    save_steps(tmp_path, 1, 2)
    with denying(tmp_path, 1, "listdir", "open", "unlink"):
        assert (load_checkpoint(tmp_path), load_checkpoint(tmp_path, step=2)) == (2, 2)
        save_steps(tmp_path, 3, 4, keep=1)
        assert latest_step(tmp_path) == 4
        with pytest.raises(CheckpointError, match="Permission denied"):
            load_checkpoint(tmp_path, step=1, missing_ok=True)
        assert main(["checkpoint", "verify", str(tmp_path)]) != 0
    assert steps_in(tmp_path) == [1, 4]
    assert caplog.text.count("passed over") == 1


def test_an_unreadable_last_step_is_no_silent_step_back(tmp_path):
    save_steps(tmp_path, 1, 5)
    with denying(tmp_path, 5, "listdir", "open", "unlink"):
        for look in (latest_step, partial(load_checkpoint, missing_ok=True)):
            with pytest.raises(CheckpointError, match="step=1 or fallback=True"):
                look(tmp_path)
        assert load_checkpoint(tmp_path, fallback=True) == 1
        save_steps(tmp_path, 2)
    assert latest_step(tmp_path) == 2


def test_a_file_named_as_a_step_jams_nothing(tmp_path, caplog):
    folder(tmp_path, 9).write_text("mine")
    save_steps(tmp_path, 1, 2, keep=1)
    assert (load_checkpoint(tmp_path), folder(tmp_path, 9).read_text()) == (2, "mine")
    assert not caplog.text


def test_a_load_of_one_step_touches_no_other(tmp_path):
    save_steps(tmp_path, 1, 2, 3)
    operations = trace(tmp_path, lambda: load_checkpoint(tmp_path, step=2))
    assert {operation.path for operation in operations} == {folder(tmp_path, 2)}


@pytest.mark.parametrize(
    "work",
    [
        latest_step,
        partial(save_checkpoint, state=0, step=1000, keep=1),
        lambda run: main(["checkpoint", "verify", str(run)]),
    ],
    ids=["latest", "rotation", "verify"],
)
def test_file_operations_grow_linearly_with_the_steps(tmp_path, work):
    counts = []
    for size in (5, 20):
        save_steps(run := tmp_path / str(size), *range(size))
        counts.append(len(trace(run, partial(work, run))))
    assert counts[0] < counts[1] <= 4 * counts[0]
