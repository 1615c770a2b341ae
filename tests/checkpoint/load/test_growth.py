"""The work of a load grows in step with what it loads. It is counted in calls, and not timed."""

import cProfile

import numpy as np
import pytest
import torch

from polyaccel import load_checkpoint, resume, save_checkpoint


def plain_values(path, count):
    save_checkpoint(path, {"history": [{"step": step, "loss": (0.5,)} for step in range(count)]})
    return lambda: resume(path, {"history": []})


def names_that_may_be_missing(path, count):
    save_checkpoint(path, {"old": np.zeros(2)})
    new = {f"new.{index}": np.zeros(2) for index in range(count)}
    return lambda: load_checkpoint(path, into={"old": np.ones(2), **new}, allow_missing=list(new))


def renamed_models(path, count):
    models = [torch.nn.LayerNorm(2) for _ in range(count)]
    save_checkpoint(path, {"old": models})
    return lambda: load_checkpoint(path, into={"new": models}, mapping={"old": "new"})


def steps_of_a_run(path, count):
    for step in range(count):
        (path / f"step-{step:08}").mkdir(parents=True)
        (path / f"step-{step:08}" / "notes.txt").touch()
    save_checkpoint(path, {"step": count}, step=count)
    return lambda: resume(path, {"step": 0}) and save_checkpoint(path, {}, step=count + 1, keep=1)


@pytest.mark.parametrize(
    "prepare", [plain_values, names_that_may_be_missing, renamed_models, steps_of_a_run]
)
def test_four_times_as_much_takes_at_most_five_times_the_calls(tmp_path, prepare):
    calls = []
    for count in (1, 50, 200):  # The first pays for imports.
        profile = cProfile.Profile()
        profile.runcall(prepare(tmp_path / str(count), count))
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[1] < calls[2] <= 5 * calls[1]
