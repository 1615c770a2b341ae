"""`resume`, and which loads bring back the saver's random state."""

import argparse
import dataclasses
from collections import ChainMap, deque, namedtuple

import numpy as np
import pytest
import torch

import polyaccel
from polyaccel import PerRank, load_checkpoint, resume, save_checkpoint
from polyaccel.errors import CheckpointMismatchError, InvalidTypeError


@pytest.fixture(autouse=True)
def on_torch(fresh_selection):
    polyaccel.set_backend("torch", "cpu")


@dataclasses.dataclass
class Progress:
    epoch: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    epoch: int


def job(n):
    return {
        "epoch": n,
        "ema": {"w": torch.full((2,), float(n))},
        "counts": np.full(2, n),
        "losses": [0.5] * n,
        "recent": deque(range(n), 2),
        "seen": set(range(n)),
        "options": ChainMap({"lr": n}, {"decay": n}),
        "progress": Progress(n),
        "args": argparse.Namespace(lr=n),
        "pair": (n, [n]),
        "frozen": Frozen(n),
        "own": PerRank([n]),
    }


def test_the_state_and_every_name_for_a_part_of_it_are_updated(tmp_path):
    state = job(0)
    parts, weight, inner = dict(state), state["ema"]["w"], state["pair"][1]
    assert resume(tmp_path / "run", state) is False
    assert repr(state) == repr(job(0))
    save_checkpoint(tmp_path / "run", job(3), step=3)
    assert resume(tmp_path / "run", state) is True
    assert repr(state) == repr(job(3))
    assert [key for key in state if state[key] is not parts[key]] == ["epoch", "pair", "frozen"]
    assert (weight.tolist(), inner) == ([3, 3], [3])


def test_what_is_shared_here_and_was_not_when_saved_comes_apart(tmp_path):
    trained = torch.nn.Linear(1, 1)
    ema = {key: value + 1 for key, value in trained.state_dict().items()}
    save_checkpoint(tmp_path, {"ema": ema, "model": trained, "a": [1], "b": [2]})
    model, empty = torch.nn.Linear(1, 1), []
    state = {"ema": model.state_dict(), "model": model, "a": empty, "b": empty}
    resume(tmp_path, state)
    torch.testing.assert_close([model.state_dict(), state["ema"]], [trained.state_dict(), ema])
    assert (state["a"], state["b"]) == ([1], [2])


def test_a_tensor_that_cannot_be_overwritten_is_replaced(tmp_path):
    save_checkpoint(tmp_path, [np.arange(2.0), torch.arange(2.0)])
    state = [np.broadcast_to(0.0, 2), torch.zeros(1).expand(2)]
    resume(tmp_path, state)
    assert [item.tolist() for item in state] == [[0, 1], [0, 1]]


def test_a_refused_resume_changes_nothing(tmp_path):
    save_checkpoint(tmp_path, job(3))
    state = job(0) | {"new": 1}
    with pytest.raises(CheckpointMismatchError, match="missing from the checkpoint: new"):
        resume(tmp_path, state)
    assert repr(state) == repr(job(0) | {"new": 1})
    assert resume(tmp_path, state, allow_missing="new")
    assert repr(state) == repr(job(3) | {"new": 1})


@pytest.mark.parametrize("state", [None, 0, (1, {}), Frozen(0), namedtuple("Pair", "a")(1)])
def test_a_state_that_cannot_be_updated_is_refused_at_the_first_start(tmp_path, state):
    with pytest.raises(InvalidTypeError, match="Put it in a dict"):
        resume(tmp_path / "run", state)


STATES = {
    "model": (lambda model: {"model": model}, True),
    "bare model": (lambda model: model, True),
    "weights": (lambda model: model.state_dict(), True),
    "step": (lambda model: {"model": model, "step": 0}, False),
    "optimizer": (lambda model: [model, torch.optim.SGD(model.parameters())], False),
}


@pytest.mark.parametrize("seed", [polyaccel.set_seed, torch.manual_seed])
@pytest.mark.parametrize("kind", STATES)
def test_weights_alone_restore_the_random_state_only_in_a_resume(tmp_path, kind, seed):
    build, weights_only = STATES[kind]
    state = build(torch.nn.BatchNorm1d(2))
    seed(1)
    torch.rand(3)
    save_checkpoint(tmp_path, state)
    savers = torch.rand(3).tolist()
    for number in (1, 2):
        own = torch.rand(3, generator=torch.Generator().manual_seed(number)).tolist()
        for options, expected in [
            ({}, own if weights_only else savers),
            ({"missing_ok": True}, savers),
            ({"restore_rng": True}, savers),
        ]:
            seed(number)
            load_checkpoint(tmp_path, into=state, **options)
            assert torch.rand(3).tolist() == expected
        seed(number)
        resume(tmp_path, state)
        assert torch.rand(3).tolist() == savers


@pytest.mark.parametrize("save", [save_checkpoint, lambda path, state: torch.save(state, path)])
def test_a_key_that_the_run_added_comes_back(tmp_path, caplog, save):
    saved = {"step": 3, "best": 0.9, "best_weights": {"w": torch.ones(2)}}
    save(tmp_path / "saved", saved)
    resume(tmp_path / "saved", state := {"step": 0})
    assert repr(state) == repr(saved) and not caplog.records


def test_an_object_or_a_field_that_the_state_lacks_is_refused(tmp_path):
    save_checkpoint(tmp_path, {"epoch": 3, "noise": torch.Generator()})
    for state in ({"epoch": 0}, Progress(0)):
        with pytest.raises(CheckpointMismatchError, match="left over in the checkpoint: noise"):
            resume(tmp_path, state)
    resume(tmp_path, state := {"epoch": 0}, mapping={"noise": None})
    assert state == {"epoch": 3}
