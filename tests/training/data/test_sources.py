"""Samplers, streams and torch's DataLoader in one process. test_sources_on_ranks.py has ranks."""

import itertools
import random
import tracemalloc
import weakref

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.training.data.schedule import MAX_TABLE, Schedule


@pytest.fixture(autouse=True)
def on_numpy(fresh_selection):
    pa.set_backend("numpy")


def epoch_of(loader):
    return [pa.to_numpy(batch).tolist() for batch in loader]


def shuffled():
    return iter(random.sample(range(11), 11) + np.random.rand(3).tolist())


class Counting:
    """Counts its own epochs."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(random.Random(self.epochs).sample(range(11), 11))

    def __len__(self):
        return 11


class ShufflesInPlace:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.batches = [[0, 1], [2], [3, 4, 5], [6, 7], [8, 9, 10]]

    def __iter__(self):
        self.rng.shuffle(self.batches)
        random.shuffle(self.batches)
        return iter(self.batches)

    def __len__(self):
        return 5


class Cursor:
    """Its state outlives an epoch."""

    def __init__(self):
        self.at, self.lap, self.read = 0, 0, []

    def __iter__(self):
        while self.at < 11:
            self.at += 1
            self.read.append(self.at - 1)
            yield 100 * self.lap + self.at - 1
        self.at, self.lap = 0, self.lap + 1

    def state_dict(self):
        return {"at": np.array(self.at), "lap": self.lap}

    def load_state_dict(self, state):
        self.at, self.lap = int(state["at"]), state["lap"]


class Bookmark:
    """Its state applies to the next iteration only, and is the end once an epoch is over."""

    start = at = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, 13):
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Lagging(Bookmark):
    """Its state is wrong by one sample."""

    def state_dict(self):
        return {"at": max(self.at - 1, 0) if self.at < 12 else 0}


class Noisy:
    """Has an index, and a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return 100 * index + int(self.rng.integers(100))

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


def torch_loader(**options):
    import torch

    options = {k: v(torch) if callable(v) else v for k, v in options.items()}
    return torch.utils.data.DataLoader(list(range(11)), **options)


def seeded(torch):
    return torch.Generator().manual_seed(3)


def weighted(torch):
    return torch.utils.data.WeightedRandomSampler(range(1, 12), 10, generator=seeded(torch))


MAKERS = {
    "function": lambda **o: pa.Loader(shuffled, 3, **o),
    "counting stream": lambda **o: pa.Loader(Counting(), 3, **o),
    "cursor": lambda **o: pa.Loader(Cursor(), 3, **o),
    "bookmark": lambda **o: pa.Loader(Bookmark(), 3, **o),
    "lagging": lambda **o: pa.Loader(Lagging(), 3, **o),
    "batches": lambda **o: pa.Loader(np.array_split(np.arange(11), 4), shuffle=True, **o),
    "counting sampler": lambda **o: pa.Loader(np.arange(11), 3, sampler=Counting(), **o),
    "in place": lambda **o: pa.Loader(list(range(11)), batch_sampler=ShufflesInPlace(), **o),
    "shuffle": lambda **o: pa.Loader(torch_loader(batch_size=3, shuffle=True), **o),
    "weighted": lambda **o: pa.Loader(torch_loader(batch_size=3, sampler=weighted), **o),
    "presharded": lambda **o: pa.Loader(Cursor(), 3, presharded=True, **o),
}


def run(loader, epochs=3):
    """Each step, with the script's own random numbers. An epoch's end counts as a step."""
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            drawn = random.random(), np.random.randn()
            yield batch.tolist(), loader.index, loader.is_last, loader.step, drawn
        yield "end"


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("name", MAKERS)
def test_a_resume_after_any_step_equals_the_unbroken_run(name, prefetch):
    pa.set_seed(0)
    loader, steps, saved = MAKERS[name](prefetch=prefetch), [], []
    for step in run(loader):
        steps.append(step)
        saved.append((loader.state_dict(), pa.get_rng_state()))
    batches = [step for step in steps if step != "end"]
    assert [last for _, _, last, _, _ in batches] == [
        after == "end" for step, after in itertools.pairwise(steps) if step != "end"
    ]
    for done, (state, rng) in enumerate(saved, 1):
        resumed = MAKERS[name](prefetch=prefetch, seed=9)
        resumed.load_state_dict(state)
        pa.set_rng_state(rng)
        assert list(run(resumed)) == steps[done:]


@pytest.mark.parametrize("name", MAKERS)
def test_a_position_goes_through_a_checkpoint_into_a_new_loader(name, tmp_path):
    loader = MAKERS[name]()
    steps = run(loader)
    list(itertools.islice(steps, 8))
    pa.save_checkpoint(tmp_path, {"loader": loader}, step=1)
    expected = list(steps)
    resumed = MAKERS[name]()
    pa.load_checkpoint(tmp_path, into={"loader": resumed})
    assert list(run(resumed)) == expected


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.integration)])
def test_a_dataset_with_an_index_resumes_with_its_own_state(workers, tmp_path):
    loader, steps = pa.Loader(Noisy(), 3, workers=workers), []
    for step in run(loader, 2):
        steps.append(step)
        pa.save_checkpoint(tmp_path / str(len(steps)), {"loader": loader})
    assert steps[0][0] != steps[5][0]
    for done in (1, 3, 5, 7):
        for resumed in (pa.Loader(Noisy(), 3, workers=workers), loader):
            pa.load_checkpoint(tmp_path / str(done), into={"loader": resumed})
            assert list(run(resumed, 2)) == steps[done:]


def test_a_position_without_the_datasets_state_loads(tmp_path):
    pa.save_checkpoint(tmp_path, {"loader": pa.Loader(list(range(11)), 3)})
    loader = pa.Loader(Noisy(), 3)
    list(loader)
    pa.load_checkpoint(tmp_path, into={"loader": loader})
    assert loader.epoch == 0


def test_a_streams_own_state_spares_reading_it_again():
    loader, stream = pa.Loader(Cursor(), 3), Cursor()
    list(itertools.islice(loader, 2))
    resumed = pa.Loader(stream, 3)
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(resumed) == [[6, 7, 8], [9, 10]]
    assert stream.read == [6, 7, 8, 9, 10]


@pytest.mark.parametrize("kind", ["stream", "sampler"])
def test_an_order_that_cannot_be_repeated_is_refused_with_a_way_out(kind):
    def make(first):
        order = range(first, 20)
        stream = pa.Loader(lambda: order, 3)
        return stream if kind == "stream" else pa.Loader(np.arange(20), 3, sampler=order)

    before, after = make(0), make(1)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    with pytest.raises(errors.CheckpointMismatchError, match=f"the {kind} now gives other"):
        list(after)
    after.set_epoch(after.epoch + 1)
    assert epoch_of(after)[0] == [1, 2, 3]


def test_a_position_of_another_kind_or_batch_size_is_refused():
    loader = pa.Loader(shuffled, 3)
    next(iter(loader))
    for other, text in ((pa.Loader(shuffled, 4), "batch_size=3"), (pa.Loader([1], 3), "a stream")):
        with pytest.raises(errors.CheckpointMismatchError, match=text):
            other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_generator_goes_on_where_a_loop_left_it_and_says_when_it_is_used_up(prefetch):
    loader, resumed = (pa.Loader((i for i in range(9)), 2, prefetch=prefetch) for _ in range(2))
    assert [next(iter(loader)).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(loader) == epoch_of(resumed) == [[4, 5], [6, 7], [8]]
    with pytest.raises(errors.InvalidValueError, match="used it up"):
        list(loader)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 4, "shuffle": True, "generator": seeded},
        {"batch_size": 3, "sampler": weighted, "collate_fn": lambda torch: np.sort},
        {"batch_sampler": [[3, 1], [2], [0, 5, 7]]},
        {
            "batch_size": None,
            "sampler": [slice(0, 3), slice(5, 6)],
            "collate_fn": lambda _: np.array,
        },
    ],
)
def test_a_dataloader_gives_what_it_gives_alone(options):
    plain, loader = torch_loader(**options), pa.Loader(torch_loader(**options))
    assert len(loader) == len(plain)
    assert [epoch_of(loader) for _ in range(3)] == [epoch_of(plain) for _ in range(3)]


def test_a_dataloader_takes_no_second_batch_size():
    with pytest.raises(errors.InvalidValueError, match="no batch_size with a DataLoader"):
        pa.Loader(torch_loader(), 4)


@pytest.mark.parametrize("first", [None, 5])
def test_a_distributed_sampler_gets_the_scripts_epoch_or_else_the_loaders(first, as_rank):
    def sampler(torch):
        return torch.utils.data.DistributedSampler(range(11), 3, 1)

    as_rank(1, 3)
    plain, own = (torch_loader(batch_size=2, sampler=sampler) for _ in range(2))
    loader = pa.Loader(own)
    for epoch in range(3):
        plain.sampler.set_epoch(epoch + (first or 0))
        if first:
            own.sampler.set_epoch(epoch + first)
        assert epoch_of(loader) == epoch_of(plain)


def test_a_distributed_samplers_repeats_are_dropped_or_else_refused(as_rank):
    from torch.utils.data import BatchSampler, DistributedSampler

    as_rank(2, 3)
    sampler = DistributedSampler(range(11), 3, 2, shuffle=False)
    assert list(sampler) == [2, 5, 8, 0]
    assert epoch_of(pa.Loader(np.arange(11), 2, sampler=sampler)) == [[2, 5], [8]]
    batches = BatchSampler(sampler, 2, False)
    assert epoch_of(pa.Loader(np.arange(11), batch_sampler=batches)) == [[2, 5], [8]]

    class Own(DistributedSampler):
        def __iter__(self):
            return super().__iter__()

    own = Own(range(11), 3, 2)
    with pytest.raises(errors.InvalidValueError, match="deals out 12 samples of 11"):
        pa.Loader(np.arange(11), 2, sampler=own)
    assert len(pa.Loader(np.arange(11), 2, sampler=own, presharded=True)) == 2


@pytest.mark.parametrize("drawn", [0, 1])
def test_a_stream_leaves_numpys_next_normal_variate_as_it_was(drawn):
    np.random.seed(4)
    np.random.randn(drawn)
    list(pa.Loader(lambda: np.random.randn(5), 2))
    assert np.random.randn() == np.random.RandomState(4).randn(2)[drawn]


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.integration)])
def test_a_streams_collate_fn_draws_new_numbers_that_a_resumed_run_repeats(batch_size, workers):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(8))

    def mask(_):
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    def make():
        stream = Stream()
        return pa.Loader(
            torch.utils.data.DataLoader(stream, batch_size, collate_fn=mask, num_workers=workers)
        )

    whole, broken, resumed = make(), make(), make()
    first, second = epoch_of(whole), epoch_of(whole)
    assert len(np.unique([first, second])) == np.size([first, second])
    list(itertools.islice(broken, 2))
    resumed.load_state_dict(broken.state_dict())
    random.random(), np.random.rand(), torch.rand(())
    assert epoch_of(resumed) == first[2:]


def test_a_large_dataloaders_shuffle_needs_no_table(monkeypatch):
    from torch.utils.data import DataLoader

    monkeypatch.delattr(Schedule, "order")
    first = next(iter(pa.Loader(DataLoader(range(10**7), 100, shuffle=True))))
    assert first.mean() > 10**6


@pytest.mark.parametrize("name", ["function", "shuffle", "in place"])
def test_a_seeded_order_neither_follows_nor_moves_the_scripts_generators(name):
    epochs = []
    for seed in (1, 2):
        pa.set_seed(seed)
        loader = MAKERS[name](seed=0)
        epochs.append([epoch_of(loader), epoch_of(loader)])
        assert random.random() == random.Random(seed).random()
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert epochs[0] == epochs[1]
    assert epochs[0][0] != epochs[0][1]


def test_batches_that_are_already_made_are_split_and_padded(as_rank):
    def batches():
        buffer = np.zeros(5, int)
        for first, rows in ((0, 5), (5, 1)):
            buffer[:] = range(first, first + 5)
            yield {"x": buffer[:rows], "name": list("abcde"[:rows]), "task": "t"}

    def seen(**options):
        loader = pa.Loader(batches, **options)
        parts = ((item[0] if loader.pad else item, loader.count) for item in loader)
        return [(b["x"].tolist(), "".join(b["name"]), b["task"], n) for b, n in list(parts)]

    assert seen() == [([0, 1, 2, 3, 4], "abcde", "t", 5), ([5], "a", "t", 1)]
    as_rank(1, 2)
    assert seen() == [([3, 4], "de", "t", 2), ([5], "a", "t", 0)]
    assert seen(fill=False)[1] == ([], "", "t", 0)
    assert seen(pad=True) == [([3, 4, 3], "ded", "t", 2), ([5, 5, 5], "aaa", "t", 0)]
    with pytest.raises(errors.InvalidValueError, match="x has 2, y has 3"):
        list(pa.Loader([{"x": np.ones(2), "y": np.ones(3)}]))


def test_padding_rounds_to_the_devices_of_a_mesh(as_rank):
    as_rank(0, 2, 4)
    assert [mask.tolist() for _, mask in pa.Loader(np.arange(11), 10, pad=True)] == [
        [True] * 5 + [False] * 3,
        [True] + [False] * 7,
    ]


@pytest.mark.parametrize(("options", "part"), [({}, [4]), ({"fill": False}, [])])
def test_a_rank_with_no_sample_gets_a_filler_unless_told_not_to(as_rank, options, part):
    as_rank(1, 2)
    loader = pa.Loader(np.arange(5), 4, **options)
    assert (epoch_of(loader)[-1], loader.count, loader.weight) == (part, 0, 0)


@pytest.mark.parametrize(
    ("collate", "shape"),
    [(np.stack, (0, 1, 3)), (lambda x: np.stack(x, 1), (1, 0, 3)), (np.hstack, (1, 0))],
)
def test_an_empty_part_is_empty_on_the_axis_of_its_samples(as_rank, collate, shape):
    as_rank(1, 2)
    for data in ([np.ones((1, 3))], iter([np.ones((1, 3))])):
        assert next(iter(pa.Loader(data, 2, collate_fn=collate, fill=False))).shape == shape
    with pytest.raises(errors.InvalidValueError, match="fill=True"):
        list(pa.Loader([1], 2, collate_fn=lambda rows: object(), fill=False))


def test_gather_drops_padding_and_refuses_what_has_no_rows(framework):
    loader = pa.Loader(np.arange(5), 4, pad=True)
    for x, _ in loader:
        got = loader.gather({"x": x, "text": list("abcd"), "none": None})
    assert (pa.to_numpy(got["x"]).tolist(), got["text"], got["none"]) == ([4], ["a"], None)
    with pytest.raises(errors.InvalidValueError, match="use Mean"):
        loader.gather({"loss": 1.0})
    with pytest.raises(errors.InvalidValueError, match="which rows"):
        loader.gather(np.ones(3))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_billion_samples_need_no_table(shuffle):
    tracemalloc.start()
    loader, resumed = (pa.Loader(range(10**9), 500, shuffle=shuffle) for _ in range(2))
    steps = iter(loader)
    first = next(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    assert len(set(first)) == 500 and (first.mean() > 4e8) == shuffle
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == next(steps).tolist()


@pytest.mark.parametrize("size", [1, 2, 5, 1000, 70_001])
def test_the_computed_order_is_a_permutation_that_differs_by_epoch(size):
    schedule = Schedule(size, 999, True, 0, False, computed=True)
    first, second = (np.concatenate([b[0] for b in schedule.batches(e, 0)]) for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    if size >= 1000:
        assert np.abs(np.corrcoef([first, second, np.arange(size)]) - np.eye(3)).max() < 0.1


def test_the_computed_order_never_changes_between_releases():
    assert next(iter(pa.Loader(range(10**9), 3, shuffle=True))).tolist() == [
        692305197,
        217923638,
        415677249,
    ]


def test_a_large_run_that_shuffled_by_table_goes_on_by_table(monkeypatch):
    monkeypatch.setattr(Schedule, "order", lambda self, epoch: np.arange(100, 200))
    loader = pa.Loader(range(MAX_TABLE + 1), 2, shuffle=True)
    loader.load_state_dict(loader.state_dict() | {"position": 4, "shuffle": True})
    assert next(iter(loader)).tolist() == [104, 105]
    assert loader.state_dict()["shuffle"] is True


def test_a_stream_lets_go_of_a_batchs_samples_before_it_reads_the_next():
    alive, counts = weakref.WeakValueDictionary(), []

    def samples():
        for number in range(12):
            alive[number] = sample = np.full(2, number)
            counts.append(len(alive))
            yield sample

    assert len(epoch_of(pa.Loader(samples, 4))) == 3
    assert max(counts) <= 5


def test_an_iterator_that_fails_while_it_is_read_ahead_loses_no_whole_batch():
    loader = pa.Loader(map(int, ["0", "1", "bad", "2", "3"]), 2)
    with pytest.raises(ValueError, match="bad"):
        epoch_of(loader)
    assert epoch_of(loader) == [[0, 1], [2, 3]]
