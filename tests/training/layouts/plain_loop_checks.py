"""A plain `loss.backward(); optimizer.step()` on a parallelized model, against one process."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import polyaccel as pa
from polyaccel.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tests.training.layouts.kit import (
    MLP_PLAN,
    ROWS,
    Net,
    assert_same_state,
    case,
    optimizer_of,
    plain_steps,
    setting,
    square_loss,
    through_the_host,
)

# In batches of 5, the ranks' parts differ in size, and the last batch has one row.
DATA = ROWS[:16]
PLACE = {
    "parallelize": lambda model: pa.parallelize(model, plan=MLP_PLAN),
    "data_parallel": lambda model: pa.data_parallel(
        model, find_unused_parameters=True, bucket_cap_mb=1e-4, gradient_as_bucket_view=True
    ),
    "host": through_the_host,
}
WAYS = [("replicate", way) for way in PLACE] + [("shard", "parallelize")]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@case(2, *WAYS)
@case(4, *((layout, "parallelize") for layout in ("shard=2", "tensor=2", "shard=2,tensor=2")))
def the_share_is_applied_once_and_a_filler_gives_zeros(way):
    def with_nan_filler(model, rows):
        return square_loss(model, rows) * (1 if loader.count else math.nan)

    def by_hand(model, rows):
        return square_loss(model, rows) * loader.weight

    for loss_of, accumulate in ((with_nan_filler, 1), (with_nan_filler, 2), (by_hand, 2)):
        model, loader = PLACE[way](Net(seed=pa.get_rank())), pa.Loader(DATA, 5)
        plain_steps(model, loader, loss_of, accumulate)
        assert_same_state(model, plain_steps(Net(), DATA.split(5), accumulate=accumulate))


@case(2, *WAYS)
def a_penalty_on_the_weights_counts_once(way):
    def loss_of(model, rows):
        penalty = sum(whole(parameter.square().sum()) for parameter in model.parameters())
        return square_loss(model, rows) + 0.1 * penalty

    model = plain_steps(PLACE[way](Net()), pa.Loader(DATA, 5), loss_of)
    assert_same_state(model, plain_steps(Net(), DATA.split(5), loss_of))


@case(2, *WAYS)
@case(4, ("shard=2", "parallelize"))
def a_model_trains_through_its_parts(way):
    def loss_of(model, rows):
        return model.head(model.layers[1](rows)).square().mean()

    model = plain_steps(PLACE[way](Net()), pa.Loader(DATA, 5), loss_of)
    assert_same_state(model, plain_steps(Net(), DATA.split(5), loss_of))


@case(2, "replicate")
def only_stored_gradients_get_the_share():
    model, plain = pa.parallelize(Net()), Net()
    for rows in pa.Loader(DATA, 5):
        got, wanted = (torch.autograd.grad(square_loss(m, rows), m.scale) for m in (model, plain))
        torch.testing.assert_close(got, wanted)


@case(2, "replicate")
def a_weight_of_two_models_gets_the_share_once():
    def build(place):
        torch.manual_seed(0)
        first, second = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
        second[1] = first[1]
        return nn.Sequential(place(first), nn.Tanh(), place(second))

    model = plain_steps(build(pa.parallelize), pa.Loader(DATA, 5))
    assert_same_state(model, plain_steps(build(lambda model: model), DATA.split(5)))


@case(2, *WAYS, ("tensor=2", "parallelize"))
def a_layer_that_is_added_later_is_trained_as_one(way):
    def extend(model, seed):
        torch.manual_seed(seed)
        model.layers.append(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        model.layers[0] = nn.Linear(4, 4)
        return model

    model = plain_steps(PLACE[way](Net()), pa.Loader(DATA, 5))
    plain_steps(extend(model, pa.get_rank()), pa.Loader(DATA, 7))
    wanted = plain_steps(extend(plain_steps(Net(), DATA.split(5)), 0), DATA.split(7))
    assert_same_state(model, wanted, 1e-3)


@case(2, ("replicate", "data_parallel"), ("replicate", "host"))
def a_model_may_be_cast_whole_and_other_changes_are_refused(way):
    model = PLACE[way](Net()).double()
    plain_steps(model, pa.Loader(DATA, 5), lambda model, rows: square_loss(model, rows.double()))
    assert_same_state(model, plain_steps(Net().double(), DATA.double().split(5)))
    model.extra = nn.Linear(4, 1).double()
    with pytest.raises(InvalidValueError, match=r"extra.weight was added.* not been averaged"):
        model.extra(model.layers[0](DATA.double())).sum().backward()


@case(2, "shard")
def what_fsdp_cannot_do_is_refused():
    model, rows = pa.parallelize(Net()), DATA.clone().requires_grad_()
    with pytest.raises(UnsupportedError, match=r"create_graph.*POLYACCEL_PARALLEL=replicate"):
        torch.autograd.grad(model(rows).sum(), rows, create_graph=True)
    model = pa.parallelize(Net())
    with pytest.raises(UnsupportedError, match=r"part of layers.0.up.weight.* without to_local"):
        loss = square_loss(model, DATA) + model.layers[0].up.weight.to_local().square().sum()
        pa.LossScaler().step(loss, optimizer_of(model))
    model = pa.parallelize(Net())
    model.head.weight = nn.Parameter(torch.ones(1, 4))
    with pytest.raises(InvalidValueError, match=r"head.weight is sharded, and was replaced"):
        model(rows)


@case(2, "replicate")
def data_parallel_keeps_buffers_equal_and_sparse_gradients_sparse():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 2, sparse=True), nn.Linear(2, 1))
        model.register_buffer("seen", torch.zeros(()))
        return model

    model, wanted, ids = pa.data_parallel(build()), build(), torch.arange(5)
    for part in pa.Loader(ids, 5):
        model.seen += len(part)
        square_loss(model, part).backward()
    square_loss(wanted, ids).backward()
    assert model[0].weight.grad.is_sparse
    torch.testing.assert_close(model[0].weight.grad.to_dense(), wanted[0].weight.grad.to_dense())
    assert pa.all_gather_object(model.seen.item()) == [3, 3]
    with pytest.raises(InvalidTypeError, match="bucket_mb is not one"):
        pa.data_parallel(build(), bucket_mb=1)


@case(1, "replicate")
@case(2, "replicate")
def a_copy_is_a_plain_model():
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with pa.empty_parameters():
        empty = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    for model in (pa.parallelize(empty, recompute=True), pa.data_parallel(copy.deepcopy(plain))):
        assert b"polyaccel" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        assert [vars(m).keys() for m in twin.modules()] == [vars(m).keys() for m in plain.modules()]
        if pa.is_main_process():
            square_loss(twin, DATA).backward()
            if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it.
                torch.testing.assert_close(torch.jit.script(model.eval())(DATA), model(DATA))


@case(2, "replicate")
def a_replica_works_with_torchs_own_tools():
    def build():
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        return nn.Sequential(normed, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def through_compiled(model, rows):
        return compiled(rows).square().mean()

    model, wanted = pa.data_parallel(build()), plain_steps(build(), DATA.split(7))
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_state(plain_steps(model, pa.Loader(DATA, 7), through_compiled), wanted, 1e-4)
    outputs = wanted.eval()(DATA)
    if pa.is_main_process():
        weights = {name: weight.detach() for name, weight in model.eval().named_parameters()}
        call = torch.func.functional_call
        slopes = torch.func.grad(lambda given: call(model, given, DATA).sum())(weights)
        assert slopes["3.bias"].tolist() == [len(DATA)] * 2
        for twin in (AveragedModel(model), torch.export.export(model, (DATA,)).module()):
            torch.testing.assert_close(twin(DATA), outputs, atol=1e-3, rtol=0)


@case(2, "replicate", "shard")
@case(4, "tensor=2")
def each_data_rank_draws_its_own_noise():
    pa.set_seed(0)
    pa.parallelize(Net(), plan=MLP_PLAN)(DATA)
    assert len(set(pa.all_gather_object(torch.rand(()).item()))) == 2


class Timesteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.linspace(0.13, 1.7, 8), requires_grad=False)

    def forward(self, steps):
        return (steps[:, None] * self.frequencies).sin()


@case(2, "shard")
def sixteen_bits_round_neither_inputs_nor_frequencies():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Sequential(Timesteps(), nn.LayerNorm(8), nn.Linear(8, 8)))

    steps = torch.arange(996.0, 1000.0)
    with torch.autocast("cpu", torch.bfloat16):
        wanted = build()(steps)
    with setting("POLYACCEL_PRECISION", "bf16"):
        model = pa.parallelize(build())
        with pa.autocast():
            torch.testing.assert_close(model(steps), wanted)
        torch.testing.assert_close(model(steps), wanted)
    assert not torch.is_autocast_enabled("cpu")
