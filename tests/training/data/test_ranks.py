"""Real ranks against one process. Each framework and world size is launched once."""

import json

import numpy as np
import pytest

import polyaccel as pa
from tests.processes import ROOT, launch
from tests.training.data import ranks_script as script

FRAMEWORKS = ("torch", "jax", "tensorflow", "numpy")
SLOWEST = [("tensorflow", 3), ("torch", 2)]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    done = {}

    def reports(framework, size):
        if (framework, size) not in done:
            folder = tmp_path_factory.mktemp(framework)
            launch("polyaccel", size, script.__file__, framework, folder, env={"PYTHONPATH": ROOT})
            paths = [folder / f"{rank}.json" for rank in range(size)]
            done[framework, size] = [json.loads(path.read_text()) for path in paths]
        return done[framework, size]

    return reports


def _job(*job):
    return pytest.param(job, marks=[pytest.mark.integration] if job in SLOWEST else [])


@pytest.fixture(params=[_job(f, n) for f in FRAMEWORKS for n in (2, 3)], ids="{0[0]}-{0[1]}".format)
def ranks(request, launched):
    return launched(*request.param)


@pytest.fixture
def one_process():
    """The weights and the mean loss of plain float64 gradient descent on the global batches."""
    pa.set_backend("numpy")
    w, losses = script.START.astype(np.float64), []
    for loader in script.loaders():
        for x, y in loader:
            out = np.tanh(x @ w)
            losses += list((out - y) ** 2)
            w = w - script.RATE * x.T @ (2 * (out - y) * (1 - out**2)) / len(x)
    assert np.abs(w - script.START).max() > 0.05
    return w, np.mean(losses)


def joined(parts_by_rank):
    return [[i for part in step for i in part] for step in zip(*parts_by_rank, strict=True)]


def test_every_rank_reaches_the_parameters_and_the_loss_of_one_process(ranks, one_process):
    weights, loss = one_process
    for report in ranks:
        np.testing.assert_allclose(report["weights"], weights, rtol=0, atol=1e-5)
        assert report["loss"] == pytest.approx(loss, abs=1e-5)


def test_ten_samples_count_ten(ranks):
    for report in ranks:
        assert report["means"] == [[10, 28.5, 28.5]] * 4
        assert report["gathered"] == [i**2 for i in range(10)]
    assert sorted(name for report in ranks for name in report["names"]) == list("0123456789")


def test_streams_of_any_lengths_are_gathered_without_fillers_or_padding(ranks):
    for report in ranks:
        for values, names in report["streams"]:
            assert sorted(values) == list(range(41))
            assert list(map(int, names)) == values


def test_a_position_resumes_alike_at_any_world_size(ranks):
    pa.set_backend("numpy")
    alone = pa.Loader(np.arange(19), 7, shuffle=True)
    list(alone)
    steps = [(batch.tolist(), alone.state_dict()) for batch in alone]
    assert steps[0][1] == script.SAVED
    parts = [[rows for rows, _ in report["resumed"]] for report in ranks]
    assert joined(parts) == [rows for rows, _ in steps[1:]]
    for report in ranks:
        assert [state for _, state in report["resumed"]] == [state for _, state in steps[1:]]


def test_unwrap_gives_the_ranks_own_model(ranks):
    assert all(report["unwrapped"] for report in ranks)


def test_misuse_is_refused_on_every_rank_with_the_way_out(ranks):
    for report in ranks:
        for expected, message in report["refusals"].items():
            assert expected in str(message)


def test_no_sync_keeps_gradients_local_until_the_last_backward(launched):
    assert [report["accumulated"] for report in launched("torch", 3)] == [[0, 2], [1, 2], [2, 2]]


def test_no_sync_holds_back_fsdp2s_reduction(launched):
    assert [report["accumulated_sharded"] for report in launched("torch", 3)] == [[None, 2]] * 3


def test_a_device_without_an_engine_averages_through_the_host(launched, one_process):
    for rank, report in enumerate(launched("torch", 3)):
        hosted = report["through_host"]
        np.testing.assert_allclose(hosted["weights"], one_process[0], rtol=0, atol=1e-5)
        assert hosted["accumulated"] == [rank, 2]
        assert report["branches"] == [*[pytest.approx(1 / 3)] * 3, None]


def test_workers_read_each_ranks_part_even_an_empty_one(launched):
    parts = [report["with_workers"] for report in launched("torch", 3)]
    assert joined(parts) == [list(range(19))[start : start + 6] for start in range(0, 19, 6)]


def test_an_empty_part_keeps_its_batch_axis(launched):
    assert [report["time_major"] for report in launched("torch", 3)] == [[5, 1], [5, 0], [5, 0]]


def test_jax_arrays_that_span_the_ranks_count_once_in_a_mean(launched, one_process):
    for report in launched("jax", 3):
        for value, count in report["global_means"]:
            assert (value, count) == (pytest.approx(one_process[1], abs=1e-5), 38)


@pytest.mark.parametrize("name", ["torch", "tensorflow"])
def test_a_users_own_pipeline_sharded_as_documented_is_the_same_at_any_size(launched, name):
    two, three = (joined([r["own_pipeline"] for r in launched(name, n)]) for n in (2, 3))
    assert [sorted(batch) for batch in two] == [sorted(batch) for batch in three]
    assert sorted(i for batch in three for i in batch) == list(range(19))


def test_tensorflows_tape_follows_a_gather(launched):
    sums = script.X[:6, 0].sum(), script.X[6, 0]
    for report in launched("tensorflow", 2):
        assert report["gathered_gradients"] == pytest.approx(np.repeat(sums, 2) ** 2 * 2, rel=1e-4)
