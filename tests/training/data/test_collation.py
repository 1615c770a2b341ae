"""The count of a batch whose collate_fn may have left out samples."""

import numpy as np
import pytest

import polyaccel as pa


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    pa.set_backend("numpy")


def without_none(rows):
    return np.stack([row for row in rows if row is not None])


def positive(rows):
    return {"name": "task", "x": np.stack([row for row in rows if row > 0])}


def counts(samples, collate, is_stream=False, **options):
    loader = pa.Loader(iter(samples) if is_stream else samples, 4, collate_fn=collate, **options)
    return [loader.count for _ in loader]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("collate", "bad"), [(without_none, None), (positive, 0)])
def test_samples_that_are_left_out_do_not_count(collate, bad, is_stream):
    samples = [bad, 1, bad, 1, 1, 1, 1, 1, 1, bad]
    assert counts(samples, collate, is_stream) == [2, 4, 1]
    assert counts(samples, collate, is_stream, pad=True) == [2, 4, 1]


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: np.stack(rows, 1),
        lambda rows: np.concatenate(rows)[None],
        lambda rows: np.stack(rows + rows),
        lambda rows: {"edges": np.ones((2, 5 * len(rows))), "nodes": np.concatenate(rows)},
        lambda rows: tuple(rows),
    ],
    ids=["time first", "packed", "two views", "graph", "unstacked"],
)
def test_a_batch_without_a_row_for_each_sample_counts_them_all(collate):
    assert counts([np.ones(2)] * 7, collate) == [4, 3]


def test_time_first_batches_are_collated_again_only_once():
    calls = []
    counts([np.ones(2)] * 16, lambda rows: calls.append(rows) or np.stack(rows, 1))
    assert len(calls) == 4 + 4


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_rank_whose_samples_are_all_unreadable_gets_a_filler(as_rank, is_stream):
    as_rank(1, 2)
    assert counts([None, 1, None, None], without_none, is_stream) == [0]
