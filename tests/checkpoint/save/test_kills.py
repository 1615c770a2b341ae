"""SIGKILL at 200 random moments, and two processes that save to one path."""

import json
import sys

import pytest

from tests.processes import ROOT, run

KILLS = {
    "overwrite": 50,
    "rotation": 50,
    "async-overwrite": 30,
    "async-rotation": 30,
    "two-ranks": 40,
}

pytestmark = pytest.mark.integration


def play(scenario, folder, count=0):
    command = [sys.executable, "-m", "tests.checkpoint.save.crashes", scenario, folder, count]
    return json.loads(run(command, env={"OMP_NUM_THREADS": 1}, cwd=ROOT).stdout.splitlines()[-1])


@pytest.mark.parametrize("scenario", KILLS)
def test_after_a_kill_a_whole_checkpoint_loads_and_the_next_save_tidies(scenario, tmp_path):
    seen = play(scenario, tmp_path, KILLS[scenario])
    # Kills that all fell between two saves would show nothing.
    assert seen["interrupted"] >= KILLS[scenario] // 5


def test_two_writers_never_mix_and_a_reader_always_finds_a_whole_checkpoint(tmp_path):
    assert play("rivals", tmp_path, 30)["seen"] > 1


def test_two_writers_never_mix_where_the_file_system_has_no_locks(tmp_path):
    assert set(play("rivals-without-a-lock", tmp_path)["winners"]) == {1, 2}


@pytest.mark.integration
def test_two_writers_never_mix_where_a_lock_does_not_reach_other_hosts(tmp_path):
    winners = {name: set(found) for name, found in play("rivals-on-nfs", tmp_path).items()}
    assert winners["overwrite"] == winners["rotation"] == {1, 2}
    assert winners["overwrite-killed"] == winners["rotation-killed"] == {0, 1}
