"""`missing_ok` and `latest_step` say that nothing is there only when that is certain."""

import itertools
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from polyaccel import latest_step, load_checkpoint, save_checkpoint, set_backend
from polyaccel.errors import CheckpointError, InvalidValueError
from tests.checkpoint.durability import trace, watching


@pytest.fixture(
    params=[latest_step, partial(load_checkpoint, missing_ok=True)], ids=["step", "load"]
)
def look(request, fresh_selection):
    set_backend("numpy")
    return request.param


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("data")


def test_logs_and_a_path_yet_to_be_made_are_absent_without_a_word(tmp_path, caplog, look):
    make(tmp_path, "train.log", "config.json", "tb/events.out.tfevents.1", "epoch_1/sample.png")
    make(tmp_path, "step-00000001/saving-1-0123456789ab.open")
    make(tmp_path, "step-00000001/data-1-0123456789ab-0-0.safetensors")
    assert (look(tmp_path), look(tmp_path / "new" / "run")) == (None, None)
    assert not caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "last.ckpt",
        "ckpt.pt",
        "weights/best.keras",
        "lightning_logs/version_0/checkpoints/epoch=3-step=40.ckpt",
        "\x1b[2J.pth",
    ],
)
def test_loose_weights_get_one_warning_that_names_them(tmp_path, caplog, look, name):
    make(tmp_path, name)
    assert (look(tmp_path), look(tmp_path)) == (None, None)
    (record,) = caplog.records
    assert repr(name) in record.message


def test_a_run_folder_one_level_down_gets_a_warning(tmp_path, caplog, look):
    save_checkpoint(tmp_path / "inner", 0, step=1)
    assert look(tmp_path) is None
    assert "inner/step-00000001" in caplog.text


def test_a_job_goes_on_in_the_run_folder_of_another_tool(tmp_path, fresh_selection):
    set_backend("numpy")
    for step in (500, 1000):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file({"w": np.full(1, step)}, folder / "model.safetensors")
    assert latest_step(tmp_path) == load_checkpoint(tmp_path, missing_ok=True)["w"] == 1000
    for step in (1, 2):
        save_checkpoint(tmp_path, {"w": step}, step=step, keep=1)
    assert latest_step(tmp_path) == load_checkpoint(tmp_path)["w"] == 2
    assert load_checkpoint(tmp_path, step=500)["w"] == 500
    with pytest.raises(CheckpointError, match=r"no step 1\. It has: 2, 500, 1000"):
        load_checkpoint(tmp_path, step=1)


def test_a_run_folder_of_an_unknown_kind_is_an_error(tmp_path, look):
    make(tmp_path, "epoch_3/rank0/states.pdparams")
    with pytest.raises(CheckpointError, match="looks like a run folder"):
        look(tmp_path)


@pytest.mark.parametrize("path", ["unmounted", "unmounted/runs/a", "loop/run", "file/run"])
def test_a_path_that_cannot_be_reached_is_an_error(tmp_path, look, path):
    (tmp_path / "unmounted").symlink_to(tmp_path / "mnt" / "disk")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Could not load"):
        look(tmp_path / path)


def test_a_url_that_went_through_pathlib_is_refused(look):
    with pytest.raises(InvalidValueError, match="as a string"):
        look(Path("s3://bucket/run"))


def test_a_rotation_between_any_two_listings_hides_nothing(tmp_path, look, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    steps = itertools.count()

    def rotate():
        save_checkpoint(tmp_path, step := next(steps), step=step, keep=1)

    rotate()
    for first in range(len(trace(tmp_path, partial(look, tmp_path)))):
        turns = itertools.count(-first)

        def cut_in(operation, perform, turns=turns):
            if 0 <= next(turns) < 6:
                rotate()
            return perform()

        with watching(tmp_path, cut_in):
            assert look(tmp_path) is not None
