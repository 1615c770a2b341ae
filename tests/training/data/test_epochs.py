"""What a peek, a break and zip do to a Loader's epochs, and where its orders come from."""

import itertools
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from tests.training.data.test_sources import MAKERS, Noisy, epoch_of

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    pa.set_backend("numpy")


def shuffled(size=12, **options):
    return pa.Loader(np.arange(size), 3, shuffle=True, **options)


def run(loader, peeks=0):
    for _ in range(peeks):
        next(iter(loader))[:] = -1
    while loader.epoch < 2:
        for batch in loader:
            yield batch.tolist(), loader.epoch, loader.step


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("name", MAKERS)
def test_peeks_cost_no_batch_in_a_new_run_or_a_resumed_one(name, prefetch):
    def make():
        return MAKERS[name](prefetch=prefetch)

    loader = make()
    steps, states = zip(*((step, loader.state_dict()) for step in run(loader, 2)), strict=True)
    plain = list(run(make()))
    assert [step[1:] for step in steps] == [step[1:] for step in plain]
    # As under a DataLoader, a stream or sampler that changes with each pass has seen the peeks.
    assert list(steps) == plain or name in ("counting stream", "counting sampler", "in place")
    for done, is_before in itertools.product((1, 2, len(steps) - 2), (False, True)):
        resumed = make()
        for _ in range(2 * is_before):
            next(iter(resumed))
        resumed.load_state_dict(states[done - 1])
        assert tuple(run(resumed, 0 if is_before else 2)) == steps[done:]


def test_a_peek_may_keep_its_iterator_or_be_inside_the_loop():
    expected, loader = list(run(shuffled())), shuffled()
    kept = iter(loader)
    next(kept)
    steps = []
    for step in run(loader):
        next(iter(loader))
        steps.append(step)
    assert steps == expected


def test_a_script_that_only_ever_peeks_gets_new_batches_and_comes_to_an_end():
    loader, seen = shuffled(300), set()
    while loader.epoch < 5:
        seen.add(str(next(iter(loader))))
    assert len(seen) >= 5


def test_a_break_loses_no_epoch_and_breaks_in_a_row_are_epochs():
    loader = shuffled()
    first = list(itertools.islice(loader, 2))
    steps = list(run(loader))
    assert len(steps) == 8 and steps[0][0] != first[0].tolist()

    loader, reference = shuffled(), shuffled()
    for _ in range(4):
        assert epoch_of(itertools.islice(loader, 2)) == epoch_of(reference)[:2]
    resumed = shuffled()
    resumed.load_state_dict(loader.state_dict())
    assert loader.epoch == 2
    list(resumed)
    assert epoch_of(resumed) == epoch_of(reference)


@pytest.mark.parametrize("sizes", [(6, 6), (6, 12), (12, 6), (3, 3)])
def test_zip_resumes_from_any_step_and_from_between_epochs(sizes, tmp_path):
    def steps(a, b):
        while a.epoch < 3:
            for x, y in zip(a, b, strict=False):
                yield x.tolist(), y.tolist()
            yield "end"

    def make():
        return [shuffled(size, seed=seed) for seed, size in enumerate(sizes)]

    pair = make()
    whole = [(step, [one.state_dict() for one in pair]) for step in steps(*pair)]
    assert [one.epoch for one in pair] == [3, 3] and len(whole) == 3 * (min(sizes) // 3 + 1)
    for done, (_, states) in enumerate(whole, 1):
        pair = make()
        for one, state in zip(pair, states, strict=True):
            one.load_state_dict(state)
        assert list(steps(*pair)) == [step for step, _ in whole[done:]]


def test_a_loader_zipped_with_itself_gives_two_orders():
    loader = shuffled()
    one, other = map(epoch_of, zip(*zip(loader, loader, strict=False), strict=True))
    assert one != other and loader.epoch == 1


@pytest.mark.parametrize("name", ["function", "shuffle", "in place"])
@pytest.mark.parametrize("seed_first", [True, False])
def test_each_loader_takes_a_new_order_from_set_seed(name, seed_first):
    def orders(seed):
        pa.set_seed(seed if seed_first else 9)
        loaders = [MAKERS[name]() for _ in range(3)]
        if not seed_first:
            pa.set_seed(seed)
        loaders.append(MAKERS[name]())
        return [str([epoch_of(loader), epoch_of(loader)]) for loader in loaders]

    assert orders(1) == orders(1)
    assert len({*orders(0), *orders(1), *orders(2)}) == 12


def test_a_loader_that_is_used_again_follows_each_seed_of_a_sweep():
    loader, orders = shuffled(), []
    next(iter(loader))
    for seed in (1, 2, 1):
        pa.set_seed(seed)
        loader.set_epoch(0)
        orders.append(epoch_of(loader))
    assert orders[0] == orders[2] != orders[1]


def test_a_peek_costs_no_draws_of_a_datasets_augmentation():
    def augment(samples):
        return np.add(samples, random.random() + np.random.randn())

    def epochs(peeks):
        pa.set_seed(1)
        loader = pa.Loader(list(range(6)), 2, collate_fn=augment)
        return list(run(loader, peeks)), random.random()

    assert epochs(0) == epochs(1) == epochs(2)


def test_a_peek_at_an_epoch_that_was_saved_at_its_end_says_so():
    loader, resumed = shuffled(), shuffled()
    resumed.load_state_dict([loader.state_dict() for _ in loader][-1])
    with pytest.raises(StopIteration, match="before you resume"):
        next(iter(resumed))


def test_loaders_made_for_each_epoch_go_on_after_a_resume():
    pa.set_seed(1)
    epoch_of(shuffled())
    state = pa.get_rng_state()
    expected = epoch_of(shuffled())
    pa.set_seed(1)
    pa.set_rng_state(state)
    pa.Loader(np.arange(3), 1), shuffled(shard=False)  # One rank alone may make these.
    assert epoch_of(shuffled()) == expected


def test_a_pickled_loader_goes_on_as_the_original_does(as_rank):
    as_rank(0, 2)
    pa.set_seed(1)
    loader = shuffled()
    for _ in range(2):
        assert epoch_of(pickle.loads(pickle.dumps(loader))) == epoch_of(loader)


def test_a_loader_in_another_thread_leaves_the_scripts_generators_alone():
    def stream():
        for index in range(6):
            seen.append(random.getstate() == before)
            yield index

    pa.set_seed(0)
    seen, before = [], random.getstate()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, pa.Loader(stream, 2)).result()
    assert seen == [True] * 6


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_stream_with_other_values_resumes_only_if_labels_show_the_same_samples(has_labels):
    def stream():
        rng = np.random.default_rng()
        return ((rng.random(8), index * has_labels) for index in range(8))

    before, after = pa.Loader(stream, 4), pa.Loader(stream, 4)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    if has_labels:
        assert [labels.tolist() for _, labels in after] == [[4, 5, 6, 7]]
    else:
        with pytest.raises(errors.CheckpointMismatchError, match="fixed seed"):
            list(after)


@pytest.mark.parametrize("release", ["a51b17b", "76bfe84"])
def test_a_releases_checkpoint_goes_on_with_the_samples_that_the_release_read(release):
    """Each was saved two batches into an epoch. The JSON has what that run went on to read."""
    expected = json.loads((STORED / f"{release}.json").read_text())
    makers = MAKERS | {
        "arrays": lambda: shuffled(11),
        "large": lambda: pa.Loader(range(2**20 + 1), 3, shuffle=True),
        "own state": lambda: pa.Loader(Noisy(), 3),
    }
    pa.set_seed(5)
    loaders = {name: makers[name]() for name in expected}
    pa.load_checkpoint(STORED / release, into=loaders)
    for name, epochs in expected.items():
        limit = 5 if name == "large" else None
        assert [epoch_of(itertools.islice(loaders[name], limit)) for _ in epochs] == epochs, name
