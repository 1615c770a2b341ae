"""A failure at each file operation of a save in turn, and the order in which it syncs."""

import errno
import itertools
import os
import shutil
from dataclasses import dataclass

import pytest

from polyaccel import latest_step, save_checkpoint, set_backend
from polyaccel.errors import CheckpointError
from tests.checkpoint.durability import MANIFEST, debris, generation, loaded_number, trace, watching

NEEDS_SPACE = {"create", "write", "fsync", "mkdir"}


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    set_backend("numpy")


@dataclass
class Scenario:
    """Generations before the save under test, which is number 5, and the step of each."""

    earlier: tuple
    step_of: object = None
    keep: int | None = None

    def save(self, root, number, blocking=True):
        step = self.step_of(number) if self.step_of else None
        state = generation(number, 270_000 if number == 5 else 10)  # Enough for several writes.
        save_checkpoint(root, state, step=step, keep=self.keep, blocking=blocking).wait()

    def prepare(self, root):
        shutil.rmtree(root.parent, ignore_errors=True)
        for number in self.earlier:
            self.save(root, number)

    @property
    def old(self):
        return self.earlier[-1] if self.earlier else None


SCENARIOS = {
    "first": Scenario(()),
    "overwrite": Scenario((4,)),
    "first-step": Scenario((), int, keep=1),
    "rotation": Scenario((4,), int, keep=1),
    "same-step": Scenario((3, 4), lambda number: min(number, 4), keep=2),
    "rollback": Scenario((3, 4), lambda number: 100 - number, keep=2),
}
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)


def fail(code, operation, perform):
    if operation.name == "close":  # The descriptor is gone even when close reports an error.
        perform()
    raise OSError(code, os.strerror(code), str(operation.path))


def one_error(since, operation, perform):
    return fail(errno.EIO, operation, perform) if since == 0 else perform()


def lost_reply(since, operation, perform):
    """As on a network file system: the operation took effect, and still reports an error."""
    result = perform()
    if since == 0 and operation.name not in ("open", "create"):
        raise OSError(errno.ETIMEDOUT, "Connection timed out")
    return result


def full_disk(since, operation, perform):
    if since >= 0 and operation.name in NEEDS_SPACE:
        fail(errno.ENOSPC, operation, perform)
    return perform()


def lost_disk(since, operation, perform):
    """Nothing works from here on, so the folder stays as a kill at this point would leave it."""
    return fail(errno.EIO, operation, perform) if since >= 0 else perform()


def interrupt(since, operation, perform):
    result = perform()
    if since == 0 and operation.name not in ("open", "create"):
        raise KeyboardInterrupt
    return result


def fail_each_operation(scenario, root, fault, blocking):
    scenario.prepare(root)
    operations = trace(root.parent, lambda: scenario.save(root, 5))
    assert {"create", "write", "fsync", "replace"} <= {operation.name for operation in operations}
    outcomes = set()
    for at, operation in enumerate(operations):
        scenario.prepare(root)
        turns, error = itertools.count(-at), None
        try:
            with watching(root.parent, lambda *call, turns=turns: fault(next(turns), *call)):
                try:
                    scenario.save(root, 5, blocking)
                except (CheckpointError, KeyboardInterrupt) as raised:
                    error = raised
            number = loaded_number(root)
            assert number in ((scenario.old, 5) if error else (5,))
            if scenario.step_of:
                assert latest_step(root) == (number and scenario.step_of(number))
            if fault is full_disk and error:
                assert "No space left on device" in str(error)
                assert number == 5 or not any(
                    p.is_file() and p.stat().st_size for p in debris(root)
                )
            outcomes.add((number, error is None))
            scenario.save(root, 6)
            assert loaded_number(root) == 6
            assert not debris(root)
            assert len(list(root.rglob(MANIFEST))) == (scenario.keep or 1)
        except BaseException as failure:
            failure.add_note(f"The fault was at operation {at}, {operation}, and gave {error!r}")
            raise
    assert {(scenario.old, False), (5, True)} <= outcomes or fault is interrupt


@pytest.fixture
def root(tmp_path, monkeypatch):
    # No power is cut here, so the thousands of syncs would only make the test wait.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return tmp_path / "new" / "checkpoint"


@every_scenario
@pytest.mark.parametrize("fault", [one_error, lost_reply, full_disk, lost_disk, interrupt])
def test_a_failed_operation_leaves_the_old_checkpoint_or_the_new(scenario, fault, root):
    fail_each_operation(scenario, root, fault, blocking=True)


@pytest.mark.parametrize("name", ["overwrite", "rotation"])
@pytest.mark.parametrize("fault", [one_error, full_disk])
def test_a_failed_operation_in_the_background_surfaces_at_wait(name, fault, root):
    fail_each_operation(SCENARIOS[name], root, fault, blocking=False)


def test_short_writes_lose_nothing(root, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:999]))
    save_checkpoint(root, generation(1))
    assert loaded_number(root) == 1


def test_a_failed_save_leaves_the_users_own_files(root):
    SCENARIOS["rotation"].prepare(root)
    own = [root / "notes.txt", next(root.iterdir()) / "data-extra.safetensors"]
    for file in own:
        file.write_text("mine")

    def no_room(operation, perform):
        return full_disk(0 if operation.name == "write" else -1, operation, perform)

    with watching(root, no_room), pytest.raises(CheckpointError, match="No space"):
        SCENARIOS["rotation"].save(root, 5)
    SCENARIOS["rotation"].save(root, 6)
    assert [file.read_text() for file in own] == ["mine", "mine"]


@every_scenario
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "background"])
def test_a_power_cut_at_any_point_would_find_things_durable_in_order(scenario, blocking, root):
    """Replays the operations on a disk that keeps only what was synced."""
    scenario.prepare(root)
    top = root.parent.parent
    unsynced_bytes, unsynced_entries, committed = set(), set(), None
    for name, path, target in trace(top, lambda: scenario.save(root, 5, blocking)):
        if name in ("create", "mkdir"):
            unsynced_entries.add(path)
        elif name == "write":
            unsynced_bytes.add(path)
        elif name == "fsync":
            unsynced_bytes.discard(path)
            unsynced_entries -= {entry for entry in unsynced_entries if entry.parent == path}
        elif name == "replace" and target.suffix == ".open":  # The trial of a commit.
            assert not unsynced_bytes
            unsynced_entries.discard(path)
        elif name == "replace":
            assert target.name == MANIFEST
            assert not unsynced_bytes, "the commit came before the data or the manifest was synced"
            assert unsynced_entries <= {path}, "the commit came before the folder was synced"
            unsynced_entries, committed = {target}, target
        elif name == "unlink":
            assert committed, "something was removed before the commit"
            assert committed not in unsynced_entries, "it was removed before the commit was synced"
            if path.name == MANIFEST:
                unsynced_entries.add(path)
            elif path.suffix == ".safetensors":
                assert path.with_name(MANIFEST) not in unsynced_entries, (
                    "a manifest could outlive it"
                )
    assert committed
    assert committed not in unsynced_entries, "the save returned before its commit was synced"
