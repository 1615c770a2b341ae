"""Checks for run_checks.py. Each check compares with one plain process."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import polyaccel as pa

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 11, 4, generator=GENERATOR)


def contrastive(left, right):
    return functional.cross_entropy(
        left @ right.T, pa.to_device(torch.arange(len(left)), left.device)
    )


def a_gathered_loss_gives_one_processs_gradient():
    for way in ("step", "backward", "weight"):
        for name in ("loader.gather", "all_gather"):
            pa.set_seed(0)
            plain = torch.nn.Linear(4, 3)
            model = pa.parallelize(copy.deepcopy(plain))
            optimizer = torch.optim.SGD(plain.parameters(), 0.1)
            for x, y in zip(X.split(5), Y.split(5), strict=True):
                left = plain(x)
                (contrastive(left, plain(y)) + left.square().mean()).backward()
                optimizer.step(), optimizer.zero_grad()
            loader, scaler = pa.Loader((X, Y), 5), pa.LossScaler()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            gather = loader.gather if name == "loader.gather" else pa.all_gather
            for x, y in loader:
                left, right = model(torch.cat([x, y])).split(len(x))
                loss = contrastive(*gather((left, right))) + left.square().mean()
                if way == "step":
                    scaler.step(loss, optimizer)
                else:
                    (loss * loader.weight if way == "weight" else loss).backward()
                    optimizer.step(), optimizer.zero_grad()
            got = pa.full_state_dict(model)
            want = plain.state_dict()
            np.testing.assert_allclose(got["weight"], want["weight"], atol=1e-5, err_msg=way + name)


def a_gathers_gradient_is_cut_from_padding_and_summed():
    rank, size = pa.get_rank(), pa.get_world_size()
    rows = pa.to_device(torch.ones(rank, rank + 1)).requires_grad_()
    scalar = pa.to_device(torch.ones(())).requires_grad_()
    whole = pa.all_gather({"rows": rows, "scalar": scalar, "plain": rows.detach()}, pad_value=0)
    assert not whole["plain"].requires_grad
    (whole["rows"].sum() + (whole["scalar"] * pa.to_device(torch.arange(size))).sum()).backward()
    assert rows.grad.tolist() == [[size] * (rank + 1)] * rank
    assert scalar.grad.item() == rank * size


def dropped_samples_leave_the_shares_exact():
    samples = [None, None, 1.0, 2.0, 4.0, None, 8.0, 16.0, None]
    mean, seen = pa.Mean(), []
    loader = pa.Loader(samples, 5, collate_fn=lambda b: np.stack([x for x in b if x is not None]))
    for batch in loader:
        mean.update(batch.mean())
        seen.append(pa.all_reduce(batch.mean() * loader.weight, "mean").item())
    assert seen == pytest.approx([7 / 3, 12])
    assert (mean.count(), mean.compute()) == (5, pytest.approx(31 / 5))


def draws():
    on_device = torch.rand((), device=pa.get_device()).item()
    return random.random(), np.random.rand(), torch.rand(()).item(), on_device


def distinct(values):
    return {len(set(column)) for column in zip(*pa.all_gather_object(values), strict=True)}


def ranks_agree_until_training_starts_and_then_draw_their_own():
    pa.set_seed(1)
    pa.parallelize(torch.nn.Linear(1, 1))
    assert distinct(draws()) == {1}
    for _ in range(2):
        for _ in pa.Loader(X, 11):
            assert distinct(draws()) == {pa.get_world_size()}
        state, expected = pa.get_rng_state(), draws()
        pa.set_seed(1)
        assert distinct(draws()) == {1}
    pa.set_rng_state(state)
    next(iter(pa.Loader(X, 2)))
    assert draws() == expected


def ranks_agree_on_the_order_whatever_their_seeds():
    rank, size = pa.get_rank(), pa.get_world_size()

    def own_slice():
        return random.sample(range(20), 20)[rank::size]

    for is_alike in (True, False):
        pa.set_seed(2 if is_alike else rank)
        list(pa.Loader(np.arange(size), size))
        loaders = [pa.Loader(np.arange(20), 6, shuffle=True)]
        if is_alike:
            loaders.append(pa.Loader(own_slice, 2, presharded=True))
        for loader in loaders:
            seen = [value for batch in loader for value in loader.gather(batch).tolist()]
            assert sorted(seen) == list(range(20)) != seen


class Files:
    def __init__(self, seed):
        self.order, self.rng = np.random.default_rng(seed).permutation(40), np.random.default_rng()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.rng.random(3), np.random.rand(), f"/host{pa.get_rank()}/{self.order[index]}.png"


def a_dataset_that_differs_by_rank_is_refused_and_a_random_one_is_not():
    for workers in (0, 1):
        assert len(list(pa.Loader(Files(0), 12, workers=workers, shuffle=True))) == 4
        with pytest.raises(pa.errors.DistributedError, match="dataset differs between the ranks"):
            list(pa.Loader(Files(pa.get_rank()), 12, workers=workers))


def one_rank_may_peek_alone():
    loader = pa.Loader(Files(0), 12)
    if pa.is_main_process():
        next(iter(loader))
    assert len(list(loader)) == 4
    pa.barrier()


CHECKS = [
    a_gathered_loss_gives_one_processs_gradient,
    a_gathers_gradient_is_cut_from_padding_and_summed,
    dropped_samples_leave_the_shares_exact,
    ranks_agree_until_training_starts_and_then_draw_their_own,
    ranks_agree_on_the_order_whatever_their_seeds,
    a_dataset_that_differs_by_rank_is_refused_and_a_random_one_is_not,
    one_rank_may_peek_alone,
]
