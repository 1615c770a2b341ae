"""Enums and records come back as themselves where the state has no template for them."""

import argparse
import dataclasses
import enum
from collections import Counter, deque, namedtuple

import numpy as np
import pytest

import polyaccel
from polyaccel import load_checkpoint, resume, save_checkpoint
from polyaccel.errors import CheckpointMismatchError


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    polyaccel.set_backend("numpy")


class Phase(enum.Enum):
    WARMUP, MAIN = 1, 2


class Size(enum.Enum):
    SMALL = (1, 2)


Point = namedtuple("Point", "x phase")


@dataclasses.dataclass(frozen=True)
class Result:
    loss: float
    points: list


@dataclasses.dataclass
class Derived:
    size: int

    def __post_init__(self):
        self.double = 2 * self.size


class Log:
    def __init__(self, *items):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


@pytest.mark.parametrize(
    ("fresh", "saved"),
    [
        ([], [Phase.WARMUP, 1, Size.SMALL]),
        ([Phase.MAIN], [Phase.WARMUP, Phase.MAIN]),
        (deque(maxlen=3), deque([Phase.MAIN], 3)),
        (set(), {Phase.MAIN}),
        (Counter(), Counter({Phase.MAIN: 2})),
        ({}, {Phase.MAIN: Point(1, Phase.MAIN)}),
        (None, {Phase.MAIN: [Phase.WARMUP]}),
        (None, Result(0.5, [Point(1, Phase.WARMUP)])),
        ([], [argparse.Namespace(lr=0.1)]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("mapping", [None, {"old": "value"}])
def test_a_resume_changes_no_type(tmp_path, fresh, saved, mapping):
    save_checkpoint(tmp_path, {"old" if mapping else "value": saved, "added": saved})
    resume(tmp_path, state := {"value": fresh}, mapping=mapping)
    assert repr(state) == repr({"value": saved, "added": saved})


def test_so_does_an_objects_own_state(tmp_path):
    save_checkpoint(tmp_path, Log(Phase.MAIN, Point(1, 2)))
    assert repr(load_checkpoint(tmp_path, into=Log()).items) == repr([Phase.MAIN, Point(1, 2)])


def test_none_asks_load_checkpoint_for_the_plain_data(tmp_path):
    save_checkpoint(tmp_path, {"value": Point(1, Phase.MAIN)})
    for into in (None, {"value": None}):
        assert load_checkpoint(tmp_path, into=into) == {"value": {"x": 1, "phase": 2}}


def test_what_cannot_be_made_again_is_refused(tmp_path, caplog):
    local = enum.Enum("Local", "A")
    for saved in (local.A, Derived(1), Log(), np.random.default_rng(0), {(Phase.MAIN, 1)}):
        save_checkpoint(tmp_path, {"done": [saved]})
        with pytest.raises(CheckpointMismatchError, match=r"done\.0 was a .* template"):
            resume(tmp_path, {"done": []})
    resume(tmp_path, state := {"done": []}, strict=False)
    assert state == {"done": [{(2, 1)}]} and "as plain values: done.0" in caplog.text
