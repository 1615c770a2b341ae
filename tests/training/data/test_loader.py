import math
import random
import weakref
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyaccel as pa
from polyaccel import errors
from polyaccel.registry.dispatch import framework_of
from polyaccel.training.data.schedule import Schedule, Share

Pair = namedtuple("Pair", "x y")


def epoch_of(loader):
    return [pa.to_numpy(batch).tolist() for batch in loader]


@pytest.fixture
def on_numpy():
    pa.set_backend("numpy")


@pytest.fixture
def torch():
    pa.set_backend("torch", "cpu")
    return pytest.importorskip("torch")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 7), *[st.booleans()] * 3)
def test_the_parts_of_all_ranks_make_up_the_global_batches(
    size, batch, ranks, shuffle, drop_last, pad
):
    schedule = Schedule(size, batch, shuffle, 5, drop_last)
    order = schedule.order(3).tolist() if shuffle else list(range(size))
    assert sorted(order) == list(range(size))
    expected = [order[start : start + batch] for start in range(0, size, batch)]
    if drop_last:
        expected = [rows for rows in expected if len(rows) == batch]
    steps = [
        [Share(rank, ranks, pad=pad).choose(rows, batch) for rank in range(ranks)]
        for rows, *_ in schedule.batches(3, 0)
    ]
    assert [[i for rows, n in step for i in rows[:n]] for step in steps] == expected
    for step in steps:
        counts = [count for _, count in step]
        assert max(counts) - min(counts) <= 1
        lengths = [len(rows) for rows, _ in step]
        assert lengths == ([math.ceil(batch / ranks)] * ranks if pad else counts)


def test_the_shuffled_order_never_changes_between_releases():
    # A checkpoint holds the seed and not the order.
    assert Schedule(8, 1, True, 0, False).order(1).tolist() == [6, 3, 4, 7, 2, 0, 1, 5]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("source", ["numpy", "native", "strided"])
def test_batches_are_what_to_device_makes_of_the_rows(framework, source, prefetch):
    x = np.arange(40, dtype=np.float32).reshape(10, 4)
    y = np.arange(10)
    if source == "strided":
        x, y = x[::-1, ::2], y.astype(np.float64)
    data = {"pair": Pair(x, y), "flag": y > 4}
    loader = pa.Loader(pa.to_device(data) if source == "native" else data, 4, prefetch=prefetch)
    batches = list(loader)
    assert len(batches) == len(loader) == 3
    for start, batch in zip((0, 4, 8), batches, strict=True):
        assert type(batch["pair"]) is Pair
        for got, whole in zip((*batch["pair"], batch["flag"]), (x, y, y > 4), strict=True):
            expected = pa.to_device(whole[start : start + 4])
            assert framework_of(got).name == framework
            assert got.dtype == expected.dtype
            np.testing.assert_array_equal(pa.to_numpy(got), pa.to_numpy(expected))


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
@pytest.mark.parametrize("prefetch", [0, 1])
def test_batches_and_masks_land_on_the_selected_device(name, prefetch):
    pa.set_backend(name, "cpu:1")
    (x,), mask = next(iter(pa.Loader((np.ones(3),), 4, pad=True, prefetch=prefetch)))
    tensors = framework_of(x).tensors
    assert tensors.device_of(x) == tensors.device_of(mask) == ("cpu", 1)


def test_changing_a_batch_leaves_the_data_and_later_masks_alone(torch):
    x = np.ones((6, 2), np.float32)
    for batch, mask in pa.Loader(x, 2, pad=True):
        assert mask.all()
        batch.zero_(), mask.zero_()
    assert x.all()


def test_padding_cycles_through_the_real_samples_and_masks_them(framework):
    loader = pa.Loader(np.arange(1, 7), 4, pad=True)
    seen = [(*(v.tolist() for v in pa.to_numpy(item)), loader.count) for item in loader]
    assert seen == [([1, 2, 3, 4], [True] * 4, 4), ([5, 6, 5, 6], [True, True, False, False], 2)]


def test_the_order_follows_the_seed_and_the_epoch_alone(on_numpy):
    def loader(seed):
        return pa.Loader(np.arange(30), 7, shuffle=True, seed=seed)

    one = loader(1)
    first, second = epoch_of(one), epoch_of(one)
    assert (one.epoch, one.step) == (2, 10)
    pa.set_seed(99)
    assert first == epoch_of(loader(1))
    assert len({str(order) for order in (first, second, epoch_of(loader(2)))}) == 3
    one.set_epoch(1)
    assert epoch_of(one) == second


def test_a_loop_after_one_left_early_is_a_whole_pass_in_a_new_order(on_numpy):
    loader, reference = (pa.Loader(np.arange(9), 3, shuffle=True) for _ in range(2))
    stale = iter(loader)
    next(stale), next(stale)
    reference.set_epoch(1)
    assert epoch_of(loader) == epoch_of(reference)
    before = loader.state_dict()
    list(stale)
    assert loader.state_dict() == before


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("consumed", [1, 3, 4])
def test_resuming_goes_on_after_the_batch_consumed(on_numpy, consumed, prefetch):
    def make(seed):
        return pa.Loader(np.arange(14), 4, shuffle=True, seed=seed, prefetch=prefetch)

    whole = make(7)
    expected = epoch_of(whole) + epoch_of(whole)
    broken = make(7)
    batches = iter(broken)
    seen = [next(batches).tolist() for _ in range(consumed)]
    resumed = make(0)
    resumed.load_state_dict(broken.state_dict())
    for epoch in range(resumed.epoch, 2):
        resumed.set_epoch(epoch)
        seen += epoch_of(resumed)
    assert seen == expected
    assert resumed.state_dict() == whole.state_dict()


def test_resuming_with_another_batch_size_loses_no_sample(on_numpy):
    before = pa.Loader(np.arange(10), 4)
    next(iter(before))
    after = pa.Loader(np.arange(10), 5)
    after.load_state_dict(before.state_dict())
    assert epoch_of(after) == [[4, 5, 6, 7, 8], [9]]


def test_a_position_in_other_data_is_refused_and_changes_nothing(on_numpy):
    before = pa.Loader(np.arange(10), 4)
    next(iter(before))
    after = pa.Loader(np.arange(11), 4)
    with pytest.raises(errors.CheckpointMismatchError, match=r"epoch of 10 .* has 11"):
        after.load_state_dict(before.state_dict())
    with pytest.raises(errors.CheckpointMismatchError, match="no Loader's state"):
        after.load_state_dict({"epoch": 1})
    assert (after.step, len(epoch_of(after))) == (0, 3)


def test_a_list_of_samples_is_stacked(framework):
    samples = [{"x": np.full(2, i, np.float32), "y": i, "name": f"n{i}"} for i in range(3)]
    batch = next(iter(pa.Loader(samples, 2)))
    assert framework_of(batch["x"]).name == framework_of(batch["y"]).name == framework
    batch = pa.to_numpy(batch)
    assert batch["x"].tolist() == [[0, 0], [1, 1]]
    assert (batch["y"].tolist(), batch["name"]) == ([0, 1], ["n0", "n1"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_torch_dataset_gives_the_batches_of_a_dataloader(torch, workers):
    def collate(samples):
        return {"x": torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)}

    dataset = torch.utils.data.Subset([torch.arange(n + 1.0) for n in range(9)], range(8, 1, -1))
    expected = torch.utils.data.DataLoader(dataset, 3, collate_fn=collate)
    loader = pa.Loader(dataset, 3, collate_fn=collate, workers=workers)
    torch.testing.assert_close(list(loader), list(expected), rtol=0, atol=0)


LARGE = 2**16
LARGE_SAMPLES = {
    "bare": lambda torch, i: torch.full((LARGE,), i / 2),
    "nested": lambda torch, i: (torch.full((2, LARGE), i), {"y": torch.arange(LARGE) + i, "n": i}),
    "promoted": lambda torch, i: (torch.full((LARGE,), 0.5 if i % 2 else i), i or True),
    "strided later": lambda torch, i: torch.arange(2 * LARGE)[:: 1 + i % 2][:LARGE],
    "a list later": lambda torch, i: (list if i % 2 else tuple)([torch.full((LARGE,), i)]),
    "tracked later": lambda torch, i: torch.full((LARGE,), i / 2, requires_grad=i % 2 == 1),
    "channels last": lambda torch, i: torch.full((256, 256, 3), i).permute(2, 0, 1),
}


@pytest.mark.parametrize("name", LARGE_SAMPLES)
def test_large_samples_give_the_batches_of_a_dataloader(torch, name):
    samples = [LARGE_SAMPLES[name](torch, index) for index in range(5)]
    plain = torch.utils.data.DataLoader(torch.utils.data.Subset(samples, range(5)), 4)
    got, expected = list(pa.Loader(plain)), list(plain)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    assert getattr(got[0], "requires_grad", None) == getattr(expected[0], "requires_grad", None)


def test_large_samples_of_unequal_shapes_are_refused(torch):
    samples = [torch.ones(2, LARGE), torch.ones(1, LARGE)]
    with pytest.raises(RuntimeError, match="equal size"):
        list(pa.Loader(torch.utils.data.DataLoader(samples, 2)))


def test_large_samples_and_their_batch_are_not_kept(torch):
    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            assert not any(image() is not None for image in images)
            images.append(weakref.ref(image := torch.ones(LARGE)))
            return image, index

    images = []
    batches = [weakref.ref(x) for x, _ in pa.Loader(Images(), 4)]
    assert len(images) == 8 and [batch() for batch in batches] == [None, None]


def test_a_torch_dataset_with_workers_feeds_another_framework(torch):
    pa.set_backend("numpy")
    dataset = torch.utils.data.TensorDataset(torch.arange(5))
    batches = [x for (x,) in pa.Loader(dataset, 3, workers=1)]
    assert [(type(x), x.tolist()) for x in batches] == [
        (np.ndarray, [0, 1, 2]),
        (np.ndarray, [3, 4]),
    ]


def test_workers_draw_fresh_numbers_that_a_resumed_run_repeats(torch):
    class Noise:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    generator = torch.get_rng_state()
    whole = pa.Loader(Noise(), 2, workers=2)
    first, second = epoch_of(whole), epoch_of(whole)
    assert len(np.unique([first, second])) == 2 * 8 * 3
    assert torch.equal(generator, torch.get_rng_state())

    broken = pa.Loader(Noise(), 2, workers=2)
    next(iter(broken))
    resumed = pa.Loader(Noise(), 2, workers=1)
    resumed.load_state_dict(broken.state_dict())
    assert epoch_of(resumed) == first[1:]


@pytest.mark.parametrize(
    ("data", "options", "error", "text"),
    [
        ((np.ones(3), np.ones(4)), {}, ValueError, "has 3 and .* has 4"),
        ({"a": np.ones(3), "b": [1, 2, 3]}, {}, TypeError, "numpy.asarray"),
        (object(), {}, TypeError, "is a object"),
        (iter([]), {}, ValueError, "no samples"),
        (iter([1]), {"shuffle": True}, ValueError, "Shuffle the stream itself"),
        (iter([1]), {"workers": 1}, ValueError, "function that makes it"),
        (iter([1]), {"batch_size": None}, ValueError, "pass batch_size"),
        (np.ones(3), {"batch_size": None}, TypeError, "needs a batch_size"),
        (np.ones(3), {"sampler": [0, 3]}, ValueError, "from 0 to 3"),
        (np.ones(3), {"sampler": iter([0])}, TypeError, "second epoch"),
        (np.ones(3), {"sampler": [0], "shuffle": True}, ValueError, "no shuffle"),
        (np.ones(3), {"batch_sampler": [[0]]}, ValueError, "no batch_size"),
        (np.ones(3), {"batch_sampler": [[]], "batch_size": None}, ValueError, "is empty"),
        ("data.csv", {}, TypeError, "is a str"),
        (np.float32(1), {}, ValueError, "scalar"),
        (np.ones(0), {}, ValueError, "no samples"),
        ([np.ones((5, 2)), np.ones(5)], {}, ValueError, "pass a tuple"),
        ([np.ones(2), np.ones(3)], {}, ValueError, "collate_fn that pads"),
        ([{"a": 1}, {"b": 1}], {}, ValueError, "keys"),
        (np.ones(3), {"workers": 1}, ValueError, "for a dataset"),
        (np.ones(1), {"drop_last": True}, ValueError, "no batch of 2"),
        (np.ones(3), {"batch_size": 0}, ValueError, "at least 1"),
        (np.ones(3), {"batch_size": 2.5}, TypeError, "integer"),
        (np.ones(3), {"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_input_is_named(on_numpy, data, options, error, text):
    with pytest.raises(error, match=text) as caught:
        list(pa.Loader(data, **{"batch_size": 2, **options}))
    assert isinstance(caught.value, pa.PolyaccelError)
