"""Two ranks: the noise that each draws after a resume, beside that of the unbroken run."""

import itertools
from unittest import mock

import torch
from cases import run

import polyaccel
from polyaccel.checkpoint.state import randomness

polyaccel.set_backend("torch", "cpu")
RANK = polyaccel.init_distributed().rank
current_state = randomness.current_state


def released_state():
    """As the releases saved it: with no record of what the ranks have derived from it."""
    return {key: value for key, value in current_state().items() if key != "derived"}


def start(path=None, *, resume_first=False, per_rank=False):
    polyaccel.set_seed(0)
    state = {"model": torch.nn.Linear(2, 1)}
    polyaccel.set_seed(1, per_rank=per_rank)
    if path and resume_first:
        assert polyaccel.resume(path, state)
    state["model"] = polyaccel.parallelize(state["model"])
    if path and not resume_first:
        assert polyaccel.resume(path, state)
    return state


def step(state):
    state["model"](torch.ones(1, 2)).sum().backward()
    return torch.rand(()).item()


def draws(path):
    """For each kind of checkpoint: the unbroken run's draw, and those of two resumed ones."""
    results = {}
    for alone, released, per_rank in itertools.product((False, True), repeat=3):
        state = start(per_rank=per_rank)
        step(state)
        name = f"{'one rank' if alone else 'two ranks'}, {released=}, {per_rank=}"
        folder = path / str(len(results))
        with mock.patch.object(
            randomness, "current_state", released_state if released else current_state
        ):
            if not (alone and RANK):
                polyaccel.save_checkpoint(folder, state, alone=alone)
        results[name] = [step(state)]
        for first in (False, True):
            results[name].append(step(start(folder, resume_first=first, per_rank=per_rank)))
    return results


run(draws)
