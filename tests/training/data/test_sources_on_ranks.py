"""Each kind of source on 1, 2 and 3 real ranks, against one plain process."""

import json

import numpy as np
import pytest

import polyaccel as pa
from tests.processes import ROOT, launch
from tests.training.data import sources_script as script
from tests.training.data.test_sources import Noisy

# The first test waits for all six launches, each of which has a limit of its own.
pytestmark = [pytest.mark.integration, pytest.mark.timeout(3600)]

SIZES = (1, 2, 3)
OWN_ORDER = ("seeded", "weighted", "stateful", "stateful stream", "tf.data")
COMMON = (*OWN_ORDER, "shuffle", "buckets", "table", "table stream", "generator", "distributed")
PRESHARDED = ("own stream", "own rows", "own table")

each_size = pytest.mark.parametrize("size", SIZES)
each_source = pytest.mark.parametrize("name", COMMON + PRESHARDED)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By phase and world size. The ranks of a job all report the same."""
    folder, found = tmp_path_factory.mktemp("sources"), {}
    for phase in ("start", "resume"):
        for size in SIZES:
            job = launch(
                "polyaccel", size, script.__file__, phase, folder, check=False, timeout=500
            )
            paths = [folder / f"{phase}-{size}-{rank}.json" for rank in range(size)]
            assert all(path.exists() for path in paths), job.stderr[-8000:]
            assert (job.returncode == 0) == (phase == "resume"), job.stderr[-8000:]
            assert "outside PerRank" not in job.stderr
            first, *others = (json.loads(path.read_text()) for path in paths)
            assert all(other == first for other in others)
            found[phase, size] = first
    return found


def batches(report, epoch):
    return [ids for number, _, _, ids in report["steps"] if number == epoch]


@each_size
@each_source
def test_the_weights_are_one_processs_on_the_same_batches(reports, name, size):
    report, w = reports["start", size][name], script.START.astype(np.float64)
    for *_, ids in report["steps"]:
        x, y = script.X[ids], script.Y[ids]
        out = np.tanh(x @ w)
        w = w - script.RATE * x.T @ (2 * (out - y) * (1 - out**2)) / len(x)
    assert np.abs(w - script.START).max() > 0.05
    np.testing.assert_allclose(report["weights"], w, rtol=0, atol=1e-5)


@each_size
@each_source
def test_each_sample_counts_once_in_each_epoch(reports, name, size):
    report = reports["start", size][name]
    assert report["count"] == script.SIZE * script.EPOCHS
    for epoch in range(script.EPOCHS):
        own = batches(report, epoch)
        assert name == "weighted" or sorted(i for ids in own for i in ids) == list(range(19))
        flags = [(index, last) for number, index, last, _ in report["steps"] if number == epoch]
        assert flags == [(index, index == len(own) - 1) for index in range(len(own))]


@pytest.mark.parametrize("name", COMMON)
def test_the_global_batches_are_the_same_at_any_world_size(reports, name):
    one, two, three = (reports["start", size][name] for size in SIZES)
    assert one["steps"] == two["steps"] == three["steps"]
    assert name == "stateful stream" or batches(one, 0) != batches(one, 1)


@pytest.mark.parametrize("name", OWN_ORDER)
def test_the_batches_are_those_that_the_source_gives_alone(reports, name):
    if name == "tf.data":
        import tensorflow as tf

        tf.random.set_seed(None)  # An earlier test's seed would change the pipeline's order.
    plain = script.plain_sources()[name]()
    for epoch in range(script.EPOCHS):
        expected = [np.asarray(batch["id"]).tolist() for batch in plain]
        assert batches(reports["start", 3][name], epoch) == expected


def rest(report):
    return [step for step in report["steps"] if step[:2] >= [1, script.SAVED_AT]]


@each_size
@each_source
def test_a_killed_run_resumes_to_the_bit(reports, name, size):
    whole, resumed = reports["start", size][name], reports["resume", size][name]
    assert resumed["steps"] == rest(whole)
    assert resumed["weights"] == whole["weights"]


@each_size
@each_source
def test_another_world_size_resumes_or_is_refused(reports, name, size):
    resumed = reports["resume", size][f"{name}, resized"]
    if name in PRESHARDED:
        assert f"presharded for a world size of {size % 3 + 1}" in resumed
    else:
        whole = reports["start", size][name]
        assert resumed["steps"] == rest(whole)
        np.testing.assert_allclose(resumed["weights"], whole["weights"], rtol=0, atol=1e-5)


def test_bert_takes_a_last_batch_that_is_smaller_than_the_world(reports):
    assert reports["start", 3]["bert"] < 1e-5


SHARING = """
import json, random, sys, numpy as np, polyaccel as pa
pa.set_backend("torch", "cpu")
world = pa.init_distributed()
own = [range(2), range(2, 9)][world.data_rank]
noisy = lambda rows: np.array(rows) + random.random() / 2
report = []
for loader in (
    pa.Loader(list(range(9)), 4, shuffle=True, fill=True, collate_fn=noisy, workers=1),
    pa.Loader(lambda: own, 2, presharded=True),
):
    mean, parts, gathered = pa.Mean(), [], []
    for batch in loader:
        mean.update(batch.long(), int(loader.count > 0))
        parts.append([batch.tolist(), loader.weight])
        gathered += loader.gather(batch.long()).tolist()
        rows = batch.double().requires_grad_()
        (loader.gather(rows).sum() * loader.weight).backward()
        assert rows.grad.tolist() == [world.data_size * (loader.count > 0)] * len(rows)
    loader.load_state_dict(loader.state_dict())
    report.append([parts, sorted(gathered), mean.count(), mean.compute()])
open(f"{sys.argv[1]}/{world.rank}.json", "w").write(json.dumps(report))
"""


def test_ranks_that_split_a_layer_share_their_batches_and_count_once(tmp_path):
    (tmp_path / "script.py").write_text(SHARING)
    launch("polyaccel", 4, tmp_path / "script.py", tmp_path, env={"POLYACCEL_PARALLEL": "tensor=2"})
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    for one, other in zip(ranks[0], ranks[2], strict=True):
        assert one[1:] == other[1:] == [list(range(9)), 9, 4]
        assert {a + b for (_, a), (_, b) in zip(one[0], other[0], strict=True)} == {2}


OWN_STATE = """
import sys, polyaccel as pa
from tests.training.data.test_sources import Noisy
pa.set_backend("numpy")
pa.init_distributed()
for workers, sampler in ((0, None), (1, None), (0, range(11)), (2, range(11))):
    make = lambda: pa.Loader(Noisy(), 3, sampler=sampler, workers=workers, fill=True)
    loader, resumed, folder = make(), make(), f"{sys.argv[1]}/{workers}"
    steps = iter(loader)
    next(steps)
    pa.save_checkpoint(folder, {"loader": loader})
    rest = [batch.tolist() for batch in steps]
    pa.load_checkpoint(folder, into={"loader": resumed})
    assert [batch.tolist() for batch in resumed] == rest
"""


def test_each_rank_resumes_with_its_own_copy_of_a_datasets_state(tmp_path, fresh_selection):
    (tmp_path / "script.py").write_text(OWN_STATE)
    job = launch("polyaccel", 2, tmp_path / "script.py", tmp_path, env={"PYTHONPATH": ROOT})
    assert "outside PerRank" not in job.stderr
    pa.set_backend("numpy")
    alone = pa.Loader(Noisy(), 3, sampler=range(11))
    pa.load_checkpoint(tmp_path / "2", into={"loader": alone}, restore_rng=False)
    with pytest.raises(pa.errors.CheckpointMismatchError, match="number of ranks or workers"):
        list(alone)
    alone.set_epoch(alone.epoch + 1)
    assert (np.concatenate(list(alone)) // 100).tolist() == list(range(11))
