import math
from types import SimpleNamespace

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.training.data import mean as means


@pytest.fixture(params=["host", "accelerator"])
def place(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(means, "row_of", lambda tensor: SimpleNamespace(is_host=False))
    return request.param


def test_the_mean_is_numpys_weighted_average_and_can_be_read_twice(framework, place):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(70, 3, 2)).astype(np.float32)
    weights = rng.integers(0, 4, size=(70, 3)).astype(np.int32)
    mean = pa.Mean()
    for value, weight in zip(values, weights, strict=True):
        mean.update(*pa.to_device((value, weight)))
    spread = np.broadcast_to(weights[..., None], values.shape)
    expected = np.average(values.astype(np.float64), weights=spread)
    assert mean.compute() == mean.compute() == pytest.approx(expected, rel=1e-12)
    assert mean.count() == spread.sum()
    mean.reset()
    assert math.isnan(mean.compute())


def test_what_weighs_nothing_is_ignored_but_a_nan_that_counts_shows(framework, place):
    mean = pa.Mean()
    mean.update(pa.to_device(np.array(np.nan, np.float32)), 0)
    mean.update(*pa.to_device((np.array([np.inf, 4.0]), np.array([False, True]))))
    mean.update(pa.to_device(np.zeros(0, bool)))
    mean.update(1, weight=2)
    assert (mean.compute(), mean.count()) == (2.0, 3)
    mean.update(math.nan)
    assert math.isnan(mean.compute())


def test_half_precision_values_are_summed_in_float64(trainer):
    mean = pa.Mean()
    mean.update(pa.to_device(np.full(5000, 96.0), dtype="bfloat16"))
    mean.update(pa.to_device(np.full(5000, 32.0), dtype="float16"))
    assert mean.compute() == 64


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_loss_may_carry_a_graph_and_change_afterwards(place, shape):
    import torch

    loss = torch.ones(shape, requires_grad=True) * 3
    mean = pa.Mean()
    mean.update(loss)
    loss /= 100
    assert mean.compute() == 3


def test_values_on_an_accelerator_are_read_in_groups(monkeypatch):
    monkeypatch.setattr(means, "row_of", lambda tensor: SimpleNamespace(is_host=False))
    reads, read = [], means._read
    monkeypatch.setattr(means, "_read", lambda value: reads.append(value) or read(value))
    mean = pa.Mean()
    for _ in range(means.MAX_PENDING - 1):
        mean.update(np.ones(1))
    assert not reads
    mean.update(np.ones(1))
    assert len(reads) == means.MAX_PENDING


def test_a_saved_mean_goes_on(tmp_path):
    pa.set_backend("numpy")
    before, after = pa.Mean(), pa.Mean()
    before.update(1.0, 3)
    pa.save_checkpoint(tmp_path / "mean", {"mean": before})
    after.update(100.0)
    pa.load_checkpoint(tmp_path / "mean", into={"mean": after})
    after.update(5.0)
    assert after.compute() == 2


@pytest.mark.parametrize(
    ("value", "weight", "text"),
    [
        ("3", None, "number or an array"),
        (np.array([1j]), None, "real numbers"),
        (np.ones((2, 3)), np.ones(3), "do not fit"),
        (1.0, -1, "0 or more"),
        (np.ones(2), np.array([1, np.nan]), "0 or more"),
    ],
)
def test_bad_input_is_named_and_adds_nothing(value, weight, text):
    mean = pa.Mean()
    with pytest.raises(pa.PolyaccelError, match=text):
        mean.update(value, weight)
    assert mean.count() == 0


def test_updating_inside_jit_says_what_to_do():
    import jax

    with pytest.raises(errors.UnsupportedError, match="outside it"):
        jax.jit(pa.Mean().update)(1.0)
