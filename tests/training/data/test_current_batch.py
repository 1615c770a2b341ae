"""Which batch the step and `Mean` take for the current one, as the second of two ranks sees it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polyaccel as pa
from polyaccel import errors
from polyaccel.job import current_batch
from polyaccel.job.current_batch import share_to_apply


@pytest.fixture(autouse=True)
def second_rank(as_rank):
    pa.set_backend("numpy")
    as_rank(1, 2)


def loader(size, batch_size=4, **options):
    return pa.Loader(np.arange(1.0, size + 1), batch_size, **options)


def refused(reason):
    return pytest.raises(errors.InvalidValueError, match=f"cannot tell which batch.*{reason}")


def one_ahead(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


def in_a_thread(batches):
    batches = iter(batches)
    with ThreadPoolExecutor(1) as pool:
        while (batch := pool.submit(next, batches, None).result()) is not None:
            yield batch


def test_a_loop_and_next_give_each_batch_its_share():
    assert [share_to_apply() for _ in loader(7)] == [1, 2 / 3]
    batches = iter(loader(5))
    assert [(next(batches), share_to_apply())[1] for _ in range(2)] == [1, 0]
    del batches
    assert (current_batch.get(), share_to_apply()) == (None, 1)


def test_a_skipped_batch_changes_nothing():
    data = loader(11)
    assert [share_to_apply() for _ in data if data.index != 1] == [1, 2 / 3]


def finish(inner, mean):
    for batch in inner:
        mean.update(batch)


def leave(inner, mean):
    for batch in inner:
        mean.update(batch)
        if inner.is_last:
            break


def fail(inner, mean):
    with pytest.raises(ZeroDivisionError):
        for batch in inner:
            mean.update(batch)
            1 / (not inner.is_last)


@pytest.mark.parametrize("validate", [finish, leave, fail])
@pytest.mark.parametrize(("shard", "count"), [(True, 2), (False, 5)])
def test_the_outer_batch_is_current_again_after_a_loop_inside(validate, shard, count):
    shares, inner = [], loader(5, shard=shard)
    for _ in loader(7):
        mean = pa.Mean()
        validate(inner, mean)
        assert mean.count() == count
        next(iter(loader(1)))
        shares.append(share_to_apply())
    assert shares == [1, 2 / 3]


def test_two_iterators_that_take_turns_each_have_their_share():
    train, other, mean = iter(loader(7)), iter(loader(5)), pa.Mean()
    for share in (1, 2 / 3):
        next(train)
        assert share_to_apply() == share
        mean.update(next(other))
    assert mean.count() == 2


def test_zip_works_as_long_as_the_shares_agree():
    assert [share_to_apply() for _ in zip(loader(7), loader(11, 8), strict=True)] == [1, 2 / 3]
    for read in (share_to_apply, lambda: pa.Mean().update(1.0)):
        pairs = zip(loader(7), loader(8), strict=True)
        next(pairs), read(), next(pairs)
        with refused("zip"):
            read()
        del pairs


def test_under_zip_batch_norm_is_refused_only_for_a_filler():
    assert [current_batch.get() for _ in zip(loader(7), loader(8), strict=True)][1] is None
    with refused("zip"):
        [current_batch.get() for _ in zip(loader(5), loader(8), strict=True)]


def test_a_metric_before_the_step_does_not_hide_that_zip_has_two_shares():
    for batch, _ in zip(loader(6, 3), loader(8), strict=True):
        pa.Mean().update(batch)
        with refused("zip"):
            share_to_apply()


def forever(data):
    while True:
        yield from data


def test_batches_that_are_skipped_or_kept_as_a_sample_are_not_read_ahead():
    assert [share_to_apply() for _ in itertools.islice(loader(11), 1, None)] == [1, 2 / 3]
    batches = forever(loader(11))
    sample = next(batches)
    assert [(next(batches), share_to_apply())[1] for _ in range(5)] == [1, 2 / 3, 1, 1, 2 / 3]
    assert len(sample) == 2


def test_batches_that_are_drawn_together_are_refused_across_an_epochs_end_too():
    batches = forever(loader(11))
    held = [next(batches), next(batches)]
    assert share_to_apply() == 1
    held += [next(batches), next(batches)]
    with refused("read ahead"):
        share_to_apply()


def test_a_wrapper_that_reads_copies_ahead_is_refused_at_the_end():
    with refused("has kept"):
        for _ in one_ahead(batch.copy() for batch in loader(11)):
            share_to_apply()


def test_a_peeked_batch_has_its_share_unless_another_is_held_too():
    even = next(iter(loader(8)))
    uneven = next(iter(loader(6, 3)))
    with refused("has kept"):
        share_to_apply()
    del even
    assert (len(uneven), share_to_apply()) == (1, 2 / 3)


def test_an_open_iterator_that_was_peeked_at_or_evaluated_is_no_part_of_the_step():
    other, shares = iter(loader(9, 3)), []
    next(other)
    for _ in loader(8):
        shares.append(share_to_apply())
        next(other)
        current_batch.note_evaluation()
    assert shares == [1, 1]


def test_all_gather_refuses_one_row_that_may_be_a_filler_or_the_ranks_own():
    with pytest.raises(errors.InvalidValueError, match="as a scalar"):
        for batch in loader(5):
            pa.all_gather(batch), pa.all_gather(batch.sum(keepdims=True))


def test_an_iterator_left_open_before_the_step_is_not_taken_for_the_steps():
    for _ in loader(4):
        inner = iter(loader(1))
        pa.Mean().update(next(inner))
        with refused("zip"), current_batch.share_applied():
            pass


@pytest.mark.parametrize("wrap", [one_ahead, in_a_thread, list, lambda x: list(x)[:1]])
def test_batches_that_are_read_ahead_or_kept_are_refused_only_where_it_matters(wrap):
    assert {share_to_apply() for _ in wrap(loader(10))} == {1}
    with refused("(read ahead|has kept)"):
        for _ in wrap(loader(9)):
            assert share_to_apply() == 1
    with refused("(read ahead|has kept)"):
        for _ in wrap(loader(9)):
            pa.Mean().update(np.ones(1))


def test_cycle_is_refused_once_it_repeats_uneven_batches():
    batches = itertools.cycle(loader(7))
    assert [(next(batches), share_to_apply())[1] for _ in range(2)] == [1, 2 / 3]
    next(batches)
    with refused("has kept"):
        share_to_apply()


def test_a_batch_that_only_garbage_holds_is_not_kept():
    for batch in loader(7):
        cycle = [batch]
        cycle.append(cycle)
    del batch, cycle
    assert share_to_apply() == 1


def test_a_script_that_carries_the_weights_itself_is_left_alone():
    data, mean = loader(9), pa.Mean()
    for wrap in (one_ahead, list):
        for batch, count, _ in wrap((x, data.count, data.weight) for x in data):
            assert share_to_apply() == 1
            mean.update(batch.mean(), count)
    assert (mean.count(), mean.compute()) == (8, np.mean([3, 4, 7, 8]))
    first, second = loader(7), loader(7)
    for _ in zip(first, second, strict=True):
        assert first.weight and share_to_apply() == 1


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("size", [5, 7])
def test_a_mean_leaves_out_fillers_and_padding(framework, pad, size):
    real = np.array([3, 4, 7][: size // 2])
    means = [pa.Mean() for _ in range(5)]
    data = loader(size, pad=pad)
    for item in data:
        batch = item[0] if pad else item
        own = pa.to_numpy(batch)
        mean = own[: data.count or 1].mean()
        means[0].update(batch)
        means[1].update(pa.to_device(mean))
        means[2].update(float(mean), data.count or 1)
        means[3].update(batch, pa.to_device(np.ones(len(own))))
        means[4].update(own[: data.count])
    for mean in means:
        assert (mean.count(), mean.compute()) == (len(real), pytest.approx(real.mean()))


def test_a_mean_refuses_values_whose_padding_it_cannot_find():
    for batch, mask in loader(3, pad=True):
        with pytest.raises(errors.InvalidValueError, match="or a mask as weight"):
            pa.Mean().update(np.tile(batch, 3))
        mean = pa.Mean()
        mean.update(np.tile(batch, 3), np.tile(mask, 3))
        assert mean.count() == 3
