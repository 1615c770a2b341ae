"""Checks for run_checks.py: loops as people write them.

Each is a generator of losses. It runs over `Loader`s and a parallel model, and again over plain
`DataLoader`s and a plain model, and must train the same weights.
"""

import copy
import itertools

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import polyaccel as pa

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(17, 4, generator=GENERATOR), torch.randn(17, 2, generator=GENERATOR)


def forever(loader):
    while True:
        yield from loader


def under_tqdm(train, valid, loss):
    for _ in range(2):
        for _, batch in enumerate(tqdm(train, disable=not pa.is_main_process())):
            yield loss(batch)


def cut_short(train, valid, loss):
    yield from map(loss, itertools.islice(train, 2))
    yield from (loss(batch) for _, batch in zip(range(3), train, strict=False))
    for index, batch in enumerate(train):
        yield loss(batch)
        if index == 1:
            break
    yield from map(loss, train)


def restarted_by_hand(train, valid, loss):
    batches = iter(train)
    for _ in range(9):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(train)
            batch = next(batches)
        yield loss(batch)


def skipping_the_first_batches(train, valid, loss):
    yield from map(loss, itertools.islice(train, 2, None))


def cycled_after_a_kept_sample(train, valid, loss):
    batches = forever(train)
    sample = next(batches)
    for _ in range(9):
        yield loss(next(batches))
        with torch.no_grad():
            loss(sample)


def beside_an_open_peek(train, valid, loss):
    peek = iter(valid)
    sample = next(peek)
    yield from map(loss, train)
    del sample


def overfitting_one_batch(train, valid, loss):
    batch = next(iter(train))
    for _ in range(3):
        yield loss(batch)


def peeking_for_each_step(train, valid, loss):
    for _ in range(4):
        yield loss(next(iter(train)))


def validating_inside_the_epoch(train, valid, loss):
    for batch in train:
        with torch.no_grad():
            sum(map(loss, valid))
        yield loss(batch)


def validating_from_a_second_cycle(train, valid, loss):
    train, valid = forever(train), forever(valid)
    for step in range(9):
        yield loss(next(train))
        if step % 2:
            with torch.no_grad():
                loss(next(valid))


LOOPS = [
    under_tqdm,
    cut_short,
    restarted_by_hand,
    skipping_the_first_batches,
    cycled_after_a_kept_sample,
    beside_an_open_peek,
    overfitting_one_batch,
    peeking_for_each_step,
    validating_inside_the_epoch,
    validating_from_a_second_cycle,
]


def loaders(size):
    return DataLoader(TensorDataset(X[:size], Y[:size]), 5), DataLoader(TensorDataset(X, Y), 7)


def train_by(loop, model, data, scaler=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loss in loop(*data, lambda batch: functional.mse_loss(model(batch[0]), batch[1])):
        if scaler is None:
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
        else:
            scaler.step(loss, optimizer)


def assert_same(model, plain, name):
    got = pa.full_state_dict(model)
    for key, want in plain.state_dict().items():
        np.testing.assert_allclose(got[key], want, atol=1e-5, err_msg=name)


def each_loop_trains_what_plain_torch_does():
    for loop, (size, scaler) in itertools.product(LOOPS, [(16, pa.LossScaler()), (17, None)]):
        pa.set_seed(0)
        plain = torch.nn.Linear(4, 2)
        model = pa.parallelize(copy.deepcopy(plain))
        train_by(loop, plain, loaders(size))
        train_by(loop, model, map(pa.Loader, loaders(size)), scaler)
        assert_same(model, plain, loop.__name__)


def zip_with_weights_goes_through_batch_norm():
    pa.set_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    model, data = pa.parallelize(copy.deepcopy(plain)), loaders(14)

    def weighed(one, other, loss):
        for a, b in zip(one, other, strict=False):
            yield loss(a) * getattr(one, "weight", 1) + loss(b) * getattr(other, "weight", 1)

    train_by(weighed, plain, data)
    train_by(weighed, model, map(pa.Loader, data))
    assert_same(model, plain, "zip")


def all_gather_tells_a_ranks_own_value_from_a_filler():
    size = pa.get_world_size()
    train, valid = pa.Loader(X[:7], 6), pa.Loader(X, 6)
    for batch in train:
        assert len(pa.all_gather(batch)) == (1 if train.is_last else 6)
        assert len(pa.all_gather(batch.sum().reshape(1))) == size
        if train.is_last:
            seen = torch.tensor([sum(valid.count for _ in valid)])
            assert pa.all_gather(seen).sum() == len(X)


CHECKS = [
    each_loop_trains_what_plain_torch_does,
    zip_with_weights_goes_through_batch_norm,
    all_gather_tells_a_ranks_own_value_from_a_filler,
]
